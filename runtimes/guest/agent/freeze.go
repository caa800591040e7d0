//go:build linux

package agent

import (
	"maps"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// longestFreeze bounds the pursuit of programs that keep forking.
const longestFreeze = 20 * time.Second

// freeze stops every program. A cgroup's freezer would stop the guest too, and gVisor has none.
func (c *children) freeze() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.frozen {
		return
	}
	if c.frozen = true; c.kernel == wire.GVisor {
		c.untrace = c.holdByTracing()
	} else {
		c.holdBySignals()
	}
	// A program may have sent SIGCONT to another before its own turn came.
	for began := time.Now(); time.Since(began) < longestFreeze; {
		awake := c.stopAwake()
		if len(awake) == 0 {
			break
		}
		if c.confined && c.kernel != wire.GVisor {
			c.stopAll()
		}
		time.Sleep(time.Millisecond)
	}
	c.frozenCPU = map[int]time.Duration{}
	for pid, status := range c.descendants {
		c.frozenCPU[pid] = status.cpu
	}
}

// stopAwake needs the mutex. It stops the processes that run or could, and gives them.
func (c *children) stopAwake() map[int]processStatus {
	awake := map[int]processStatus{}
	for pid, status := range c.descendants {
		// One that waits in the kernel stops on its way out.
		if anyThread(pid, func(s processStatus) bool { return !s.stopped && !s.dead && !s.inKernel }) && unix.Kill(pid, unix.SIGSTOP) == nil {
			awake[pid] = status
			c.noteStopped(pid)
		}
	}
	return awake
}

// stopAll needs the mutex, and a guest that is PID 1. Then -1 is all in this sandbox, at one instant.
func (c *children) stopAll() {
	before := maps.Collect(c.descendants)
	_ = unix.Kill(-1, unix.SIGSTOP)
	for pid := range c.descendants {
		if !before[pid].stopped {
			c.noteStopped(pid)
		}
	}
}

func (c *children) noteStopped(pid int) {
	if !slices.Contains(c.stopped, pid) {
		c.stopped = append(c.stopped, pid)
	}
}

// keepFrozen stops again what has been woken, as by a timer that sends SIGCONT. It gives the trees that have had real use of that.
func (c *children) keepFrozen() (running []treeID) {
	const mostCPU = 100 * time.Millisecond
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if !c.frozen {
		return nil
	}
	for pid, status := range c.stopAwake() {
		if status.cpu-c.frozenCPU[pid] > mostCPU {
			running = append(running, status.tree)
		}
	}
	return running
}

// holdBySignals needs the mutex. Parents stop before their children, and go on after them, so that no shell sees its job stopped.
func (c *children) holdBySignals() {
	const mostGenerations = 256
	seen, began := map[int]bool{}, time.Now()
	for range mostGenerations {
		// A process may have forked just before it stopped, so each generation takes a new look.
		all := maps.Collect(c.descendants)
		var eldest []int
		for pid, status := range all {
			if _, hasParent := all[status.parent]; !seen[pid] && (!hasParent || seen[status.parent]) {
				eldest = append(eldest, pid)
			}
		}
		if len(eldest) == 0 {
			return
		}
		for _, pid := range eldest {
			// What was stopped already stays so after the thaw.
			if seen[pid] = true; !all[pid].stopped && unix.Kill(pid, unix.SIGSTOP) == nil {
				c.stopped = append(c.stopped, pid)
			}
		}
		if awaitStill(eldest); time.Since(began) > longestFreeze {
			break
		}
	}
	// Programs fork faster than we follow. As PID 1, -1 is all in this sandbox, at one instant.
	if c.confined {
		_ = unix.Kill(-1, unix.SIGSTOP)
	}
	for pid := range c.descendants {
		if !seen[pid] {
			c.stopped = append(c.stopped, pid)
		}
	}
}

// awaitStill gives up on a process that stays in the kernel, as it stops on its way out.
func awaitStill(pids []int) {
	// Pauses are counted rather than timed, as a CPU quota can stop the guest together with the programs.
	const pauses, pause = 5000, time.Millisecond
	for range pauses {
		for len(pids) > 0 && isStill(pids[0]) {
			pids = pids[1:]
		}
		if len(pids) == 0 {
			return
		}
		time.Sleep(pause)
	}
}

func isStill(pid int) bool {
	return !anyThread(pid, func(s processStatus) bool { return !s.stopped && !s.dead })
}

func anyThread(pid int, is func(processStatus) bool) bool {
	tasks := "/proc/" + strconv.Itoa(pid) + "/task/"
	threads, _ := os.ReadDir(tasks)
	return slices.ContainsFunc(threads, func(thread os.DirEntry) bool {
		status := readStat(tasks + thread.Name() + "/stat")
		return status.exists && is(status)
	})
}

func (c *children) thaw() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if !c.frozen {
		return
	}
	// One may have been killed, and on a host its id may be another's by now.
	ours := maps.Collect(c.descendants)
	for _, pid := range slices.Backward(c.stopped) {
		if _, isOurs := ours[pid]; isOurs {
			_ = unix.Kill(pid, unix.SIGCONT)
		}
	}
	if c.untrace != nil {
		c.untrace()
	}
	c.frozen, c.stopped, c.frozenCPU, c.untrace = false, nil, nil, nil
}

func (c *children) isFrozen() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.frozen
}
