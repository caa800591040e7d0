//go:build linux

package agent

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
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
	// taskExcess is what was above the limit on processes when that was lowered.
	taskExcess int
	// graceEnds, unless zero, is when programs must fit the limits that were last lowered.
	graceEnds time.Time
	// oomKills is the kernel's count at the last look, and waited is set if that look spared all for it.
	oomKills int64
	waited   bool
	// cpu is what programs had used at cpuRead.
	cpu     time.Duration
	cpuRead time.Time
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
	// Where the kernel would kill a program rather than the sandbox, they come further apart still while all programs sleep.
	const asleepAfter, longestSleep = time.Second, 10 * time.Second
	for range m.woken {
		for calm, active := 0, time.Now(); m.agent.children.shared.Load(); {
			anyProcess := m.agent.children.mayHaveAny()
			looked := time.Now()
			interval, grew, err := m.look()
			if err != nil { // No program may run unwatched.
				fmt.Fprintln(os.Stderr, "sandpit-guest: watch the limits:", err)
				m.agent.session.Load().Close()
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
			if !m.isAsleep() || grew {
				active = looked
			} else if asleep := looked.Sub(active); asleep > asleepAfter {
				interval = min(asleep, longestSleep)
			}
			select {
			case <-m.woken:
				calm, active = 0, time.Now()
				time.Sleep(min(interval, shortestInterval) - time.Since(looked))
			case <-time.After(interval):
			}
		}
	}
}

