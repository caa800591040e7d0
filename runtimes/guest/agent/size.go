//go:build linux

package agent

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	maxOpenFiles = 65536
	// fewPids is a limit under which what has started ahead might not have been able to.
	fewPids = 32
)

// inheritedLimits are the resource limits that the guest sets for itself, and so for its programs.
var inheritedLimits = []int{unix.RLIMIT_STACK, unix.RLIMIT_CORE, unix.RLIMIT_NOFILE, unix.RLIMIT_NPROC}

// limitPrograms sets what programs will inherit.
func (c *children) limitPrograms(size runtimes.Size) error {
	var stack, files syscall.Rlimit
	if err := errors.Join(syscall.Getrlimit(unix.RLIMIT_STACK, &stack), syscall.Getrlimit(unix.RLIMIT_NOFILE, &files)); err != nil {
		return err
	}
	// Stacks can grow to the memory limit. The hard limit stays, so a program can set its own.
	// The limit is finite because an infinite one gives glibc's threads 2 MB, and a process on gVisor 8 MB.
	const usualStackMB = 8
	stack.Cur = min(uint64(max(size.MemoryMB, usualStackMB))<<20, stack.Max)
	c.pids, c.missingStack = size.Pids, 0
	if c.kernel == wire.GVisor && runtime.GOARCH == "amd64" && stack.Cur > gvisorStackBytes {
		c.missingStack = stack.Cur - gvisorStackBytes
	}
	err := syscall.Setrlimit(unix.RLIMIT_STACK, &stack)
	fix := func(resource int, limit uint64) {
		err = errors.Join(err, syscall.Setrlimit(resource, &syscall.Rlimit{Cur: limit, Max: limit}))
	}
	if c.confined {
		fix(unix.RLIMIT_CORE, 0)
		fix(unix.RLIMIT_NOFILE, min(files.Max, maxOpenFiles))
	}
	if c.kernel == wire.GVisor {
		// gVisor counts a user's processes for each sandbox. Linux counts them for the whole host.
		// A command's first process was made by root, and stays on its account.
		err = errors.Join(err, c.setProcessLimit(size.Pids-1))
	}
	return err
}

// limitProcesses sets the limit that a user's next program inherits on gVisor, which counts the guest's threads among root's processes.
func (c *children) limitProcesses(user account) error {
	if c.kernel != wire.GVisor || (user.UID != 0 && !c.hasRoot) {
		return nil
	}
	limit := c.pids - 1
	if user.UID == 0 {
		threads, err := guestThreads()
		if err != nil {
			return err
		}
		limit = c.pids + threads
	}
	return c.setProcessLimit(limit)
}

// setProcessLimit leaves a live sandbox a high hard limit, as gVisor lets nobody raise that of another process.
// The monitor kills a program that helps itself to the room.
func (c *children) setProcessLimit(processes int) error {
	const liveHardLimit = 1 << 15
	limit := syscall.Rlimit{Cur: uint64(max(0, processes)), Max: uint64(max(0, processes))}
	if c.live {
		limit.Max = max(limit.Max, liveHardLimit)
	}
	return syscall.Setrlimit(unix.RLIMIT_NPROC, &limit)
}

// changeLimits is limitPrograms while programs run. On gVisor each of them has a limit on processes of its own.
func (c *children) changeLimits(size runtimes.Size) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if more := size.Pids - c.pids; c.kernel == wire.GVisor && more != 0 {
		for pid := range c.descendants {
			// It fails only for one that has ended.
			if limit := (unix.Rlimit{}); unix.Prlimit(pid, unix.RLIMIT_NPROC, nil, &limit) == nil {
				limit.Cur = min(uint64(max(0, int(limit.Cur)+more)), limit.Max)
				_ = unix.Prlimit(pid, unix.RLIMIT_NPROC, &limit, nil)
			}
		}
	}
	return c.limitPrograms(size)
}

// passLimitsOn gives a process the limits that it would inherit now.
func passLimitsOn(pid int) (err error) {
	for _, resource := range inheritedLimits {
		var limit unix.Rlimit
		err = errors.Join(err, unix.Getrlimit(resource, &limit), unix.Prlimit(pid, resource, &limit, nil))
	}
	if err != nil {
		return fmt.Errorf("limit a waiting interpreter: %w", err)
	}
	return nil
}

// betweenSteps takes the turn, in a cell in which no program runs.
func (a *agent) betweenSteps(work func() error) error {
	a.turn.Lock()
	defer a.turn.Unlock()
	a.exclusive.Lock()
	defer a.exclusive.Unlock()
	if !a.setup.Cell || a.children.shared.Load() {
		return errors.New("only a cell that runs nothing but steps can be resized or copied into")
	}
	return work()
}

// clear leaves what a step would find if the workspace had moved to a new sandbox.
func (a *agent) clear() error {
	return a.betweenSteps(func() error { return errors.Join(a.empty(), a.storage.setFiller(0)) })
}

func (a *agent) setSize(_ *request, request wire.SetSize) (wire.Reply, error) {
	return wire.Reply{}, a.betweenSteps(func() error {
		size, s := request.Size, a.storage
		a.setup.Size, s.disk, s.carry = size, int64(size.DiskMB)<<20, int64(size.CarryMB)<<20
		if a.setup.Kernel == wire.Linux || s.layered {
			s.mounted = s.disk + s.carry
		}
		if err := errors.Join(a.children.limitPrograms(size), a.meter.expect(request), s.fillUnusedCarry()); err != nil {
			return err
		}
		return a.resizeAhead()
	})
}

// resizeAhead brings the waiting interpreter and the fork server under the new limits.
func (a *agent) resizeAhead() error {
	if a.setup.Size.Pids < fewPids {
		a.triedForkServer = true
		return errors.Join(a.dropAhead(), a.stopForkServer(a.forkServer))
	}
	if a.aheadMemoryMB < min(a.setup.Size.MemoryMB, runtimes.UsualMemoryMB) {
		a.triedForkServer = false
		return errors.Join(a.dropAhead(), a.stopForkServer(a.forkServer))
	}
	var err error
	if a.ahead != nil {
		err = errors.Join(a.children.limitProcesses(a.children.user), passLimitsOn(a.ahead.pid))
	}
	if a.forkServer != nil {
		err = errors.Join(err, passLimitsOn(a.forkServer.pid))
	}
	return err
}
