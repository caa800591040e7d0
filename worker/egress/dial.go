package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	resolveTimeout = 10 * time.Second
	connectTimeout = 30 * time.Second
	// nextAddressAfter keeps one dead address from using up the time for all of a host's addresses.
	nextAddressAfter = 5 * time.Second
)

// dialer opens outward connections, to checked addresses only.
type dialer struct {
	private      []netip.Prefix
	ownAddresses func() ([]netip.Addr, error)
	resolve      func(ctx context.Context, host string) ([]netip.Addr, error)
	dial         func(ctx context.Context, network, address string) (net.Conn, error)
	// upstream is nil for direct connections.
	upstream         *upstream
	upstreamResolves bool
}

func newDialer(config Config) (dialer, error) {
	d := dialer{
		private: config.Private, ownAddresses: interfaceAddresses,
		resolve: config.Resolve, dial: config.Dial, upstreamResolves: config.UpstreamResolves,
	}
	if d.resolve == nil {
		d.resolve = func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		}
	}
	if d.dial == nil {
		d.dial = new(net.Dialer).DialContext
	}
	if config.Upstream == "" {
		if config.UpstreamResolves {
			return dialer{}, errors.New("names cannot be left to an upstream proxy, as none is set")
		}
		return d, nil
	}
	var err error
	d.upstream, err = newUpstream(config.Upstream, d.dial)
	return d, err
}

// connect gives a connection to the target or, for a plain request that has a forwardingProxy, to that proxy.
func (d dialer) connect(ctx context.Context, to target, tunnel bool) (net.Conn, *verdict) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	hosts, refusal := d.checkedHosts(ctx, to.host)
	if refusal != nil {
		return nil, refusal
	}
	var err error
	for i, host := range hosts {
		timeout := nextAddressAfter
		if i == len(hosts)-1 {
			timeout = connectTimeout
		}
		var conn net.Conn
		if conn, err = d.open(ctx, target{host: host, port: to.port}, tunnel, timeout); err == nil {
			return conn, nil
		}
	}
	return nil, failed(ReasonConnectFailed, "%s could not be reached: %s", to, describe(err))
}

// checkedHosts resolves a name once, and gives the addresses that may be dialled.
func (d dialer) checkedHosts(ctx context.Context, host string) ([]string, *verdict) {
	var addresses []netip.Addr
	if literal, err := netip.ParseAddr(host); err == nil {
		addresses = []netip.Addr{literal}
	} else if d.upstreamResolves {
		return []string{host}, nil
	} else {
		ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
		defer cancel()
		if addresses, err = d.resolve(ctx, host); err != nil || len(addresses) == 0 {
			return nil, failed(ReasonResolveFailed, "the name %s could not be resolved", host)
		}
	}
	own, err := d.ownAddresses()
	if err != nil {
		return nil, denied(ReasonAddressDenied, "the worker could not list its own addresses, so it dials none")
	}
	policy := addressPolicy{private: d.private, own: own}
	var hosts []string
	for _, address := range addresses {
		if text := address.Unmap().String(); policy.permits(address) && !slices.Contains(hosts, text) {
			hosts = append(hosts, text)
		}
	}
	if len(hosts) == 0 {
		return nil, denied(ReasonAddressDenied,
			"%s is at a non-public address or one of the worker's, which is not in the operator's SANDPIT_EGRESS_PRIVATE", host)
	}
	return hosts, nil
}

func (d dialer) open(ctx context.Context, to target, tunnel bool, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case d.upstream == nil:
		return d.dial(ctx, "tcp", to.String())
	case !tunnel && d.upstreamResolves:
		return d.upstream.open(ctx)
	default:
		return d.upstream.tunnel(ctx, to)
	}
}

// forwardingProxy is the proxy that plain requests are addressed to, if there is one. A request to a checked
// address goes through a tunnel instead: a proxy would put that address in the place of its Host header.
func (d dialer) forwardingProxy() *url.URL {
	if !d.upstreamResolves {
		return nil
	}
	// Any TLS to the proxy is already on the connection.
	return &url.URL{Scheme: "http", Host: d.upstream.address.String(), User: d.upstream.user}
}

// describe leaves out the addresses that an error's own text has.
func describe(err error) string {
	if refusal, ok := errors.AsType[upstreamError](err); ok {
		return string(refusal)
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if errors.Is(err, context.Canceled) {
		return "the step ended"
	}
	return "no answer in time"
}

var (
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
	sixToFour  = netip.MustParsePrefix("2002::/16")

	// reserved follows IANA's special-purpose registries. IPv6 outside globalIPv6 needs no entry.
	reserved = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),
		netip.MustParsePrefix("10.0.0.0/8"),
		netip.MustParsePrefix("100.64.0.0/10"), // carrier-grade NAT
		netip.MustParsePrefix("127.0.0.0/8"),
		netip.MustParsePrefix("168.63.129.16/32"), // Azure's host agent, though the range is public
		netip.MustParsePrefix("169.254.0.0/16"),   // link-local, with most clouds' metadata
		netip.MustParsePrefix("172.16.0.0/12"),
		netip.MustParsePrefix("192.0.0.0/24"),
		netip.MustParsePrefix("192.0.2.0/24"),
		netip.MustParsePrefix("192.88.99.0/24"),
		netip.MustParsePrefix("192.168.0.0/16"),
		netip.MustParsePrefix("198.18.0.0/15"),
		netip.MustParsePrefix("198.51.100.0/24"),
		netip.MustParsePrefix("203.0.113.0/24"),
		netip.MustParsePrefix("224.0.0.0/3"), // multicast, the reserved block and broadcast
		netip.MustParsePrefix("2001::/23"),   // protocol assignments, with Teredo
		netip.MustParsePrefix("2001:db8::/32"),
		netip.MustParsePrefix("3fff::/20"),
	}
)

