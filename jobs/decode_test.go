package jobs_test

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/jobs"
)

// with adds members to the smallest job.
func with(members string) string { return `{"language":"python","code":"1",` + members + `}` }

func wantInvalid(t *testing.T, err error, field, problem string) {
	t.Helper()
	var invalid *jobs.InvalidError
	if !errors.As(err, &invalid) {
		t.Fatalf("got %v, want an InvalidError for %q", err, field)
	}
	if invalid.Field != field || !strings.Contains(invalid.Problem, problem) {
		t.Fatalf("got %q at %q, want %q at %q", invalid.Problem, invalid.Field, problem, field)
	}
}

func TestDecodeNamesTheCause(t *testing.T) {
	long := strings.Repeat("é<", 30_000)
	for _, c := range []struct{ text, field, problem string }{
		{" \n", "", "is empty"},
		{"print(1)", "", "not valid JSON"},
		{`{"language":"python"`, "", "ends too early"},
		{"{\n\"language\":\"é\",}", "", "line 2, column 16"},
		{`{"language" "python"}`, "", "not valid JSON"},
		{with(`"id":"a"`) + "\n{}", "", "more follows the object, at line 2"},
		{`[{"language":"python"}]`, "", "one JSON object, not an array"},
		{"null", "", "one JSON object, not null"},
		{with("\"stdin\":\"caf\xe9\""), "", "column 45 is not UTF-8"},
		{"\xff\xfe{\x00\x00\xd8}\x00", "", "neither UTF-8 nor UTF-16"},
		{with(`"stdin":"` + long + "\xe9\""), "", "line 1, column 60042 is not UTF-8"},
		{with(`"stdin":"` + long + `\x"`), "", "line 1, column 60043"},
		{with(`"stdin":"` + long + `"` + strings.Repeat("\n", 50) + " ]"), "", "line 51, column 2"},
		{with(`"stdin":"` + long), "", "ends too early"},
		{with(`"stdin":"\ufffd` + long + `\ud83d` + long + `"`), "stdin", "surrogate"},
		{with(`"env":{"` + long + `":"","` + long + `":""}`), "env.\"" + strings.Repeat("é<", 32) + `"`, "appears twice"},
		{with(`"stdin":"\udc80"`), "stdin", "surrogate"},
		{with(`"stdin":"\ud83d"`), "stdin", "surrogate"},
		{`{"lang":"python"}`, "lang", `"language"`},
		{`{"Language":"python"}`, "Language", `"language"`},
		{with(`"timeout":5`), "timeout", `"limits.timeout_s"`},
		{with(`"cmd":"ls"`), "cmd", `"command"`},
		{with(`"limit":{}`), "limit", `"limits"`},
		{with(`"limits":{"memory":5}`), "limits.memory", `"memory_mb"`},
		{with(`"limits":{"nope":null}`), "limits.nope", "unknown field"},
		{with(`"steps":[{"command":"a","network":{"alow":[]}}]`), "steps[0].network.alow", `"allow"`},
		{with(`"files":[{"path":"a","contents":""}]`), "files[0].contents", `"content"`},
		{with(`"\u001b[2J\n":1`), `"\x1b[2J\n"`, "unknown field"},
		{with(`"code":"2"`), "code", "appears twice"},
		{with(`"env":{"A":"1","\u0041":"2"}`), "env.A", "appears twice"},
		{with(`"limits":{"timeout_s":"5"}`), "limits.timeout_s", "must be a number, not a string"},
		{with(`"limits":{"timeout_s":0}`), "limits.timeout_s", "above 0"},
		{with(`"limits":{"timeout_s":1e-999}`), "limits.timeout_s", "above 0"},
		{with(`"build_limits":{"pids":-1}`), "build_limits.pids", "above 0"},
		{with(`"limits":{"memory_mb":1.5}`), "limits.memory_mb", "whole number"},
		{with(`"limits":{"memory_mb":1e999}`), "limits.memory_mb", "too large"},
		{with(`"max_attempts":0`), "max_attempts", "above 0"},
		{with(`"command":7`), "command", "a string or an array of strings, not a number"},
		{with(`"command":["sleep",1]`), "command[1]", "must be a string"},
		{with(`"artifacts":"*"`), "artifacts", "must be an array"},
		{with(`"artifacts":[null]`), "artifacts[0]", "not null"},
		{with(`"network":true`), "network", "must be an object"},
		{with(`"build_only":"yes"`), "build_only", "true or false"},
		{with(`"stdin_base64":"!"`), "stdin_base64", "not valid base64"},
		{with(`"stdin_base64":[1]`), "stdin_base64", "a base64 string"},
		{with(`"files":` + strings.Repeat("[", 1<<20)), "files[0]", "must be an object"},
		{with(`"remove":[` + strings.Repeat(`"a",`, 10000) + `"a"]`), "remove", "more than 10000"},
		{string(make([]byte, jobs.MaxJSONBytes+1)), "", "the limit is 96 MiB"},
	} {
		t.Run(c.field+" "+c.problem, func(t *testing.T) {
			_, err := jobs.Decode([]byte(c.text))
			wantInvalid(t, err, c.field, c.problem)
		})
	}
}

func TestDecodeReadsFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "{\n \"language\": \"python\",\n \"code\": \"print('é😀')\",\n \"stdin\": \"\ufeffa\\r\\n\"\n}\n"
	want := jobs.Job{Language: "python", Code: "print('é😀')", Stdin: "\ufeffa\r\n"}
	forms := map[string]string{"clean": clean, "BOM": "\ufeff" + clean, "CRLF": "\r\n" + strings.ReplaceAll(clean, "\n", "\r\n")}
	for name, order := range map[string]unicode.Endianness{"UTF-16LE": unicode.LittleEndian, "UTF-16BE": unicode.BigEndian} {
		forms[name], _ = unicode.UTF16(order, unicode.IgnoreBOM).NewEncoder().String(clean)
		forms[name+" BOM"], _ = unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(clean)
	}
	for name, text := range forms {
		if got, err := jobs.Decode([]byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestDecodeTakesEquivalentSpellings(t *testing.T) {
	for members, want := range map[string]jobs.Job{
		`"id":null,"command":null,"limits":{"cpus":null},"env":{"A":null},"network":null,"caches":null`: {},

		`"limits":{"memory_mb":256.0,"pids":1e2}`: {Limits: jobs.Limits{MemoryMB: 256, Pids: 100}},
		`"stdin_base64":"+/8=\n"`:                 {StdinBase64: []byte{0xfb, 0xff}},
		`"stdin_base64":"-_8"`:                    {StdinBase64: []byte{0xfb, 0xff}},
		`"stdin":"\ufffd\ud83d\ude00\\ud800"`:     {Stdin: "\ufffd😀\\ud800"},
		`"caches":[]`:                             {Caches: []string{}},
	} {
		want.Language, want.Code = "python", "1"
		if got, err := jobs.Decode([]byte(with(members))); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", members, got, err)
		}
	}
}

func TestDecodeReadsWhatMarshalWrites(t *testing.T) {
	limits := jobs.Limits{TimeoutS: 0.5, MemoryMB: 64, CPUs: 1.5, Pids: 9, DiskMB: 3, OutputBytes: 8}
	want := jobs.Job{
		ID: "a", Queue: "q", Language: "bash", Code: "\x00<&>",
		Steps: []jobs.Step{
			{
				Command: jobs.Command{Shell: "make"}, Name: "n", Kind: jobs.KindBuild, Stdin: "s", Env: map[string]string{"B": ""},
				Limits: limits, Network: &jobs.Network{}, ContinueOnFailure: true,
			},
			{Command: jobs.Command{Argv: []string{"echo", ""}}},
		},
		Files:       []jobs.File{{Path: "a/b", Content: "x\r\n", Executable: true}, {Path: "结果", Base64: []byte{0, 255}}},
		StdinBase64: []byte{1}, Env: map[string]string{"A": "=1"}, Artifacts: []string{"**/*.txt"},
		Limits: limits, BuildLimits: limits, Network: &jobs.Network{Allow: []string{"example.com"}},
		Runtime: "docker", Reuse: "r", KeepWorkspace: true, From: "b", Remove: []string{"c/"}, Caches: []string{},
		StartWithinS: 0.25, MaxAttempts: 1, Labels: map[string]string{"k": "v\x00"},
	}
	text, err := json.Marshal(want)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := jobs.Decode(text); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestMessagesHoldNoEnvValue(t *testing.T) {
	for _, members := range []string{
		`"env":{"A":"hunter2\u0000"}`, `"env":{"A=hunter2":""}`, `"env":{"A":["hunter2"]}`, `"env":["A=hunter2"]`,
		`"env":"A=hunter2"`, `"env":{"A":hunter2}`, `"env":{"A":"hunter2","A":"hunter2"}`, `"A=hunter2":1`,
		`"env":{"A":"` + strings.Repeat("hunter2", 20000) + `"}`,
	} {
		if _, err := jobs.Decode([]byte(with(members))); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.40s: got %.200v", members, err)
		}
	}
}

// FuzzDecode holds that what is accepted is JSON which survives a round trip, and that a refusal is one short line.
func FuzzDecode(f *testing.F) {
	f.Add([]byte(with(`"steps":[{"command":["a"],"limits":{"cpus":1}}],"files":[{"path":"a","base64":"AA=="}],"env":{"A":"b"}`)))
	f.Add([]byte(with(`"remove":["../a"],"from":"\n"`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		job, err := jobs.Decode(data)
		if err != nil {
			var invalid *jobs.InvalidError
			if !errors.As(err, &invalid) || len(err.Error()) > 4096 || strings.ContainsAny(err.Error(), "\x00\n\x1b") {
				t.Fatalf("unfit error %q", err)
			}
			return
		}
		first, _ := json.Marshal(job)
		again, err := jobs.Decode(first)
		if second, _ := json.Marshal(again); err != nil || string(first) != string(second) {
			t.Fatalf("%s became %s, %v", first, second, err)
		}
	})
}
