//go:build linux

package agent

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// watch measures the sandbox from some moment on, and holds a step to memory_mb and disk_mb. The kernel caps only their sum.
type watch struct {
	agent *agent
	limit int64
	// samplesOnly is set on gVisor. Its record of a process's peak counts mapped files and untouched
	// memory, and no cgroup shows by how much, so the guest looks more often instead.
	samplesOnly bool
	// steady counts the latest samples at which memory had not grown.
	steady int

	first, last reading
	disk        diskUsage
	// peak is the most that programs were seen to hold, and peakOthers the most for all else in the cgroup.
	peak, peakOthers int64
	// peakMapped is the most that one program was seen to have resident of files.
	peakMapped int64
	// exceeded is a limit that ends the command. reached is one that it may cope with.
	exceeded, reached runtimes.Limit
}

func (a *agent) size() runtimes.Size {
	a.measuring.Lock()
	defer a.measuring.Unlock()
	return a.setup.Size
}

func (a *agent) startWatch() (*watch, error) {
	w := &watch{agent: a, limit: int64(a.size().MemoryMB) << 20, samplesOnly: a.setup.Kernel == wire.GVisor}
	err := w.read()
	w.first, w.peak = w.last, w.last.programs
	return w, err
}

func (w *watch) read() (err error) {
	w.agent.measuring.Lock()
	defer w.agent.measuring.Unlock()
	if w.disk, err = w.agent.storage.usage(); err != nil {
		return err
	}
	// Input files take memory too, which is not the programs'.
	if w.last, err = w.agent.meter.read(w.disk.inMemory + w.agent.stdinBytes.Load()); err != nil {
		return err
	}
	if w.last.programs > w.peak {
		// A file that grew in between must not pass for memory.
		before := w.disk.inMemory
		if w.disk, err = w.agent.storage.usage(); err != nil {
			return err
		}
		w.last.programs -= max(0, w.disk.inMemory-before)
	}
	w.peakOthers, w.peakMapped = max(w.peakOthers, w.last.charged-w.last.programs), max(w.peakMapped, w.last.mapped)
	return nil
}

// readConfirmed is read, but confirms a use above the limit, and keeps the peak.
func (w *watch) readConfirmed() error {
	before := w.last.programs
	if err := w.read(); err != nil {
		return err
	}
	if held := w.last.programs; held > w.limit {
		// The kernel's counters are not read at one instant, so a verdict takes two readings.
		if err := w.read(); err != nil {
			return err
		}
		w.last.programs = min(held, w.last.programs)
	}
	const growth = 256 << 10
	if w.steady++; w.last.programs > before+growth {
		w.steady = 0
	}
	w.peak = max(w.peak, w.last.programs)
	return nil
}

// sample looks for a limit that a step has run into.
func (w *watch) sample() error {
	if err := w.readConfirmed(); err != nil {
		return err
	}
	killed := w.last.oomKills > w.first.oomKills
	switch {
	case w.exceeded != "":
	case w.disk.exceeded:
		w.exceeded = runtimes.LimitDisk
	case w.peak > w.limit, killed && w.last.capHits > w.first.capHits:
		w.exceeded = runtimes.LimitMemory
	case w.hasTooManyTasks(0):
		w.exceeded = runtimes.LimitProcesses
	case killed:
		return errors.New("the host ran out of memory and killed a process that was within its limit")
	}
	w.noteReached()
	return nil
}

// hasTooManyTasks catches a root that spreads its processes over several users, and a live sandbox's program that raises
// its own limit. The slack is for the guest's threads, which are not counted at the same instant.
func (w *watch) hasTooManyTasks(excused int) bool {
	return (w.agent.children.hasRoot || w.agent.children.live) && w.last.extraTasks > excused+wire.GuestThreads
}

func (w *watch) noteReached() {
	if w.last.refusedForks > w.first.refusedForks {
		w.reached = runtimes.LimitProcesses
	} else if w.disk.full {
		w.reached = runtimes.LimitDisk
	}
}

const shortestInterval, longestInterval = 5 * time.Millisecond, 50 * time.Millisecond

