//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// children are all the processes below the guest, which inherits every orphan.
type children struct {
	confined, live bool
	kernel         wire.Kernel
	user           account
	// hasRoot is set if a program can have the guest's own user id.
	hasRoot bool
	// pids is the limit on processes.
	pids int
	// missingStack is how much of the stack's limit the kernel does not give by itself.
	missingStack uint64
	// capabilities are those that the guest keeps.
	capabilities uint32
	// ownMark is the guest's own setting of the limit that marks trees.
	ownMark unix.Rlimit
	// oomScore is the guest's own oom_score_adj, where there is an OOM killer.
	oomScore      *os.File
	onSpareThread chan<- func()
	// exited is signalled when there may be something to reap.
	exited chan os.Signal

	// shared is set while there may be processes that are not a step's.
	shared atomic.Bool
	// closed is set when the guest is about to exit, and so must start nothing.
	closed atomic.Bool

	// mutex is held to start, reap or signal, so that no child's id is reused meanwhile. It guards all below.
	mutex sync.Mutex
	// firsts are the commands' first processes that have not ended, by process id.
	firsts map[int]*firstProcess
	// reaped sums up the processes that have ended since resetUsage.
	reaped reapedUsage
	// afterReap, if anyone has asked for it, is closed after the next look for processes that have ended.
	afterReap chan struct{}
	// server is the id of the fork server, which belongs to no command, or 0.
	server int
	// hasStranger is set once a fork server outside the sandbox has made a process in it.
	hasStranger bool
	// stopped are the processes that a freeze has stopped, parents first.
	frozen  bool
	stopped []int
	// frozenCPU is what each process had used when the freeze was complete.
	frozenCPU map[int]time.Duration
	// untrace lets go of those that it holds as their tracer.
	untrace func()
}

// firstProcess is the one that the guest starts for a command. Its end is the command's.
type firstProcess struct {
	pid   int
	tree  treeID
	ended chan struct{}
	// These are set once ended is closed.
	status unix.WaitStatus
	usage  reapedUsage
}

func (p *firstProcess) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

type reapedUsage struct {
	cpu        time.Duration
	largestRSS int64
}

func adoptChildren(setup wire.Setup, user account) (*children, error) {
	c := &children{
		confined: setup.Kernel != wire.Unconfined, live: setup.Live, kernel: setup.Kernel, user: user, hasRoot: setup.WritableRoot || user.UID == 0,
		exited: make(chan os.Signal, 1), firsts: map[int]*firstProcess{},
	}
	signal.Notify(c.exited, unix.SIGCHLD)
	unix.Umask(0o022)
	// Programs share the guest's session, and a machine's init starts with none. Elsewhere it has one already.
	_, _ = unix.Setsid()
	if err := errors.Join(c.limitPrograms(setup.Size), unix.Getrlimit(markLimit, &c.ownMark)); err != nil {
		return nil, fmt.Errorf("prepare the programs' resource limits: %w", err)
	}
	if !c.confined {
		return c, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	}
	if setup.Kernel == wire.Linux {
		var err error
		if c.oomScore, err = os.OpenFile("/proc/self/oom_score_adj", os.O_WRONLY, 0); err != nil {
			return nil, err
		}
	}
	c.onSpareThread, c.capabilities = keepSpareThread(), keptCapabilities
	if setup.Kernel == wire.GVisor || setup.Cell {
		// On gVisor the guest has the process limit that its programs inherit, and this exempts its own threads from it.
		// In a cell it lets the guest change the limits of an interpreter that is waiting.
		c.capabilities |= 1 << unix.CAP_SYS_RESOURCE
	}
	if c.missingStack > 0 || (setup.Kernel == wire.GVisor && (setup.Cell || setup.Live)) {
		c.capabilities |= 1 << unix.CAP_SYS_PTRACE
	}
	if setup.WritableRoot {
		c.capabilities |= rootCapabilities
	}
	if c.hasRoot {
		if err := guardAgainstRoot(setup.Kernel); err != nil {
			return nil, err
		}
	}
	err := confine(setup, c.capabilities)
	if err == nil && setup.Kernel == wire.GVisor && user.UID == 0 {
		// A thread that the guest started later would take the place of one of root's processes.
		err = holdThreads()
	}
	return c, err
}

