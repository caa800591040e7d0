//go:build linux

package agent

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// treeID names a command's processes: its first, and all that descend from that. Above 0, it is the command's number.
type treeID int64

const (
	// stepTree is the tree of a job's step. It has every process that no other tree has.
	stepTree treeID = 0
	// everyTree stands for them all.
	everyTree treeID = -1
)

// A process that has lost its parent shows its tree by a mark: its soft limit on resident memory, which no
// kernel enforces, and which lasts through fork, exec and setsid. A cgroup would do better, but the guest cannot make one.
// A program that changes the limit only moves its orphans to another tree of the same sandbox.
const (
	markLimit     = unix.RLIMIT_RSS
	markLimitName = "Max resident set"
)

// markBase less a tree's number is its mark, which is still far more than any program could use.
func (c *children) markBase() uint64 { return min(c.ownMark.Cur, 1<<50) }

// marking needs the mutex. A child made by start inherits the tree's mark.
func (c *children) marking(tree treeID, start func() error) error {
	if tree == stepTree {
		return start()
	}
	if err := unix.Setrlimit(markLimit, &unix.Rlimit{Cur: c.markBase() - uint64(tree), Max: c.ownMark.Max}); err != nil {
		return fmt.Errorf("mark the command's processes: %s", err.Error())
	}
	defer func() { _ = unix.Setrlimit(markLimit, &c.ownMark) }()
	return start()
}

// treeOf needs the mutex, and one of the guest's own children.
func (c *children) treeOf(pid int) treeID {
	if first := c.firsts[pid]; first != nil {
		return first.tree
	}
	if !c.shared.Load() {
		return stepTree
	}
	limits, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/limits")
	_, rest, _ := strings.Cut(string(limits), markLimitName)
	soft, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	if mark, err := strconv.ParseUint(soft, 10, 64); err == nil && c.markBase()-mark <= math.MaxUint32 {
		return treeID(c.markBase() - mark)
	}
	return stepTree
}

// descendants needs the mutex. It gives every program's process, as orphans become the guest's children.
func (c *children) descendants(yield func(pid int, status processStatus) bool) {
	guest, known := os.Getpid(), map[int]processStatus{}
	var find func(pid int) processStatus
	find = func(pid int) processStatus {
		if status, seen := known[pid]; seen {
			return status
		}
		// Ids that were reused between two reads could form a loop, which ends at this entry.
		known[pid] = processStatus{}
		status := processStat(pid)
		if status.parent == guest || (c.hasStranger && status.parent == 0 && status.exists) {
			status.descends, status.tree = true, c.treeOf(pid)
		} else if status.parent > 1 {
			parent := find(status.parent)
			status.descends, status.tree = parent.descends, parent.tree
		}
		known[pid] = status
		return status
	}
	for _, pid := range listProcesses() {
		if pid == guest || pid == c.server {
			continue
		}
		if status := find(pid); status.descends && !yield(pid, status) {
			return
		}
	}
}

// anyLeft needs the mutex. Only after a kill is it sure to see a process that keeps forking.
func (c *children) anyLeft() bool {
	if anyChild := c.reapLocked(); c.server == 0 {
		// As PID 1, -1 is all in this sandbox, also those whose parent is outside it.
		return anyChild || (c.hasStranger && unix.Kill(-1, 0) == nil)
	}
	return slices.ContainsFunc(listProcesses(), func(pid int) bool {
		// In a VM the kernel's threads are listed too. Unlike a program's processes, they have no session.
		session, err := unix.Getsid(pid)
		return pid != 1 && pid != c.server && err == nil && (session != 0 || c.hasStranger)
	})
}

// hasAny reports whether any program has a process.
func (c *children) hasAny() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.anyLeft()
}

// mayHaveAny errs towards yes: beside a fork server, hasAny can miss a process that keeps forking.
func (c *children) mayHaveAny() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.server != 0 || c.anyLeft()
}

// stepHasAny reports whether the step has a process.
func (c *children) stepHasAny() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if left := c.anyLeft(); !left || !c.shared.Load() {
		return left
	}
	for _, status := range c.descendants {
		if status.tree == stepTree {
			return true
		}
	}
	return false
}

// surveyStep describes the step's processes. It stops at the first sign that one of them is running.
func (c *children) surveyStep() (found map[int]processStatus, running bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	found = map[int]processStatus{}
	for pid, status := range c.descendants {
		if status.tree != stepTree {
			continue
		}
		if found[pid] = status; status.running {
			return found, true
		}
	}
	return found, false
}

