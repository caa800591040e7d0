//go:build linux

package agent

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// withPauses is act for work that goes through a stream. Each wait for that goes through pause, which lets other operations have their turn.
func (f files) withPauses(work func(pause func(wait func() error) error) error) error {
	leave, err := f.enter()
	if err == nil {
		err = work(func(wait func() error) (err error) {
			before := cmp.Or(leave(), wait())
			leave, err = f.enter()
			return cmp.Or(err, before)
		})
	}
	return cmp.Or(leave(), err)
}

// sendBody ends the body whether or not write succeeds, so that a reply can follow.
func (f files) sendBody(r *request, write func(body io.Writer) error) error {
	r.last = []wire.Frame{wire.EndOfBody}
	return f.withPauses(func(pause func(func() error) error) error {
		body := bufio.NewWriterSize(wire.BodyWriter(func(frames ...wire.Frame) error {
			if r.isCancelled() {
				return errCancelled
			}
			return pause(func() error { return r.Send(frames...) })
		}), wire.ChunkBytes)
		return cmp.Or(write(body), body.Flush())
	})
}

func (f files) pack(r *request, path string) error {
	top, err := f.open(path, 0)
	if err != nil {
		return err
	}
	defer func() { _ = top.Close() }()
	if info, err := top.Stat(); err != nil || (!info.IsDir() && !info.Mode().IsRegular()) {
		return cmp.Or(err, fmt.Errorf("%s is neither a folder nor a regular file", path))
	}
	return f.sendBody(r, func(body io.Writer) error { return tree.PackOpen(body, top, filepath.Base(path), math.MaxInt64) })
}

// unpack has only the user's rights, as programs can change a path between its check and its use.
func (f files) unpack(r *request, path string) error {
	return f.withPauses(func(pause func(func() error) error) error {
		if err := os.MkdirAll(path, 0o755); err != nil {
			return err
		}
		path, err := filepath.EvalSymlinks(path)
		if err != nil {
			return err
		}
		root, err := os.OpenRoot(path)
		if err != nil {
			return err
		}
		defer func() { _ = root.Close() }()
		archive := &wire.BodyReader{Next: func() (frame wire.Frame, err error) {
			if usage, err := f.storage.usage(); err != nil || usage.left < 0 {
				return frame, cmp.Or(err, error(unix.ENOSPC))
			}
			err = pause(func() (err error) { frame, err = r.Next(); return err })
			return frame, err
		}}
		if err := (tree.Writer{Root: root, Owner: tree.KeepOwner}).Unpack(archive); err != nil {
			return err
		}
		return archive.Finish()
	})
}