// interval is about how long a program would need to use up what it has left.
func (w *watch) interval() time.Duration {
	const bytesPerMillisecond = 4 << 20
	left := min(w.limit-w.last.programs, w.disk.left)
	interval := time.Duration(left/bytesPerMillisecond) * time.Millisecond
	if w.samplesOnly {
		interval = min(interval, time.Duration(w.steady)*shortestInterval/2)
	}
	return min(max(interval, shortestInterval), longestInterval)
}

func (w *watch) eachNearLimit(report func(runtimes.Limit)) {
	if w.peak > w.limit/2 {
		report(runtimes.LimitMemory)
	}
	if w.reached == runtimes.LimitProcesses {
		report(w.reached)
	}
}

// unseenPeak estimates a peak between two samples, and gives how much of that is evidence against the step. It shows in
// two records. Each overstates it: a process's own includes mapped files, and the cgroup's includes earlier commands.
func (w *watch) unseenPeak(largestRSS int64) (estimate, certain int64) {
	estimate = largestRSS
	if w.last.highWater > 0 {
		estimate = min(estimate, w.last.highWater-w.peakOthers)
	}
	switch {
	case w.agent.setup.OnDisk:
		// Both records may be those of a mapped file that has gone since.
	case w.last.highWater > w.first.highWater:
		return estimate, estimate
	case w.last.peakIsStale && w.peakMapped > 0 && largestRSS > w.last.guestPeak:
		// Since the last sample, it may also have mapped the job's files.
		estimate = min(estimate, largestRSS-w.peakMapped)
		return estimate, estimate - w.disk.files - w.agent.stdinBytes.Load()
	}
	return estimate, 0
}

// conclude completes a step's outcome once every process has been reaped.
func (w *watch) conclude(outcome *wire.Outcome, reaped reapedUsage) error {
	if err := w.sample(); err != nil {
		return err
	}
	unseen, certain := w.unseenPeak(reaped.largestRSS)
	pageTables := w.limit/128 + 1<<20
	if w.exceeded == "" && certain > w.limit+pageTables {
		w.exceeded = runtimes.LimitMemory
	}
	if w.exceeded != runtimes.LimitMemory && w.agent.storage.limited && unseen > w.limit {
		unseen = 0 // It is plainly overstated.
	}
	if w.samplesOnly {
		// Any process holds about this much, also one that ended before the first sample.
		const leastBytes = 256 << 10
		unseen = min(reaped.largestRSS, leastBytes)
	}
	outcome.PeakMemoryBytes = max(w.peak, unseen)
	outcome.CPU = w.agent.meter.programCPU(w.first, w.last, reaped, outcome.Wall)
	outcome.Throttled = w.last.throttled - w.first.throttled
	switch {
	case w.exceeded != "":
		// However the race with the last sample went, the verdict is the same.
		outcome.Limit, outcome.ExitCode, outcome.Signal = w.exceeded, 0, int(unix.SIGKILL)
	case outcome.Limit == "":
		outcome.Limit = w.reached
	}
	return nil
}

// concludeShared completes the outcome of a command in a shared sandbox, where the kernel's counters cover other commands too.
func (w *watch) concludeShared(outcome *wire.Outcome, used reapedUsage, seen findings) error {
	if err := w.read(); err != nil {
		return err
	}
	w.noteReached()
	outcome.PeakMemoryBytes, outcome.CPU = max(w.peak, seen.peak), used.cpu
	outcome.Throttled = w.last.throttled - w.first.throttled
	killed := outcome.Signal == int(unix.SIGKILL)
	switch {
	case outcome.Limit != "":
	case seen.killedFor == runtimes.LimitDisk, killed && seen.killedFor != "":
		outcome.Limit = seen.killedFor
	case (killed || outcome.ExitCode != 0) && w.last.oomKills > w.first.oomKills && w.last.capHits > w.first.capHits:
		outcome.Limit = runtimes.LimitMemory // The kernel was quicker than the monitor.
	default:
		outcome.Limit = w.reached
	}
	return nil
}
