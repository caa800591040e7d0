package jobs_test

import (
	"encoding/json"
	"errors"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

// FuzzDecodeJobAndSandbox holds that what is accepted means what it does to encoding/json, and the same in UTF-16.
func FuzzDecodeJobAndSandbox(f *testing.F) {
	f.Add(`{"language":"python","code":"print(1)","tests":[{"stdin":"1","expect":"\ud83d\ude00"}],"artifacts":["out/{a,b}*"],"labels":{"a":"b"}}`)
	f.Add(`{"language":"bash","command":["a","b"],"limits":{"timeout_s":1.5,"memory_mb":64},"network":{"allow":["example.com"]},"remove":["a/b"]}`)
	f.Add(`{"template":"a:2","ttl_s":60,"on_ttl":"pause","user":"root","files":[{"path":"a/b","content":"c"},{"path":"d","base64":"AA=="}],"env":{"A":"b"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		job, sandbox := decodeBothWays(t, text, jobs.Decode), decodeBothWays(t, text, jobs.DecodeSandbox)
		for _, file := range append(job.Files, sandbox.Files...) {
			if !filepath.IsLocal(file.Path) {
				t.Fatalf("the path %q was accepted", file.Path)
			}
		}
	})
}

// decodeBothWays gives the zero value for what is refused.
func decodeBothWays[T any](t *testing.T, text string, decode func([]byte) (T, error)) (none T) {
	got, err := decode([]byte(text))
	if _, invalid := errors.AsType[*jobs.InvalidError](err); err != nil && (!invalid || strings.ContainsAny(err.Error(), "\x00\n\x1b")) {
		t.Fatalf("unfit error %q", err)
	}
	if !utf8.ValidString(text) || strings.Contains(text, "\x00") || strings.HasPrefix(text, "\ufeff") {
		return none
	}
	wide, wideErr := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(text))
	must.Succeed(t, wideErr)
	if again, wideErr := decode(wide); (err == nil) != (wideErr == nil) || err == nil && !reflect.DeepEqual(got, again) {
		t.Fatalf("got %+v, %v, but in UTF-16 %+v, %v", got, err, again, wideErr)
	}
	if err != nil {
		return none
	}
	// To encoding/json a null in a map is an empty value, and to us an absent one.
	if !strings.Contains(text, "null") {
		var want T
		err := json.Unmarshal([]byte(text), &want)
		ours, _ := json.Marshal(got)
		// We also take a whole number that is written as 1.0.
		if theirs, _ := json.Marshal(want); !json.Valid([]byte(text)) || err == nil && string(ours) != string(theirs) {
			t.Fatalf("got %s, and encoding/json %s, %v", ours, theirs, err)
		}
	}
	return got
}
