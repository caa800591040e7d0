package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// transferTime bounds the moving of a workspace or of artifacts into or out of a sandbox.
const transferTime = 5 * time.Minute

// errOutage marks a fault that every job would meet just now.
var errOutage = errors.New("a service is away")

func (r *run) spec(step plan.Step) runtimes.Spec {
	spec := r.order.Spec(step, r.workspaceBytes)
	spec.Caches = r.order.caches
	return spec
}

func (r *run) acquire(ctx context.Context, step plan.Step) (*pool.Lease, error) {
	request := pool.Request{Runtime: r.order.Runtime, Spec: r.spec(step)}
	if key := r.submission.Job.Reuse; key != "" {
		// No queue's name holds a dot.
		request.ReuseKey = r.submission.Queue + "." + key
	}
	lease, err := r.pool.Acquire(ctx, request)
	r.lap("sandbox")
	if err != nil {
		return nil, fmt.Errorf("no sandbox could be started: %w", err)
	}
	r.canary.learn(request.Runtime, request.Spec)
	return lease, nil
}

// openFirstSandbox tries several, at no cost to the job. Any number of warm ones may have died unnoticed.
func (r *run) openFirstSandbox(ctx context.Context) error {
	origin, err := r.fetchOrigin(ctx)
	if err != nil {
		return err
	}
	if origin != nil {
		defer origin.discard()
		if err := r.countOrigin(origin); err != nil {
			return err
		}
	}
	const coldTries = 3
	// The bound on warm ones is above what a pool holds, and only ends a job that fails in every sandbox.
	for cold, warmLeft := 0, 4*r.config.Slots+coldTries; ; {
		warm := false
		if r.sandbox, err = r.acquire(ctx, r.order.Steps[0]); err == nil {
			r.result.Warm, r.result.Reused, r.result.Image = r.sandbox.Warm, r.sandbox.Reused, r.sandbox.ImageDigest()
			warm = r.sandbox.Warm
			err = r.load(ctx, origin)
			r.lap("load")
		}
		if badInput := (*runtimes.LoadError)(nil); err == nil || errors.As(err, &badInput) || ctx.Err() != nil {
			return err
		}
		r.discardSandbox()
		if warmLeft--; !warm || warmLeft < 0 {
			cold++
		}
		// An image that cannot be had says nothing of the runtime.
		if away := r.findOutage(ctx, cold == coldTries && !errors.Is(err, runtimes.ErrNoImage)); away != nil && ctx.Err() == nil {
			r.health.set(away)
			return fmt.Errorf("%w: %w", errOutage, away)
		}
		if cold == coldTries {
			return err
		}
	}
}

// findOutage looks for a cause of a failed start that is not this job's.
func (r *run) findOutage(ctx context.Context, thorough bool) error {
	// A sandbox's caches come from NATS.
	if err := r.config.Broker.Check(); err != nil {
		return err
	}
	runtime := r.runtimes[r.order.Runtime]
	checkCtx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	_, err := runtime.Check(checkCtx)
	if err == nil && thorough {
		err = r.canary.try(ctx, runtime)
	}
	if err != nil {
		return fmt.Errorf("runtime %s: %w", runtime.Name(), err)
	}
	return nil
}

func (r *run) load(ctx context.Context, origin *spool) error {
	ctx, cancel := context.WithTimeout(ctx, transferTime)
	defer cancel()
	load := runtimes.Load{Remove: r.submission.Job.Remove, Files: r.order.Files}
	if origin != nil {
		archive, err := unpacker(origin.reader())
		if err != nil {
			return err
		}
		defer archive.Close()
		load.Archive = archive
	}
	return r.sandbox.Load(ctx, load)
}

func (r *run) releaseSandbox() {
	if r.sandbox != nil {
		r.sandbox.Release(!r.hitLimit)
		r.sandbox = nil
	}
}

// discardSandbox destroys the sandbox at once.
func (r *run) discardSandbox() {
	r.hitLimit = true
	r.releaseSandbox()
	r.hitLimit = false
}
