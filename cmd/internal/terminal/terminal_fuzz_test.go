package terminal

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// FuzzEscape holds that nothing on which a terminal acts gets through, however a write is split, and that other text is left alone.
func FuzzEscape(f *testing.F) {
	f.Add("a\x1b]52;c;AA==\a\u009b\u202e\xff\t\r\n", uint8(14))
	f.Add("plain é \"quoted\"", uint8(7))
	acts := regexp.MustCompile(`[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x{9f}\x{61c}\x{200e}\x{200f}\x{2028}-\x{202e}\x{2066}-\x{2069}]`)
	f.Fuzz(func(t *testing.T, text string, cut uint8) {
		var guarded, table strings.Builder
		at := min(int(cut), len(text))
		_, first := guard{&guarded}.Write([]byte(text[:at]))
		_, second := guard{&guarded}.Write([]byte(text[at:]))
		encoded, err := EncodeJSON(text, "")
		var decoded string
		must.Succeed(t, first, second, err, json.Unmarshal(encoded, &decoded), Table(&table, []string{"a", "b"}, [][]string{{text, text}}))
		for _, shown := range []string{Line(text), guarded.String(), string(encoded), table.String()} {
			if !utf8.ValidString(shown) || acts.MatchString(shown) {
				t.Fatalf("%q is shown", shown)
			}
		}
		if strings.ContainsAny(Line(text), "\t\r\n") || strings.Count(table.String(), "\n") != 2 {
			t.Fatalf("%q or %q breaks its line", Line(text), &table)
		}
		if utf8.ValidString(text) && (decoded != text || !acts.MatchString(text) && Text(text) != text) {
			t.Fatalf("it became %q, and in JSON %q", Text(text), decoded)
		}
	})
}
