package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"slices"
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
