//go:build linux

package agent

import (
	"runtime"
	"strconv"
	"time"
)

// gvisorMeter reads gVisor's /proc, which covers just this sandbox.
type gvisorMeter struct {
	counters
	pids int
	// atLimit counts readings with no room for another process: gVisor does not count refusals.
	atLimit int64
}

func (m *gvisorMeter) read(files int64) (reading, error) {
	const tick = 10 * time.Millisecond
	var r reading
	info := m.text("/proc/meminfo")
	anonymous, shared := m.number(info, "AnonPages:")<<10, m.number(info, "Shmem:")<<10
	// Here AnonPages includes Shmem, and Shmem lacks what was allocated but never written.
	r.programs = max(0, anonymous-min(shared, files)-guestMemory())
	tasks := 0
	for pid, fields := range processStats() {
		if pid == 1 {
			continue
		}
		threads, _ := strconv.Atoi(fields[statThreads])
		user, _ := strconv.Atoi(fields[statUserTicks])
		system, _ := strconv.Atoi(fields[statSystemTicks])
		tasks += threads
		r.cpu += time.Duration(user+system) * tick
	}
	// One short counts, as the process that was refused has often ended over it.
	if tasks > 1 && tasks >= m.pids-1 {
		m.atLimit++
	}
	r.refusedForks = m.atLimit
	return r, m.err
}

// programCPU leaves out what an interpreter that was started ahead had used by then.
func (m *gvisorMeter) programCPU(first, _ reading, reaped reapedUsage) time.Duration {
	return max(0, reaped.cpu-first.cpu)
}

// guestMemory is Go's own account, as gVisor does not split a process's memory by kind.
func guestMemory() int64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapSys - stats.HeapReleased + stats.StackInuse)
}
