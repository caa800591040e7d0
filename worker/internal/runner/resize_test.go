package runner

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// recorder is a runtime that notes what is asked of its sandboxes. Each step leaves 20 MB in 50,000 files.
type recorder struct {
	runtimes.Runtime
	// refuse is the number of the call of Resize that fails, counted from 1.
	refuse, resizes int
	calls           []string
}

func (*recorder) Name() string                                   { return runtimes.Docker }
func (*recorder) SandboxStarted(string, runtimes.Spec)           {}
func (*recorder) FindOutage(context.Context, string, bool) error { return nil }

func (r *recorder) Start(context.Context, runtimes.Spec) (runtimes.Sandbox, error) {
	return &recorded{recorder: r}, nil
}

func (r *recorder) note(format string, values ...any) error {
	r.calls = append(r.calls, fmt.Sprintf(format, values...))
	return nil
}

type recorded struct {
	runtimes.Sandbox
	recorder *recorder
}

func (*recorded) ImageDigest() string                            { return "" }
func (*recorded) SetDeadline(time.Time)                          {}
func (*recorded) Done() <-chan struct{}                          { return nil }
func (*recorded) Destroy(context.Context) error                  { return nil }
func (*recorded) Export(context.Context, io.Writer, int64) error { return nil }
func (s *recorded) Load(context.Context, runtimes.Load) error    { return s.recorder.note("load") }

func (s *recorded) Resize(_ context.Context, size runtimes.Size) error {
	if s.recorder.resizes++; s.recorder.resizes == s.recorder.refuse {
		return runtimes.ErrFixedSize
	}
	return s.recorder.note("%d/%d/%d", size.MemoryMB, size.CarryMB, size.CarryEntries)
}

func (s *recorded) Exec(context.Context, runtimes.Exec) (runtimes.Outcome, error) {
	return runtimes.Outcome{WorkspaceBytes: 20 << 20, WorkspaceEntries: 50000}, s.recorder.note("exec")
}

func TestASandboxIsResizedWhereItCanBe(t *testing.T) {
	steps := []plan.Step{
		{Kind: jobs.KindBuild, Limits: jobs.Limits{MemoryMB: 512, DiskMB: 64}},
		{Kind: jobs.KindRun, Limits: jobs.Limits{MemoryMB: 1024, DiskMB: 64}},
	}
	for name, test := range map[string]struct {
		refuse, capacityMB int
		calls              string
		status             jobs.Status
	}{
		"in place":            {0, 4096, "512/1/0 load exec 1024/32/65536 exec", jobs.StatusSucceeded},
		"the first is fixed":  {1, 4096, "512/1/0 load exec 1024/32/65536 exec", jobs.StatusSucceeded},
		"fixed after a step":  {2, 4096, "512/1/0 load exec 1024/32/65536 load exec", jobs.StatusSucceeded},
		"beyond the capacity": {0, 1100, "512/1/0 load exec", jobs.StatusFailed},
	} {
		synctest.Test(t, func(t *testing.T) {
			runtime := &recorder{refuse: test.refuse}
			runner := Runner{Pool: pool.New(pool.Config{Runtimes: []runtimes.Runtime{runtime}}), Health: runtime, Slots: 1, CapacityMB: test.capacityMB}
			ctx, stop := context.WithCancel(t.Context())
			var running sync.WaitGroup
			running.Go(func() { _ = runner.Pool.Run(ctx) })
			defer running.Wait()
			defer stop()

			var result jobs.Result
			run, err := runner.Run(ctx, Request{Plan: plan.Plan{Runtime: runtimes.Docker, Steps: steps}, OnStart: func() {}, OnStage: func(string) {}}, &result)
			run.Close()
			if calls := strings.Join(runtime.calls, " "); err != nil || calls != test.calls || result.Status != test.status || result.Warm || result.Reused {
				t.Errorf("%s: %v after %q, with %+v", name, err, calls, result)
			}
		})
	}
}
