package upload

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
)

// FuzzDepth holds that a body is refused just if a JSON parser would nest too deep in it, and otherwise passes unchanged.
func FuzzDepth(f *testing.F) {
	f.Add([]byte(strings.Repeat(`{"a":[`, maxDepth/2)+`"[\\",["]"]`), uint8(0))
	f.Add([]byte(strings.Repeat("[", maxDepth)+`"\"[{"`+strings.Repeat("]", maxDepth)), uint8(4))
	f.Fuzz(func(t *testing.T, body []byte, size uint8) {
		body = body[:min(len(body), maxValues-1)]
		depth, deepest := 0, 0
		tokens := json.NewDecoder(bytes.NewReader(body))
		tokens.UseNumber()
		for token, err := tokens.Token(); err == nil; token, err = tokens.Token() {
			switch token {
			case json.Delim('['), json.Delim('{'):
				depth++
			case json.Delim(']'), json.Delim('}'):
				depth--
			}
			deepest = max(deepest, depth)
		}
		got, err := io.ReadAll(&checkedReader{body: fuzzing.Pieces(body, size), limit: maxValues})
		if refused := errors.Is(err, ErrTooDeep); !refused && (deepest > maxDepth || !bytes.Equal(got, body)) || refused && deepest <= maxDepth && json.Valid(body) {
			t.Fatalf("at a depth of %d, got %q, %v", deepest, got, err)
		}
	})
}
