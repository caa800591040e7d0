package jobs_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestASandboxIsReadStrictly(t *testing.T) {
	for text, want := range map[string]string{
		`{"language": "python"}`:                            "",
		"\ufeff{\"from\": \"a\", \"writable_root\": false}": "",
		``:                                    "the sandbox is empty",
		`{"language": "python"`:               "the sandbox is not valid JSON",
		`{}`:                                  "language: is required",
		`{"language": "python", "code": "1"}`: "code",
		`{"language": "python", "on_ttl": "kill"}`:   "on_ttl: must be",
		`{"language": "python", "ttl_s": 604801}`:    "ttl_s: must be from",
		`{"image": "a", "template": "b"}`:            "image: cannot be used with template",
		`{"image": "a", "limits": {"timeout_s": 5}}`: "limits: takes only",
	} {
		_, err := jobs.DecodeSandbox([]byte(text))
		if _, invalid := errors.AsType[*jobs.InvalidError](err); want == "" && err != nil || want != "" && (!invalid || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
	if sandbox, _ := jobs.DecodeSandbox([]byte(`{"from": "a", "writable_root": false}`)); sandbox.WritableRoot == nil || *sandbox.WritableRoot {
		t.Errorf("writable_root: false was read as %v", sandbox.WritableRoot)
	}
}

func TestAJobInASandboxIsRefusedWhatItCouldNotBeGiven(t *testing.T) {
	for fields, want := range map[string]string{
		`"limits": {"timeout_s": 5}, "build_limits": {"memory_mb": 4096}`: "",
		`"context": "main"`:                                   "",
		`"limits": {"memory_mb": 64}`:                         "limits",
		`"limits": {"cpu_s": 1}`:                              "limits.cpu_s",
		`"network": {"allow": []}`:                            "network",
		`"runtime": "docker"`:                                 "runtime",
		`"max_attempts": 2`:                                   "max_attempts",
		`"tests": [{"stdin": "1"}]`:                           "tests",
		`"context": "a b"`:                                    "context",
		`"context": "a", "command": "ls"`:                     "command",
		`"steps": [{"command": "ls", "limits": {"pids": 9}}]`: "steps[0].limits",
	} {
		_, err := jobs.Decode([]byte(`{"sandbox": "box", "code": "1", ` + fields + `}`))
		if invalid, _ := errors.AsType[*jobs.InvalidError](err); want == "" && err != nil || want != "" && (invalid == nil || invalid.Field != want) {
			t.Errorf("%s: got %v, want a fault in %q", fields, err, want)
		}
	}
	if err := (jobs.Job{Language: "python", Code: "1", Context: "main"}).Validate(); err == nil {
		t.Error("a context was taken without a sandbox")
	}
}
