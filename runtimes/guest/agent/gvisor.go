//go:build linux

package agent

import (
	"errors"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// gvisorMeter reads gVisor's own accounts, which cover just this sandbox. It makes few system calls,
// as each waits its turn among all the program's processes.
type gvisorMeter struct {
	counters
	size runtimes.Size
	// atLimit counts readings with no room for another process: gVisor does not count refusals.
	atLimit int64
}

func (m *gvisorMeter) expect(size wire.SetSize) error {
	m.size = size.Size
	return nil
}

func (m *gvisorMeter) follow(size runtimes.Size) { m.size = size }

func (m *gvisorMeter) read(files int64) (reading, error) {
	info := m.text("/proc/meminfo")
	anonymous, shared := m.number(info, "AnonPages:")<<10, m.number(info, "Shmem:")<<10
	tasks, err := programTasks()
	err = errors.Join(err, m.err)
	// One short counts, as the process that was refused has often ended over it.
	if tasks > 1 && tasks >= m.size.Pids-1 {
		m.atLimit++
	}
	// Here AnonPages includes Shmem, and Shmem lacks what was allocated but never written.
	return reading{programs: max(0, anonymous-min(shared, files)-guestMemory()), refusedForks: m.atLimit, extraTasks: tasks - m.size.Pids}, err
}

// programTasks counts the threads of all programs, with those that have ended and are yet to be waited for.
func programTasks() (int, error) {
	var system unix.Sysinfo_t
	own, err := guestThreads()
	err = errors.Join(err, unix.Sysinfo(&system))
	return int(system.Procs) - own, err
}

// programCPU is capped at what the quota allowed: gVisor also counts time spent waiting for a CPU.
func (m *gvisorMeter) programCPU(_, _ reading, reaped reapedUsage, wall time.Duration) time.Duration {
	const quotaPeriod = 100 * time.Millisecond
	return min(max(0, reaped.cpu), time.Duration(float64(wall+quotaPeriod)*m.size.CPUs))
}

func refusesNoAutomount() bool {
	return errors.Is(unix.Statx(unix.AT_FDCWD, "/", unix.AT_NO_AUTOMOUNT, unix.STATX_TYPE, new(unix.Statx_t)), unix.EINVAL)
}

// guestMemory is Go's own account, as gVisor does not split a process's memory by kind.
func guestMemory() int64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapSys - stats.HeapReleased + stats.StackInuse)
}
