package conformance_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// object is decoded JSON.
type object = map[string]any

type testCase struct {
	Name string
	Job  object
	// Before lists jobs to run first, which must succeed.
	Before []object
	// IdleBeforeS is how long a warm sandbox waits for the job.
	IdleBeforeS float64 `json:"idle_before_s"`
	// Repeat names string fields of the job, and how many times to repeat each.
	Repeat map[string]int
	Expect object
}

func testdata(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join("testdata", name))
	must.Succeed(t, err)
	return string(content)
}

// convert copies by way of JSON, so that numbers compare alike wherever they came from.
func convert[T any](t *testing.T, from any) (to T) {
	t.Helper()
	data, err := json.Marshal(from)
	must.Succeed(t, err)
	must.Succeed(t, json.Unmarshal(data, &to))
	return to
}

func loadCases(t *testing.T, name string) []testCase {
	t.Helper()
	var raw []any
	if text := testdata(t, name); strings.HasSuffix(name, ".jsonl") {
		must.Succeed(t, json.Unmarshal([]byte("["+strings.ReplaceAll(strings.TrimSpace(text), "\n", ",")+"]"), &raw))
	} else {
		must.Succeed(t, yaml.Unmarshal([]byte(text), &raw))
	}
	cases := convert[[]testCase](t, raw)
	for _, c := range cases {
		for field, times := range c.Repeat {
			holder := c.Job
			if inFile, found := strings.CutPrefix(field, "files.0."); found {
				holder, field = as[object](as[[]any](c.Job["files"])[0]), inFile
			}
			holder[field] = strings.Repeat(as[string](holder[field]), times)
		}
	}
	return cases
}

// as gives the zero value for another type, which then fails its comparison.
func as[T any](value any) T {
	typed, _ := value.(T)
	return typed
}

// mismatches lists how a result differs from what is expected of it.
func mismatches(result, expect object) (found []string) {
	for key, want := range expect {
		if key == "steps" {
			found = append(found, stepMismatches(as[[]any](result[key]), as[[]any](want))...)
		} else if got, ok := compare(result, key, want); !ok {
			found = append(found, fmt.Sprintf("%s: got %.1500q, want %.1500q", key, fmt.Sprint(got), fmt.Sprint(want)))
		}
	}
	return found
}

func stepMismatches(steps, expects []any) (found []string) {
	if len(steps) != len(expects) {
		return []string{fmt.Sprintf("got %d steps, want %d", len(steps), len(expects))}
	}
	for i, step := range steps {
		for _, mismatch := range mismatches(as[object](step), as[object](expects[i])) {
			found = append(found, fmt.Sprintf("step %d: %s", i, mismatch))
		}
	}
	return found
}

func compare(result object, key string, want any) (got any, ok bool) {
	got, present := result[key]
	if key == "artifacts" {
		texts := object{}
		for _, artifact := range as[[]any](got) {
			text, _ := base64.StdEncoding.DecodeString(as[string](as[object](artifact)["base64"]))
			texts[as[string](as[object](artifact)["path"])] = string(text)
		}
		got = texts
	}
	cut := strings.LastIndex(key, "_")
	if present || cut < 0 {
		return got, present && reflect.DeepEqual(got, want)
	}
	got, present = result[key[:cut]]
	switch key[cut:] {
	case "_has":
		ok = strings.Contains(as[string](got), as[string](want))
	case "_in":
		ok = slices.Contains(as[[]any](want), got)
	case "_bytes":
		got = float64(len(as[string](got)))
		ok = got == want
	case "_below":
		ok = as[float64](got) < as[float64](want)
	case "_above":
		ok = as[float64](got) > as[float64](want)
	}
	return got, present && ok
}

func TestEachKindOfExpectationCanFail(t *testing.T) {
	result := object{
		"stdout": "abc", "run_ms": 5.0, "signal": nil, "steps": []any{object{"kind": "run"}},
		"artifacts": []any{object{"path": "a", "base64": "MQ=="}},
	}
	right := object{
		"stdout": "abc", "stdout_has": "b", "stdout_in": []any{"a", "abc"}, "stdout_bytes": 3.0, "run_ms_below": 6.0, "run_ms_above": 4.0, "signal": nil,
		"steps": []any{object{"kind": "run"}}, "artifacts": object{"a": "1"},
	}
	wrong := object{
		"stdout": "ab", "stdout_has": "d", "stdout_in": []any{"a"}, "stdout_bytes": 2.0, "run_ms_below": 5.0, "run_ms_above": 5.0, "signal": "SIGKILL",
		"steps": []any{object{"kind": "build"}}, "artifacts": object{}, "absent": nil, "absent_below": 1.0, "stdout_unknown": "abc",
	}
	if found := mismatches(result, right); len(found) > 0 {
		t.Errorf("right expectations failed: %q", found)
	}
	if found := mismatches(result, wrong); len(found) != len(wrong) {
		t.Errorf("only %d of %d wrong expectations failed: %q", len(found), len(wrong), found)
	}
}
