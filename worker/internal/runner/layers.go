package runner

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
)

// A kept workspace within these bounds is loaded into a warm sandbox sooner than one can be started with its layers.
const (
	smallBytes   = 4 << 20
	smallEntries = 512
)

// Arrange decides whether the base's workspace is mounted, or loaded as an archive. It is called once, before PeakMB.
func (r *Request) Arrange() {
	// A template's layers are the same for many jobs, and so are in warm sandboxes.
	r.mounts = r.CanMount && len(r.Base.Layers) > 0 && (r.Base.Environment == nil || r.Live || r.overlaid() || !isSmall(r.Base.Layers))
	if !r.mounts {
		r.InputBytes += layers.Bytes(r.Base.Layers)
	}
}

func isSmall(list []store.Layer) bool {
	var bytes, entries int64
	for _, stored := range list {
		bytes, entries = bytes+stored.Bytes, entries+int64(stored.Entries)
	}
	return bytes <= smallBytes && entries <= smallEntries
}

// overlaid reports whether files leave a sandbox as its changes. Otherwise they leave as the whole workspace.
func (r *Request) overlaid() bool { return r.mounts || r.Storage.WritableRoot || r.Storage.OnDisk }

// openBase makes the base ready for the first sandbox.
func (r *Run) openBase(ctx context.Context) error {
	request, base := &r.request, r.request.Base
	if len(base.All()) == 0 {
		return nil
	}
	defer request.OnStage("load")
	if request.mounts {
		request.Storage.Workspace = r.runner.Layers.Mountable(request.Queue, base.Layers)
	} else if len(base.Layers) > 0 {
		if capacity := r.runner.CapacityMB; request.InputBytes>>20 > int64(capacity) {
			problem := fmt.Sprintf("the workspace's %d MB must lie in memory on this runtime, and the worker has %d MB", request.InputBytes>>20, capacity)
			return &jobs.InvalidError{Field: "from", Problem: problem}
		}
		err := layers.Compress(&r.spool, func(to io.Writer) error {
			size, err := r.runner.Layers.Flatten(ctx, to, request.Queue, base.Layers)
			// The recorded size is not exact where files have several names.
			r.workspaceBytes += max(0, size.Bytes-layers.Bytes(base.Layers))
			return err
		})
		if err != nil {
			return cmp.Or(r.blame(err), fmt.Errorf("the workspace could not be fetched: %w", err))
		}
		r.before = r.spool.Section(0)
		request.Origin = r.before
	}
	return r.prepare(ctx)
}

// prepare has the host unpack the layers, which may take longer than a sandbox's start is given.
// A failure that is not the job's comes again at that start, which knows what to make of it.
func (r *Run) prepare(ctx context.Context) error {
	prepareCtx, cancel := context.WithTimeout(ctx, r.transferTime())
	defer cancel()
	return r.blame(r.runner.prepare(prepareCtx, r.request.Runtime, r.spec(r.request.Steps[0])))
}

// blame gives a *jobs.InvalidError for an error that what the job asks for has caused, and otherwise nil.
func (r *Run) blame(err error) error {
	if unknown, ok := errors.AsType[*runtimes.UserError](err); ok {
		return &jobs.InvalidError{Field: "user", Problem: unknown.Problem}
	}
	if !errors.Is(err, layers.ErrLost) && !errors.Is(err, layer.ErrDamaged) {
		return nil
	}
	field := "from"
	if r.request.Base.Environment == nil {
		field = "template"
	}
	return &jobs.InvalidError{Field: field, Problem: fmt.Sprintf("its files cannot be read: %.300s", err)}
}

// transferTime bounds the moving of the job's files, however many there are.
func (r *Run) transferTime() time.Duration {
	const slowestBytesPerSecond = 4 << 20
	bytes := r.workspaceBytes + layers.Unpacked(r.request.Base.All())
	for _, draft := range slices.Concat(r.rootDrafts, r.workspaceDrafts) {
		bytes += draft.Bytes
	}
	return TransferTimeout + time.Duration(bytes/slowestBytesPerSecond)*time.Second
}

// beginTransfer gives the sandbox, and the context, the time to move the job's files out.
func (r *Run) beginTransfer(ctx context.Context) (context.Context, context.CancelFunc) {
	r.sandbox.SetDeadline(time.Now().Add(r.transferTime()))
	return context.WithTimeout(ctx, r.transferTime())
}

// seal reads what has changed in an overlaid sandbox, in which no more steps run. The job's later sandboxes start with it.
func (r *Run) seal(ctx context.Context, maxBytes int64) error {
	if r.sealed {
		return nil
	}
	changing, ok := r.sandbox.Sandbox.(runtimes.Changing)
	if !ok {
		return fmt.Errorf("%w: it cannot tell its changes", runtimes.ErrNoStorage)
	}
	draft := func(tree runtimes.Tree) (*layers.Draft, error) {
		return r.runner.Layers.Draft(func(to io.Writer) error { return changing.Changes(ctx, tree, to, maxBytes) })
	}
	var root *layers.Draft
	workspace, err := draft(runtimes.TreeWorkspace)
	if err == nil && r.request.Storage.WritableRoot {
		root, err = draft(runtimes.TreeRoot)
	}
	if err != nil {
		workspace.Close()
		return err
	}
	request := &r.request
	lay := func(draft *layers.Draft, drafts *[]*layers.Draft, mounted *[]runtimes.Layer) {
		if draft == nil || draft.Entries == 0 {
			draft.Close()
			return
		}
		*drafts, *mounted = append(*drafts, draft), append(slices.Clip(*mounted), draft.Mountable(request.Queue))
	}
	lay(root, &r.rootDrafts, &request.Storage.Root)
	lay(workspace, &r.workspaceDrafts, &request.Storage.Workspace)
	request.Origin, request.Remove, request.Files, request.Fill = nil, nil, nil, nil
	r.sealed, r.workspaceBytes, request.CarriedEntries = true, 0, 0
	return nil
}

