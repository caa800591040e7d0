package kernels

import (
	"context"
	_ "embed" // For the script.
	"errors"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

//go:embed drivers/signal.sh
var signalScript string

type step struct {
	// interpreter is the signal for that, and children the one for the processes that the cell has started.
	interpreter, children string
	wait                  time.Duration
}

// escalation is what a cell is sent until it ends. After the last, its interpreter is killed with all that it has started.
var escalation = []step{
	{"INT", "INT", time.Second},
	{"INT", "KILL", time.Second},
	{"INT", "KILL", 3 * time.Second},
	// A shell comes back from this with the state that it had before the cell.
	{"KILL", "KILL", 10 * time.Second},
}

// answerLimit is the wait for a driver that has not begun its cell, and interruptLimit bounds a whole interrupt. Tests raise them.
var answerLimit, interruptLimit = 5 * time.Second, callLimit

// interrupt ends the cell, and reports whether that took its interpreter. With no began, the cell was never sent.
func (r *run) interrupt(ctx context.Context, began *begin, fresh bool) (killed bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// A command waits for the thaw of a frozen sandbox, which must not cost the cell its context.
	r.thawed = sync.OnceFunc(func() { time.AfterFunc(interruptLimit, cancel) })
	switch {
	case began != nil:
		if r.escalate(ctx, *began) && !r.gone {
			return false, nil
		}
	case !fresh:
		if r.answers() {
			return false, nil
		}
		_ = r.signal(ctx, begin{}, "0", "0") // This only waits for a thaw.
		// It is busy with something earlier, such as a cell that was running when a snapshot was taken.
		r.sendInterrupt()
		if r.process.Signal(ctx, "SIGINT") == nil && r.answers() {
			return false, nil
		}
	}
	ctx, cancelKill := context.WithTimeout(context.WithoutCancel(ctx), callLimit)
	defer cancelKill()
	if err := r.process.Kill(ctx); err != nil {
		return true, err
	}
	return true, r.await(ctx, 0)
}

// escalate reports whether the reader has left, and the cell's processes are dead.
func (r *run) escalate(ctx context.Context, began begin) bool {
	for _, step := range r.escalation {
		r.sendInterrupt()
		if r.signal(ctx, began, step.interpreter, step.children) != nil && step.interpreter == "INT" {
			_ = r.process.Signal(ctx, "SIGINT") // If it fails, the next step follows.
		}
		if r.await(ctx, step.wait) == nil {
			err := r.signal(ctx, began, "0", "KILL")
			return err == nil || errors.Is(err, errNoShell)
		}
	}
	return false
}

// answers waits a little for the driver to be ready.
func (r *run) answers() bool {
	select {
	case <-r.begun:
		return true
	case <-r.read:
	case <-time.After(answerLimit):
	}
	return false
}

func (r *run) sendInterrupt() {
	if r.language.interrupt != "" {
		r.inputs <- r.language.interrupt
	}
}

var errNoShell = errors.New("the image has no /bin/sh")

var digits = regexp.MustCompile(`\d{1,9}`)

// signal spares what earlier cells have left running, which a signal to the process group would not.
func (r *run) signal(ctx context.Context, began begin, interpreter, children string) error {
	const mostProcesses = 10000
	before := strings.Join(digits.FindAllString(began.Before, mostProcesses), " ")
	command := runtimes.Command{Exec: runtimes.Exec{
		Argv: []string{"/bin/sh", "-c", signalScript, "sh", strconv.Itoa(max(began.PID, 2)), interpreter, children, before},
		Dir:  "/", Timeout: callLimit,
	}}
	// Only root reaches what sudo has started. Without a writable root, there is neither.
	command.User = "root"
	process, err := r.sandbox.Start(ctx, command)
	if err != nil {
		command.User = ""
		process, err = r.sandbox.Start(ctx, command)
	}
	if r.thawed(); err != nil {
		return err
	}
	outcome, err := process.Wait(ctx)
	if err == nil && outcome.ExitCode >= 126 {
		return errNoShell
	}
	return err
}
