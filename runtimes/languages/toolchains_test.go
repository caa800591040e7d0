package languages_test

import (
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestMain(m *testing.M) { testenv.Main(m) }

//go:embed testdata/toolchains.yaml
var toolchainCases []byte

//go:embed testdata/printing.yaml
var printingCases []byte

//go:embed testdata/root.yaml
var rootCases []byte

type toolchainCase struct {
	Name string
	Job  jobs.Job
	// Count is how many numbered lines come before Stdout.
	Count  int
	Stdout string
	Exit   int
	Signal string
	Limit  runtimes.Limit
}

func (c toolchainCase) wantedStdout() string {
	var lines []byte
	for i := range c.Count {
		lines = fmt.Appendln(lines, i)
	}
	return string(lines) + c.Stdout
}

func TestToolchains(t *testing.T) { runCases(t, runtimes.Docker, toolchainCases) }

func TestPrinting(t *testing.T) { runOnBoth(t, printingCases) }

func TestRoot(t *testing.T) { runOnBoth(t, rootCases) }

func runOnBoth(t *testing.T, cases []byte) {
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) { runCases(t, name, cases) })
	}
}

func runCases(t *testing.T, runtimeName string, cases []byte) {
	runtime := testenv.Engine(t).Runtime(runtimeName)
	host, err := runtime.Check(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	offer := plan.Offer{Policy: plan.DefaultPolicy(), Runtimes: []string{runtime.Name()}, DefaultRuntime: runtime.Name(), CPUs: host.CPUs}
	offer.Storage = map[string]plan.StorageOffer{runtime.Name(): {Layers: true}}
	offer.Limits.TimeoutS = 120 // The machine may be busy.
	for _, c := range languages.FromYAML[[]toolchainCase](cases) {
		t.Run(c.Name, func(t *testing.T) {
			t.Parallel()
			made, err := plan.Make(c.Job, offer)
			if err != nil {
				t.Fatal(err)
			}
			got := runSteps(t, runtime, made)
			clean := (got.ExitCode == c.Exit || c.Signal != "") && got.Signal == c.Signal && len(got.Stderr.Data) == 0
			if got.Limit != c.Limit || string(got.Stdout.Data) != c.wantedStdout() || c.Limit == "" && !clean {
				end := got.Stdout.Data[max(0, len(got.Stdout.Data)-500):]
				t.Errorf("exit %d, signal %q, limit %q\nstdout, %d bytes, ends: %s\nstderr: %s",
					got.ExitCode, got.Signal, got.Limit, len(got.Stdout.Data), end, got.Stderr.Data)
			}
		})
	}
}

// runSteps gives each step a sandbox of its own, so only the workspace lasts, and returns the last outcome.
func runSteps(t *testing.T, runtime runtimes.Runtime, made plan.Plan) (outcome runtimes.Outcome) {
	t.Helper()
	load := runtimes.Load{Files: made.Files}
	for i, step := range made.Steps {
		sandbox, err := runtime.Start(t.Context(), made.Spec(step, outcome.WorkspaceBytes))
		must.Succeed(t, err)
		t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.Background())) })
		must.Succeed(t, sandbox.Load(t.Context(), load))
		outcome, err = sandbox.Exec(t.Context(), runtimes.Exec{
			Argv: step.Argv, Env: step.Env, Stdin: step.Stdin, OutputBytes: step.Limits.OutputBytes,
			Timeout: time.Duration(step.Limits.TimeoutS * float64(time.Second)),
		})
		must.Succeed(t, err)
		if i == len(made.Steps)-1 {
			break
		}
		if outcome.ExitCode != 0 || outcome.Signal != "" {
			t.Fatalf("%s failed with exit %d, signal %q, limit %q: %s%s",
				step.Name, outcome.ExitCode, outcome.Signal, outcome.Limit, outcome.Stdout.Data, outcome.Stderr.Data)
		}
		var workspace bytes.Buffer
		must.Succeed(t, sandbox.Export(t.Context(), &workspace, 1<<30))
		load = runtimes.Load{Archive: &workspace}
	}
	return outcome
}
