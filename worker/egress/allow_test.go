package egress

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestCheckEntryNamesTheFault(t *testing.T) {
	for entry, want := range map[string]string{
		"":                              "not a host name",
		"*":                             `"*.example.org"`,
		"*:443":                         `"*.example.org"`,
		"*.":                            "not a host name",
		"*example.org":                  "a * can only stand before a domain",
		"a.*.org":                       "a * can only stand before a domain",
		"*.192.0.2.1":                   "cannot follow a *",
		"https://example.com/simple":    `write only the host, as in "example.com"`,
		"https://example.com:443":       `write only the host, as in "example.com"`,
		"http://example.com:8080/a?b":   `write only the host, as in "example.com:8080"`,
		"files.example.com/packages":    `write only the host, as in "files.example.com"`,
		"10.0.0.0/8":                    "range of addresses",
		"example.com:0":                 "1 to 65535",
		"example.com:65536":             "1 to 65535",
		"example.com:":                  "1 to 65535",
		"example.com:+80":               "1 to 65535",
		"example..com":                  "not a host name",
		"example.com..":                 "not a host name",
		".example.com":                  "not a host name",
		"a.com,b.com":                   "not a host name",
		"a b.com":                       "not a host name",
		"user@example.com":              "not a host name",
		"example.com\x00.example.org":   "not a host name",
		"example.com\r\n":               "not a host name",
		"\xff.example.com":              "not a host name",
		"[example.com]:80":              "only an IPv6 address",
		"[fe80::1%eth0]:80":             "zone",
		"2130706433":                    "four decimal numbers",
		"0x7f.0x1":                      "four decimal numbers",
		"0177.0.0.1":                    "four decimal numbers",
		strings.Repeat("a", 64) + ".io": "not a host name",
		strings.Repeat("a.", 127) + "a": "longer than 253",
		strings.Repeat("a", 1<<20):      "longer than",
	} {
		err := CheckEntry(entry)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), fmt.Sprintf("%.100q", entry)) {
			t.Errorf("CheckEntry(%.100q) = %v, want the entry and %q", entry, err, want)
		}
	}
}

func TestCheckEntryHidesAPassword(t *testing.T) {
	if err := CheckEntry("https://me:hunter2@example.com/"); err == nil || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got %v", err)
	}
}

func TestListMatching(t *testing.T) {
	for _, c := range []struct {
		entry, request string
		want           bool
	}{
		{"example.com", "example.com:80", true},
		{"example.com", "example.com:443", true},
		{"example.com", "example.com:22", false},
		{"example.com:8443", "example.com:8443", true},
		{"example.com:8443", "example.com:443", false},
		{"example.com", "www.example.com:443", false},
		{"*.example.org", "a.b.example.org:443", true},
		{"*.example.org", "example.org:443", false},
		{"*.example.org", "badexample.org:443", false},
		{"*.example.org", "a.example.org.evil.test:443", false},
		{"EXAMPLE.com.", "example.COM:443", true},
		{"bücher.example", "xn--bcher-kva.example.:443", true},
		{"*.xn--bcher-kva.example", "shop.BÜCHER.example:443", true},
		{"straße.example", "strasse.example:443", false},
		{"r3---sn_a.example.com", "r3---sn_a.example.com:443", true},
		{"192.0.2.1", "192.0.2.1:80", true},
		{"192.0.2.1", "[::ffff:192.0.2.1]:80", true},
		{"localhost", "127.0.0.1:80", false},
		{"2001:DB8::0:1", "[2001:db8::1]:443", true},
		{"[2001:db8::1]", "[2001:db8::1]:80", true},
		{"[2001:db8::1]:8443", "[2001:db8::1]:8443", true},
	} {
		to, err := parseTarget(c.request, 0)
		if err != nil || CheckEntry(c.entry) != nil {
			t.Errorf("%q, %q: %v, %v", c.entry, c.request, CheckEntry(c.entry), err)
		}
		if got := parseList([]string{c.entry}).allows(to); got != c.want {
			t.Errorf("%q allows %q = %v", c.entry, c.request, got)
		}
	}
}

