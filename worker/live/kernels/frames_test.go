package kernels

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
)

func split(stream string, chunkBytes int) (output string, messages []string) {
	var kept bytes.Buffer
	s := splitter{
		marker:  []byte("\x1eTOKEN"),
		output:  func(data []byte) { kept.Write(data) },
		message: func(kind byte, body []byte) { messages = append(messages, fmt.Sprintf("%c%s", kind, body)) },
	}
	for chunk := range slices.Chunk([]byte(stream), chunkBytes) {
		s.write(chunk)
	}
	s.flush()
	return kept.String(), messages
}

func TestFramesAreFoundHoweverTheStreamIsCut(t *testing.T) {
	const stream = "a\x1eTOK\x1eTOKENDbroken off\x1f\x1eTOKENDone\x1fb\n\x1eTOKEN+two\n\x1eTOKEN\nc\x1eTOKENE\n\x1eTO"
	for size := 1; size <= len(stream); size++ {
		if output, messages := split(stream, size); output != "a\x1eTOKb\nc\x1eTO" || !slices.Equal(messages, []string{"Donetwo", "E"}) {
			t.Fatalf("in chunks of %d, got %q and %q", size, output, messages)
		}
	}
}

func TestFramesAndMessagesAreBounded(t *testing.T) {
	endless := "\x1eTOKEND" + strings.Repeat("x", 2*maxFrameBytes) + "\n"
	if output, messages := split(endless, 4096); output != endless || len(messages) != 0 {
		t.Errorf("a frame without end gave %d bytes and %d messages", len(output), len(messages))
	}
	long := "\x1eTOKEND\x1f" + strings.Repeat("\x1eTOKEN+"+strings.Repeat("x", 1<<15)+"\x1f", maxMessageBytes>>15) + "\x1eTOKEN+x\n"
	if _, messages := split(long, 1<<16); !slices.Equal(messages, []string{"D"}) {
		t.Errorf("a message that is too long gave %.20q", messages)
	}
}

func TestDisplaysAreChecked(t *testing.T) {
	for message, want := range map[string]jobs.Display{
		`{"text/plain": "a\u0000` + "\xff" + `", "text/html\r\nX: y": "", "<b>": ""}`: {"text/plain": "a\uFFFD\uFFFD"},
		`{"image/png": "YWJj\n", "image/jpeg": "\"><", "image/svg+xml": "<svg/>"}`:    {"image/png": "YWJj", "image/svg+xml": "<svg/>"},
		`{"text/plain": 1}`: nil, `[]`: nil, ``: nil,
	} {
		if got, _ := parseDisplay([]byte(message)); !maps.Equal(got, want) {
			t.Errorf("%q gave %q, want %q", message, got, want)
		}
	}
	if got := shorten("\x1b[31m"+strings.Repeat("é", 100)+"end", 20); len(got) > 20 || !utf8.ValidString(got) || !strings.HasPrefix(got, "é") || !strings.HasSuffix(got, "end") {
		t.Errorf("shortened to %q", got)
	}
}

func TestCaptureKeepsBothEnds(t *testing.T) {
	const text = "0123456789abcdefghijklmnopqrstuvwxyz"
	for length := range len(text) {
		c, want := capture{limit: 7}, text[:length]
		for chunk := range slices.Chunk([]byte(want), 2) {
			c.write(chunk)
		}
		if length > 7 {
			want = want[:4] + want[length-3:]
		}
		if got := c.captured(); string(got.Data) != want || got.Dropped != int64(length-len(want)) {
			t.Errorf("of %d bytes, kept %q and dropped %d", length, got.Data, got.Dropped)
		}
	}
}
