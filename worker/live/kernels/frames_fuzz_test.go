package kernels

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

// FuzzFrames holds that how a stream arrives changes nothing, and that output without frames passes whole.
func FuzzFrames(f *testing.F) {
	f.Add([]byte("a\x1etB{}\nb\x1e\x1etD{\"a\x1fc\x1et+\":1}\n\x1et\n\x1etE"), uint8(0))
	f.Add([]byte("plain \x1e\x1e"), uint8(3))
	f.Fuzz(func(t *testing.T, stream []byte, size uint8) {
		const marker = frameStart + "t"
		stream = stream[:min(len(stream), maxFrameBytes)]
		read := func(size int) string {
			var seen strings.Builder
			s := splitter{
				marker: []byte(marker), output: func(data []byte) { seen.Write(data) },
				message: func(kind byte, body []byte) { fmt.Fprintf(&seen, "<%q %q>", kind, body) },
			}
			for piece := range slices.Chunk(stream, size) {
				s.write(piece)
			}
			s.flush()
			return seen.String()
		}
		whole, pieces := read(maxFrameBytes), read(int(size)+1)
		if whole != pieces || !strings.Contains(string(stream), marker) && whole != string(stream) {
			t.Fatalf("whole it gives %q, and in pieces %q", whole, pieces)
		}
	})
}

// FuzzDisplay holds that all which is kept is what its type says, is counted, and can be stored.
func FuzzDisplay(f *testing.F) {
	f.Add(`{"text/plain":"a\u0000","image/png":"AA==\n","image/gif":"!","<b>":"c"}`, uint8(9))
	f.Add("\x1b[1;31mé\xff\x00 and some more", uint8(3))
	f.Fuzz(func(t *testing.T, message string, limit uint8) {
		storable := func(text string) bool { return utf8.ValidString(text) && !strings.Contains(text, "\x00") }
		display, size := parseDisplay([]byte(message))
		for mediaType, content := range display {
			_, notBase64 := base64.StdEncoding.Strict().DecodeString(content)
			if size -= len(mediaType) + len(content); size < 0 || len(display) > maxTypes || !isMediaType(mediaType) ||
				!storable(content) || isBinary(mediaType) && notBase64 != nil {
				t.Fatalf("got %q", display)
			}
		}
		if most := int(limit) + 8; len(shorten(message, most)) > most || !storable(shorten(message, most)) {
			t.Fatalf("shortened to %d, it is %q", most, shorten(message, most))
		}
	})
}
