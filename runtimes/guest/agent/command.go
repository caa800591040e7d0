//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// command is one Start or Launch request, from its first process's start to its outcome.
type command struct {
	wire.Start
	launched bool
	tree     treeID
	user     account
	dir      string
	process  *process
	output   *output
	watch    *watch
	started  time.Time
	// stdinBytes is the memory that its input file takes.
	stdinBytes int64
	// cpuUsed is the most that its tree was seen to have used, if it has a CPULimit.
	cpuUsed time.Duration
	// stopProxy closes the proxy's listener and connections, if it has any.
	stopProxy func()
	// cancelled is closed when the worker gives the command up.
	cancelled <-chan struct{}
	// stopped takes the worker's word that the step has reached a limit.
	stopped chan wire.Stop
	// nearMemory takes the monitor's word that a live sandbox is near that limit.
	nearMemory chan struct{}
	progress   progress
	// seen is what the monitor of a shared sandbox has found. The table's mutex guards it.
	seen findings
}

func newCommand(start wire.Start) *command {
	return &command{Start: start, tree: treeID(start.ID), stopProxy: func() {}, stopped: make(chan wire.Stop, 1), nearMemory: make(chan struct{}, 1)}
}

// runCommand starts a command, and answers with its outcome.
func (a *agent) runCommand(r *request, start wire.Start) (wire.Reply, error) {
	c := newCommand(start)
	if c.Step {
		c.tree = stepTree
		a.turn.Lock()
		defer a.turn.Unlock()
	} else if err := a.share(); err != nil {
		return wire.Reply{}, err
	}
	defer a.release(c)
	err := a.begin(c, r)
	c.cancelled = r.Discard()
	if err != nil && !c.Step {
		err = refused(err) // Other commands may have used up what it needs, and they go on.
	}
	if err != nil {
		return wire.Reply{}, err
	}
	if a.children.shared.Load() {
		a.monitor.wake()
	}
	if !c.Step {
		_ = r.Send(wire.Frame{Kind: wire.KindStarted})
	}
	c.output = captureOutput(r.Stream, c.process.outputs, c.Start)
	outcome, last, err := a.follow(c)
	r.last = last
	return wire.Reply{Outcome: &outcome}, err
}

// follow waits for a command, and kills what must not be left. It also gives the frames that are still to be sent.
func (a *agent) follow(c *command) (outcome wire.Outcome, last []wire.Frame, err error) {
	outcome, exited, err := a.awaitEnd(c)
	outcome.Wall = time.Since(c.started)
	if c.Step && exited {
		err = a.awaitLeftovers(c)
	}
	if (c.Step || a.setup.Live) && (outcome.Limit == runtimes.LimitTime || outcome.Limit == runtimes.LimitCPU) {
		a.askToFlush(c)
	}
	if c.Step || !exited {
		err = errors.Join(err, a.children.kill(c.tree))
	}
	c.stopProxy()
	last, outcome.Written = c.output.finish()
	if err == nil {
		err = a.measure(c, &outcome)
	}
	return outcome, last, err
}

