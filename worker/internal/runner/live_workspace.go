package runner

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
)

// lastKept is a stored workspace that a live sandbox has lately had. The next one that it keeps need only store how it differs.
type lastKept struct {
	layers []store.Layer
	// changes is the hash of the sandbox's changes at that time, if it is known.
	changes string
}

// frozen calls read while no program runs.
func (l *Live) frozen(ctx context.Context, read func() error) error {
	l.freezing.Lock()
	defer l.freezing.Unlock()
	err := l.Freeze(ctx)
	if err == nil {
		err = read()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), killTimeout)
	defer cancel()
	if thawErr := l.Thaw(ctx); thawErr != nil {
		return errors.Join(thawErr, l.Destroy(ctx))
	}
	return err
}

// readToKeep readies a run for Keep. Its program has run, so a failure is only a reason in the result.
func (l *Live) readToKeep(ctx context.Context, run *Run) {
	// What a sandbox has changed counts from its own start.
	request := l.opened.request
	request.Artifacts = run.request.Artifacts
	run.request, run.before, run.sandbox, run.live = request, l.opened.before, l.opened.sandbox, l
	defer func() { run.sandbox = nil }()
	run.request.CanMount = false // The next job is likely to run here too, so nothing is unpacked ahead.
	if err := l.frozen(ctx, func() error { return run.readWorkspace(ctx) }); err != nil {
		run.result.Workspace.Reason = fmt.Sprintf("the workspace could not be read: %.300s", err)
	}
}

// keepWorkspace stores a run's workspace. Its draft has all that the sandbox has ever changed, most of which earlier jobs may have stored.
func (l *Live) keepWorkspace(ctx context.Context, holder store.Holder, run *Run) (list []store.Layer, err error) {
	stored, base, changes := run.runner.Layers, run.request.Base.Layers, run.workspaceDrafts
	if len(changes) == 0 {
		return base, nil
	}
	now, last := changes[0], l.lastKept.Load()
	if last != nil && (last.changes == now.SHA256 || now.Bytes > smallBytes) {
		if err := stored.Records.HoldLayers(ctx, holder, last.layers); errors.Is(err, store.ErrLayerGone) {
			last = nil
		} else if err != nil {
			return nil, err
		} else if last.changes == now.SHA256 {
			return last.layers, nil
		}
	}
	if last != nil && now.Bytes > smallBytes {
		before := flattened(ctx, stored, stored.Mountable(holder.Queue, last.layers))
		after := flattened(ctx, stored, append(stored.Mountable(holder.Queue, base), now.Mountable(holder.Queue)))
		since, err := stored.Draft(func(to io.Writer) error {
			return layer.Subtract(to, before, after, stored.Checked(runtimes.TreeWorkspace))
		})
		if err != nil {
			return nil, err
		}
		defer since.Close()
		since.Growth = layers.Bytes(base) + now.Growth - layers.Bytes(last.layers)
		base, changes = last.layers, []*layers.Draft{since}
	}
	if list, err = stored.Extend(ctx, holder, runtimes.TreeWorkspace, base, changes...); err == nil {
		l.lastKept.Store(&lastKept{list, now.SHA256})
	}
	return list, err
}

// flattened gives the whole tree that layers make.
func flattened(ctx context.Context, stored *layers.Store, list []runtimes.Layer) layer.Source {
	var sources []layer.Source
	for _, one := range list {
		sources = append(sources, func() (io.ReadCloser, error) { return one.Open(ctx) })
	}
	if len(sources) == 1 {
		return sources[0] // The lowest layer has nothing to delete.
	}
	return func() (io.ReadCloser, error) {
		return piped(func(to io.Writer) error {
			_, err := layer.Merge(to, nil, sources, stored.Checked(runtimes.TreeWorkspace))
			return err
		}), nil
	}
}

