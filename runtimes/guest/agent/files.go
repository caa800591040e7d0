//go:build linux

package agent

import (
	"bufio"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

func (a *agent) load(request wire.Load) (wire.Reply, error) {
	// Ballast that the disk limit makes up for leaves room for a full carry, and can stay.
	if err := a.storage.setBallast(min(a.storage.ballastBytes, a.storage.disk)); err != nil {
		return wire.Reply{}, err
	}
	archive, contents := &wire.BodyReader{Next: a.reader.Next}, &wire.BodyReader{Next: a.reader.Next}
	overlay, problem := a.storage.writer.Restore(archive)
	if err := archive.Finish(); err != nil {
		return wire.Reply{}, err
	}
	if problem == nil {
		problem = layOver(overlay, request, contents)
	}
	if err := contents.Finish(); err != nil {
		return wire.Reply{}, err
	}
	if errors.Is(problem, unix.ENOMEM) {
		return wire.Reply{}, problem
	}
	if problem != nil {
		return wire.Reply{Refusal: problem.Error()}, nil
	}
	return wire.Reply{}, a.storage.sealCarry()
}

func layOver(overlay tree.Overlay, request wire.Load, contents io.Reader) error {
	for _, path := range request.Remove {
		if err := overlay.Remove(path); err != nil {
			return err
		}
	}
	for _, file := range request.Files {
		if err := overlay.WriteFile(file.Path, file.Executable, contents, file.Size); err != nil {
			return err
		}
	}
	return nil
}

func (a *agent) collect(request runtimes.Collect) (reply wire.Reply, err error) {
	err = a.sendBody(func(body io.Writer) (err error) {
		reply.Omitted, err = tree.PackMatches(body, a.storage.workspace.path, request.Globs, request.MaxFiles, request.MaxBytes)
		return err
	})
	return reply, err
}

func (a *agent) export(request wire.Export) (wire.Reply, error) {
	err := a.sendBody(func(body io.Writer) error {
		return tree.Pack(body, a.storage.workspace.path, request.MaxBytes)
	})
	for _, refusal := range []error{runtimes.ErrTooLarge, tree.ErrTooDeep, tree.ErrUnreadable} {
		if errors.Is(err, refusal) {
			return wire.Reply{Refusal: refusal.Error()}, nil
		}
	}
	return wire.Reply{}, err
}

// sendBody ends the body whether or not write succeeds, so that a reply can follow.
func (a *agent) sendBody(write func(body io.Writer) error) error {
	body := bufio.NewWriterSize(wire.BodyWriter(a.writer.Send), wire.ChunkBytes)
	return errors.Join(write(body), body.Flush(), a.writer.Send(wire.Frame{Kind: wire.KindBody}))
}
