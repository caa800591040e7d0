package access

import (
	"net/http"
	"strings"
	"testing"
)

// FuzzSecret holds that a header stands for a secret only if it spells that out, in one of its two forms.
func FuzzSecret(f *testing.F) {
	secret := "sandpit_" + strings.Repeat("a", 10) + "_" + strings.Repeat("b", 26)
	f.Add("Bearer " + secret)
	f.Add("bearer  " + E2BKey(secret))
	f.Add("Basic " + secret)
	f.Fuzz(func(t *testing.T, header string) {
		got := plain(Bearer(&http.Request{Header: http.Header{"Authorization": {header}}}))
		if !secretForm.MatchString(got) {
			return
		}
		words := strings.Fields(header)
		if len(words) != 2 || !strings.EqualFold(words[0], "bearer") || words[1] != got && strings.ToLower(words[1]) != E2BKey(got) || plain(E2BKey(got)) != got {
			t.Fatalf("it stands for %q", got)
		}
	})
}
