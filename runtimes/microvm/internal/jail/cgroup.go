package jail

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

const (
	cgroupMount  = "/sys/fs/cgroup"
	cgroupParent = "sandpit-microvm"
	cpuPeriodUS  = 100_000
)

// Limits is what a process and its children may take from the host.
type Limits struct {
	MemoryMB int
	CPUs     float64
	Threads  int
}

// Cgroup is one machine's control group, on cgroup v1 or v2. Its name alone finds it again.
// It does without opencontainers/cgroups, whose v1 manager fails on a host that does not account for swap,
// and whose v2 manager takes no folder but the real one, so that its limits could not be tested on a v1 host.
type Cgroup struct {
	mount, name string
	unified     bool
}

// CgroupNamed creates nothing.
func CgroupNamed(name string) Cgroup {
	_, err := os.Stat(filepath.Join(cgroupMount, "cgroup.controllers"))
	return Cgroup{mount: cgroupMount, name: name, unified: err == nil}
}

func (c Cgroup) dir(controller string) string {
	if c.unified {
		controller = ""
	}
	return filepath.Join(c.mount, controller, cgroupParent, c.name)
}

func (c Cgroup) dirs() []string {
	if c.unified {
		return []string{c.dir("")}
	}
	return []string{c.dir("memory"), c.dir("cpu"), c.dir("pids")}
}

type setting struct {
	file, value string
	// swap marks a file that is missing on a host that does not account for swap.
	swap bool
}

func (c Cgroup) settings(limits Limits) []setting {
	memory, quota := strconv.Itoa(limits.MemoryMB<<20), strconv.Itoa(int(limits.CPUs*cpuPeriodUS))
	threads := setting{file: "pids.max", value: strconv.Itoa(limits.Threads)}
	if c.unified {
		return []setting{
			{file: "../../cgroup.subtree_control", value: "+memory +cpu +pids"},
			{file: "../cgroup.subtree_control", value: "+memory +cpu +pids"},
			{file: "memory.max", value: memory},
			{file: "memory.swap.max", value: "0", swap: true},
			{file: "cpu.max", value: fmt.Sprint(quota, " ", cpuPeriodUS)},
			threads,
		}
	}
	return []setting{
		{file: "memory.limit_in_bytes", value: memory},
		{file: "memory.memsw.limit_in_bytes", value: memory, swap: true},
		{file: "cpu.cfs_period_us", value: strconv.Itoa(cpuPeriodUS)},
		{file: "cpu.cfs_quota_us", value: quota},
		threads,
	}
}

// Create fails unless every limit is in force. Call Remove either way.
func (c Cgroup) Create(limits Limits) error {
	const advice = "the microvm runtime needs writable memory, cpu and pids cgroups"
	for _, dir := range c.dirs() {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return fmt.Errorf("%s: %w", advice, err)
		}
	}
	for _, setting := range c.settings(limits) {
		controller, _, _ := strings.Cut(setting.file, ".")
		err := writeExisting(filepath.Join(c.dir(controller), setting.file), setting.value)
		if err != nil && (!setting.swap || !errors.Is(err, fs.ErrNotExist)) {
			return fmt.Errorf("%s: %w", advice, err)
		}
	}
	return nil
}

func (c Cgroup) add(pid int) error {
	for _, dir := range c.dirs() {
		if err := writeExisting(filepath.Join(dir, "cgroup.procs"), strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return nil
}

// Pids lists the group's processes.
func (c Cgroup) Pids() []int {
	listed, _ := os.ReadFile(filepath.Join(c.dir("pids"), "cgroup.procs")) // A group that is gone has none.
	var pids []int
	for field := range strings.FieldsSeq(string(listed)) {
		// A process of another PID namespace shows as 0, which to kill(2) would mean our own group.
		if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}

// CPUUsed goes by the processes' own clocks, as under version 1 the cgroup has no account of it.
func (c Cgroup) CPUUsed() (used time.Duration) {
	for _, pid := range c.Pids() {
		// This is the clock that clock_getcpuclockid gives.
		const scheduled = 2
		var clock unix.Timespec
		if unix.ClockGettime(int32(^pid<<3|scheduled), &clock) == nil {
			used += time.Duration(clock.Nano())
		}
	}
	return used
}

// Remove kills what is in the group, and succeeds if it is already gone.
func (c Cgroup) Remove(ctx context.Context) error {
	for _, dir := range c.dirs() {
		var err error
		// If ctx ends first, err says that the group is still busy.
		_ = poll.Every(ctx, 5*time.Millisecond, func() (bool, error) {
			if err = os.Remove(dir); !errors.Is(err, syscall.EBUSY) {
				return true, nil
			}
			for _, pid := range c.Pids() {
				_ = syscall.Kill(pid, syscall.SIGKILL) // The next round shows whether it worked.
			}
			return false, nil
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// writeExisting never creates a file, so a folder that is no cgroup cannot pass for one.
func writeExisting(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