// ParsePrivate reads the non-public ranges that the proxy may dial. A bare address is a range of one.
func ParsePrivate(texts []string) ([]netip.Prefix, error) {
	var prefixes []netip.Prefix
	for _, text := range texts {
		text = strings.TrimSpace(text)
		if text == "" {
			continue
		}
		if address, err := netip.ParseAddr(text); err == nil {
			text = fmt.Sprintf("%s/%d", address.Unmap(), address.Unmap().BitLen())
		}
		prefix, err := netip.ParsePrefix(text)
		if err != nil || prefix.Addr().Is4In6() {
			return nil, fmt.Errorf("%q is not a range of addresses such as 10.20.0.0/16 or fd00::/8", text)
		}
		prefixes = append(prefixes, prefix.Masked())
	}
	return prefixes, nil
}

// addressPolicy decides which addresses may be dialled. It does no I/O.
type addressPolicy struct {
	private []netip.Prefix
	own     []netip.Addr
}

func (p addressPolicy) permits(address netip.Addr) bool {
	// No prefix contains an address with a zone, so one would pass for public.
	if !address.IsValid() || address.Zone() != "" {
		return false
	}
	address = address.Unmap()
	return within(p.private, address) || p.isPublic(address)
}

func (p addressPolicy) isPublic(address netip.Addr) bool {
	if slices.Contains(p.own, address) || within(reserved, address) {
		return false
	}
	if address.Is4() {
		return true
	}
	for _, inner := range embeddedIPv4(address) {
		if !p.isPublic(inner) {
			return false
		}
	}
	return globalIPv6.Contains(address) || nat64.Contains(address)
}

// embeddedIPv4 gives the IPv4 addresses that a gateway would deliver an IPv6 address's packets to.
func embeddedIPv4(address netip.Addr) []netip.Addr {
	bytes := address.As16()
	var inner []netip.Addr
	if sixToFour.Contains(address) {
		inner = append(inner, netip.AddrFrom4([4]byte(bytes[2:6])))
	}
	isatap := bytes[8]&^0x03 == 0 && bytes[9] == 0 && bytes[10] == 0x5e && bytes[11] == 0xfe
	if isatap || nat64.Contains(address) {
		inner = append(inner, netip.AddrFrom4([4]byte(bytes[12:])))
	}
	return inner
}

func within(prefixes []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(address) })
}

// interfaceAddresses is asked for each connection, as a host gains addresses while it runs.
func interfaceAddresses() ([]netip.Addr, error) {
	found, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	var own []netip.Addr
	for _, each := range found {
		if prefix, err := netip.ParsePrefix(each.String()); err == nil {
			own = append(own, prefix.Addr().Unmap())
		}
	}
	return own, nil
}

// upstream is the operator's proxy. Its own address is trusted, and is not checked.
type upstream struct {
	address target
	user    *url.Userinfo
	// tls is nil for an http:// proxy.
	tls  *tls.Config
	dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// upstreamError names no address or password, so a job may see it.
type upstreamError string

func (e upstreamError) Error() string { return string(e) }

func newUpstream(text string, dial func(context.Context, string, string) (net.Conn, error)) (*upstream, error) {
	// The URL may hold a password, so no error repeats it.
	errForm := errors.New("the upstream proxy must be a URL such as http://proxy.example.com:3128, with http or https")
	parsed, err := url.Parse(text)
	if err != nil {
		return nil, errForm
	}
	defaultPort, known := map[string]int{"http": httpPort, "https": httpsPort}[parsed.Scheme]
	address, err := parseTarget(parsed.Host, defaultPort)
	if !known || err != nil {
		return nil, errForm
	}
	proxy := &upstream{address: address, user: parsed.User, dial: dial}
	if parsed.Scheme == "https" {
		proxy.tls = &tls.Config{ServerName: address.host, MinVersion: tls.VersionTLS12}
	}
	return proxy, nil
}

func (u *upstream) open(ctx context.Context) (net.Conn, error) {
	conn, err := u.dial(ctx, "tcp", u.address.String())
	if err != nil {
		return nil, upstreamError("the upstream proxy is unreachable: " + describe(err))
	}
	if u.tls == nil {
		return conn, nil
	}
	secured := tls.Client(conn, u.tls)
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, upstreamError("the TLS handshake with the upstream proxy failed")
	}
	return secured, nil
}

func (u *upstream) tunnel(ctx context.Context, to target) (net.Conn, error) {
	conn, err := u.open(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err = u.requestTunnel(conn, to)
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (u *upstream) requestTunnel(conn net.Conn, to target) error {
	const errNoAnswer = upstreamError("the upstream proxy gave no valid answer")
	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", to)
	if u.user != nil {
		password, _ := u.user.Password()
		request += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(u.user.Username()+":"+password)) + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return errNoAnswer
	}
	head, err := readHead(conn)
	if err != nil {
		return errNoAnswer
	}
	response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(head)), nil)
	if err != nil {
		return errNoAnswer
	}
	_ = response.Body.Close()
	if response.StatusCode/100 != 2 {
		return upstreamError(fmt.Sprintf("the upstream proxy answered %d", response.StatusCode))
	}
	return nil
}

// readHead reads a byte at a time, so that it takes nothing of the tunnel that follows.
func readHead(from io.Reader) (string, error) {
	var head strings.Builder
	limited := io.LimitReader(from, maxHeaderBytes)
	next := make([]byte, 1)
	for !strings.HasSuffix(head.String(), "\n\r\n") && !strings.HasSuffix(head.String(), "\n\n") {
		if _, err := io.ReadFull(limited, next); err != nil {
			return "", err
		}
		head.Write(next)
	}
	return head.String(), nil
}
