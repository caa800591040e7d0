package terminal

import (
	"encoding/json"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

const hostile = "é\t\x1b[2J\u009b\u202e\x7f\xff\"\\\r\n"

func TestControlsAreSpelledOut(t *testing.T) {
	if got, want := Line(hostile), `é\t\x1b[2J\u009b\u202e\x7f\xff"\\r\n`; got != want {
		t.Errorf("Line gives %q, want %q", got, want)
	}
	if got, want := Text(hostile), "é\t"+`\x1b[2J\u009b\u202e\x7f\xff"\`+"\r\n"; got != want {
		t.Errorf("Text gives %q, want %q", got, want)
	}
}

func TestACellCannotAddAColumnOrARow(t *testing.T) {
	var out strings.Builder
	if err := Table(&out, []string{"A", "B"}, [][]string{{"x\ty\nz", ""}}); err != nil || out.String() != "A        B\nx\\ty\\nz\n" {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func TestJSONKeepsItsValueAndHasNoControlCharacter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.OneOf(rapid.Rune(), rapid.RuneFrom([]rune(hostile+"\u0085\u2028")))).Draw(t, "text")
		line, err := EncodeJSON(text, "")
		var back string
		if err != nil || json.Unmarshal(line, &back) != nil || back != text || strings.ContainsFunc(strings.TrimSuffix(string(line), "\n"), isControl) {
			t.Fatalf("got %q, %v", line, err)
		}
	})
}