func TestCovers(t *testing.T) {
	operator := []string{"example.com", "*.example.org", "example.net:8443", "secure.example:443", "*", "both.example:80", "both.example:443"}
	for entry, want := range map[string]bool{
		"Example.COM.": true, "example.com:443": true, "example.com:22": false, "*.example.com": false,
		"a.example.org": true, "*.example.org": true, "*.a.example.org": true, "example.org": false, "*.org": false,
		"example.net:8443": true, "example.net": false, "secure.example:443": true, "secure.example": false, "both.example": true,
		"other.example": false, "*": false,
	} {
		if got := Covers(operator, entry); got != want {
			t.Errorf("Covers(%q) = %v", entry, got)
		}
		if Covers(nil, entry) {
			t.Errorf("an empty list covers %q", entry)
		}
	}
}

// Few, short labels make names that often end alike.
var (
	anyLabels = rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "ab", "a-b", "ü"}), 1, 4)
	anyName   = rapid.Map(anyLabels, func(labels []string) string { return strings.Join(labels, ".") })
)

func respell(t *rapid.T, name string) string {
	if rapid.Bool().Draw(t, "punycode") {
		name = strings.ReplaceAll(name, "ü", "xn--tda")
	}
	if rapid.Bool().Draw(t, "upper case") {
		name = strings.ToUpper(name)
	}
	return name + rapid.SampledFrom([]string{"", "."}).Draw(t, "end")
}

func mustAllow(t *rapid.T, entry, request string) bool {
	to, err := parseTarget(request, httpsPort)
	if err != nil {
		t.Fatal(err)
	}
	return parseList([]string{entry}).allows(to)
}

func TestMatchingGoesByWholeLabelsInAnySpelling(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		listed, asked := anyLabels.Draw(t, "listed"), anyLabels.Draw(t, "asked")
		endsAlike := len(asked) >= len(listed)
		for i := 1; endsAlike && i <= len(listed); i++ {
			endsAlike = listed[len(listed)-i] == asked[len(asked)-i]
		}
		entry, request := respell(t, strings.Join(listed, ".")), respell(t, strings.Join(asked, "."))
		if got := mustAllow(t, entry, request); got != (endsAlike && len(asked) == len(listed)) {
			t.Errorf("%q allows %q = %v", entry, request, got)
		}
		if got := mustAllow(t, "*."+entry, request); got != (endsAlike && len(asked) > len(listed)) {
			t.Errorf("*.%q allows %q = %v", entry, request, got)
		}
	})
}

func TestACoveredEntryReachesNothingBeyondTheOperators(t *testing.T) {
	prefix, port := rapid.SampledFrom([]string{"", "*."}), rapid.SampledFrom([]string{"", ":80", ":443"})
	rapid.Check(t, func(t *rapid.T) {
		domain, below := anyName.Draw(t, "domain"), rapid.SampledFrom([]string{"", "a.", "a"})
		operator := prefix.Draw(t, "operator") + domain + port.Draw(t, "operator's port")
		name := below.Draw(t, "job's name") + domain
		job, request := prefix.Draw(t, "job")+name+port.Draw(t, "job's port"), below.Draw(t, "request")+name+port.Draw(t, "port")
		if Covers([]string{operator}, job) && mustAllow(t, job, request) && !mustAllow(t, operator, request) {
			t.Errorf("%q covers %q, but not %q", operator, job, request)
		}
	})
}

func TestANormalHostIsStableAndSafeInAHeader(t *testing.T) {
	letters := rapid.RuneFrom([]rune("aZ01x-_.:[]%/@ \r\nüß。１"))
	rapid.Check(t, func(t *rapid.T) {
		host, err := normalizeHost(rapid.StringOfN(letters, 0, 8, -1).Draw(t, "text"))
		if err != nil {
			return
		}
		again, err := normalizeHost(host)
		if err != nil || again != host || strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.:") != "" {
			t.Errorf("%q became %q, %v", host, again, err)
		}
	})
}