// isAsleep is true of a live sandbox on Linux that runs no job, and whose programs have used next to no CPU since the last call.
func (m *monitor) isAsleep() bool {
	if !m.agent.setup.Live || m.agent.setup.Kernel != wire.Linux {
		return false
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	// The cgroup's count and the guest's own, which is taken from it, are not read at one instant.
	const noise = 2 * time.Millisecond
	asleep := m.watch.last.cpu-m.cpu < noise+time.Since(m.cpuRead)/100
	m.cpu, m.cpuRead = m.watch.last.cpu, time.Now()
	m.agent.commands.each(func(c *command) { asleep = asleep && c.launched })
	return asleep
}

// roomToClearUp is enough memory for a shell and rm. A live sandbox that is above its limit must still run small jobs.
func (m *monitor) roomToClearUp() int64 {
	if m.agent.setup.Live {
		return max(16<<20, m.watch.limit/16)
	}
	return 8 << 20
}

// grace is how long programs may keep what is above a limit that was lowered.
const grace = 30 * time.Second

// changeLimits takes nothing away that is in use. During the grace only growth is above the limit, which follows the use down.
func (m *monitor) changeLimits(size runtimes.Size) error {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	a, w := m.agent, m.watch
	a.measuring.Lock()
	if size.MemoryMB < a.setup.Size.MemoryMB || size.Pids < a.setup.Size.Pids {
		m.graceEnds = time.Now().Add(grace)
	}
	allowedTasks := a.setup.Size.Pids + m.taskExcess
	a.setup.Size.MemoryMB, a.setup.Size.CPUs, a.setup.Size.Pids = size.MemoryMB, size.CPUs, size.Pids
	a.meter.follow(a.setup.Size)
	a.measuring.Unlock()
	allowed := w.limit + m.memoryExcess
	w.limit = int64(size.MemoryMB) << 20
	err := w.read()
	m.memoryExcess = max(0, min(allowed, w.last.programs+m.roomToClearUp())-w.limit)
	m.taskExcess = max(0, min(allowedTasks-size.Pids, w.last.extraTasks))
	return err
}

// look takes one sample, acts on it, and says when the next is due.
func (m *monitor) look() (next time.Duration, grew bool, err error) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if !m.agent.children.shared.Load() { // A scrub has come between.
		return 0, false, nil
	}
	w, diskBefore, children := m.watch, m.watch.disk.files, m.agent.children
	if err := w.readConfirmed(); err != nil {
		return 0, false, err
	}
	m.agent.commands.each(func(c *command) {
		if m.agent.setup.Live && !c.launched && c.seen.peak <= w.limit/2 && w.last.programs > w.limit/2 {
			select {
			case c.nearMemory <- struct{}{}:
			default:
			}
		}
		c.seen.peak = max(c.seen.peak, w.last.programs)
	})
	for _, tree := range children.keepFrozen() {
		if err := m.kill(tree, ""); err != nil {
			return 0, false, err
		}
	}
	if !children.confined {
		return time.Hour, false, nil // Nothing but time and output is limited.
	}

	if !m.graceEnds.IsZero() && time.Now().After(m.graceEnds) {
		m.graceEnds, m.memoryExcess, m.taskExcess = time.Time{}, min(m.memoryExcess, m.excusable()), 0
	}
	// What the kernel has just killed may not have given its memory back yet.
	m.waited, m.oomKills = m.agent.setup.Live && !m.waited && w.last.oomKills > m.oomKills, w.last.oomKills
	if m.waited {
		return longestInterval, true, nil
	}
	m.memoryExcess = min(m.memoryExcess, max(0, w.last.programs-w.limit+m.roomToClearUp()))
	m.diskExcess, m.taskExcess = min(m.diskExcess, max(0, -w.disk.left)), min(m.taskExcess, max(0, w.last.extraTasks))
	switch {
	case w.disk.exceeded && -w.disk.left > m.diskExcess:
		if tree, found := m.blameForDisk(); found {
			err = m.kill(tree, runtimes.LimitDisk)
		}
		m.diskExcess = max(0, -w.disk.left)
	case w.hasTooManyTasks(m.taskExcess) && !m.agent.setup.Live:
		err = m.kill(everyTree, runtimes.LimitProcesses)
	case w.hasTooManyTasks(m.taskExcess):
		if tree, found := children.heaviestTree(func(status processStatus) int { return max(1, status.threads) }); found {
			err = m.kill(tree, runtimes.LimitProcesses)
		}
	}
	if err == nil && w.last.programs > w.limit+m.memoryExcess && m.excusable() > 0 {
		if tree, found := children.youngestTree(true); found {
			err = m.kill(tree, runtimes.LimitMemory)
		}
		m.memoryExcess = min(m.excusable(), max(0, w.last.programs-w.limit+m.roomToClearUp()))
	}
	if err == nil && w.last.programs > w.limit+m.memoryExcess {
		if tree, found := children.heaviestTree(func(status processStatus) int { return max(1, status.residentPages) }); found {
			err = m.kill(tree, runtimes.LimitMemory)
		}
		if !children.hasAny() {
			m.memoryExcess = max(0, w.last.programs-w.limit+m.roomToClearUp())
		}
	}
	return w.interval(), w.steady == 0 || w.disk.files > diskBefore, err
}

// excusable is how far a live sandbox may stay above its limit while most of its memory is files in /dev/shm, which no kill frees.
func (m *monitor) excusable() int64 {
	var shm unix.Statfs_t
	if !m.agent.setup.Live || unix.Statfs("/dev/shm", &shm) != nil {
		return 0
	}
	held, w := int64(shm.Blocks-shm.Bfree)*shm.Bsize, m.watch
	if held <= w.last.programs/2 {
		return 0
	}
	return max(0, held-w.limit) + w.limit/4 + m.roomToClearUp()
}

// blameForDisk must guess, as nothing shows which program has written the files.
func (m *monitor) blameForDisk() (tree treeID, found bool) {
	switch s := m.agent.storage; {
	case !m.agent.setup.Live:
		return everyTree, true
	case s.layered: // The kernel refuses further writes to the one file system.
		return 0, false
	default: // Those that sleep are spared while the excess is small.
		return m.agent.children.youngestTree(-m.watch.disk.left < s.disk/4)
	}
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
