package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// shortestWait spaces out the looks at a step that is close to a limit.
const shortestWait = 10 * time.Millisecond

// referee holds one step to the limits that its guest cannot measure.
type referee struct {
	client *Client
	exec   runtimes.Exec
	// countsCPU is set if the step's CPU time is read from outside. cpuBefore is then the sandbox's at its start.
	countsCPU bool
	cpuBefore time.Duration
	// reached is the limit for which the guest has been told to stop the step.
	reached runtimes.Limit
}

func (c *Client) newReferee(ctx context.Context, exec runtimes.Exec) (r *referee, err error) {
	r = &referee{client: c, exec: exec, countsCPU: exec.CPULimit > 0 && c.cpuUsed != nil}
	if r.countsCPU {
		r.cpuBefore, err = r.cpu(ctx)
	}
	return r, err
}

// follow waits for the step's end, and brings that about if it must.
func (r *referee) follow(ctx context.Context, p *process) (runtimes.Outcome, error) {
	for wait := r.toUse(r.exec.CPULimit); r.countsCPU && r.reached == "" && !p.endsWithin(ctx, wait); {
		used, err := r.cpu(ctx)
		if wait = r.toUse(r.exec.CPULimit - used); err == nil && used > r.exec.CPULimit {
			err = r.stop(ctx, p, runtimes.LimitCPU)
		}
		// The end of the sandbox says more than what failed because of it.
		if err != nil && !p.endsWithin(ctx, killWait) {
			return runtimes.Outcome{}, err
		}
	}
	outcome, err := p.Wait(ctx)
	if err == nil && r.countsCPU {
		outcome.CPU, err = r.cpu(ctx)
	}
	// However the race with the last look went, the verdict is the same.
	if r.exec.CPULimit > 0 && outcome.CPU > r.exec.CPULimit && outcome.Limit != runtimes.LimitMemory {
		outcome.Limit, outcome.ExitCode, outcome.Signal = runtimes.LimitCPU, 0, "SIGKILL"
	}
	return outcome, err
}

// cpu is what the step has used.
func (r *referee) cpu(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, r.client.patience)
	defer cancel()
	used, err := r.client.cpuUsed(ctx)
	if err != nil {
		return 0, fmt.Errorf("read the sandbox's CPU time: %w", err)
	}
	return used - r.cpuBefore, nil
}

// toUse is the least time in which the step could use so much CPU time.
func (r *referee) toUse(cpu time.Duration) time.Duration {
	return max(time.Duration(float64(cpu)/max(1, r.client.size.CPUs)), shortestWait)
}

// stop tells the guest to end the step.
func (r *referee) stop(ctx context.Context, p *process, limit runtimes.Limit) error {
	r.reached = limit
	go r.client.expect(p.ended)
	for {
		_, err := r.client.ask(ctx, wire.KindStop, wire.Stop{ID: p.ID(), Limit: limit})
		// The guest knows no step that has ended, or that is yet to start.
		if !errors.Is(err, os.ErrProcessDone) || p.endsWithin(ctx, shortestWait) {
			return err
		}
	}
}

// endsWithin also reports true once ctx has ended.
func (p *process) endsWithin(ctx context.Context, wait time.Duration) bool {
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-timer.C:
		return isClosed(p.ended)
	case <-p.ended:
	case <-ctx.Done():
	}
	return true
}
