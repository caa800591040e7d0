//go:build linux

package agent

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// monitor holds a shared sandbox to memory_mb and disk_mb, also while only background processes run.
// It sleeps while there are none.
type monitor struct {
	agent *agent
	woken chan struct{}

	mutex sync.Mutex
	watch *watch
	// The excesses are what stays above each limit with every process dead, such as files in /dev/shm. Only growth beyond
	// them brings another kill, so that a command can still run to clear up.
	memoryExcess, diskExcess int64
}

// findings are what the monitor has seen while a command ran.
type findings struct {
	// peak is the most memory that all programs together held.
	peak int64
	// killedFor is the limit for which the monitor killed the command, if it did.
	killedFor runtimes.Limit
}

// begin is called when the sandbox becomes shared.
func (m *monitor) begin() (err error) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.memoryExcess, m.diskExcess = 0, 0
	m.watch, err = m.agent.startWatch()
	return err
}

// wake has the monitor look now, and often for a while.
func (m *monitor) wake() {
	select {
	case m.woken <- struct{}{}:
	default:
	}
}

func (m *monitor) run() {
	// After so many looks with no growth the sandbox counts as idle, and its looks are spaced out.
	const idleAfter, idleInterval = 100, 250 * time.Millisecond
	for range m.woken {
		for calm := 0; m.agent.children.shared.Load(); {
			anyProcess := m.agent.children.mayHaveAny()
			interval, grew, err := m.look()
			if err != nil { // No program may run unwatched.
				fmt.Fprintln(os.Stderr, "sandpit-guest: watch the limits:", err)
				m.agent.session.Close()
				return
			}
			if !anyProcess {
				break
			}
			if calm++; grew {
				calm = 0
			} else if calm > idleAfter {
				interval = idleInterval
			}
			time.Sleep(min(interval, shortestInterval))
			select {
			case <-m.woken:
				calm = 0
			case <-time.After(interval - shortestInterval):
			}
		}
	}
}

// look takes one sample, acts on it, and says when the next is due.
func (m *monitor) look() (next time.Duration, grew bool, err error) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if !m.agent.children.shared.Load() { // A scrub has come between.
		return 0, false, nil
	}
	w, diskBefore := m.watch, m.watch.disk.files
	if err := w.readConfirmed(); err != nil {
		return 0, false, err
	}
	m.agent.commands.each(func(c *command) { c.seen.peak = max(c.seen.peak, w.last.programs) })
	if !m.agent.children.confined {
		return time.Hour, false, nil // Nothing but time and output is limited.
	}

	// roomToClearUp is enough memory for a shell and rm.
	const roomToClearUp = 8 << 20
	m.memoryExcess = min(m.memoryExcess, max(0, w.last.programs-w.limit+roomToClearUp))
	m.diskExcess = min(m.diskExcess, max(0, -w.disk.left))
	switch {
	case w.disk.exceeded && -w.disk.left > m.diskExcess:
		// Nothing shows which program has written the files.
		err = m.kill(everyTree, runtimes.LimitDisk)
		m.diskExcess = max(0, -w.disk.left)
	case w.hasTooManyTasks():
		err = m.kill(everyTree, runtimes.LimitProcesses)
	case w.last.programs > w.limit+m.memoryExcess:
		if tree, found := m.agent.children.largestTree(); found {
			err = m.kill(tree, runtimes.LimitMemory)
		}
		if !m.agent.children.hasAny() {
			m.memoryExcess = max(0, w.last.programs-w.limit+roomToClearUp)
		}
	}
	return w.interval(), w.steady == 0 || w.disk.files > diskBefore, err
}

// kill gives the tree's command its verdict first, and reads what is in use afterwards.
func (m *monitor) kill(tree treeID, limit runtimes.Limit) error {
	m.agent.commands.each(func(c *command) {
		if tree == everyTree || tree == c.tree {
			c.seen.killedFor = limit
		}
	})
	if err := m.agent.children.kill(tree); err != nil {
		return err
	}
	return m.watch.read()
}
