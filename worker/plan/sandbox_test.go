package plan_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestOnlyASandboxsDefaultsAreLowered(t *testing.T) {
	o := withCells()
	o.JobFormat, o.SandboxMB = plan.JobFormat, 1500
	for name, test := range map[string]struct {
		asked    jobs.Sandbox
		limits   jobs.Limits
		writable bool
		refusal  string
	}{
		"with layers":            {limits: plan.SandboxLimits, writable: true},
		"without":                {asked: jobs.Sandbox{Runtime: runtimes.Docker}, limits: jobs.Limits{MemoryMB: 750, CPUs: 1, Pids: 512, DiskMB: 750}},
		"a root without":         {asked: jobs.Sandbox{Runtime: runtimes.Docker, WritableRoot: new(true)}, refusal: "writable_root"},
		"past the allowance":     {asked: jobs.Sandbox{Limits: jobs.Limits{MemoryMB: 2000}}, refusal: "SANDPIT_SANDBOX_MEMORY_MB"},
		"a host not allowed":     {asked: jobs.Sandbox{Network: &jobs.Network{Allow: []string{"example.org"}}}, refusal: "network.allow[0]"},
		"with no sandbox at all": {asked: jobs.Sandbox{Runtime: runtimes.Native}, refusal: "native"},
	} {
		test.asked.Language = "py"
		if err := plan.CheckSandbox(test.asked, o); (err == nil) != (test.refusal == "") || err != nil && !strings.Contains(err.Error(), test.refusal) {
			t.Errorf("%s: got %v, want %q", name, err, test.refusal)
		} else if got, _ := plan.SettleSandbox(test.asked, o); err == nil && (got.Limits != test.limits || *got.WritableRoot != test.writable || got.Language != "python") {
			t.Errorf("%s: got %s with %+v, writable %t", name, got.Language, got.Limits, *got.WritableRoot)
		}
	}
}

func TestACommandHasItsSandboxsLimitsUnlessItBuilds(t *testing.T) {
	o := withCells()
	sandbox, err := plan.SettleSandbox(jobs.Sandbox{Language: "python", Limits: jobs.Limits{CPUs: 3}, Env: map[string]string{"A": "box", "B": "box"}}, o)
	if err != nil {
		t.Fatal(err)
	}
	for line, want := range map[string]jobs.Limits{
		"ls":            {TimeoutS: 15, MemoryMB: 1024, CPUs: 3, Pids: 512, DiskMB: 4096, OutputBytes: 1 << 20},
		"pip install x": {TimeoutS: 300, MemoryMB: 2048, CPUs: 3, Pids: 512, DiskMB: 4096, OutputBytes: 1 << 20},
	} {
		command, err := plan.MakeCommand(jobs.Job{Sandbox: "box", Command: jobs.Command{Shell: line}, Env: map[string]string{"B": "job"}}, sandbox, o, plan.Environment{})
		if err != nil {
			t.Fatal(err)
		}
		step := command.Steps[0]
		for _, entry := range []string{"A=box", "B=job", "OMP_NUM_THREADS=3"} {
			if step.Limits != want || !slices.Contains(step.Env, entry) {
				t.Errorf("%s: got %+v and %v, want %s", line, step.Limits, step.Env, entry)
			}
		}
	}
}
