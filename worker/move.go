package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// errUnmovable is the program's doing, and so a verdict.
var errUnmovable = errors.New("the workspace cannot move to the next step's sandbox")

// needsMove reports whether next needs a sandbox of its own. What a build has added must not count against a run step's disk.
func needsMove(step, next plan.Step, grew bool) bool {
	a, b := step.Limits, next.Limits
	a.TimeoutS, a.OutputBytes = b.TimeoutS, b.OutputBytes
	return a != b || (grew && step.Kind == jobs.KindBuild && next.Kind != jobs.KindBuild)
}

// peakMB is the most memory that the steps can hold, with files. Each move carries all that was
// written so far, and holds it twice for a moment.
func peakMB(steps []plan.Step, inputBytes int64) (peak int) {
	carried := int(inputBytes >> 20)
	for i, step := range steps {
		if i > 0 && needsMove(steps[i-1], step, true) {
			carried += steps[i-1].Limits.DiskMB
			peak = max(peak, 2*carried)
		}
		peak = max(peak, carried+step.Limits.MemoryMB+step.Limits.DiskMB)
	}
	return peak
}

// moveWorkspace carries the workspace over to a sandbox of the next step's size.
func (r *run) moveWorkspace(ctx context.Context, step, next plan.Step) error {
	// The reservation was cut to the worker's capacity, so that is the bound.
	heldMB, capacity := int(r.workspaceBytes>>20), r.config.Offer.CapacityMB
	if room := max(capacity-next.Limits.MemoryMB-next.Limits.DiskMB, step.Limits.DiskMB+int(r.order.inputBytes>>20)); heldMB > room {
		return fmt.Errorf("%w: it has grown to %d MB, and this worker has room for %d", errUnmovable, heldMB, room)
	}
	ctx, cancel := context.WithTimeout(ctx, transferTime)
	defer cancel()
	r.sandbox.SetDeadline(time.Now().Add(transferTime))
	target, err := r.acquire(ctx, next)
	if err != nil {
		return err
	}
	// Twice leaves room for the archive's headers. A sparse file takes no disk, but travels at its full length.
	limit := 2*(r.workspaceBytes+int64(step.Limits.DiskMB)<<20) + 64<<20
	reader, writer := io.Pipe()
	exported := make(chan error, 1)
	go func() {
		err := r.sandbox.Export(ctx, writer, limit)
		writer.CloseWithError(err)
		exported <- err
	}()
	loadErr := target.Load(ctx, runtimes.Load{Archive: reader})
	// Load may stop early. Export must run to its end, or its sandbox is of no more use.
	_, _ = io.Copy(io.Discard, reader)
	exportErr := <-exported
	if loadErr == nil && exportErr == nil {
		r.releaseSandbox()
		r.sandbox, r.hitLimit = target, false
		r.result.Reused = r.result.Reused || target.Reused
		r.lap("load")
		return nil
	}
	target.Release(false)
	var refused *runtimes.LoadError
	switch {
	case errors.Is(exportErr, runtimes.ErrTooLarge):
		return fmt.Errorf("%w: its sparse files pass %d MB, or a path is too long", errUnmovable, limit>>20)
	case exportErr == nil && errors.As(loadErr, &refused):
		return fmt.Errorf("%w: %.300s", errUnmovable, refused.Problem)
	}
	return fmt.Errorf("the workspace could not be moved to the next step's sandbox: %w", errors.Join(exportErr, loadErr))
}

func unmovable(step plan.Step, cause error) ledger.Verdict {
	return ledger.Verdict{Status: jobs.StatusFailed, Reason: jobs.ReasonDiskFull, Message: fmt.Sprintf("After step %q %v.", step.Name, cause)}
}
