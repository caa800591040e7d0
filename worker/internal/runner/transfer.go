package runner

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/plan"
)

const (
	maxArtifacts = 1000
	// An artifact beyond the inline limits, each or together, does not travel in the result.
	inlineArtifactBytes  = 1 << 20
	inlineArtifactsBytes = 4 << 20
)

// Artifact is a file that the job asked for. Content is nil if its bytes are inline.
type Artifact struct {
	jobs.Artifact
	Content *io.SectionReader
}

// collect reads the artifacts and the workspace out of the sandbox. They wait in the spool, so that an
// outage of the object store cannot cost the sandbox's content.
func (r *Run) collect(ctx context.Context) error {
	wantsArtifacts := len(r.request.Artifacts) > 0
	wantsWorkspace := r.request.KeepWorkspace && (!r.request.KeepOnlySuccess || r.result.Status == jobs.StatusSucceeded)
	if !wantsArtifacts && !wantsWorkspace {
		return nil
	}
	if r.sandbox == nil {
		const gone = "the limit ended the whole sandbox, and the workspace with it"
		if wantsArtifacts {
			r.result.ArtifactsOmitted = gone
		}
		if wantsWorkspace {
			r.result.Workspace.Reason = gone
		}
		return nil
	}
	ctx, cancel := r.beginTransfer(ctx)
	defer cancel()
	if wantsArtifacts {
		if err := r.readArtifacts(ctx, r.sandbox); err != nil {
			return fmt.Errorf("the artifacts could not be read: %w", err)
		}
	}
	if wantsWorkspace {
		if err := r.readWorkspace(ctx); err != nil {
			return fmt.Errorf("the workspace could not be read: %w", err)
		}
	}
	return nil
}

func (r *Run) readArtifacts(ctx context.Context, sandbox runtimes.Steps) (err error) {
	inlineRoom := int64(inlineArtifactsBytes)
	collect := runtimes.Collect{Globs: r.request.Artifacts, MaxFiles: maxArtifacts, MaxBytes: int64(r.runner.ArtifactsMB) << 20}
	r.result.ArtifactsOmitted, err = sandbox.Collect(ctx, collect, func(path string, size int64, content io.Reader) (err error) {
		artifact := Artifact{Artifact: jobs.Artifact{Path: path, Size: size}}
		if size <= min(inlineArtifactBytes, inlineRoom) {
			inlineRoom -= size
			artifact.Base64 = make([]byte, size)
			_, err = io.ReadFull(content, artifact.Base64)
		} else {
			start := r.spool.Size()
			_, err = io.CopyN(&r.spool, content, size)
			artifact.Content = r.spool.Section(start)
		}
		r.Artifacts = append(r.Artifacts, artifact)
		return err
	})
	return err
}

var (
	// errUnmovable is the program's doing, and so a verdict.
	errUnmovable = errors.New("the workspace cannot move to the next step's sandbox")
	errMoreRoom  = errors.New("the workspace needs a sandbox with room for more entries")
)

// needsMove reports whether next needs its sandbox resized, or else one of its own. What a build has added must not count against a run step's disk.
func needsMove(step, next plan.Step, grew bool) bool {
	a, b := step.Limits, next.Limits
	a.TimeoutS, a.CPUS, a.OutputBytes = b.TimeoutS, b.CPUS, b.OutputBytes
	return a != b || (grew && step.Kind == jobs.KindBuild && next.Kind != jobs.KindBuild)
}

// PeakMB is the most memory that the steps can hold, with their files and output. Each move carries all that was
// written so far, and holds it twice for a moment. Of the tests it counts one, as more run only where there is room.
func (r Request) PeakMB() (peak int) {
	carried := int(r.InputBytes >> 20)
	steps := r.stepsBeforeTests()
	for i, step := range steps {
		if i > 0 && needsMove(r.Steps[i-1], step, true) {
			carried += r.Steps[i-1].Limits.DiskMB
			peak = max(peak, r.filesMB(carried, carried))
		}
		peak = max(peak, r.filesMB(carried, step.Limits.DiskMB)+step.Limits.MemoryMB+len(step.Stdin)>>20+step.OutputMB())
	}
	if len(steps) > 0 {
		carried += steps[len(steps)-1].Limits.DiskMB
	}
	for _, test := range r.Tests {
		peak = max(peak, r.testMB(test, carried))
	}
	return peak
}

// filesMB is the memory that a sandbox's files can take. Mounted layers take none until they are changed.
func (r Request) filesMB(carriedMB, diskMB int) int {
	size := guest.InMemory(runtimes.Size{CarryMB: carriedMB, DiskMB: diskMB + r.rewriteMB}, r.Storage.OnDisk)
	return size.CarryMB + size.DiskMB
}