// handOn seals the sandbox and destroys it, so that the next ones can start.
func (r *Run) handOn(ctx context.Context, limit int64) error {
	// A folder that was renamed is copied whole.
	limit += 2 * layers.Unpacked(r.request.Base.All())
	if err := r.seal(ctx, limit); err != nil {
		return explainExport(err, limit)
	}
	r.releaseSandbox(false)
	return r.prepare(ctx)
}

// readWorkspace says in the result why a workspace cannot be kept.
func (r *Run) readWorkspace(ctx context.Context) (err error) {
	request, kept, limitMB := &r.request, r.result.Workspace, cmp.Or(r.request.KeepMB, r.runner.WorkspaceMB)
	limit, tooLarge := int64(limitMB)<<20, fmt.Sprintf("the workspace is larger than the limit of %d MB", limitMB)
	if request.Storage.WritableRoot {
		tooLarge = fmt.Sprintf("the workspace, or what has changed in the root, is larger than the limit of %d MB", limitMB)
	}
	if kept.Bytes = r.workspaceBytes; kept.Bytes > limit && !request.overlaid() {
		kept.Reason = tooLarge
		return nil
	}
	if request.mounts {
		kept.Bytes += layers.Bytes(request.Base.Layers)
	}
	// An archive has no room for a root.
	asArchive := request.KeepArchive && !request.Storage.WritableRoot && len(request.Base.Root) == 0 && kept.Bytes <= int64(r.runner.ArchiveMB)<<20
	switch {
	case asArchive:
		r.Workspace, err = r.export(ctx, limit)
	case request.overlaid():
		err = r.seal(ctx, limit)
		kept.Bytes = layers.Bytes(request.Base.Layers)
		for _, draft := range r.workspaceDrafts {
			kept.Bytes = max(0, kept.Bytes+draft.Growth)
		}
	default:
		err = r.draftDifference(ctx, limit)
	}
	switch refusal, refused := errors.AsType[*runtimes.ExportError](err); {
	case refused:
		kept.Reason = refusal.Problem
	case errors.Is(err, runtimes.ErrTooLarge):
		kept.Reason = tooLarge + ", counting the holes in sparse files and a header for each entry"
	case err != nil:
		return err
	case asArchive:
	case kept.Bytes > limit, request.KeepMB == 0 && r.rootBytes() > limit:
		kept.Reason = tooLarge
	default:
		r.keepable = true
	}
	return nil
}

// rootBytes is what this job and all that it comes from have written to the root.
func (r *Run) rootBytes() int64 {
	bytes := layers.Unpacked(r.request.Base.Root) - r.request.Base.TemplateBytes
	for _, draft := range r.rootDrafts {
		bytes += draft.Bytes
	}
	return bytes
}

// export gives the whole workspace, compressed.
func (r *Run) export(ctx context.Context, limit int64) (*io.SectionReader, error) {
	start := r.spool.Size()
	if err := layers.Compress(&r.spool, func(to io.Writer) error { return r.sandbox.Export(ctx, to, limit) }); err != nil {
		return nil, err
	}
	return r.spool.Section(start), nil
}

// draftDifference finds the changes to a workspace that was loaded, by comparing all of it.
func (r *Run) draftDifference(ctx context.Context, limit int64) error {
	after, err := r.runner.Layers.Draft(func(to io.Writer) error { return r.sandbox.Export(ctx, to, limit) })
	if err != nil {
		return err
	}
	changes := after
	if r.before != nil {
		defer after.Close()
		changes, err = r.runner.Layers.Draft(func(to io.Writer) error {
			before := func() (io.ReadCloser, error) { return layers.Decompress(r.before), nil }
			return layer.Subtract(to, before, after.Open, r.runner.Layers.Checked(runtimes.TreeWorkspace))
		})
		if err != nil {
			return err
		}
		changes.Growth = after.Bytes - layers.Bytes(r.request.Base.Layers)
	}
	r.workspaceDrafts = append(r.workspaceDrafts, changes)
	return nil
}

// Keepable reports whether there are files for Keep to store.
func (r *Run) Keepable() bool { return r.keepable }

// Keep stores what has changed, and gives the base with that on top. The holder must hold the base already, and then holds all.
// After an error it may be called again.
func (r *Run) Keep(ctx context.Context, holder store.Holder) (kept store.Workspace, err error) {
	request, stored := &r.request, r.runner.Layers
	kept.TemplateBytes = request.Base.TemplateBytes
	if kept.Environment, err = json.Marshal(request.Environment); err != nil {
		return kept, err
	}
	if kept.Root, err = stored.Extend(ctx, holder, runtimes.TreeRoot, request.Base.Root, r.rootDrafts...); err != nil {
		return kept, err
	}
	if r.live != nil {
		kept.Layers, err = r.live.keepWorkspace(ctx, holder, r)
	} else {
		kept.Layers, err = stored.Extend(ctx, holder, runtimes.TreeWorkspace, request.Base.Layers, r.workspaceDrafts...)
	}
	if err != nil {
		return kept, err
	}
	if request.CanMount {
		next := r.spec(request.Steps[0])
		next.Storage.Root, next.Storage.Workspace = stored.Mountable(request.Queue, kept.Root), nil
		if request.Storage.WritableRoot || !isSmall(kept.Layers) {
			next.Storage.Workspace = stored.Mountable(request.Queue, kept.Layers)
		}
		r.runner.prepareLater(request.Runtime, next, r.transferTime())
	}
	return kept, nil
}
