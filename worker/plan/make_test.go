package plan_test

import (
	"encoding/json"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

var defaultPolicy = plan.DefaultPolicy()

func offer() plan.Offer {
	return plan.Offer{
		Policy: defaultPolicy, Runtimes: []string{runtimes.GVisor, runtimes.Docker}, DefaultRuntime: runtimes.GVisor,
		CapacityMB: 8192, CPUs: 4, Egress: map[string][]string{"default": {"*.example.com"}},
	}
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

func mustMake(t rapid.TB, job jobs.Job, offer plan.Offer) plan.Plan {
	t.Helper()
	made, err := plan.Make(job, offer)
	if err != nil {
		t.Fatal(err)
	}
	return made
}

func decode(t *testing.T, text string) jobs.Job {
	t.Helper()
	job, err := jobs.Decode([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return job
}

func TestWhichStepsRun(t *testing.T) {
	for text, want := range map[string]string{
		`{"language":"Py","code":"1"}`:                                    "run:python3",
		`{"language":"python","code":"import os; os.system('make')"}`:     "run:python3",
		`{"language":"python","code":"1","build_only":true}`:              "build:python3",
		`{"language":"python","code":"1","command":["pytest"]}`:           "run:pytest",
		`{"language":"python","files":[{"path":"./main.py"}]}`:            "run:python3",
		`{"language":"bash","code":"make"}`:                               "build:bash",
		`{"language":"bash","code":"make","kind":"run"}`:                  "run:bash",
		`{"language":"bash","command":"./a","kind":"build"}`:              "build:bash",
		`{"language":"rust","code":"1"}`:                                  "build:rustc run:./main",
		`{"language":"rust","code":"1","from":"a"}`:                       "build:rustc run:./main",
		`{"language":"rust","code":"1","build_only":true}`:                "build:rustc",
		`{"language":"rust","from":"a"}`:                                  "run:./main",
		`{"language":"rust","from":"a","files":[{"path":"main.rs"}]}`:     "run:./main",
		`{"language":"rust","from":"a","build_only":true}`:                "build:rustc",
		`{"language":"rust","files":[{"path":"main.rs"}]}`:                "build:rustc run:./main",
		`{"language":"c","steps":[{"command":"make"},{"command":["a"]}]}`: "build:bash run:a",
	} {
		var got []string
		for _, step := range mustMake(t, decode(t, text), offer()).Steps {
			got = append(got, string(step.Kind)+":"+step.Argv[0])
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestCFlushesLinesOnlyWithoutItsDefaultImage(t *testing.T) {
	changed := offer()
	changed.Policy, changed.Runtimes = plan.DefaultPolicy(), []string{runtimes.GVisor, runtimes.Native}
	cpp := changed.Profiles["cpp"]
	cpp.Image = "gcc:14"
	changed.Profiles["cpp"] = cpp
	for text, want := range map[string]string{
		`{"language":"c","code":"1"}`:                       "./main",
		`{"language":"c","code":"1","runtime":"native"}`:    "stdbuf -oL ./main",
		`{"language":"cpp","code":"1"}`:                     "stdbuf -oL ./main",
		`{"language":"rust","code":"1","runtime":"native"}`: "./main",
	} {
		if got := strings.Join(mustMake(t, decode(t, text), changed).Steps[1].Argv, " "); got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestRefusalsSayWhetherAnotherWorkerMightTakeTheJob(t *testing.T) {
	long := strings.Repeat(`{"command":"a"},`, 6) + `{"command":"a"}`
	for _, c := range []struct {
		members   string
		elsewhere bool
		message   string
	}{
		{`"language":"cobol"`, true, `language: "cobol" is not offered; the languages are bash, c,`},
		{`"language":"c","runtime":"microvm"`, true, `runtime: "microvm" is not offered`},
		{`"language":"c","runtime":"kata"`, false, `runtime: "kata" is unknown`},
		{`"language":"c","kind":"build"`, false, "kind: "},
		{`"language":"c","files":[{"path":"main.c/a"}]`, false, "files[0].path: "},
		{`"language":"c","network":{"allow":["example.org"]}`, true, `network.allow[0]: "example.org"`},
		{`"language":"c","queue":"other","network":{"allow":["a.example.com"]}`, true, "network.allow[0]: "},
		{`"language":"c","steps":[{"command":"a","network":{"allow":["a b"]}}]`, false, "steps[0].network.allow[0]: "},
		{`"language":"c","limits":{"timeout_s":3601}`, true, "limits.timeout_s: 3601 is above the operator's ceiling of 3600"},
		{`"language":"sh","build_limits":{"pids":5000}`, true, "build_limits.pids: 5000 is above"},
		{`"language":"c","steps":[{"command":"a","limits":{"disk_mb":20000}}]`, true, "steps[0].limits.disk_mb: "},
		{`"language":"c","limits":{"cpus":4.5}`, true, "limits.cpus: 4.5 is more than the 4 CPUs"},
		{`"language":"c","build_limits":{"memory_mb":8192}`, true, "build_limits: memory_mb 8192 and disk_mb 128"},
		{`"language":"c","limits":{"timeout_s":3600},"steps":[` + long + `]`, true, "steps: their timeout_s come to 25200"},
		{`"language":"c","limits":{"output_bytes":16000000},"steps":[` + long + `]`, false, "steps: their output_bytes"},
	} {
		_, err := plan.Make(decode(t, `{"code":"1",`+c.members+`}`), offer())
		var notOffered *plan.NotOfferedError
		var invalid *jobs.InvalidError
		if errors.As(err, &notOffered) != c.elsewhere || errors.As(err, &invalid) == c.elsewhere || !strings.HasPrefix(err.Error(), c.message) {
			t.Errorf("%s: got %T %v", c.members, err, err)
		}
	}
	if _, err := plan.Make(decode(t, `{"language":"c","files":[{"path":"a.c"}]}`), offer()); err == nil || !strings.Contains(err.Error(), "main.c") {
		t.Errorf("a job with nothing to run: got %v", err)
	}
}

func TestOnlyCodeIsCleaned(t *testing.T) {
	const saved = "\ufeffa\r\nb\r\n"
	made := mustMake(t, jobs.Job{Language: "c", Code: saved, Stdin: saved, Files: []jobs.File{{Path: "./d//a.sh", Content: saved}}}, offer())
	want := []runtimes.File{{Path: "main.c", Content: []byte("a\nb\n")}, {Path: "d/a.sh", Content: []byte(saved)}}
	if !reflect.DeepEqual(made.Files, want) {
		t.Errorf("files: got %+v", made.Files)
	}
	if made.Steps[0].Stdin != nil || string(made.Steps[1].Stdin) != saved {
		t.Errorf("stdin: got %q and %q", made.Steps[0].Stdin, made.Steps[1].Stdin)
	}
}

func TestStepsOverrideTheJobsEnvAndNetwork(t *testing.T) {
	steps := mustMake(t, decode(t, `{"language":"python","env":{"A":"job","PYTHONUNBUFFERED":"{cpus}"},"limits":{"cpus":2.5},
		"network":{"allow":["a.example.com"]},"steps":[{"command":"a"},{"command":"b","env":{"A":"step"},"network":{"allow":[]}}]}`), offer()).Steps
	for i, want := range [][]string{{"A=job", "PYTHONUNBUFFERED={cpus}", "OMP_NUM_THREADS=3"}, {"A=step", "PIP_RETRIES=0"}} {
		for _, entry := range want {
			if !slices.Contains(steps[i].Env, entry) {
				t.Errorf("step %d lacks %s: %q", i, entry, steps[i].Env)
			}
		}
	}
	if len(steps[0].Allow) != 1 || slices.Contains(steps[0].Env, "PIP_RETRIES=0") || steps[1].Allow != nil {
		t.Errorf("only the first step should have network: %+v", steps)
	}
}

func TestSmallJobsOfALanguageShareTheWarmSandbox(t *testing.T) {
	for _, language := range offer().Languages() {
		warm, err := offer().WarmSpec(language)
		if err != nil {
			t.Fatal(err)
		}
		for _, job := range []jobs.Job{
			{Code: "1", Env: map[string]string{"TOKEN": "secret"}, Limits: jobs.Limits{TimeoutS: 1, OutputBytes: 9}},
			{Command: jobs.Command{Shell: "ls"}, Network: &jobs.Network{Allow: []string{"a.example.com"}}},
		} {
			job.Language = language
			made := mustMake(t, job, offer())
			if got := made.Spec(made.Steps[len(made.Steps)-1], 100); got.Key() != warm.Key() {
				t.Errorf("%s: got %s, want %s", language, got.Key(), warm.Key())
			}
		}
	}
	step := mustMake(t, jobs.Job{Language: "python", Code: "1"}, offer()).Steps[0]
	lacks := func(entry string) bool { return !slices.Contains(step.Env, entry) }
	if step.Ahead == nil || !slices.Equal(step.Ahead.Argv, step.Argv) || slices.ContainsFunc(step.Ahead.Env, lacks) {
		t.Errorf("the interpreter started ahead, %+v, is not the step's", step.Ahead)
	}
}

func TestRuntimeIsTheOneNamed(t *testing.T) {
	for named, want := range map[string]string{"": runtimes.GVisor, "Docker": runtimes.Docker, "gvisor": runtimes.GVisor} {
		if got := mustMake(t, jobs.Job{Language: "sh", Code: "1", Runtime: named}, offer()).Runtime; got != want {
			t.Errorf("%q: got %s, want %s", named, got, want)
		}
	}
	weaker := offer()
	weaker.Runtimes = []string{runtimes.Docker, runtimes.Native}
	if made, err := plan.Make(jobs.Job{Language: "sh", Code: "1"}, weaker); err == nil {
		t.Errorf("the default is gvisor, and the job got %s", made.Runtime)
	}
}

func TestOnlyAJobThatNamesNativeGetsIt(t *testing.T) {
	unsafe := offer()
	unsafe.Runtimes, unsafe.DefaultRuntime = []string{runtimes.Native, runtimes.Docker, runtimes.GVisor}, runtimes.Native
	for named, want := range map[string]string{"": runtimes.GVisor, "Native": runtimes.Native} {
		if got := mustMake(t, jobs.Job{Language: "sh", Code: "1", Runtime: named}, unsafe).Runtime; got != want {
			t.Errorf("%q: got %s, want %s", named, got, want)
		}
	}
	unsafe.Runtimes = unsafe.Runtimes[:1]
	if made, err := plan.Make(jobs.Job{Language: "sh", Code: "1"}, unsafe); !errors.As(err, new(*plan.NotOfferedError)) {
		t.Errorf("with no sandbox on offer: got %q, %v", made.Runtime, err)
	}
	if _, err := unsafe.WarmSpec("sh"); err != nil {
		t.Errorf("such a worker could not start: %v", err)
	}
}

func TestOfferSurvivesJSON(t *testing.T) {
	text, err := json.Marshal(offer())
	if err != nil {
		t.Fatal(err)
	}
	var got plan.Offer
	if err := json.Unmarshal(text, &got); err != nil || !reflect.DeepEqual(got, offer()) {
		t.Fatalf("got %+v, %v", got, err)
	}
}
