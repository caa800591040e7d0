package plan_test

import (
	"errors"
	"reflect"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

var (
	runDefaults   = jobs.Limits{TimeoutS: 15, MemoryMB: 256, CPUs: 0.5, Pids: 128, DiskMB: 128, OutputBytes: 1 << 20}
	buildDefaults = jobs.Limits{TimeoutS: 300, MemoryMB: 2048, CPUs: 2, Pids: 512, DiskMB: 1024, OutputBytes: 1 << 20}
)

func TestLimitsRiseForTheBuildAlone(t *testing.T) {
	steps := mustMake(t, decode(t, `{"language":"cpp","limits":{"timeout_s":2},"build_limits":{"timeout_s":60,"pids":99},"steps":[
		{"command":"make"}, {"command":"./a"}, {"command":"make && ./a"}, {"command":"make && ./a","kind":"build"}]}`), offer()).Steps
	run, build := runDefaults, buildDefaults
	run.TimeoutS, build.TimeoutS, build.Pids = 2, 60, 99
	both := build
	both.TimeoutS = 2
	for i, want := range []jobs.Limits{build, run, both, build} {
		if steps[i].Limits != want {
			t.Errorf("step %d: got %+v, want %+v", i, steps[i].Limits, want)
		}
	}
}

func TestACeilingOnCPUTimeHoldsForStepsThatSetNone(t *testing.T) {
	strict := offer()
	strict.MaxLimits.CPUS = 5
	for asked, want := range map[float64]float64{0: 5, 2: 2} {
		steps := mustMake(t, jobs.Job{Language: "c", Code: "1", Limits: jobs.Limits{CPUS: asked}}, strict).Steps
		if steps[0].Limits.CPUS != 0 || steps[1].Limits.CPUS != want {
			t.Errorf("cpu_s %v gave the build %v and the run %v", asked, steps[0].Limits.CPUS, steps[1].Limits.CPUS)
		}
	}
	_, err := plan.Make(jobs.Job{Language: "c", Code: "1", Limits: jobs.Limits{CPUS: 6}}, strict)
	if err == nil || err.Error() != "limits.cpu_s: 6 is above the operator's ceiling of 5" {
		t.Errorf("got %v", err)
	}
}

func TestDefaultBuildLimitsShrinkToASmallWorker(t *testing.T) {
	small := offer()
	small.CapacityMB, small.CPUs, small.MaxBuildLimits.TimeoutS = 1728, 1, 100
	got := mustMake(t, jobs.Job{Language: "c", Code: "1"}, small).Steps[0].Limits
	if want := (jobs.Limits{TimeoutS: 100, MemoryMB: 1152, CPUs: 1, Pids: 512, DiskMB: 576, OutputBytes: 1 << 20}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func someLimits(t *rapid.T, label string) jobs.Limits {
	size := rapid.SampledFrom([]int{0, 0, 0, 64, 300, 1500, 5000})
	return jobs.Limits{
		TimeoutS: rapid.SampledFrom([]float64{0, 0.5, 400}).Draw(t, label+" timeout"),
		CPUS:     rapid.SampledFrom([]float64{0, 0, 0.5, 9000}).Draw(t, label+" CPU time"),
		CPUs:     rapid.SampledFrom([]float64{0, 0, 0.25, 1, 3}).Draw(t, label+" cpus"),
		MemoryMB: size.Draw(t, label+" memory"), DiskMB: size.Draw(t, label+" disk"),
		Pids: rapid.SampledFrom([]int{0, 10, 1000}).Draw(t, label+" pids"), OutputBytes: size.Draw(t, label+" output"),
	}
}

func TestLimitsThatTheCallerSetAreKeptOrRefused(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		line := rapid.SampledFrom([]string{"./a", "make", "make && ./a"}).Draw(t, "line")
		step := jobs.Step{Command: jobs.Command{Shell: line}, Limits: someLimits(t, "step")}
		job := jobs.Job{Language: "c", Steps: []jobs.Step{step}, Limits: someLimits(t, "job"), BuildLimits: someLimits(t, "build")}
		worker := offer()
		worker.CapacityMB, worker.CPUs = rapid.IntRange(300, 9000).Draw(t, "capacity"), rapid.IntRange(1, 4).Draw(t, "CPUs")

		// The first of these that sets a limit decides it.
		sources := map[string][]jobs.Limits{
			"./a": {step.Limits, job.Limits}, "make": {step.Limits, job.BuildLimits}, "make && ./a": {step.Limits, job.Limits, job.BuildLimits},
		}[line]
		var set jobs.Limits
		for _, source := range sources {
			set = plan.Overlay(source, set)
		}
		least := plan.Overlay(runDefaults, set)
		fits := least.MemoryMB+least.DiskMB <= worker.CapacityMB && least.CPUs <= float64(worker.CPUs)

		made, err := plan.Make(job, worker)
		if notOffered := (*plan.NotOfferedError)(nil); !fits && errors.As(err, &notOffered) {
			return
		}
		if err != nil || !fits {
			t.Fatalf("fits is %v, and the error is %v", fits, err)
		}
		got := made.Steps[0].Limits
		if got.MemoryMB+got.DiskMB > worker.CapacityMB || got.CPUs > float64(worker.CPUs) {
			t.Fatalf("%+v is more than the worker has", got)
		}
		if plan.CheckCeilings("", least, got) != nil || line == "./a" && got != least {
			t.Fatalf("got %+v, where a run step would have %+v", got, least)
		}
		for i := range reflect.TypeOf(set).NumField() {
			if want := reflect.ValueOf(set).Field(i); !want.IsZero() && !want.Equal(reflect.ValueOf(got).Field(i)) {
				t.Fatalf("the caller set %+v, and got %+v", set, got)
			}
		}
	})
}
