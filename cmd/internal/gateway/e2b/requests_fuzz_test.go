package e2b

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func blamesCaller(t *testing.T, err error) {
	t.Helper()
	if refusal, ok := errors.AsType[*apiError](err); !ok || refusal.Code != http.StatusBadRequest {
		t.Fatalf("%q does not blame the caller", err)
	}
}

// FuzzEnvelope holds that just one plain message of JSON is accepted.
func FuzzEnvelope(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x00\x07{\"a\":1}"), uint8(1))
	f.Add([]byte("\x01\x00\x00\x00\x02{}"), uint8(9))
	f.Fuzz(func(t *testing.T, body []byte, size uint8) {
		message := body[min(len(body), envelopeBytes):]
		right := json.Valid(message) && bytes.HasPrefix(body, binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))))
		var got json.RawMessage
		err := readEnvelope(fuzzing.Pieces(body, size), &got)
		if (err == nil) != right || right && !bytes.Equal(got, bytes.TrimSpace(message)) {
			t.Fatalf("got %q, %v", got, err)
		}
		if !right {
			blamesCaller(t, err)
		}
	})
}

// FuzzUpload holds that an upload's files and hard links stay in its own folder.
func FuzzUpload(f *testing.F) {
	for _, script := range fuzzing.Scripts {
		f.Add(script, uint16(0))
	}
	f.Add(fuzzing.Scripts[0], uint16(4000))
	f.Fuzz(func(t *testing.T, script string, cut uint16) {
		var joined bytes.Buffer
		archive, j := fuzzing.Archive(script), joiner{out: tar.NewWriter(&joined)}
		if err := j.add("own", bytes.NewReader(archive[:max(0, len(archive)-int(cut))])); err != nil {
			blamesCaller(t, err)
			return
		}
		must.Succeed(t, j.out.Close())
		headers, _ := fuzzing.Entries(t, joined.Bytes())
		inside := func(name string) bool { return strings.HasPrefix(path.Clean(name)+"/", "own/") }
		for _, header := range headers {
			if !inside(header.Name) || header.Typeflag == tar.TypeLink && !inside(header.Linkname) {
				t.Fatalf("got %+v", header)
			}
		}
	})
}

// FuzzBuildSteps holds that no argument can add an instruction to the Dockerfile, or swallow the next.
func FuzzBuildSteps(f *testing.F) {
	for _, kind := range []string{"RUN", "COPY", "ENV", "USER", "WORKDIR"} {
		f.Add("python:3", kind, "a", "b", "")
		f.Add("python:3", kind, "a", "~/\\\"$b <<c", "root")
	}
	f.Fuzz(func(t *testing.T, from, kind, first, second, third string) {
		step := buildStep{Type: kind, Args: []string{first, second, third, "644"}, FilesHash: "0123456789abcdef"}
		if third == "" {
			step.Args = step.Args[:2]
		}
		var d dockerfile
		text, steps, err := d.write(from, []buildStep{step, {Type: "RUN", Args: []string{"true"}}})
		if err != nil {
			blamesCaller(t, err)
			return
		}
		if len(text) > 60<<10 {
			return // A template's own limit on a line refuses it.
		}
		parsed, err := parser.Parse(strings.NewReader(text))
		if err != nil || len(parsed.AST.Children) != len(steps) || strings.Count(text, "\n") != len(steps) {
			t.Fatalf("%q is not %d instructions: %v", text, len(steps), err)
		}
	})
}
