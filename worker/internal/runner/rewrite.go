package runner

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// mostRewriteInMemoryMB is the largest mounted workspace whose changes stay in memory, where a sandbox starts sooner.
const mostRewriteInMemoryMB = 256

// LeaveRoomToRewrite lets a job change all of a mounted workspace, as it could a loaded one. An overlay copies a whole file
// for the least change, and deleting one frees nothing. It is called once, after Arrange and before PeakMB.
func (r *Request) LeaveRoomToRewrite(hasDisk bool, capacityMB int) {
	if !r.mounts {
		return
	}
	r.rewriteMB = runtimes.CarryClass(layers.Bytes(r.Base.Layers))
	if !hasDisk {
		r.rewriteMB = min(r.rewriteMB, plan.MostDiskInMemoryMB, capacityMB)
	} else if r.rewriteMB > mostRewriteInMemoryMB || r.PeakMB() > capacityMB {
		r.Storage.OnDisk = true
	}
}

func (r *Request) withRoomToRewrite(size runtimes.Size) runtimes.Size {
	if r.rewriteMB == 0 {
		return size
	}
	entries := 0
	for _, stored := range r.Base.Layers {
		entries += stored.Entries
	}
	size.DiskMB, size.CarryEntries = size.DiskMB+r.rewriteMB, size.CarryEntries+runtimes.EntriesClass(entries, r.rewriteMB)
	return size
}

// judgeGrowth fails a step that has succeeded only by taking the room to rewrite for new files. The kernel cannot tell the two apart.
func (r *Run) judgeGrowth(ctx context.Context, step plan.Step, outcome runtimes.Outcome) (verdict, error) {
	succeeded := verdict{status: jobs.StatusSucceeded}
	excess := outcome.WorkspaceBytes - r.workspaceBytes - int64(step.Limits.DiskMB)<<20
	if r.request.Storage.OnDisk {
		// A disk's own records count as used.
		excess -= int64(step.Limits.DiskMB+r.request.rewriteMB)<<20/64 + 16<<20
	}
	changing, ok := r.sandbox.Sandbox.(runtimes.Changing)
	// A program that has met the kernel's limit has coped with it.
	if !ok || r.request.rewriteMB == 0 || excess <= 0 || outcome.Limit != "" || outcome.SandboxEnded {
		return succeeded, nil
	}
	ctx, cancel := r.beginTransfer(ctx)
	defer cancel()
	changes, forChanges := io.Pipe()
	defer func() { _ = changes.Close() }()
	limit := r.moveLimit(step) + 2*layers.Unpacked(r.request.Base.All())
	go func() { forChanges.CloseWithError(changing.Changes(ctx, runtimes.TreeWorkspace, forChanges, limit)) }()
	switch size, err := layer.Measure(changes, r.runner.Layers.Checked(runtimes.TreeWorkspace)); {
	case errors.Is(err, runtimes.ErrTooLarge):
		return succeeded, nil // Sparse files hide the answer, and the kernel's limit has held.
	case err != nil:
		return succeeded, fmt.Errorf("the workspace could not be measured: %w", err)
	case excess <= size.Hidden:
		return succeeded, nil
	}
	return verdict{jobs.StatusFailed, jobs.ReasonDiskFull, fmt.Sprintf("Step %q added more than its disk limit, disk_mb, of %d MB.", step.Name, step.Limits.DiskMB)}, nil
}
