//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/cell"
)

const (
	// cgroupMount is where Docker shows the container's cgroup, read-only. A cell's own is shown there too.
	cgroupMount = "/sys/fs/cgroup"
	// writableCgroups is put before such a path to change it.
	writableCgroups = cell.PrivateDir + "/cgroup"
	cpuPeriodUS     = 100_000
)

// cgroupTree is the container's cgroup, of either version. It does without opencontainers/cgroups, which sets a
// process's cgroup from outside. That takes a host-wide lock and a wait of some 10 ms, and makes a folder for every controller.
type cgroupTree struct {
	unified bool
	// mounts are the hierarchies, and byController that of each controller.
	mounts       []string
	byController map[string]string
}

func openCgroupTree() (*cgroupTree, error) {
	_, err := os.Stat(cgroupMount + "/cgroup.controllers")
	t := &cgroupTree{unified: err == nil, byController: map[string]string{}}
	for _, controller := range []string{"memory", "pids", "cpu", "cpuacct"} {
		mount := cgroupMount
		if !t.unified {
			if mount, err = filepath.EvalSymlinks(path.Join(cgroupMount, controller)); err != nil {
				return nil, err
			}
		}
		if t.byController[controller] = mount; slices.Contains(t.mounts, mount) {
			continue
		}
		t.mounts = append(t.mounts, mount)
		writable := writableCgroups + mount
		if err := errors.Join(os.MkdirAll(writable, 0o700), unix.Mount(mount, writable, "", unix.MS_BIND, ""), remount(writable, 0)); err != nil {
			return nil, err
		}
	}
	if !t.unified {
		return t, nil
	}
	// Under version 2 only a leaf may have processes. A janitor's tunnel may be in the way for a moment.
	root := writableCgroups + cgroupMount
	err = os.Mkdir(root+"/spawner", 0o755)
	for moved := err == nil; moved; moved = errors.Is(err, unix.EBUSY) {
		pids, _ := os.ReadFile(root + "/cgroup.procs")
		for pid := range strings.FieldsSeq(string(pids)) {
			_ = writeSetting(root+"/spawner/cgroup.procs", pid) // It may have ended.
		}
		if err = writeSetting(root+"/cgroup.subtree_control", "+memory +pids +cpu"); len(pids) == 0 {
			break
		}
	}
	return t, err
}

// limits are a cgroup's. Memory is in bytes.
type limits struct {
	memory, pids int64
	cpus         float64
}

// cgroup is one cell's.
type cgroup struct {
	*cgroupTree
	name     string
	limits   limits
	yielding bool
}

// create gives the cgroup also if it fails, to be removed.
func (t *cgroupTree) create(name string) (*cgroup, error) {
	c := &cgroup{cgroupTree: t, name: name}
	for _, mount := range t.mounts {
		if err := os.Mkdir(c.dir(mount), 0o755); err != nil {
			return c, err
		}
	}
	if t.unified {
		return c, c.set("memory.swap.max", 0)
	}
	return c, nil
}

func (c *cgroup) dir(mount string) string { return writableCgroups + mount + "/" + c.name }

func (c *cgroup) path(file string) string {
	controller, _, _ := strings.Cut(file, ".")
	return c.dir(c.byController[controller]) + "/" + file
}

func (c *cgroup) set(file string, value any) error {
	return writeSetting(c.path(file), fmt.Sprint(value))
}

// writeSetting never creates a file, so a limit that the host lacks is an error. It keeps the file out of Go's poller.
func writeSetting(path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		// A signal interrupts the reclaiming of memory.
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, err = unix.Write(fd, []byte(value))
		}
		closeAll(fd)
	}
	if err != nil {
		return fmt.Errorf("write %.100q to %s: %w", value, path, err)
	}
	return nil
}

// number gives what follows key at the start of a line, or 0.
func (c *cgroup) number(file, key string) int64 {
	text, _ := os.ReadFile(c.path(file))
	_, rest, _ := strings.Cut("\n"+string(text), "\n"+key)
	word, _, _ := strings.Cut(rest, "\n")
	value, _ := strconv.ParseInt(word, 10, 64)
	return value
}