func piped(write func(to io.Writer) error) io.ReadCloser {
	reader, writer := io.Pipe()
	go func() { writer.CloseWithError(write(writer)) }()
	return reader
}

// takeWorkspace makes the workspace the one that a request starts from. It touches only what differs, so programs keep their open files and folders.
func (l *Live) takeWorkspace(ctx context.Context, run *Run) error {
	request, stored := run.request, run.runner.Layers
	ctx, cancel := context.WithTimeout(ctx, run.transferTime())
	defer cancel()
	wanted, options := flattened(ctx, stored, stored.Mountable(request.Queue, request.Base.Layers)), stored.Checked(runtimes.TreeWorkspace)
	options.MaxBytes = 2 * int64(run.runner.WorkspaceMB) << 20
	if request.Origin != nil {
		wanted = func() (io.ReadCloser, error) { return layers.Decompress(request.Origin), nil }
	}
	var present, difference *layers.Draft
	defer func() { present.Close(); difference.Close() }()
	err := l.frozen(ctx, func() (err error) {
		present, err = stored.Draft(func(to io.Writer) error { return l.Export(ctx, to, options.MaxBytes) })
		return err
	})
	if err == nil {
		difference, err = stored.Draft(func(to io.Writer) error { return layer.Subtract(to, present.Open, wanted, options) })
	}
	if err == nil && difference.Entries > 0 {
		if err = l.clearWay(ctx, present, difference); err == nil {
			content := piped(func(to io.Writer) error { return withoutDeletions(to, difference) })
			defer content.Close()
			err = l.FilesAs("").Unpack(ctx, runtimes.WorkspaceDir, content)
		}
	}
	_, refused := errors.AsType[*runtimes.RefusedError](err)
	switch {
	case refused, slices.ContainsFunc([]error{runtimes.ErrTooLarge, layers.ErrLost, layer.ErrDamaged}, func(cause error) bool { return errors.Is(err, cause) }):
		return &jobs.InvalidError{Field: "from", Problem: fmt.Sprintf("its files cannot replace the sandbox's: %.300s", err)}
	case err != nil:
		return fmt.Errorf("the kept workspace could not be laid out: %w", err)
	case request.Origin == nil:
		l.lastKept.Store(&lastKept{layers: request.Base.Layers})
	}
	return nil
}

// clearWay removes what a difference deletes, and what it turns into a folder or from one.
func (l *Live) clearWay(ctx context.Context, present, difference *layers.Draft) error {
	stream, err := present.Open()
	if err != nil {
		return err
	}
	defer stream.Close()
	olds, old := tar.NewReader(stream), &tar.Header{}
	return eachEntry(difference, func(now *tar.Header, _ io.Reader) (err error) {
		name := path.Clean(now.Name)
		for old != nil && (old.Name == "" || path.Clean(old.Name) == "." || layer.Compare(path.Clean(old.Name), name) < 0) {
			if old, err = olds.Next(); err != nil && !errors.Is(err, io.EOF) {
				return err
			}
		}
		if old == nil || path.Clean(old.Name) != name || now.Typeflag != tar.TypeChar && (old.Typeflag == tar.TypeDir) == (now.Typeflag == tar.TypeDir) {
			return nil
		}
		if err := l.Remove(ctx, path.Join(runtimes.WorkspaceDir, name)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}

func withoutDeletions(to io.Writer, difference *layers.Draft) error {
	archive := tar.NewWriter(to)
	err := eachEntry(difference, func(header *tar.Header, content io.Reader) error {
		if header.Typeflag == tar.TypeChar {
			return nil
		}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err := io.Copy(archive, content)
		return err
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func eachEntry(draft *layers.Draft, visit func(header *tar.Header, content io.Reader) error) error {
	stream, err := draft.Open()
	if err != nil {
		return err
	}
	defer stream.Close()
	for entries := tar.NewReader(stream); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = visit(header, entries)
		}
		if err != nil {
			return err
		}
	}
}
