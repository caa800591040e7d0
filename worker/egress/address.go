package egress

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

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

// addressPolicy is the pure address check.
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
	for _, inner := range wrapped(address) {
		if !p.isPublic(inner) {
			return false
		}
	}
	return globalIPv6.Contains(address) || nat64.Contains(address)
}

// wrapped gives the IPv4 addresses that a gateway would deliver an IPv6 address's packets to.
func wrapped(address netip.Addr) []netip.Addr {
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
