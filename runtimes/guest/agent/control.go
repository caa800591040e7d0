//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// commandTable holds the commands that run, by the worker's numbers.
type commandTable struct {
	mutex   sync.Mutex
	byID    map[uint32]*command
	highest uint32
}

func (t *commandTable) noteID(id uint32) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	t.highest = max(t.highest, id)
}

func (t *commandTable) highestID() uint32 {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.highest
}

func (t *commandTable) add(c *command) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if t.byID == nil {
		t.byID = map[uint32]*command{}
	}
	t.byID[c.ID] = c
}

func (t *commandTable) remove(c *command) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	delete(t.byID, c.ID)
}

// with acts on a command, whose streams stay open meanwhile. The action must not block.
func (t *commandTable) with(id uint32, act func(*command) error) error {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if c := t.byID[id]; c != nil {
		return act(c)
	}
	return os.ErrProcessDone
}

func (t *commandTable) each(act func(*command)) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	for _, c := range t.byID {
		act(c)
	}
}

func (t *commandTable) findings(c *command) findings {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return c.seen
}

// control serves a request about a command.
func (a *agent) control(r *request, control wire.Control) (none wire.Reply, err error) {
	a.monitor.wake() // The command may be about to use more.
	switch r.first.Kind {
	case wire.KindKill: // A tree outlives its command's entry.
		err = a.children.kill(treeID(control.ID))
		if journal := a.journals.find(control.ID); journal != nil && err == nil {
			<-journal.done // Its tag is then free.
		}
		return none, err
	case wire.KindSignal:
		err = a.commands.with(control.ID, func(c *command) error {
			return a.children.signalGroup(c.process.first, unix.Signal(control.Signal))
		})
	case wire.KindResize:
		err = a.commands.with(control.ID, func(c *command) error {
			if c.Terminal == nil {
				return errors.New("the command has no terminal")
			}
			return pty.Setsize(c.process.stdin, &pty.Winsize{Rows: control.Size.Rows, Cols: control.Size.Columns})
		})
		// gVisor neither signals a change of size, nor shows us which group is in the foreground.
		if err == nil && a.setup.Kernel == wire.GVisor {
			a.children.signalTree(treeID(control.ID), unix.SIGWINCH)
		}
	default:
		err = a.feed(r, control.ID)
	}
	return none, refused(err)
}

// feed serves KindInput and KindCloseInput. It waits for as long as the program does not read.
func (a *agent) feed(r *request, id uint32) error {
	var stdin *os.File
	var isTerminal bool
	err := a.commands.with(id, func(c *command) error {
		if stdin, isTerminal = c.process.stdin, c.Terminal != nil; !isTerminal && !c.OpenStdin {
			return errors.New("the command has neither an open stdin nor a terminal")
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case r.first.Kind == wire.KindInput:
		_, err = io.Copy(struct{ io.Writer }{stdin}, r.Body())
	case isTerminal:
		const controlD = "\x04"
		// A terminal that is full takes nothing until its program reads, and the worker cannot wait for that.
		withDescriptor(stdin, func(fd int) { _, err = unix.Write(fd, []byte(controlD)) })
	default:
		_ = stdin.Close() // It fails only if it is closed already.
	}
	if err != nil {
		return fmt.Errorf("the command takes no more input: %w", err)
	}
	return nil
}