// begin starts the command, and its clock, once all of its input is there.
func (a *agent) begin(c *command, r *request) (err error) {
	if a.commands.noteID(c.ID); r.session != a.session.Load() {
		return wire.ErrReplaced // The new worker may not have heard of this number.
	}
	if c.user, err = a.accountOf(c.User); err != nil {
		return err
	}
	dir := a.storage.workspace.path
	if c.Env = a.sandboxProxy.addTo(c.user.addTo(c.Env)); c.User != "" && !slices.ContainsFunc(c.Env, isVariable("LOGNAME")) {
		c.Env = append(c.Env, "LOGNAME="+c.user.Name)
	}
	c.Env = files{a, c.user}.trustProxy(c.Env)
	var noDir error
	if c.Dir != "" {
		dir = files{a, c.user}.locate(c.Dir)
		c.Env = append(slices.DeleteFunc(c.Env, isVariable("PWD")), "PWD="+dir)
		// Otherwise a missing folder would pass for a missing program.
		a.startCalls.Lock()
		noDir = a.children.asUser(c.user, func() error { _, err := os.Stat(dir + "/."); return err })
		if a.startCalls.Unlock(); noDir != nil && !c.Step {
			return noDir
		}
	}
	c.dir = dir
	ahead, err := a.takeAhead(c.Start, dir)
	switch {
	case err != nil:
	case ahead != nil:
		c.process = ahead.process
	case c.Terminal != nil:
		c.process, err = a.openTerminal(c.user, *c.Terminal)
	default:
		c.process, err = a.openStreams(c.user, c.OpenStdin)
	}
	if err != nil {
		return err
	}
	if c.HasStdin {
		size, err := io.Copy(c.process.stdin, r.Body())
		c.stdinBytes = runtimes.Footprint(size)
		if err == nil && a.children.hasRoot {
			err = seal(c.process.stdin)
		}
		if a.stdinBytes.Add(c.stdinBytes); err != nil {
			return fmt.Errorf("store stdin: %w", err)
		}
	}
	if c.Proxy {
		address, stop, err := a.listenForProxy(r.session, c.ID)
		if err != nil {
			return err
		}
		c.Env, c.stopProxy = replaceAll(c.Env, runtimes.ProxyAddress, address), stop
	}
	if c.watch, err = a.startWatch(); err != nil {
		return err
	}
	c.started = time.Now()
	if ahead != nil {
		a.children.resetUsage(-ahead.startCPU)
		err = ahead.release(c.Env)
	} else {
		if c.Step {
			a.children.resetUsage(0)
		}
		if reason, _ := errors.AsType[unix.Errno](noDir); noDir != nil {
			err = c.process.neverStart(126, fmt.Sprintf("cannot enter the working folder %.200s: %v", dir, reason))
		} else {
			err = a.start(c.process, program{user: c.user, argv: c.Argv, env: c.Env, dir: dir, tree: c.tree, terminal: c.Terminal != nil})
		}
	}
	if err == nil {
		a.commands.add(c)
	}
	return err
}

// release frees all that begin has taken, however far it came.
func (a *agent) release(c *command) {
	a.commands.remove(c)
	c.stopProxy()
	c.progress.close()
	if c.process != nil {
		if c.output != nil {
			c.process.outputs = nil // They are the output's to close.
		}
		c.process.close()
	}
	a.stdinBytes.Add(-c.stdinBytes)
}

// awaitEnd returns when the first process has exited, or when the tree must be killed.
func (a *agent) awaitEnd(c *command) (outcome wire.Outcome, exited bool, err error) {
	first := c.process.first
	if first == nil {
		return wire.Outcome{ExitCode: c.process.exitCode}, true, nil
	}
	killed := wire.Outcome{Signal: int(unix.SIGKILL)}
	deadline := c.started.Add(c.Timeout + c.Grace)
	if !c.HasTimeout() {
		deadline = c.started.Add(math.MaxInt64 / 4)
	}
	tick := time.NewTimer(time.Hour)
	defer tick.Stop()
	for {
		cpuLeft := a.cpuLeft(c)
		soonest := min(c.progress.stretched(cpuLeft), a.reportProgress(c), time.Until(deadline))
		switch {
		case cpuLeft == 0:
			killed.Limit = runtimes.LimitCPU
			return killed, false, nil
		case !a.children.shared.Load():
			tick.Reset(min(c.progress.stretched(c.watch.interval()), soonest))
		case c.HasTimeout(), c.CPULimit > 0:
			tick.Reset(soonest)
		default:
			tick.Stop()
		}
		select {
		case <-c.cancelled:
			return killed, false, nil
		case stop := <-c.stopped:
			killed.Limit = stop.Limit
		case <-c.nearMemory:
			c.output.warn(runtimes.LimitMemory)
		case <-first.ended:
		case <-tick.C:
			a.children.reap() // The signal of its end may be late.
		}
		switch {
		case first.hasEnded() && first.status.Signaled():
			return wire.Outcome{Signal: int(first.status.Signal())}, true, nil
		case first.hasEnded():
			return wire.Outcome{ExitCode: first.status.ExitStatus()}, true, nil
		case killed.Limit != "":
			return killed, false, nil
		case !time.Now().Before(deadline):
			killed.Limit = runtimes.LimitTime
			return killed, false, nil
		}
		if exceeded, err := a.checkLimits(c); exceeded || err != nil {
			return killed, false, err
		}
	}
}

