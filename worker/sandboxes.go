package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// transferTime bounds the moving of a workspace or of artifacts into or out of a sandbox.
const transferTime = 5 * time.Minute

// errOutage marks a fault that every job would meet just now.
var errOutage = errors.New("the runtime is away")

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
	return lease, nil
}

// openFirstSandbox tries a few, at no cost to the job: a warm one may have died unnoticed.
func (r *run) openFirstSandbox(ctx context.Context) error {
	origin, err := r.fetchOrigin(ctx)
	if err != nil {
		return err
	}
	if origin != nil {
		defer origin.discard()
	}
	const tries = 3
	for try := 1; ; try++ {
		if r.sandbox, err = r.acquire(ctx, r.order.Steps[0]); err == nil {
			r.result.Warm, r.result.Reused, r.result.Image = r.sandbox.Warm, r.sandbox.Reused, r.sandbox.ImageDigest()
			err = r.load(ctx, origin)
			r.lap("load")
		}
		if badInput := (*runtimes.LoadError)(nil); err == nil || errors.As(err, &badInput) || ctx.Err() != nil {
			return err
		}
		r.discardSandbox()
		if away := r.checkRuntime(ctx); away != nil {
			return away
		}
		if try == tries {
			return err
		}
	}
}

func (r *run) checkRuntime(ctx context.Context) error {
	checkCtx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	_, err := r.runtimes[r.order.Runtime].Check(checkCtx)
	if err == nil || ctx.Err() != nil {
		return nil
	}
	r.health.set(fmt.Errorf("runtime %s: %w", r.order.Runtime, err))
	return fmt.Errorf("%w: %w", errOutage, err)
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

// moveWorkspace carries the workspace over to a sandbox of the next step's size.
func (r *run) moveWorkspace(ctx context.Context, next plan.Step) error {
	ctx, cancel := context.WithTimeout(ctx, transferTime)
	defer cancel()
	r.sandbox.SetDeadline(time.Now().Add(transferTime))
	target, err := r.acquire(ctx, next)
	if err != nil {
		return err
	}
	reader, writer := io.Pipe()
	exported := make(chan error, 1)
	go func() {
		err := r.sandbox.Export(ctx, writer, math.MaxInt64)
		writer.CloseWithError(err)
		exported <- err
	}()
	err = target.Load(ctx, runtimes.Load{Archive: reader})
	if err == nil {
		// Load may stop at the archive's end mark, before the last padding.
		_, err = io.Copy(io.Discard, reader)
	}
	reader.CloseWithError(err)
	if err = errors.Join(err, <-exported); err != nil {
		target.Release(false)
		return fmt.Errorf("the workspace could not be moved to the next step's sandbox: %w", err)
	}
	r.releaseSandbox()
	r.sandbox, r.hitLimit = target, false
	r.result.Reused = r.result.Reused || target.Reused
	r.lap("load")
	return nil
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