// heaviestTree is the one whose processes weigh the most together, if any weighs anything.
func (c *children) heaviestTree(weigh func(processStatus) int) (heaviest treeID, found bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	weights, most := map[treeID]int{}, 0
	for _, status := range c.descendants {
		if weights[status.tree] += weigh(status); weights[status.tree] > most {
			heaviest, most = status.tree, weights[status.tree]
		}
	}
	return heaviest, most > 0
}

// youngestTree is the latest that has a process, or only a running one.
func (c *children) youngestTree(running bool) (youngest treeID, found bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for _, status := range c.descendants {
		if status.running || !running {
			youngest, found = max(youngest, status.tree), true
		}
	}
	return youngest, found
}

// signalTree signals each process of a tree once.
func (c *children) signalTree(tree treeID, signal unix.Signal) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for pid, status := range c.descendants {
		if status.tree == tree {
			_ = unix.Kill(pid, signal)
		}
	}
}

// kill returns once no process of the tree is left.
func (c *children) kill(tree treeID) error {
	const killAgainAfter = 10 * time.Millisecond
	for {
		var left bool
		var err error
		c.mutex.Lock()
		if tree == everyTree || (tree == stepTree && !c.shared.Load()) {
			err = c.killEveryone()
			left = c.anyLeft()
		} else {
			left = c.killTree(tree)
		}
		reaped := c.nextReapLocked()
		c.mutex.Unlock()
		if err != nil || !left {
			return err
		}
		select {
		case <-reaped:
		case <-time.After(killAgainAfter):
		}
	}
}

func (c *children) killEveryone() error {
	// As PID 1, which confine has checked, -1 is all in this sandbox. It fails only if there are none.
	everyone := func() error { _ = unix.Kill(-1, unix.SIGKILL); return nil }
	switch {
	case c.server != 0:
		return c.asProgram(everyone)
	case c.confined:
		return everyone()
	case !c.reapLocked():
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

// killTree reports whether it found any process. It stops them all first, or a fork bomb would take each place that is freed.
func (c *children) killTree(tree treeID) bool {
	if !c.reapLocked() {
		return false
	}
	// Groups are here as negative ids. The kernel signals a group at one instant, which a fork cannot outrun.
	stopped := map[int]bool{}
	const mostRounds = 16
	for range mostRounds {
		before := len(stopped)
		for pid, status := range c.descendants {
			if status.tree != tree || stopped[pid] {
				continue
			}
			if c.isProgramsGroup(status.group) {
				stopped[-status.group] = true
				_ = unix.Kill(-status.group, unix.SIGSTOP)
			}
			stopped[pid] = true
			_ = unix.Kill(pid, unix.SIGSTOP)
		}
		if len(stopped) == before {
			break
		}
	}
	for target := range stopped {
		_ = unix.Kill(target, unix.SIGKILL)
	}
	return len(stopped) > 0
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

type processStatus struct {
	exists                                bool
	parent, group, residentPages, threads int
	// These four are about the main thread, and cpu about all of them.
	running, stopped, dead, inKernel bool
	cpu                              time.Duration
	// childrenCPU is that of the children that it has waited for.
	childrenCPU time.Duration
	// These are set by descendants.
	descends bool
	tree     treeID
}

// processStat gives zeros for a process that is gone.
func processStat(pid int) processStatus { return readStat("/proc/" + strconv.Itoa(pid) + "/stat") }

func readStat(path string) processStatus {
	// The fields are counted from the one after the name, which may hold anything.
	const state, parent, group, user, system, childrenUser, childrenSystem, threads, resident, tick = 0, 1, 2, 11, 12, 13, 14, 17, 21, 10 * time.Millisecond
	text, _ := os.ReadFile(path)
	fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
	if len(fields) <= resident {
		return processStatus{}
	}
	number := func(field int) int { value, _ := strconv.Atoi(fields[field]); return value }
	return processStatus{
		exists: true, parent: number(parent), group: number(group), residentPages: number(resident), threads: number(threads),
		stopped: fields[state] == "T" || fields[state] == "t", dead: fields[state] == "Z" || fields[state] == "X", inKernel: fields[state] == "D",
		running: fields[state] == "R" || fields[state] == "D", cpu: time.Duration(number(user)+number(system)) * tick,
		childrenCPU: time.Duration(number(childrenUser)+number(childrenSystem)) * tick,
	}
}
