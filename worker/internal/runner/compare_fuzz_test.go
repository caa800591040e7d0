package runner

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

// FuzzDifference holds each mode to a plain model of it, and a tolerance to loosening only numbers.
func FuzzDifference(f *testing.F) {
	f.Add("1 2.0\r\nab \n\n", "1 2.0\nab")
	f.Add("1.001  a\n\nb", "1e0 a\nb\xff")
	f.Fuzz(func(t *testing.T, got, want string) {
		tokens := func(text string) []string {
			return strings.FieldsFunc(text, func(c rune) bool { return strings.ContainsRune(whiteSpace, c) })
		}
		lines := func(text string) (trimmed []string) {
			for line := range strings.SplitSeq(strings.TrimRight(text, whiteSpace), "\n") {
				trimmed = append(trimmed, strings.TrimRight(line, whiteSpace))
			}
			return trimmed
		}
		for check, same := range map[jobs.Check]bool{
			{Mode: jobs.CheckExact}:  got == want,
			{Mode: jobs.CheckTokens}: slices.Equal(tokens(got), tokens(want)),
			{}:                       slices.Equal(lines(got), lines(want)),
		} {
			if found := difference(check, []byte(got), []byte(want)); (found == "") != same {
				t.Fatalf("%+v found %q", check, found)
			}
			check.Tolerance = 0.01
			alike := slices.EqualFunc(tokens(got), tokens(want), func(a, b string) bool { return a == b || strings.Trim(a+b, "0123456789+-.eE") == "" })
			if found := difference(check, []byte(got), []byte(want)); same && found != "" || !alike && found == "" {
				t.Fatalf("%+v found %q", check, found)
			}
		}
	})
}
