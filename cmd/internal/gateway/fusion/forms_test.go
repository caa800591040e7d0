package fusion

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func offer(change func(*plan.Offer)) plan.Offer {
	offer := plan.Offer{Policy: plan.DefaultPolicy(), Runtimes: []string{"docker"}, DefaultRuntime: "docker", CPUs: 4}
	change(&offer)
	return offer
}

func TestAJobAsksForNoMoreThanEveryWorkerGives(t *testing.T) {
	usual := offer(func(*plan.Offer) {})
	for name, c := range map[string]struct {
		offers      []plan.Offer
		cpus        float64
		outputBytes int
		standard    string
	}{
		"the defaults":     {[]plan.Offer{usual}, 1, 16 << 20, "-std=c++17"},
		"no worker yet":    {nil, 1, 16 << 20, "-std=gnu++20"},
		"a larger default": {[]plan.Offer{offer(func(o *plan.Offer) { o.Limits.CPUs = 8 })}, 4, 16 << 20, "-std=c++17"},
		"low ceilings": {
			[]plan.Offer{usual, offer(func(o *plan.Offer) { o.MaxLimits.CPUs, o.MaxLimits.OutputBytes = 0.5, 1000 })}, 0.5, 1000, "-std=c++17",
		},
		"one worker with another compiler": {[]plan.Offer{usual, offer(func(o *plan.Offer) {
			profile := o.Profiles["cpp"]
			profile.RunCodeBuild = jobs.Command{}
			o.Profiles["cpp"] = profile
		}), usual}, 1, 16 << 20, "-std=gnu++20"},
	} {
		job, _, err := readRequest(strings.NewReader(`{"language":"C++","code":"1","stdin":"in","compile_timeout":3,"run_timeout":2}`))
		if err != nil {
			t.Fatal(err)
		}
		fit(&job, c.offers)
		for _, offer := range append(c.offers, usual) {
			planned, err := plan.Make(job, offer)
			if err != nil {
				t.Fatalf("%s: %v", name, err)
			}
			build, run := planned.Steps[0], planned.Steps[1]
			if build.Argv[1] != c.standard || build.Limits.TimeoutS != 3 || run.Limits.TimeoutS != 2 || string(run.Stdin) != "in" ||
				run.Limits.CPUs != c.cpus || run.Limits.OutputBytes != c.outputBytes {
				t.Errorf("%s: got %+v", name, planned.Steps)
			}
		}
	}
}

func TestJUnitRunsOnlyOnTheDefaultJava(t *testing.T) {
	for own, want := range map[string]string{"kotlin": "java", "junit": "junit", "java": "junit"} {
		job := jobs.Job{Language: "junit", Code: "public final class SumTest {}"}
		fit(&job, []plan.Offer{offer(func(o *plan.Offer) { o.Profiles[own] = languages.Profile{Image: "own"} })})
		if job.Language != want || hasFile(&job, "SumTest.java") != (want == "java") {
			t.Errorf("with an operator's %s: got %+v", own, job)
		}
	}
}

func TestOutputThatWasCutIsSaidToBe(t *testing.T) {
	response := newResponse(jobs.Result{
		Status: jobs.StatusSucceeded, Output: jobs.Output{StdoutDropped: 7},
		Steps: []jobs.StepResult{{Name: "run", Kind: jobs.KindRun, ExitCode: new(0), Limits: jobs.Limits{OutputBytes: 100}}},
	})
	if response.Message != "The run step's stdout is past the limit of 100 bytes, so 7 bytes are missing from its middle." {
		t.Errorf("got %q", response.Message)
	}
}
