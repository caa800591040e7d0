//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// children are all the processes below the guest, which inherits every orphan.
type children struct {
	confined bool
	// exited is signalled when there may be something to reap.
	exited chan os.Signal
	// oomScore is the guest's own oom_score_adj, where there is an OOM killer.
	oomScore *os.File
	// reaped sums up the processes that have ended since it was last cleared.
	reaped reapedUsage
}

type reapedUsage struct {
	cpu        time.Duration
	largestRSS int64
}

func adoptChildren(setup wire.Setup) (*children, error) {
	c := &children{confined: setup.Kernel != wire.Unconfined, exited: make(chan os.Signal, 1)}
	signal.Notify(c.exited, unix.SIGCHLD)
	unix.Umask(0o022)
	if !c.confined {
		return c, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	}
	if setup.Kernel == wire.Linux {
		var err error
		if c.oomScore, err = os.OpenFile("/proc/self/oom_score_adj", os.O_WRONLY, 0); err != nil {
			return nil, err
		}
	}
	return c, confine(setup)
}

// asProgram acts with the programs' user as this thread's effective one, which gives them no hold on it.
func (c *children) asProgram(act func() error) error {
	if !c.confined {
		return act()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	become := func(uid uintptr) error {
		const unchanged = ^uintptr(0)
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uid, unchanged); errno != 0 {
			return fmt.Errorf("act as user %d: %w", uid, errno)
		}
		return nil
	}
	if err := become(runtimes.UID); err != nil {
		return err
	}
	return errors.Join(act(), become(0))
}

// spawn starts a program in a session of its own, with files as its first descriptors.
func (c *children) spawn(path string, argv, env []string, dir string, files []uintptr) (int, error) {
	attributes := &syscall.ProcAttr{Dir: dir, Env: env, Files: files, Sys: &syscall.SysProcAttr{Setsid: true}}
	if c.confined {
		attributes.Sys.Credential = &syscall.Credential{Uid: runtimes.UID, Gid: runtimes.UID}
	}
	if c.oomScore != nil {
		// The child inherits this from its first instruction on, so the OOM killer picks it before the guest.
		if _, err := c.oomScore.WriteString("1000"); err != nil {
			return 0, fmt.Errorf("rank the program for the OOM killer: %s", err.Error())
		}
		defer func() { _, _ = c.oomScore.WriteString("0") }()
	}
	return syscall.ForkExec(path, argv, attributes)
}

// reap collects processes that have ended. It gives the status of main if that is among them.
func (c *children) reap(main int) (status *unix.WaitStatus, anyLeft bool) {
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
		c.reaped.cpu += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
		c.reaped.largestRSS = max(c.reaped.largestRSS, usage.Maxrss<<10)
		if pid == main {
			status = &ended
		}
	}
	select {
	case c.exited <- unix.SIGCHLD:
	default:
	}
	return status, true
}

// killAll returns once no process is left.
func (c *children) killAll() {
	const killAgainAfter = 10 * time.Millisecond
	for _, anyLeft := c.reap(0); anyLeft; _, anyLeft = c.reap(0) {
		if c.confined {
			_ = unix.Kill(-1, unix.SIGKILL) // As PID 1, which confine has checked: all in this sandbox.
		} else {
			for _, pid := range ownChildren() {
				_ = unix.Kill(pid, unix.SIGKILL) // Its own children become ours for the next round.
			}
		}
		select {
		case <-c.exited:
		case <-time.After(killAgainAfter):
		}
	}
}

// ownChildren are safe to signal: their ids cannot be reused before we reap them.
func ownChildren() []int {
	var pids []int
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if parent, _ := processStat(pid); parent == os.Getpid() {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// processStat gives zeros for a process that is gone.
func processStat(pid int) (parent int, cpu time.Duration) {
	// The fields are counted from the one after the name, which may hold anything.
	const parentField, userField, systemField, tick = 1, 11, 12, 10 * time.Millisecond
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
	if len(fields) <= systemField {
		return 0, 0
	}
	parent, _ = strconv.Atoi(fields[parentField])
	user, _ := strconv.Atoi(fields[userField])
	system, _ := strconv.Atoi(fields[systemField])
	return parent, time.Duration(user+system) * tick
}
