//go:build linux

package agent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

var errCancelled = refused(errors.New("the request was cancelled"))

// launch starts a command that belongs to no request, and so outlasts a worker.
func (a *agent) launch(r *request, start wire.Start) (none wire.Reply, err error) {
	if err := a.share(); err != nil {
		return none, err
	}
	a.launching.Lock()
	defer a.launching.Unlock()
	if err := a.checkLaunch(start.Tag); err != nil {
		return none, err
	}
	c := newCommand(start)
	c.launched = true
	if err := a.begin(c, r); err != nil {
		a.release(c)
		return none, refused(err)
	}
	about := c.describe()
	journal := a.journals.add(about)
	c.output = journalOutput(journal, c.process.outputs, c.Start)
	a.monitor.wake()
	go func() {
		outcome, _, err := a.follow(c)
		a.release(c)
		if err != nil {
			journal.end(failure(err))
		} else {
			journal.end(wire.Reply{Outcome: &outcome})
		}
	}()
	return wire.Reply{Launched: &about}, nil
}

func (a *agent) checkLaunch(tag []byte) error {
	running := 0
	for _, other := range a.journals.list() {
		if other.Ended {
			continue
		}
		if running++; len(tag) > 0 && bytes.Equal(tag, other.Tag) {
			return &runtimes.RefusedError{Problem: fmt.Sprintf("a process with the tag %q is running", tag), Kind: fs.ErrExist}
		}
	}
	if running >= wire.MaxLaunched {
		return &runtimes.RefusedError{Problem: fmt.Sprintf("a sandbox runs at most %d background processes at a time", wire.MaxLaunched), Kind: unix.EAGAIN}
	}
	return nil
}

func (c *command) describe() wire.Launched {
	about := wire.Launched{
		ID: c.ID, Tag: c.Tag, Dir: []byte(c.dir), User: []byte(c.user.Name[:min(len(c.user.Name), wire.MaxUserBytes)]),
		Terminal: c.Terminal != nil, Started: c.started.UnixMilli(),
	}
	if c.process.first != nil {
		about.PID = c.process.first.pid
	}
	left := wire.MaxShownArgvBytes
	for _, arg := range c.Argv[:min(len(c.Argv), wire.MaxShownArgs)] {
		about.Argv = append(about.Argv, []byte(arg[:min(len(arg), left)]))
		if left -= len(arg); left <= 0 {
			break
		}
	}
	return about
}

func (a *agent) listLaunched(r *request) error {
	for _, about := range a.journals.list() {
		if err := r.Send(wire.Message(wire.KindEntries, about)); err != nil {
			return err
		}
	}
	return nil
}

// attach sends a launched command's output, and then its outcome.
func (a *agent) attach(r *request, attach wire.Attach) (none wire.Reply, err error) {
	journal, cancelled := a.journals.find(attach.ID), r.Discard()
	if journal == nil {
		return none, &runtimes.RefusedError{Problem: fmt.Sprintf("there is no process %d, or it has ended long ago", attach.ID), Kind: fs.ErrNotExist}
	}
	if attach.From != wire.NoOutput {
		if err := sendJournal(r, journal, attach.From); err != nil {
			return none, err
		}
	}
	select {
	case <-journal.done:
		return journal.reply, nil
	case <-cancelled:
		return none, errCancelled
	}
}

func sendJournal(r *request, journal *journal, from int64) error {
	reader := journal.join(from)
	defer journal.leave(reader)
	for !r.isCancelled() {
		switch frames, news := journal.take(reader); {
		case len(frames) > 0:
			if err := r.Send(frames...); err != nil {
				return err
			}
		case news == nil:
			return nil
		default:
			select {
			case <-news:
			case <-r.Discard():
			}
		}
	}
	return errCancelled
}
