package remote

import (
	"regexp"
	"slices"
	"testing"
)

// FuzzEscapeKeys holds the keys, in pieces of any size, to ssh's rules as regular expressions.
func FuzzEscapeKeys(f *testing.F) {
	f.Add([]byte("a~.\r~~.\n~b\n~\r~.c"), uint8(0))
	leaves, doubled, held := regexp.MustCompile(`(^|[\r\n])~\.(?s:.*)`), regexp.MustCompile(`(^|[\r\n])~~`), regexp.MustCompile(`(^|[\r\n])~$`)
	f.Fuzz(func(t *testing.T, keys []byte, size uint8) {
		var escape escapeKeys
		var got []byte
		left := false
		for piece := range slices.Chunk(keys, int(size)+1) {
			if !left {
				piece, left = escape.scan(piece)
				got = append(got, piece...)
			}
		}
		want := doubled.ReplaceAll(held.ReplaceAll(leaves.ReplaceAll(keys, []byte("$1")), []byte("$1")), []byte("$1~"))
		if string(got) != string(want) || left != leaves.Match(keys) {
			t.Fatalf("got %q, %t; want %q", got, left, want)
		}
	})
}
