package worker_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// failing is a real runtime that can be away, or lose its sandboxes in the middle of a program.
type failing struct {
	runtimes.Runtime
	away, full atomic.Bool
	losses     atomic.Int32
}

func (f *failing) Check(ctx context.Context) (runtimes.Host, error) {
	if f.away.Load() {
		return runtimes.Host{}, errors.New("switched off")
	}
	return f.Runtime.Check(ctx)
}

func (f *failing) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	if f.away.Load() || f.full.Load() {
		return nil, errors.New("switched off")
	}
	sandbox, err := f.Runtime.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &doomed{Sandbox: sandbox, runtime: f}, nil
}

type doomed struct {
	runtimes.Sandbox
	runtime *failing
}

func (d *doomed) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	if slices.Contains(exec.Argv, "lose the sandbox") || d.runtime.losses.Add(-1) >= 0 {
		_ = d.Destroy(ctx)
	}
	return d.Sandbox.Exec(ctx, exec)
}

func TestFaultsOfOursAreRetriedAndNeverBlamedOnTheProgram(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t)
	runtime := &failing{Runtime: config.Runtimes[0]}
	config.Runtimes[0] = runtime
	w, _ := r.Worker(t, config)

	once := bash("waited", "echo ran")
	once.MaxAttempts = 1
	runtime.away.Store(true)
	wait := r.Start(t, once)
	testenv.Eventually(t, "the worker is not ready", func() bool { return w.Ready() != nil })
	runtime.away.Store(false)
	if result := wait(); result.Stdout != "ran\n" || result.Attempts != 1 {
		t.Fatalf("after an outage: %+v", result)
	}

	// Of another size, so that no warm sandbox serves it.
	once.ID, once.Limits.Pids = "waited-for-room", 99
	runtime.full.Store(true)
	wait = r.Start(t, once)
	testenv.Eventually(t, "the worker is not ready", func() bool { return w.Ready() != nil })
	runtime.full.Store(false)
	if result := wait(); result.Stdout != "ran\n" || result.Attempts != 1 {
		t.Fatalf("after no sandbox could start: %+v", result)
	}

	runtime.losses.Store(2)
	if result := r.Run(t, bash("retried", "echo ran")); result.Stdout != "ran\n" || result.Attempts != 3 {
		t.Fatalf("after two losses: %+v", result)
	}
	runtime.losses.Store(3)
	result := r.Run(t, bash("hopeless", "echo ran"))
	if want(t, result, jobs.StatusError, jobs.ReasonSandboxLost, "max_attempts"); result.Attempts != 3 || result.ExitCode != nil {
		t.Fatalf("after three losses: %+v", result)
	}

	result = r.Run(t, jobs.Job{Language: "bash", MaxAttempts: 1, Steps: []jobs.Step{
		{Command: shell("echo first")}, {Command: jobs.Command{Argv: []string{"echo", "lose the sandbox"}}},
	}})
	want(t, result, jobs.StatusError, jobs.ReasonSandboxLost, "max_attempts")
	if result.RunMS != 0 || result.CPUMS != 0 || result.PeakMemoryMB != 0 || result.StageMS["exec"] != 0 || len(result.Steps) != 0 || result.Stdout != "" {
		t.Fatalf("the broken try shows in %+v", result)
	}
}

func TestADrainCostsNoAttempt(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t)
	config.Grace = time.Millisecond
	_, stop := r.Worker(t, config)
	waits := map[string]func() jobs.Result{}
	for id, attempts := range map[string]int{"again": 2, "once": 1} {
		job := bash(id, "echo started; sleep 300")
		job.MaxAttempts, job.Limits.TimeoutS = attempts, 300
		waits[id] = r.Start(t, job)
		awaitOutput(t, r, id)
	}
	stop()
	want(t, waits["once"](), jobs.StatusError, jobs.ReasonWorkerLost, "stopped")
	if state, err := r.Ledger.Get(t.Context(), queue, "again"); err != nil || state.Status != jobs.StatusQueued || state.Attempts != 0 {
		t.Fatalf("handed back as %+v, %v", state, err)
	}
}

func TestAJobFindsTheReplicaThatCanRunIt(t *testing.T) {
	t.Parallel()
	r, small, large := rig.New(t), onDocker(t), onDocker(t)
	small.ID, small.MemoryMB = "small", 512
	large.ID, large.MemoryMB, large.Slots = "large", 2048, 1
	r.Worker(t, large)
	r.Worker(t, small)
	var waits []func() jobs.Result
	for i := range 4 {
		job := bash(fmt.Sprint(i), ":")
		job.Limits.MemoryMB = 1024
		waits = append(waits, r.Start(t, job))
	}
	for _, wait := range waits {
		if result := wait(); result.Status != jobs.StatusSucceeded || result.Worker != "large" || result.Attempts != 1 {
			t.Errorf("got %+v", result)
		}
	}
	tooLarge := bash("", ":")
	tooLarge.Limits.MemoryMB = 3000
	want(t, r.Run(t, tooLarge), jobs.StatusRejected, jobs.ReasonInvalidJob, "memory_mb")
}

func TestReplicasShareTheirHostsMemory(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	first, _ := r.Worker(t, onDocker(t))
	alone := first.State().BudgetMB
	second, _ := r.Worker(t, onDocker(t))
	testenv.Eventually(t, "each has half", func() bool { return first.State().BudgetMB == alone/2 && second.State().BudgetMB == alone/2 })
}
