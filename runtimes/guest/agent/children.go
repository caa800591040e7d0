//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// children are all the processes below the guest, which inherits every orphan.
type children struct {
	confined bool
	// alone is set if a command may have only one process.
	alone bool
	// missingStack is how much of the stack's limit the kernel does not give by itself.
	missingStack uint64
	// capabilities are those that the guest keeps.
	capabilities uint32
	// exited is signalled when there may be something to reap.
	exited chan os.Signal
	// oomScore is the guest's own oom_score_adj, where there is an OOM killer.
	oomScore *os.File
	// reaped sums up the processes that have ended since it was last cleared.
	reaped reapedUsage
	// server is the id of the fork server, which belongs to no job, or 0.
	server        int
	onSpareThread chan<- func()
	lastForked    atomic.Pointer[forkedExit]
}

type reapedUsage struct {
	cpu        time.Duration
	largestRSS int64
}

func adoptChildren(setup wire.Setup) (*children, error) {
	c := &children{confined: setup.Kernel != wire.Unconfined, alone: setup.Size.Pids == 1, exited: make(chan os.Signal, 1)}
	signal.Notify(c.exited, unix.SIGCHLD)
	unix.Umask(0o022)
	// Programs share the guest's session, and a machine's init starts with none. Elsewhere it has one already.
	_, _ = unix.Setsid()
	if err := c.limitStack(setup); err != nil {
		return nil, fmt.Errorf("set the stack's limit: %w", err)
	}
	if !c.confined {
		return c, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	}
	if setup.Kernel == wire.Linux {
		c.onSpareThread = keepSpareThread()
		var err error
		if c.oomScore, err = os.OpenFile("/proc/self/oom_score_adj", os.O_WRONLY, 0); err != nil {
			return nil, err
		}
	}
	c.capabilities = keptCapabilities
	if c.missingStack > 0 {
		c.capabilities |= 1 << unix.CAP_SYS_PTRACE
	}
	return c, confine(setup, c.capabilities)
}

// reap collects processes that have ended. It gives the status of main if that is among them.
func (c *children) reap(main int) (status *unix.WaitStatus, anyChild bool) {
	if exit := c.lastForked.Swap(nil); exit != nil && exit.pid == main {
		status = &exit.status
		c.reaped.largestRSS = max(c.reaped.largestRSS, exit.maxRSSKilobytes<<10)
	}
	// The bound keeps a program that makes orphans without end from holding up the watch on it.
	for range 256 {
		var ended unix.WaitStatus
		var usage unix.Rusage
		pid, err := unix.Wait4(-1, &ended, unix.WNOHANG|unix.WALL, &usage)
		if pid <= 0 {
			return status, !errors.Is(err, unix.ECHILD)
		}
		if ended.Stopped() { // It asked its parent to trace it.
			_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(pid), 0, uintptr(ended.StopSignal()), 0, 0)
			continue
		}
		if pid == c.server {
			c.server = 0
			continue
		}
		c.reaped.cpu += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
		c.reaped.largestRSS = max(c.reaped.largestRSS, usage.Maxrss<<10)
		if pid == main {
			status = &ended
		}
	}
	c.lookAgain()
	return status, true
}

func (c *children) lookAgain() {
	select {
	case c.exited <- unix.SIGCHLD:
	default:
	}
}

// anyLeft reports whether a job still has a process. Only after a kill is it sure to see one that keeps forking.
func (c *children) anyLeft() bool {
	if _, anyChild := c.reap(0); c.server == 0 {
		return anyChild
	}
	return slices.ContainsFunc(listProcesses(), func(pid int) bool {
		// In a VM the kernel's threads are listed too. Unlike a job's processes, they have no session.
		session, err := unix.Getsid(pid)
		return pid != 1 && pid != c.server && err == nil && session != 0
	})
}

// killAll returns once no process of a job is left.
func (c *children) killAll() error {
	const killAgainAfter = 10 * time.Millisecond
	for {
		if err := c.signalAll(); err != nil || !c.anyLeft() {
			return err
		}
		select {
		case <-c.exited:
		case <-time.After(killAgainAfter):
		}
	}
}

func (c *children) signalAll() error {
	// As PID 1, which confine has checked, -1 is all in this sandbox. It fails only if there are none.
	everyone := func() error { _ = unix.Kill(-1, unix.SIGKILL); return nil }
	switch {
	case c.server != 0:
		return c.asProgram(everyone)
	case c.confined:
		return everyone()
	}
	if _, anyChild := c.reap(0); !anyChild {
		return nil
	}
	// Only our own children: their ids cannot be reused before we reap them. Theirs become ours for the next round.
	for _, pid := range listProcesses() {
		if processStat(pid).parent == os.Getpid() {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
	return nil
}

func listProcesses() []int {
	var pids []int
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// survey describes a job's processes. It stops at the first sign that one of them is running.
func (c *children) survey() (found map[int]processStatus, running bool) {
	// Orphans become the guest's, so every process of a job descends from it.
	guest, all := os.Getpid(), map[int]processStatus{}
	descends := func(pid int) bool {
		// Ids that were reused between two reads could form a loop, hence the bound.
		for steps := 0; pid > 1 && pid != guest && steps <= len(all); steps++ {
			if _, known := all[pid]; !known {
				all[pid] = processStat(pid)
			}
			pid = all[pid].parent
		}
		return pid == guest
	}
	found = map[int]processStatus{}
	for _, pid := range listProcesses() {
		if pid != guest && pid != c.server && descends(pid) {
			if found[pid] = all[pid]; all[pid].running {
				return found, true
			}
		}
	}
	return found, false
}

type processStatus struct {
	parent int
	// running is about the main thread, and cpu about all of them.
	running bool
	cpu     time.Duration
}

// processStat gives zeros for a process that is gone.
func processStat(pid int) processStatus {
	// The fields are counted from the one after the name, which may hold anything.
	const stateField, parentField, userField, systemField, tick = 0, 1, 11, 12, 10 * time.Millisecond
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
	if len(fields) <= systemField {
		return processStatus{}
	}
	parent, _ := strconv.Atoi(fields[parentField])
	user, _ := strconv.Atoi(fields[userField])
	system, _ := strconv.Atoi(fields[systemField])
	return processStatus{parent, fields[stateField] == "R" || fields[stateField] == "D", time.Duration(user+system) * tick}
}