// limit writes those limits that have changed.
func (c *cgroup) limit(wanted limits) (err error) {
	if wanted.memory != c.limits.memory {
		files := []string{"memory.limit_in_bytes", "memory.memsw.limit_in_bytes"}
		if c.unified {
			files = []string{"memory.max"}
		} else if c.limits.memory != 0 && wanted.memory > c.limits.memory {
			slices.Reverse(files) // The first may never be above the second.
		}
		for _, file := range files {
			err = errors.Join(err, c.set(file, wanted.memory))
		}
	}
	if wanted.pids != c.limits.pids {
		err = errors.Join(err, c.set("pids.max", wanted.pids))
	}
	if wanted.cpus != c.limits.cpus {
		file := "cpu.cfs_quota_us"
		if c.unified {
			file = "cpu.max"
		}
		err = errors.Join(err, c.set(file, int64(wanted.cpus*cpuPeriodUS)))
	}
	if err == nil {
		c.limits = wanted
	}
	return err
}

// approach is limit for a cgroup whose processes run. It leaves them the memory that they use, and a little more.
func (c *cgroup) approach(wanted limits) error {
	kept := wanted
	kept.memory = max(wanted.memory, c.limits.memory)
	if err := c.limit(kept); err != nil || kept == wanted {
		return err
	}
	if wanted.memory = max(wanted.memory, c.memoryUsed()+cell.MemoryMargin); wanted.memory >= kept.memory {
		return nil
	}
	// Version 1 refuses if the use has grown meanwhile.
	if err := c.limit(wanted); errors.Is(err, unix.EBUSY) {
		return nil
	} else if err != nil {
		return err
	}
	return c.resetPeak()
}

// memoryUsed leaves out what the kernel can take back. Version 1 has the first name, and version 2 the second.
func (c *cgroup) memoryUsed() int64 {
	return c.number("memory.stat", "rss ") + c.number("memory.stat", "anon ") + c.number("memory.stat", "shmem ")
}

// yield gives the cell a tenth of a job's CPU weight, or all of it. With less, a job that has come
// to wait for a spare cell would wait for seconds on a busy host.
func (c *cgroup) yield(yielding bool) error {
	if yielding == c.yielding {
		return nil
	}
	file, weight := "cpu.shares", 1024
	if c.unified {
		file, weight = "cpu.weight", 100
	}
	if c.yielding = yielding; yielding {
		weight /= 10
	}
	return c.set(file, weight)
}

// awaitUseBelow waits a little for memory to be freed, as gVisor does that in the background.
// Lowering the limit below the use would fail under version 1, and kill under version 2.
func (c *cgroup) awaitUseBelow(bytes int64) error {
	const looks, between = 50, 10 * time.Millisecond
	for range looks {
		if c.memoryUsed() <= bytes {
			return nil
		}
		time.Sleep(between)
	}
	return errNoRoom
}

// resetPeak keeps a peak under earlier limits from counting for or against the next step.
// Version 2 cannot do that for another reader, so there the guest allows for it.
func (c *cgroup) resetPeak() error {
	if c.unified {
		return nil
	}
	return c.set("memory.max_usage_in_bytes", 0)
}

func (c *cgroup) memoryKills() int64 {
	if c.unified {
		return c.number("memory.events", "oom_kill ")
	}
	return c.number("memory.oom_control", "oom_kill ")
}

// ranOutOfMemory leaves out so many earlier kills.
func (c *cgroup) ranOutOfMemory(earlier int64) bool {
	if c.memoryKills() <= earlier {
		return false
	}
	if c.unified {
		return c.number("memory.events", "oom ") > 0
	}
	// Version 1 counts the host's kills too.
	const largestCharge = 2 << 20
	return c.number("memory.max_usage_in_bytes", "") >= c.limits.memory-largestCharge
}

func (c *cgroup) cpuUsed() time.Duration {
	if c.unified {
		return time.Duration(c.number("cpu.stat", "usage_usec ")) * time.Microsecond
	}
	return time.Duration(c.number("cpuacct.usage", ""))
}

// openEntrances opens the files to which a process with one thread writes 0 to join. Under version 1, that takes no host-wide lock.
func (c *cgroup) openEntrances() (fds []int, err error) {
	file := "/tasks"
	if c.unified {
		file = "/cgroup.procs"
	}
	for _, mount := range c.mounts {
		fd, err := unix.Open(c.dir(mount)+file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			closeAll(fds...)
			return nil, fmt.Errorf("open the cell's cgroup: %w", err)
		}
		fds = append(fds, fd)
	}
	return fds, nil
}

// remove succeeds if the cgroup is gone already.
func (c *cgroup) remove() error {
	for _, mount := range c.mounts {
		err := unix.Rmdir(c.dir(mount))
		// A process that has been reaped may take a moment more to leave.
		for pause := time.Millisecond; errors.Is(err, unix.EBUSY) && pause < time.Second; pause *= 2 {
			time.Sleep(pause)
			err = unix.Rmdir(c.dir(mount))
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove the cell's cgroup: %w", err)
		}
	}
	return nil
}