// follow needs the mutex. It has the reaper report the end of a process.
func (c *children) follow(pid int, tree treeID) *firstProcess {
	c.firsts[pid] = &firstProcess{pid: pid, tree: tree, ended: make(chan struct{})}
	return c.firsts[pid]
}

// followForked is follow for an interpreter that the fork server has started.
func (c *children) followForked(pid int, fromOutside bool) *firstProcess {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.hasStranger = c.hasStranger || fromOutside
	return c.follow(pid, stepTree)
}

// forget keeps the fork server's late report on a process from counting towards the next step.
func (c *children) forget(first *firstProcess) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if first != nil && c.firsts[first.pid] == first {
		delete(c.firsts, first.pid)
	}
}

func (c *children) reapForever() {
	for range c.exited {
		c.reap()
		runtime.Gosched() // A program that makes orphans without end must not hold up the watch on it.
	}
}

// reap collects processes that have ended, and reports whether the guest still has a child.
func (c *children) reap() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.afterReap != nil {
		close(c.afterReap)
		c.afterReap = nil
	}
	return c.reapLocked()
}

func (c *children) reapLocked() (anyChild bool) {
	const mostAtOnce = 256
	for range mostAtOnce {
		var status unix.WaitStatus
		var usage unix.Rusage
		switch pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, &usage); {
		case pid <= 0:
			return !errors.Is(err, unix.ECHILD)
		case status.Stopped() && c.untrace != nil: // The freeze holds it.
		case status.Stopped(): // It asked its parent to trace it.
			_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(pid), 0, uintptr(status.StopSignal()), 0, 0)
		case pid == c.server:
			c.server = 0
		default:
			c.recordEnd(pid, status, reapedUsage{time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), usage.Maxrss << 10})
		}
	}
	c.reapSoon()
	return true
}

func (c *children) recordEnd(pid int, status unix.WaitStatus, usage reapedUsage) {
	c.reaped = reapedUsage{c.reaped.cpu + usage.cpu, max(c.reaped.largestRSS, usage.largestRSS)}
	if first := c.firsts[pid]; first != nil {
		delete(c.firsts, pid)
		first.status, first.usage = status, usage
		close(first.ended)
	}
}

func (c *children) reapSoon() {
	select {
	case c.exited <- unix.SIGCHLD:
	default:
	}
}

// nextReap gives a channel that is closed when another process may have ended.
func (c *children) nextReap() <-chan struct{} {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.nextReapLocked()
}

func (c *children) nextReapLocked() <-chan struct{} {
	if c.afterReap == nil {
		c.afterReap = make(chan struct{})
	}
	return c.afterReap
}

// resetUsage starts the count for a step.
func (c *children) resetUsage(cpu time.Duration) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.reaped = reapedUsage{cpu: cpu}
}

func (c *children) usage() reapedUsage {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.reaped
}

// signalGroup signals the process group that a command's first process is in now.
func (c *children) signalGroup(first *firstProcess, signal unix.Signal) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if first == nil || first.hasEnded() {
		return os.ErrProcessDone
	}
	if c.frozen && signal == unix.SIGCONT {
		return errors.New("the sandbox is frozen")
	}
	if group, err := unix.Getpgid(first.pid); err == nil && c.isProgramsGroup(group) {
		return unix.Kill(-group, signal)
	}
	return unix.Kill(first.pid, signal)
}

// isProgramsGroup is false of the groups of the guest and of the fork server, which a program can be in too.
func (c *children) isProgramsGroup(group int) bool {
	return group > 1 && group != c.server && group != unix.Getpgrp()
}
