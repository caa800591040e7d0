//go:build linux

package agent

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// meter is how one kind of kernel shows what programs use.
type meter interface {
	// read is told how many bytes stdin and the sandbox's files take of the memory that it reads.
	read(files int64) (reading, error)
	// programCPU is what programs used between two readings, given those that ended in between.
	programCPU(first, last reading, reaped reapedUsage, wall time.Duration) time.Duration
	// expect tells it the sandbox's size. It fails if it can see that the kernel does not enforce that.
	expect(size wire.SetSize) error
	// follow tells it a live sandbox's new size. The kernel's limits may stay higher, or come down later.
	follow(size runtimes.Size)
}

// reading leaves at zero what a kernel does not show.
type reading struct {
	// programs is their anonymous and shared memory, without files and without the guest's own.
	programs int64
	// charged is all that counts against the kernel's cap, and highWater the most that it has ever been.
	charged, highWater int64
	cpu, throttled     time.Duration
	// peakIsStale is set while highWater is one from before the limit was lowered. Only then are the next two read:
	// the most that one program has resident of files, and the guest's own peak, with which each program's record begins.
	peakIsStale       bool
	mapped, guestPeak int64
	// These only rise. oomKills includes the host's, and capHits shows whether our own cap was the cause.
	oomKills, capHits, refusedForks int64
	// extraTasks counts processes and threads above the limit, which gVisor holds only for each user by itself.
	extraTasks int
}

func openMeter(setup wire.Setup) (m meter, err error) {
	switch setup.Kernel {
	case wire.Linux:
		m = openCgroup("/sys/fs/cgroup")
	case wire.GVisor:
		m = &gvisorMeter{}
	case wire.Unconfined:
		m = unconfinedMeter{}
	default:
		return nil, fmt.Errorf("unknown kernel %q", setup.Kernel)
	}
	return m, m.expect(wire.SetSize{Size: setup.Size, MemoryCap: setup.MemoryCap})
}

type unconfinedMeter struct{}

func (unconfinedMeter) expect(wire.SetSize) error { return nil }

func (unconfinedMeter) follow(runtimes.Size) {}

func (unconfinedMeter) read(int64) (reading, error) { return reading{}, nil }

func (unconfinedMeter) programCPU(_, _ reading, reaped reapedUsage, _ time.Duration) time.Duration {
	return reaped.cpu
}

// counters reads numbers from the kernel's files, which it keeps open. It remembers its first failure.
type counters struct {
	files  map[string]*os.File
	buffer [8 << 10]byte
	err    error
}

// text is valid until the next call.
func (c *counters) text(path string) []byte {
	file := c.files[path]
	if file == nil {
		// os.Open would add it to the poller, which wakes whenever a cgroup has news.
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			c.fail(fmt.Errorf("open %s: %w", path, err))
			return nil
		}
		if c.files == nil {
			c.files = map[string]*os.File{}
		}
		file = os.NewFile(uintptr(fd), path)
		c.files[path] = file
	}
	n, err := unix.Pread(int(file.Fd()), c.buffer[:], 0)
	if err != nil {
		c.fail(fmt.Errorf("read %s: %w", path, err))
		return nil
	}
	return c.buffer[:n]
}

// number finds the line that starts with key, and gives the number after it. The key "" is the first line.
func (c *counters) number(text []byte, key string) int64 {
	for line := range bytes.Lines(text) {
		if rest, found := bytes.CutPrefix(line, []byte(key)); found {
			word, _, _ := bytes.Cut(bytes.TrimSpace(rest), []byte(" "))
			if value, err := strconv.ParseInt(string(word), 10, 64); err == nil {
				return value
			}
			break
		}
	}
	c.fail(fmt.Errorf("the kernel shows no number for %q in %.40q", key, text))
	return 0
}

func (c *counters) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

func guestCPU() (time.Duration, error) {
	var usage unix.Rusage
	if err := unix.Getrusage(unix.RUSAGE_SELF, &usage); err != nil {
		return 0, fmt.Errorf("read the guest's CPU time: %w", err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), nil
}
