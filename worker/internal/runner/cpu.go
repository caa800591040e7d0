package runner

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// meterTimeout is short, as a cancel's result waits for the reading.
const meterTimeout = 2 * time.Second

// meterStep is called just before a step. It gives the function that tells OnCPU what the step has used.
//
// The guest's report will do where it comes from a cgroup. A step that is cancelled, or takes its sandbox with it, has none.
// On gVisor it lacks the children that nobody waited for, which a program can arrange. Then the meter outside is read.
func (r *Run) meterStep(ctx context.Context, step plan.Step, meter runtimes.Meter) func(runtimes.Outcome, error) {
	if r.request.OnCPU == nil {
		return func(runtimes.Outcome, error) {}
	}
	read := func() (used time.Duration, ok bool) {
		if meter == nil {
			return 0, false
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), meterTimeout)
		defer cancel()
		used, err := meter(ctx)
		return used, err == nil
	}
	// Other queues are spared this reading. Without it, the sandbox's earlier use counts too, up to what the step could have used.
	var before time.Duration
	if r.request.Budgeted {
		before, _ = read()
	}
	began := time.Now()
	return func(outcome runtimes.Outcome, err error) {
		used, unreported := outcome.CPU, err != nil || outcome.SandboxEnded
		if unreported || r.request.Budgeted && r.request.Runtime == runtimes.GVisor {
			const quotaPeriod = 100 * time.Millisecond
			most := time.Duration(float64(time.Since(began)+quotaPeriod) * step.Limits.CPUs)
			if now, ok := read(); ok {
				used = max(used, min(now-before, most))
			} else if unreported && r.request.Budgeted {
				used = max(used, most)
			}
		}
		// A result rounds each step's figure in the same way.
		r.request.OnCPU(used.Truncate(time.Microsecond))
	}
}
