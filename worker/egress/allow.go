package egress

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// entry is one item of an allow list. Port 0 stands for 80 and 443.
type entry struct {
	target
	// wildcard makes the entry match every name below host, and not host itself.
	wildcard bool
}

// CheckEntry reports what is wrong with one allow entry. The error quotes the entry.
func CheckEntry(text string) error {
	if _, err := parseEntry(text); err != nil {
		return fmt.Errorf("%.100q is not a valid host entry: %w", withoutUserinfo(text), err)
	}
	return nil
}

// Covers reports whether the operator's list allows every host that the entry names, on every port that it names.
func Covers(operator []string, text string) bool {
	asked, err := parseEntry(text)
	if err != nil {
		return false
	}
	list := parseList(operator)
	for _, port := range asked.ports() {
		if !slices.ContainsFunc(list, func(allowed entry) bool { return allowed.coversHosts(asked) && allowed.hasPort(port) }) {
			return false
		}
	}
	return true
}

// entryFor gives the entry that allows an http or https URL.
func entryFor(address *url.URL) string {
	if port := address.Port(); (port == "80" || port == "443") && !strings.Contains(address.Hostname(), ":") {
		return address.Hostname()
	}
	return address.Host
}

func parseEntry(text string) (entry, error) {
	if err := checkEntryForm(text); err != nil {
		return entry{}, err
	}
	rest, wildcard := strings.CutPrefix(text, "*.")
	if strings.Contains(rest, "*") {
		return entry{}, errors.New(`a * can only stand before a domain, as in "*.example.org"`)
	}
	parsed, err := parseTarget(rest, 0)
	if err != nil {
		return entry{}, fmt.Errorf(`%w; entries look like "example.com", "*.example.org" or "example.net:8443"`, err)
	}
	if wildcard && isAddress(parsed.host) {
		return entry{}, errors.New("an IP address cannot follow a *")
	}
	return entry{target: parsed, wildcard: wildcard}, nil
}

// checkEntryForm knows the usual mistakes, and shows the right form for each.
func checkEntryForm(text string) error {
	if _, err := netip.ParsePrefix(text); err == nil {
		return errors.New("it is a range of addresses; list each address by itself")
	}
	if !strings.Contains(text, "/") {
		return nil
	}
	if !strings.Contains(text, "://") {
		text = "//" + text
	}
	right := "example.com"
	if address, err := url.Parse(text); err == nil && address.Host != "" {
		right = entryFor(address)
	}
	return fmt.Errorf("it is a URL; write only the host, as in %.100q", right)
}

// withoutUserinfo keeps a password in a pasted URL out of results and logs.
func withoutUserinfo(text string) string {
	if address, err := url.Parse(text); err == nil && address.User != nil {
		address.User = nil
		return address.String()
	}
	return text
}

func (e entry) ports() []int {
	if e.port == 0 {
		return []int{httpPort, httpsPort}
	}
	return []int{e.port}
}

func (e entry) hasPort(port int) bool { return slices.Contains(e.ports(), port) }

// hasHost never matches an IP address by a wildcard, as parseEntry refuses a domain that ends in a number.
func (e entry) hasHost(host string) bool {
	if e.wildcard {
		return strings.HasSuffix(host, "."+e.host)
	}
	return host == e.host
}

func (e entry) coversHosts(other entry) bool {
	if other.wildcard {
		return e.wildcard && (e.host == other.host || e.hasHost(other.host))
	}
	return e.hasHost(other.host)
}

type allowList []entry

// parseList leaves out malformed entries, which therefore allow nothing.
func parseList(texts []string) allowList {
	list := make(allowList, 0, len(texts))
	for _, text := range texts {
		if parsed, err := parseEntry(text); err == nil {
			list = append(list, parsed)
		}
	}
	return list
}

func (l allowList) allows(to target) bool {
	return slices.ContainsFunc(l, func(e entry) bool { return e.hasHost(to.host) && e.hasPort(to.port) })
}

func (l allowList) hasHost(host string) bool {
	return slices.ContainsFunc(l, func(e entry) bool { return e.hasHost(host) })
}

const (
	httpPort  = 80
	httpsPort = 443
	// maxHostBytes bounds a host as it is written; in its ASCII form it may have 253.
	maxHostBytes = 1024
)

var (
	// Real hosts have underscores and doubled hyphens, which the stock lookup profile refuses.
	hostProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))
	hostLabel   = regexp.MustCompile(`^[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?$`)
	// Some resolvers read a name that ends in a number as an address: 0x7f.1, 2130706433.
	numericLabel = regexp.MustCompile(`^([0-9]+|0x[0-9a-f]*)$`)

	errNotAHost = errors.New("it is not a host name or an IP address")
)

// target is where a request wants to go. The host is normalised.
type target struct {
	host string
	port int
}

func (t target) String() string { return net.JoinHostPort(t.host, strconv.Itoa(t.port)) }

// parseTarget reads host or host:port. A defaultPort of 0 stays 0 if the text names no port.
func parseTarget(text string, defaultPort int) (target, error) {
	host, port := text, defaultPort
	if inner, ok := strings.CutPrefix(text, "["); ok && strings.HasSuffix(inner, "]") {
		host = strings.TrimSuffix(inner, "]")
	} else if name, digits, err := net.SplitHostPort(text); err == nil {
		number, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || number == 0 {
			return target{}, errors.New("its port is not a number from 1 to 65535")
		}
		host, port = name, int(number)
	}
	if strings.HasPrefix(text, "[") && !strings.Contains(host, ":") {
		return target{}, errors.New("only an IPv6 address goes in brackets")
	}
	host, err := normalizeHost(host)
	return target{host: host, port: port}, err
}

// normalizeHost gives the one spelling by which a name or an address is matched, recorded and resolved.
func normalizeHost(host string) (string, error) {
	if len(host) > maxHostBytes {
		return "", errors.New("it is longer than a host name can be")
	}
	if !strings.Contains(host, ":") {
		ascii, err := hostProfile.ToASCII(host)
		if err != nil || !utf8.ValidString(host) {
			return "", errNotAHost
		}
		host = strings.TrimSuffix(ascii, ".")
	}
	if address, err := netip.ParseAddr(host); err == nil {
		if address.Zone() != "" {
			return "", errors.New("an address cannot have a zone")
		}
		return address.Unmap().String(), nil
	}
	return host, checkName(host)
}

func checkName(name string) error {
	const maxName = 253
	if len(name) > maxName {
		return fmt.Errorf("it is longer than %d characters", maxName)
	}
	labels := strings.Split(name, ".")
	for _, label := range labels {
		if !hostLabel.MatchString(label) {
			return errNotAHost
		}
	}
	if numericLabel.MatchString(labels[len(labels)-1]) {
		return errors.New("an IPv4 address is written as four decimal numbers, such as 192.0.2.1")
	}
	return nil
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}