// checkLimits takes a sample for a step that has the sandbox to itself. In a shared one, the monitor does that.
func (a *agent) checkLimits(c *command) (exceeded bool, err error) {
	if a.children.shared.Load() {
		return false, nil
	}
	err = c.watch.sample()
	c.watch.eachNearLimit(c.output.warn)
	return c.watch.exceeded != "", err
}

// awaitLeftovers lets a step's processes that outlive the first, such as a tee, finish their work. It gives up
// on those that only wait, and on those that do not finish. Running out of time here is no timeout.
func (a *agent) awaitLeftovers(c *command) error {
	// Looks are counted rather than timed, as a CPU quota can stop the guest together with the programs.
	const lookEvery, idleLooks = 10 * time.Millisecond, 10
	if !a.children.stepHasAny() {
		return nil
	}
	// A step that may take long may also leave more to drain.
	longest := min(max(c.Timeout/30, 2*time.Second), 10*time.Second)
	began, deadline := time.Now(), c.started.Add(c.Timeout+c.Grace)
	tick := time.NewTimer(0)
	defer tick.Stop()
	var before map[int]processStatus
	for idle := 0; ; {
		select {
		case <-c.cancelled:
			return nil
		case <-c.stopped:
			return nil
		case <-a.children.nextReap():
			if !a.children.stepHasAny() {
				return nil
			}
			continue
		case <-tick.C:
		}
		// What the leftovers hold is evidence, and goes with them.
		late := time.Since(began) >= c.progress.stretched(longest) || !time.Now().Before(deadline)
		if exceeded, err := a.checkLimits(c); exceeded || err != nil || a.cpuLeft(c) == 0 || late {
			return err
		}
		now, running := a.children.surveyStep()
		if idle++; running || !maps.Equal(now, before) {
			idle = 0
		}
		if before = now; idle == idleLooks || !a.children.stepHasAny() {
			return nil
		}
		tick.Reset(lookEvery)
	}
}

// askToFlush has the default image's Python flush a burst, even from inside one long operation,
// before a timeout kills it. Other programs ignore the signal.
func (a *agent) askToFlush(c *command) {
	// Pauses are counted rather than timed, as a CPU quota can stop the guest together with the programs.
	const leastBurstBytes, pauses, pause = 128, 10, 5 * time.Millisecond
	if !a.children.confined || c.output.mostWritten() < leastBurstBytes || envValue(c.Env, "PYTHONUNBUFFERED") != "adaptive" {
		return
	}
	if c.Step {
		_ = unix.Kill(-1, unix.SIGURG) // As PID 1, -1 is all in this sandbox.
	} else {
		a.children.signalTree(c.tree, unix.SIGURG)
	}
	for range pauses {
		time.Sleep(pause)
	}
}

// measure adds to an outcome what the command used, and the limit that it ran into.
func (a *agent) measure(c *command, outcome *wire.Outcome) error {
	var err error
	if c.Step && (!a.children.shared.Load() || c.watch.exceeded != "") {
		err = c.watch.conclude(outcome, a.children.usage())
	} else {
		var used reapedUsage
		if first := c.process.first; first != nil && first.hasEnded() {
			used = first.usage
		}
		if _, _, err = a.monitor.look(); err == nil { // A short command can fall between two looks.
			err = c.watch.concludeShared(outcome, used, a.commands.findings(c))
		}
	}
	if c.Step {
		outcome.WorkspaceBytes, outcome.WorkspaceEntries = a.storage.workspaceUse(c.watch.disk)
	} else if outcome.CPU = max(outcome.CPU, c.cpuUsed); c.CPULimit > 0 && outcome.CPU > c.CPULimit && outcome.Limit != runtimes.LimitMemory {
		// However the race with the last look went, the verdict is the same.
		outcome.Limit, outcome.ExitCode, outcome.Signal = runtimes.LimitCPU, 0, int(unix.SIGKILL)
	}
	return err
}
