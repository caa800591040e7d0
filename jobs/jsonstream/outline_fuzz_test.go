package jsonstream_test

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// FuzzOutline holds reading and writing to what encoding/json does. Each ~ is padded, to reach the end of a piece.
func FuzzOutline(f *testing.F) {
	f.Add(`{"A":"~\ud83d\ude00é\n","B":"~AAAA","M":{"~":"a","b":"~"},"L":["~",""]}`, uint16(44), uint8(3))
	f.Add(`{"A":"~\ud83d\ude00\ud800",                    "\u004c":["\\"]}`, uint16(16360), uint8(255))
	f.Fuzz(func(t *testing.T, short string, padding uint16, size uint8) {
		text := []byte(strings.Replace(short, "~", strings.Repeat("A", int(padding%17000)), 4))
		outline, err := jsonstream.ReadOutline(fuzzing.Pieces(text, size))
		must.Succeed(t, err)
		valid := json.Valid(text)
		if json.Valid(outline.Text) != valid || valid && utf8.Valid(outline.Text) != utf8.Valid(text) {
			t.Fatalf("the outline %q does not have the faults of its source", outline.Text)
		}
		var got, want struct {
			A string
			B []byte
			M map[string]string
			L []string
		}
		err = outline.Unmarshal(outline.Text, &got)
		if json.Unmarshal(text, &want) != nil {
			return
		}
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %.100q, %v; want %.100q", got, err, want)
		}
		want.L = append(want.L, string(text))
		var ours bytes.Buffer
		theirs, err := json.Marshal(want)
		if must.Succeed(t, err, jsonstream.Encode(&ours, want, true)); !bytes.Equal(ours.Bytes(), theirs) {
			t.Fatalf("wrote %.300q, want %.300q", &ours, theirs)
		}
	})
}
