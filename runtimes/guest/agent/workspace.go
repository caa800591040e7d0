//go:build linux

package agent

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// onWorkspace takes the turn for work on the whole workspace. Package tree checks a path and then uses it,
// which root can safely do only while no program runs. So a shared sandbox gets the programs' rights.
func (a *agent) onWorkspace(work func() error) error {
	a.turn.Lock()
	defer a.turn.Unlock()
	a.exclusive.Lock()
	defer a.exclusive.Unlock()
	if a.children.shared.Load() {
		return a.children.asUser(a.children.user, work)
	}
	return work()
}

func (a *agent) load(r *request, load wire.Load) (reply wire.Reply, err error) {
	err = a.onWorkspace(func() (err error) { reply, err = a.layOut(r, load); return err })
	return reply, err
}

func (a *agent) layOut(r *request, load wire.Load) (wire.Reply, error) {
	// Filler that the disk limit makes up for leaves room for a full carry, and can stay.
	if err := a.storage.setFiller(min(a.storage.fillerBytes.Load(), a.storage.disk)); err != nil {
		return wire.Reply{}, err
	}
	archive, contents := r.Body(), r.Body()
	overlay, problem := a.storage.writer.Restore(archive)
	if err := archive.Finish(); err != nil {
		return wire.Reply{}, err
	}
	if problem == nil {
		problem = layOver(overlay, load, contents)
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
	return wire.Reply{}, a.storage.fillUnusedCarry()
}

func layOver(overlay tree.Overlay, load wire.Load, contents io.Reader) error {
	for _, path := range load.Remove {
		if err := overlay.Remove(path); err != nil {
			return err
		}
	}
	for _, file := range load.Files {
		if err := overlay.WriteFile(file.Path, file.Executable, contents, file.Size); err != nil {
			return err
		}
	}
	return nil
}

// copyIn acts as root, so no program may be there to change a path meanwhile.
func (a *agent) copyIn(r *request, request wire.Copy) (reply wire.Reply, err error) {
	if !a.setup.WritableRoot {
		return reply, errors.New("files can be copied only into a writable root")
	}
	archive := r.Body()
	err = a.betweenSteps(func() error {
		if err := a.dropAhead(); err != nil {
			return err
		}
		problem := copyIn(archive, files{agent: a}.locate(string(request.To)), request)
		if problem != nil && !errors.Is(problem, unix.ENOMEM) {
			reply.Refusal, problem = fmt.Sprintf("%.1000s", problem), nil
		}
		return errors.Join(problem, archive.Finish())
	})
	return reply, err
}

func copyIn(archive io.Reader, to string, request wire.Copy) error {
	root, err := os.OpenRoot("/")
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	writer := tree.Writer{Root: root}
	if request.Owner != "" {
		owner, err := lookUp(request.Owner)
		if err != nil {
			return err
		}
		if writer.Owner = owner.owner(); !strings.Contains(request.Owner, ":") {
			writer.Owner.GID = owner.UID
		}
	}
	if request.File {
		return writer.CopyFile(archive, to)
	}
	return writer.CopyFolder(archive, to)
}

func (a *agent) collect(r *request, collect runtimes.Collect) (reply wire.Reply, err error) {
	err = a.sendBody(r, a.children.user, func(body io.Writer) (err error) {
		reply.Omitted, err = tree.PackMatches(body, a.storage.workspace.path, collect.Globs, collect.MaxFiles, collect.MaxBytes)
		return err
	})
	return reply, err
}

func (a *agent) export(r *request, export wire.Export) (wire.Reply, error) {
	// Programs cannot lead Pack out of the workspace, so it may have root's rights.
	err := a.sendBody(r, account{}, func(body io.Writer) error {
		return tree.Pack(body, a.storage.workspace.path, export.MaxBytes)
	})
	for _, refusal := range []error{runtimes.ErrTooLarge, tree.ErrTooDeep, tree.ErrUnreadable} {
		if errors.Is(err, refusal) {
			return wire.Reply{Refusal: refusal.Error()}, nil
		}
	}
	return wire.Reply{}, err
}

// sendBody ends the body whether or not write succeeds, so that a reply can follow.
// In a live sandbox it acts as the user, beside other requests, and no failure is a fault.
func (a *agent) sendBody(r *request, user account, write func(body io.Writer) error) error {
	if a.setup.Live {
		return refused(files{a, user}.sendBody(r, write))
	}
	r.last = []wire.Frame{wire.EndOfBody}
	body := bufio.NewWriterSize(wire.BodyWriter(r.Send), wire.ChunkBytes)
	return errors.Join(a.onWorkspace(func() error { return write(body) }), body.Flush())
}
