package jobs_test

import (
	"math"
	"path"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestInvalidJobsAreRefused(t *testing.T) {
	long := func(n int) string { return strings.Repeat("x", n) }
	for _, c := range []struct{ text, field, problem string }{
		{`{"code":"1"}`, "language", "is required"},
		{`{"language":"python","code":""}`, "code", "missing or empty"},
		{with(`"id":"a.b"`), "id", "1 to 128 of"},
		{with(`"id":"` + long(129) + `"`), "id", "1 to 128 of"},
		{with(`"queue":"a*"`), "queue", "1 to 64 of"},
		{with(`"from":"other/a"`), "from", "1 to 128 of"},
		{with(`"id":"a","from":"a"`), "from", "itself"},
		{with(`"remove":["a"]`), "remove", "needs from"},
		{with(`"from":"a","remove":["./"]`), "remove[0]", "the workspace itself"},
		{with(`"command":"a","steps":[{"command":"b"}]`), "steps", "with command"},
		{with(`"kind":"run","steps":[{"command":"b"}]`), "kind", "with steps"},
		{with(`"kind":"compile"`), "kind", `"build" or "run"`},
		{with(`"command":"a","build_only":true`), "build_only", "with command"},
		{with(`"command":[]`), "command", "name of a program"},
		{with(`"command":["a","\u0000"]`), "command[1]", "NUL"},
		{with(`"command":"` + long(128<<10) + `"`), "command", "the limit is 130048"},
		{with(`"steps":[{"name":"a"}]`), "steps[0].command", "is required"},
		{with(`"steps":[` + strings.Repeat(`{"command":"a"},`, 64) + `{"command":"a"}]`), "steps", "the limit is 64"},
		{with(`"stdin":"a","stdin_base64":"AA=="`), "stdin_base64", "with stdin"},
		{with(`"stdin":"a","steps":[{"command":"a","stdin":"b"}]`), "stdin", "of its own"},
		{with(`"files":[{"content":"a"}]`), "files[0].path", "is empty"},
		{with(`"files":[{"path":"/workspace/a"}]`), "files[0].path", "is absolute"},
		{with(`"files":[{"path":"a/../../b"}]`), "files[0].path", "climb out"},
		{with(`"files":[{"path":"..\\b"}]`), "files[0].path", "backslash"},
		{with(`"files":[{"path":"a\u0000"}]`), "files[0].path", "NUL"},
		{with(`"files":[{"path":"a/"}]`), "files[0].path", "names a folder"},
		{with(`"files":[{"path":"` + long(256) + `"}]`), "files[0].path", "255 bytes"},
		{with(`"files":[{"path":"a"},{"path":"./a"}]`), "files[1].path", "also the path of files[0]"},
		{with(`"files":[{"path":"a/b"},{"path":"a.c"},{"path":"a"}]`), "files[0].path", "below files[2]"},
		{with(`"files":[{"path":"a","content":"a","base64":"AA=="}]`), "files[0]", "both"},
		{with(`"artifacts":["/etc/*"]`), "artifacts[0]", "is absolute"},
		{with(`"artifacts":["../*"]`), "artifacts[0]", "climb out"},
		{with(`"artifacts":["[a"]`), "artifacts[0]", "not a valid glob"},
		{with(`"artifacts":["` + strings.Repeat("{,}", 40) + `"]`), "artifacts[0]", "256 alternatives"},
		{with(`"artifacts":["` + strings.Repeat("{[}],}", 9) + `"]`), "artifacts[0]", "256 alternatives"},
		{with(`"artifacts":["` + strings.Repeat("{a,b}", 8) + `","{` + strings.Repeat("a,", 256) + `}"]`), "artifacts[1]", "256 alternatives"},
		{`{"steps":[` + strings.Repeat(`{"command":[`+strings.Repeat(`"",`, 9000)+`""]},`, 28), "", "250000 JSON values"},
		{with(`"env":{"":"a"}`), `env.""`, "not empty"},
		{with(`"env":{"A":"` + long(1e5) + `","B":"` + long(1e5) + `","C":"` + long(1e5) + `"}`), "env", "the limit is 262144"},
		{with(`"labels":{"a":"` + long(1025) + `"}`), "labels.a", "the limit is 1024"},
		{with(`"reuse":"\u0000"`), "reuse", "NUL"},
		{with(`"network":{"allow":[""]}`), "network.allow[0]", "is empty"},
		{with(`"limits":{"memory_mb":1}`), "limits.memory_mb", "from 8 to"},
		{with(`"limits":{"cpus":0.001}`), "limits.cpus", "from 0.01 to"},
		{with(`"steps":[{"command":"a","limits":{"output_bytes":16777217}}]`), "steps[0].limits.output_bytes", "to 16777216"},
		{with(`"tests":[]`), "tests", "is empty"},
		{with(`"tests":[` + strings.Repeat(`{},`, 2000) + `{}]`), "tests", "the limit is 2000"},
		{with(`"tests":[{}],"stdin":"a"`), "tests", "give each test its own"},
		{with(`"tests":[{}],"build_only":true`), "tests", "with build_only"},
		{with(`"tests":[{"output":"1"}]`), "tests[0].output", `"expect"`},
		{with(`"tests":[{"expect":1}]`), "tests[0].expect", "must be a string"},
		{with(`"tests":[{"expect":"","expect_base64":""}]`), "tests[0].expect_base64", "with expect"},
		{with(`"tests":[{"stdin":"a","stdin_base64":"AA=="}]`), "tests[0].stdin_base64", "with stdin"},
		{with(`"tests":[{},{"args":["\u0000"]}]`), "tests[1].args[0]", "NUL"},
		{with(`"tests":[{"name":"` + long(129) + `"}]`), "tests[0].name", "the limit is 128"},
		{with(`"tests":[{"limits":{"memory_mb":1}}]`), "tests[0].limits.memory_mb", "from 8 to"},
		{with(`"tests":[{}],"check":{"mode":"words","tolerance":0}`), "check.mode", `"tokens"`},
		{with(`"tests":[{}],"check":{"mode":"exact","tolerance":0.1}`), "check.tolerance", `"exact"`},
		{with(`"tests":[{}],"check":{"tolerance":6}`), "check.tolerance", "from 0 to 1"},
		{with(`"check":{"mode":"lines"}`), "check", "needs tests"},
		{with(`"stop_on_failure":true`), "stop_on_failure", "needs tests"},
		{with(`"max_attempts":101`), "max_attempts", "from 1 to 100"},
		{with(`"start_within_s":1e12`), "start_within_s", "to 31536000"},
	} {
		t.Run(c.field+" "+c.problem, func(t *testing.T) {
			_, err := jobs.Decode([]byte(c.text))
			wantInvalid(t, err, c.field, c.problem)
		})
	}
}

func TestValidateRefusesWhatJSONCannotCarry(t *testing.T) {
	for field, job := range map[string]jobs.Job{
		"limits.cpus":      {Limits: jobs.Limits{CPUs: math.NaN()}},
		"limits.cpu_s":     {Limits: jobs.Limits{CPUS: 0.0001}},
		"limits.timeout_s": {Limits: jobs.Limits{TimeoutS: -1}},
		"stdin":            {Stdin: "\xff"},
		"files[0].content": {Files: []jobs.File{{Path: "a", Content: "\xff"}}},
		"command":          {Command: jobs.Command{Argv: []string{"a"}, Shell: "a"}},
	} {
		job.Language, job.Code = "python", "1"
		wantInvalid(t, job.Validate(), field, "")
	}
}

func TestInputIsLimitedAsAWhole(t *testing.T) {
	half := make([]byte, 32<<20)
	job := jobs.Job{Language: "bash", Command: jobs.Command{Shell: "cat"}, StdinBase64: half, Files: []jobs.File{{Path: "a", Base64: half}}}
	if err := job.Validate(); err != nil {
		t.Fatal(err)
	}
	job.Code = "1"
	wantInvalid(t, job.Validate(), "", "the limit is 64 MiB")
	job.StdinBase64, job.Tests = nil, []jobs.Test{{ExpectBase64: half}}
	wantInvalid(t, job.Validate(), "", "the limit is 64 MiB")
}

func TestFilesAreAcceptedOnlyIfTheyCanAllBeWritten(t *testing.T) {
	segment := rapid.SampledFrom([]string{"a", "a", "b", "a.b", "a-", ".", "..", ""})
	rapid.Check(t, func(t *rapid.T) {
		job := jobs.Job{Language: "bash", Code: "1"}
		writable := true
		for i := range rapid.IntRange(1, 4).Draw(t, "files") {
			name := strings.Join(rapid.SliceOfN(segment, 1, 2).Draw(t, strconv.Itoa(i)), "/")
			own := path.Join("/workspace", name)
			writable = writable && strings.HasPrefix(own, "/workspace/") && !strings.Contains(name, "..") && strings.Trim(name, "/") == name
			for _, file := range job.Files {
				other := path.Join("/workspace", file.Path)
				writable = writable && own != other && path.Dir(own) != other && path.Dir(other) != own
			}
			job.Files = append(job.Files, jobs.File{Path: name})
		}
		if err := job.Validate(); (err == nil) != writable {
			t.Fatalf("%+v: writable is %v, but got %v", job.Files, writable, err)
		}
	})
}

func TestNewIDsAreValidAndDistinct(t *testing.T) {
	seen := map[string]bool{}
	for range 1000 {
		id := jobs.NewID()
		if err := jobs.CheckID(id); err != nil || seen[id] {
			t.Fatalf("%q: repeated %v, error %v", id, seen[id], err)
		}
		seen[id] = true
	}
}
