package egress

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// The addresses in this file are only ever inputs of the pure check.

func TestAddressCheck(t *testing.T) {
	policy := addressPolicy{own: []netip.Addr{netip.MustParseAddr("8.8.4.4"), netip.MustParseAddr("2600::5")}}
	const refused = `0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254
		172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255
		:: ::1 ::8.8.8.8 ::ffff:0:a00:1 fe80::1 fe80::1%eth0 2600::1%eth0 fec0::1 fd00:ec2::254 ff02::1 2001::1 2001:db8::1
		64:ff9b:1::808:808 8.8.4.4 ::ffff:8.8.4.4 64:ff9b::808:404 2600::5`
	for text := range strings.FieldsSeq(refused) {
		if policy.permits(netip.MustParseAddr(text)) {
			t.Errorf("%s is permitted", text)
		}
	}
	for text := range strings.FieldsSeq("8.8.8.8 100.63.255.255 100.128.0.0 172.15.0.1 172.32.0.1 223.255.255.255 2600::1 64:ff9b::808:808") {
		if !policy.permits(netip.MustParseAddr(text)) {
			t.Errorf("%s is refused", text)
		}
	}
	if policy.permits(netip.Addr{}) {
		t.Error("the zero address is permitted")
	}
}

// anyIPv4 favours the first bytes of the special ranges, which uniform addresses would seldom hit.
var anyIPv4 = rapid.Custom(func(t *rapid.T) netip.Addr {
	first := rapid.OneOf(rapid.Byte(), rapid.SampledFrom([]byte{0, 10, 100, 127, 169, 172, 192, 224})).Draw(t, "first")
	second := rapid.OneOf(rapid.Byte(), rapid.SampledFrom([]byte{16, 64, 168, 254})).Draw(t, "second")
	return netip.AddrFrom4([4]byte{first, second, rapid.Byte().Draw(t, "third"), rapid.Byte().Draw(t, "fourth")})
})

func TestWhatTheStandardLibraryCallsNonPublicIsRefused(t *testing.T) {
	anyIPv6 := rapid.Map(rapid.SliceOfN(rapid.Byte(), 16, 16), func(b []byte) netip.Addr { return netip.AddrFrom16([16]byte(b)) })
	rapid.Check(t, func(t *rapid.T) {
		address := rapid.OneOf(anyIPv4, anyIPv6).Draw(t, "address")
		if (address.IsPrivate() || !address.IsGlobalUnicast()) && (addressPolicy{}).permits(address) {
			t.Errorf("%s is permitted", address)
		}
	})
}

func TestAWrappedAddressIsJudgedByWhatItWraps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		inner := anyIPv4.Draw(t, "inner")
		var policy addressPolicy
		if rapid.Bool().Draw(t, "the worker's own") {
			policy.own = []netip.Addr{inner}
		}
		for wrapper, offset := range map[string]int{"::ffff:0:0": 12, "64:ff9b::": 12, "2002::1": 2, "2600::5efe:0:0": 12, "2600::200:5efe:0:0": 12} {
			bytes := netip.MustParseAddr(wrapper).As16()
			copy(bytes[offset:], inner.AsSlice())
			if outer := netip.AddrFrom16(bytes); policy.permits(outer) != policy.permits(inner) {
				t.Errorf("%s and %s are judged differently", outer, inner)
			}
		}
	})
}

func TestAPrivateRangeOpensOnlyItself(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base, other := anyIPv4.Draw(t, "base"), anyIPv4.Draw(t, "other")
		listed := netip.PrefixFrom(base, rapid.IntRange(8, 32).Draw(t, "bits")).Masked()
		policy := addressPolicy{private: []netip.Prefix{listed}, own: []netip.Addr{base}}
		if !policy.permits(base) {
			t.Errorf("%s is refused though %s is listed", base, listed)
		}
		if !listed.Contains(other) && policy.permits(other) != (addressPolicy{}).permits(other) {
			t.Errorf("listing %s changed the verdict on %s", listed, other)
		}
	})
}

func TestParsePrivate(t *testing.T) {
	got, err := ParsePrivate([]string{" 10.1.2.3/16", "", "127.0.0.1", "::1"})
	want := []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16"), netip.MustParsePrefix("127.0.0.1/32"), netip.MustParsePrefix("::1/128")}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, text := range []string{"localhost", "10.0.0.0/33", "::ffff:10.0.0.0/104"} {
		if _, err := ParsePrivate([]string{text}); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestTheWorkersAddressesAreFound(t *testing.T) {
	own, err := interfaceAddresses()
	if err != nil || !slices.Contains(own, netip.MustParseAddr("127.0.0.1")) {
		t.Errorf("got %v, %v", own, err)
	}
}
