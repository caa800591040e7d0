package jobfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// savedForms gives plain text as other tools save it, and nothing for what is not plain text.
func savedForms(t *testing.T, text string) [][]byte {
	if !utf8.ValidString(text) || strings.ContainsAny(text, "\x00\r\x1a\ufeff") {
		return nil
	}
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	wide, err := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(windows))
	must.Succeed(t, err)
	return [][]byte{[]byte("\ufeff" + windows), wide}
}

// FuzzReader holds that how a file was saved, and how it arrives, changes neither its jobs nor their numbers.
func FuzzReader(f *testing.F) {
	for _, text := range []string{"{\"a\":1}\n\n{broken\n{}", "[\n{\"a\":1},\n{}\n]\n", "{\n\"a\":1\n}\n{\n}", "\x1f\x8b\x08", "\xff\xfe{\x00"} {
		f.Add(text, uint8(2))
	}
	f.Fuzz(func(t *testing.T, text string, size uint8) {
		read := func(source io.Reader) (entries []Entry, whole bool) {
			for reader := NewReader(source); ; {
				entry, err := reader.Next()
				if err != nil {
					return entries, errors.Is(err, io.EOF)
				}
				entries = append(entries, Entry{entry.Number, bytes.ReplaceAll(entry.Text, []byte("\r\n"), []byte("\n"))})
			}
		}
		want, whole := read(strings.NewReader(text))
		var array []map[string]json.RawMessage
		if strings.HasPrefix(text, "[{") && json.Unmarshal([]byte(text), &array) == nil && (!whole || len(want) != len(array)) {
			t.Fatalf("an array of %d gave %+v", len(array), want)
		}
		for _, form := range append(savedForms(t, text), []byte(text)) {
			got, ended := read(fuzzing.Pieces(form, size))
			if ended != whole || !slices.EqualFunc(got, want, func(a, b Entry) bool { return a.Number == b.Number && bytes.Equal(a.Text, b.Text) }) {
				t.Fatalf("%q gave %+v, want %+v", form, got, want)
			}
		}
	})
}

// FuzzTestFiles holds that a test's file means the same however it was saved, and that tests have one order.
func FuzzTestFiles(f *testing.F) {
	f.Add("1 2\n3\n", "group/2", "group/10", "group/02")
	f.Fuzz(func(t *testing.T, text, a, b, c string) {
		for _, form := range savedForms(t, text) {
			if got, err := plainText(form); err != nil || string(got) != text {
				t.Fatalf("%q gave %q, %v", form, got, err)
			}
		}
		if got, err := plainText([]byte(text)); err == nil && bytes.Contains(got, []byte("\r")) && !bytes.Contains(got, []byte{0}) {
			t.Fatalf("got %q", got)
		}
		if naturalOrder(a, b) != -naturalOrder(b, a) || (naturalOrder(a, b) == 0) != (a == b) ||
			naturalOrder(a, b) < 0 && naturalOrder(b, c) < 0 && naturalOrder(a, c) >= 0 {
			t.Fatal("the names have no order")
		}
	})
}
