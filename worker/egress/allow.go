package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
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

// hasHost needs no rule for addresses under a wildcard: no name ends the way an address does.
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
