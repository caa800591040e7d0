//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// cgroupMeter reads the sandbox's own cgroup, of either version.
type cgroupMeter struct {
	counters
	dir       string
	unified   bool
	hasPeak   bool
	memoryCap int64
	// capMoves is set once the cap can change without our being told.
	capMoves bool
	// nearCap counts readings at which a v1 cgroup had been at its cap.
	nearCap int64
	// stalePeak is a v2 cgroup's peak, if that was above the limit when it was set. A read-only mount cannot reset it.
	stalePeak int64
}

func openCgroup(dir string) *cgroupMeter {
	return &cgroupMeter{dir: dir, unified: exists(dir + "/cgroup.controllers"), hasPeak: exists(dir + "/memory.peak")}
}

// expect refuses a cgroup that lacks a limit, as Docker drops those that a host cannot enforce.
func (m *cgroupMeter) expect(size wire.SetSize) error {
	memory, pids, quota := "/memory/memory.limit_in_bytes", "/pids/pids.max", "/cpu/cpu.cfs_quota_us"
	if m.unified {
		memory, pids, quota = "/memory.max", "/pids.max", "/cpu.max"
	}
	m.memoryCap = m.value(memory, "")
	limited := m.memoryCap <= size.MemoryCap && m.value(pids, "") <= int64(size.Size.Pids+wire.GuestThreads) && m.value(quota, "") > 0
	if m.err == nil && !limited {
		m.err = errors.New("one is missing or too high")
	}
	if m.err != nil {
		return fmt.Errorf("the host does not enforce the sandbox's memory, process and CPU limits: %w", m.err)
	}
	now, err := m.read(0)
	if m.stalePeak = 0; m.unified && now.highWater > int64(size.Size.MemoryMB)<<20 {
		m.stalePeak = now.highWater
	}
	return err
}

func (m *cgroupMeter) follow(runtimes.Size) { m.capMoves = true }

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func (m *cgroupMeter) value(file, key string) int64 { return m.number(m.text(m.dir+file), key) }

func (m *cgroupMeter) read(files int64) (reading, error) {
	var r reading
	if m.unified {
		r = m.readV2()
	} else {
		r = m.readV1()
	}
	r.programs = max(0, r.programs-files-m.number(m.text("/proc/self/status"), "RssAnon:")<<10)
	own, err := guestCPU()
	r.cpu -= own
	return r, errors.Join(m.err, err)
}

func (m *cgroupMeter) readV1() reading {
	stat := m.text(m.dir + "/memory/memory.stat")
	r := reading{programs: m.number(stat, "rss ") + m.number(stat, "shmem ")}
	r.charged = m.value("/memory/memory.usage_in_bytes", "")
	r.oomKills = m.value("/memory/memory.oom_control", "oom_kill ")
	r.highWater = m.value("/memory/memory.max_usage_in_bytes", "")
	if m.capMoves {
		m.memoryCap = m.value("/memory/memory.limit_in_bytes", "")
	}
	// Version 1 does not count its own OOMs, and its failcnt stays at 0 when swap is capped too.
	const largestCharge = 2 << 20
	if r.highWater >= m.memoryCap-largestCharge {
		m.nearCap++
	}
	r.capHits = m.nearCap
	r.refusedForks = m.value("/pids/pids.events", "max ")
	r.throttled = time.Duration(m.value("/cpu/cpu.stat", "throttled_time "))
	r.cpu = time.Duration(m.value("/cpuacct/cpuacct.usage", ""))
	return r
}

func (m *cgroupMeter) readV2() reading {
	stat := m.text(m.dir + "/memory.stat")
	r := reading{programs: m.number(stat, "anon ") + m.number(stat, "shmem ")}
	r.charged = m.value("/memory.current", "")
	if m.hasPeak { // From Linux 5.19 on.
		r.highWater = m.value("/memory.peak", "")
	}
	if r.peakIsStale = m.stalePeak > 0 && r.highWater == m.stalePeak; r.peakIsStale {
		r.mapped, r.guestPeak = mostMapped(), m.number(m.text("/proc/self/status"), "VmHWM:")<<10
	}
	events := m.text(m.dir + "/memory.events")
	r.oomKills, r.capHits = m.number(events, "oom_kill "), m.number(events, "oom ")
	r.refusedForks = m.value("/pids.events", "max ")
	cpu := m.text(m.dir + "/cpu.stat")
	r.cpu = time.Duration(m.number(cpu, "usage_usec ")) * time.Microsecond
	r.throttled = time.Duration(m.number(cpu, "throttled_usec ")) * time.Microsecond
	return r
}

// mostMapped gives the most that one program has resident of files and shared memory.
func mostMapped() (most int64) {
	for _, pid := range listProcesses() {
		var size, resident, shared int64
		if _, err := fmt.Sscan(string(readProc(pid, "statm")), &size, &resident, &shared); err == nil && pid != os.Getpid() {
			most = max(most, shared*int64(os.Getpagesize()))
		}
	}
	return most
}

// programCPU comes from the cgroup, which also knows of processes that nobody waited for.
func (m *cgroupMeter) programCPU(first, last reading, _ reapedUsage, _ time.Duration) time.Duration {
	return max(0, last.cpu-first.cpu)
}
