package images

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// Store is where images are kept.
type Store interface {
	HasImage(ctx context.Context, ref string) (bool, error)
	ImportImage(ctx context.Context, ref string, rootfs io.Reader, env []string) error
}

// Builder makes default images and puts them in a Store.
type Builder struct {
	Store Store
	// Progress, if set, gets a line for each stage of a build.
	Progress io.Writer
	// Mirror is the address of a Debian archive. Empty means the host's own, or else Debian's.
	Mirror string
	// CacheDir holds locks and the downloads that builds share. Empty means the user's cache folder.
	CacheDir string
}

// Build makes the image unless the store has it. Processes that want the same image wait for one
// build. If ref is not a default image, it does nothing and ours is false.
func (b Builder) Build(ctx context.Context, ref string) (ours bool, err error) {
	index := slices.Index(Refs(), ref)
	if index < 0 {
		return false, nil
	}
	if err := b.ensure(ctx, recipes[index], ref); err != nil {
		return true, fmt.Errorf("build the %s image: %w", recipes[index].name, err)
	}
	return true, nil
}

func (b Builder) ensure(ctx context.Context, r recipe, ref string) error {
	if present, err := b.Store.HasImage(ctx, ref); present || err != nil {
		return err
	}
	began := time.Now()
	report := func(stage string) {
		if b.Progress != nil {
			_, _ = fmt.Fprintf(b.Progress, "%s image [%3.0fs] %s\n", r.name, time.Since(began).Seconds(), stage)
		}
	}
	shared, err := openCache(b.CacheDir)
	if err != nil {
		return err
	}
	unlock, err := shared.lock(ctx, r.name, func() { report("waiting for a build that is already under way") })
	if err != nil {
		return err
	}
	defer unlock()
	if present, err := b.Store.HasImage(ctx, ref); present || err != nil {
		return err
	}

	downloads, err := shared.linkDownloads(r.name)
	if err != nil {
		return err
	}
	defer shared.keepDownloads(downloads)
	stage, err := stageRecipe(r)
	defer func() { _ = os.RemoveAll(stage) }()
	if err != nil {
		return err
	}
	run := bootstrap{recipe: r, mirror: b.Mirror, stage: stage, downloads: downloads, report: report}
	if err := b.importFrom(ctx, run, ref); err != nil {
		return err
	}
	report("ready as " + ref)
	return nil
}

// importFrom streams the root file system into the store. A failed build breaks the stream,
// so that part of an image is never taken for the whole.
func (b Builder) importFrom(ctx context.Context, run bootstrap, ref string) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	reader, writer := io.Pipe()
	built := make(chan struct{})
	go func() {
		defer close(built)
		// tar marks the end of its archive even when it fails, and Docker ignores a break after that mark.
		stream := &tailHolder{to: writer, lag: 2 * tarRecordBytes}
		err := run.writeRootfs(ctx, stream)
		if err == nil {
			_, err = stream.held.WriteTo(writer)
		}
		if err != nil {
			cancel(err)
		}
		_ = writer.CloseWithError(err)
	}()

	// The store's request is not held open through the minutes before the first byte.
	rootfs := bufio.NewReaderSize(reader, 1<<20)
	_, err := rootfs.Peek(1)
	if err == nil {
		err = b.Store.ImportImage(ctx, ref, rootfs, slices.Concat(base.env, run.recipe.env))
	}
	if err != nil {
		cancel(err)
		err = context.Cause(ctx)
	}
	_ = reader.CloseWithError(errors.New("the import has ended"))
	<-built
	return err
}

// tailHolder passes on all but the last bytes written to it.
type tailHolder struct {
	to   io.Writer
	lag  int
	held bytes.Buffer
}

func (l *tailHolder) Write(data []byte) (n int, err error) {
	n, _ = l.held.Write(data) // A buffer does not fail.
	if surplus := l.held.Len() - l.lag; surplus >= l.lag {
		_, err = l.to.Write(l.held.Next(surplus))
	}
	return n, err
}
