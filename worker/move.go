package worker

import (
	"archive/tar"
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
		peak = max(peak, carried+step.Limits.MemoryMB+step.Limits.DiskMB+len(step.Stdin)>>20)
	}
	return peak
}

// moveWorkspace carries the workspace over to a sandbox of the next step's size.
func (r *run) moveWorkspace(ctx context.Context, step, next plan.Step) error {
	// The reservation was cut to the worker's capacity, so that is the bound.
	heldMB, capacity := int((r.workspaceBytes+r.entryBytes(next))>>20), r.config.Offer.CapacityMB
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
	limit := 2*(r.workspaceBytes+int64(step.Limits.DiskMB)<<20) + r.entryBytes(step) + 64<<20
	reader, writer := io.Pipe()
	exported := make(chan error, 1)
	go func() {
		err := r.sandbox.Export(ctx, writer, limit)
		writer.CloseWithError(err)
		exported <- err
	}()
	toLoad, fromCount := io.Pipe()
	counted := make(chan int, 1)
	go func() {
		passing := io.TeeReader(reader, fromCount)
		counted <- countEntries(passing)
		_, err := io.Copy(io.Discard, passing)
		fromCount.CloseWithError(err)
	}()
	loadErr := target.Load(ctx, runtimes.Load{Archive: toLoad})
	// Load may stop early. Export must run to its end, or its sandbox is of no more use.
	_, _ = io.Copy(io.Discard, toLoad)
	exportErr := <-exported
	// Entries seldom need room of their own, so they are counted on the way, and the move is then made again.
	room := r.spec(next).Size.CarryEntries
	if r.order.CarriedEntries = <-counted; exportErr == nil && r.spec(next).Size.CarryEntries > room {
		target.Release(false)
		return r.moveWorkspace(ctx, step, next)
	}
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

// entryBytes is the memory that a step's sandbox allows for a great number of carried entries.
func (r *run) entryBytes(step plan.Step) int64 {
	return int64(r.spec(step).Size.CarryEntries) * runtimes.EntryBytes
}

// countOrigin has the first sandbox made with room for the entries of a kept workspace, which its recorded size leaves out.
func (r *run) countOrigin(origin *spool) error {
	archive, err := unpacker(origin.reader())
	if err != nil {
		return err
	}
	defer archive.Close()
	// No larger archive is kept, but a queue's publishers can write to its bucket.
	r.order.CarriedEntries = countEntries(io.LimitReader(archive, int64(r.config.WorkspaceMB)<<20))
	if capacity := r.config.Offer.CapacityMB; capacity > 0 && r.entryBytes(r.order.Steps[0])>>20 > int64(capacity) {
		problem := fmt.Sprintf("the workspace's %d files and folders need more than the worker's capacity of %d MB", r.order.CarriedEntries, capacity)
		return &jobs.InvalidError{Field: "from", Problem: problem}
	}
	return nil
}

// countEntries stops where a tar stream is damaged, and leaves it to Load to say so.
func countEntries(archive io.Reader) (count int) {
	for entries := tar.NewReader(archive); ; count++ {
		if _, err := entries.Next(); err != nil {
			return count
		}
	}
}

func unmovable(step plan.Step, cause error) ledger.Verdict {
	return ledger.Verdict{Status: jobs.StatusFailed, Reason: jobs.ReasonDiskFull, Message: fmt.Sprintf("After step %q %v.", step.Name, cause)}
}