// changeSize gives the next step a sandbox of its size with the workspace in it: this one, if it can be resized.
func (r *Run) changeSize(ctx context.Context, step, next plan.Step) error {
	if err := r.checkRoomToCarry(step, next); err != nil {
		return err
	}
	ctx, cancel := r.beginTransfer(ctx)
	defer cancel()
	switch err := r.sandbox.Resize(ctx, r.spec(next).Size); {
	case errors.Is(err, runtimes.ErrFixedSize) && r.request.overlaid():
		if err = r.handOn(ctx, r.moveLimit(step)); err == nil {
			r.sandbox, err = r.openSandbox(ctx, next, func(ctx context.Context, target *pool.Lease) error { return target.Load(ctx, runtimes.Load{}) })
		}
		return err
	case errors.Is(err, runtimes.ErrFixedSize):
		return r.moveWorkspace(ctx, step, next)
	case err != nil:
		return fmt.Errorf("the sandbox could not be given the next step's limits: %w", err)
	}
	r.request.OnStage("load")
	return nil
}

func (r *Run) checkRoomToCarry(step, next plan.Step) error {
	if r.request.Storage.OnDisk {
		return nil
	}
	// The reservation was cut to the worker's capacity, so that is the bound.
	heldMB := int((r.workspaceBytes + r.entryBytes(next)) >> 20)
	if room := max(r.runner.CapacityMB-next.Limits.MemoryMB-next.Limits.DiskMB, step.Limits.DiskMB+int(r.request.InputBytes>>20)); heldMB > room {
		return fmt.Errorf("%w: it has grown to %d MB, and this worker has room for %d", errUnmovable, heldMB, room)
	}
	return nil
}

// moveWorkspace carries the workspace over to a sandbox of the next step's size.
func (r *Run) moveWorkspace(ctx context.Context, step, next plan.Step) error {
	target, err := r.openSandbox(ctx, next, func(ctx context.Context, target *pool.Lease) error { return r.copyWorkspace(ctx, step, next, target) })
	if errors.Is(err, errMoreRoom) {
		return r.changeSize(ctx, step, next)
	}
	if err != nil {
		return err
	}
	r.releaseSandbox(!r.hitLimit)
	r.sandbox, r.result.Reused = target, r.result.Reused || target.Reused
	return nil
}

func (r *Run) copyWorkspace(ctx context.Context, step, next plan.Step, target *pool.Lease) error {
	limit := r.moveLimit(step)
	toLoad, forLoad := io.Pipe()
	toCount, forCount := io.Pipe()
	exported, counted := make(chan error, 1), make(chan int, 1)
	go func() {
		err := r.sandbox.Export(ctx, io.MultiWriter(forLoad, forCount), limit)
		forLoad.CloseWithError(err)
		forCount.CloseWithError(err)
		exported <- err
	}()
	go func() {
		counted <- countEntries(toCount)
		_, _ = io.Copy(io.Discard, toCount)
	}()
	loadErr := target.Load(ctx, runtimes.Load{Archive: toLoad})
	// Load may stop early. Export must run to its end, or its sandbox is of no more use.
	_, _ = io.Copy(io.Discard, toLoad)
	exportErr, room := <-exported, r.spec(next).Size.CarryEntries
	r.request.CarriedEntries = <-counted
	refused, isRefused := errors.AsType[*runtimes.LoadError](loadErr)
	switch {
	case exportErr != nil:
		return final{explainExport(exportErr, limit)}
	case r.spec(next).Size.CarryEntries > room:
		// Entries seldom need room of their own, so they are only counted on the way.
		return final{errMoreRoom}
	case isRefused:
		return final{fmt.Errorf("%w: %.300s", errUnmovable, refused.Problem)}
	case loadErr != nil:
		return fmt.Errorf("the workspace could not be moved to the next step's sandbox: %w", loadErr)
	}
	return nil
}

// moveLimit bounds the archive of what a step has left. Twice leaves room for its headers.
// A sparse file takes no disk, but travels at its full length.
func (r *Run) moveLimit(step plan.Step) int64 {
	return 2*(r.workspaceBytes+int64(step.Limits.DiskMB)<<20) + r.entryBytes(step) + 64<<20
}

// explainExport tells what the program has caused from a fault of ours.
func explainExport(err error, limit int64) error {
	if unwritable, ok := errors.AsType[*runtimes.ExportError](err); ok {
		return fmt.Errorf("%w: %.300s", errUnmovable, unwritable.Problem)
	}
	if errors.Is(err, runtimes.ErrTooLarge) {
		return fmt.Errorf("%w: its sparse files pass %d MB", errUnmovable, limit>>20)
	}
	return fmt.Errorf("the workspace could not be moved to the next step's sandbox: %w", err)
}

// entryBytes is the memory that a step's sandbox allows for a great number of carried entries.
func (r *Run) entryBytes(step plan.Step) int64 {
	return int64(r.spec(step).Size.CarryEntries) * runtimes.EntryBytes
}

// countOrigin has the first sandbox made with room for the entries of a kept workspace, which its recorded size leaves out.
func (r *Run) countOrigin() error {
	archive := layers.Decompress(r.request.Origin)
	defer archive.Close()
	// No larger archive is kept, but a queue's publishers can write to its bucket.
	r.request.CarriedEntries = countEntries(io.LimitReader(archive, int64(r.runner.WorkspaceMB)<<20))
	if capacity := r.runner.CapacityMB; r.entryBytes(r.request.Steps[0])>>20 > int64(capacity) {
		problem := fmt.Sprintf("the workspace's %d files and folders need more than the worker's capacity of %d MB", r.request.CarriedEntries, capacity)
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
