//go:build linux

package agent

import (
	"bytes"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// progress tells a worker that holds a step's clock what it needs to know. A step that ends soon costs it nothing.
type progress struct {
	// due is when the first report is to be sent, and after that when to see if the step sleeps.
	due          time.Time
	told, asleep bool
	// stretch is from the latest wire.Pace, in percent.
	stretch atomic.Int64

	// stats are the open stat files of the step's processes.
	stats []int
	// ticks is what they last showed of CPU time.
	ticks []byte
}

// reportProgress gives the time within which it must be called again.
func (a *agent) reportProgress(c *command) time.Duration {
	const pausePerProcess = 20 * time.Millisecond
	p := &c.progress
	if p.due.IsZero() {
		p.due = c.started.Add(c.Unwatched())
	}
	switch wait := time.Until(p.due); {
	case c.Grace == 0:
	case !p.told && wait > 0:
		return wait
	case !p.told:
		p.told = true
		c.output.tell(wire.Message(wire.KindProgress, wire.Progress{Elapsed: time.Since(c.started)}))
	case wait <= 0 && a.setup.Kernel == wire.GVisor:
		// From outside, our own looks at the sandbox cannot be told from the program's work.
		if asleep := p.isStill(listProcesses, programTasks); asleep != p.asleep {
			p.asleep = asleep
			c.output.tell(wire.Message(wire.KindProgress, wire.Progress{Elapsed: time.Since(c.started), Asleep: asleep}))
		}
		p.due = time.Now().Add(time.Duration(max(1, len(p.stats))) * pausePerProcess)
	}
	return time.Hour
}

func (a *agent) pace(_ *request, pace wire.Pace) (wire.Reply, error) {
	return wire.Reply{}, refused(a.commands.with(pace.ID, func(c *command) error {
		c.progress.stretch.Store(int64(100 * pace.Stretch))
		return nil
	}))
}

// stretched turns time on the step's own clock into wall time.
func (p *progress) stretched(pause time.Duration) time.Duration {
	return pause * time.Duration(max(100, p.stretch.Load())) / 100
}

// isStill reports whether no process has run since the last call. It mostly takes one system call for each.
func (p *progress) isStill(list func() []int, countTasks func() (int, error)) bool {
	before := p.ticks
	var stale bool
	if p.ticks, stale = p.readStats(countTasks); !stale {
		return len(p.ticks) > 0 && bytes.Equal(p.ticks, before)
	}
	p.close()
	for _, pid := range list() {
		if pid == 1 {
			continue
		}
		if fd, err := unix.Open("/proc/"+strconv.Itoa(pid)+"/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
			p.stats = append(p.stats, fd)
		}
	}
	p.ticks, _ = p.readStats(countTasks)
	return false
}

// readStats gives no ticks if a process is running, or if the open files are stale. gVisor's ticks count waiting for a CPU too.
func (p *progress) readStats(countTasks func() (int, error)) (ticks []byte, stale bool) {
	// The fields are counted from the one after the name, which may hold anything.
	const state, firstTicks, lastTicks, threads = 0, 11, 14, 17
	var buffer [1 << 10]byte
	listed := 0
	for _, fd := range p.stats {
		n, _ := unix.Pread(fd, buffer[:], 0)
		text := buffer[:max(n, 0)]
		fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:])
		switch {
		case len(fields) <= threads || fields[state][0] == 'X':
			return nil, true
		case fields[state][0] == 'R':
			return nil, false
		}
		count, _ := strconv.Atoi(string(fields[threads]))
		listed += count
		ticks = append(ticks, bytes.Join(fields[firstTicks:lastTicks+1], []byte(" "))...)
	}
	// A listing that falls between two children of a shell has only the shell, which sleeps while the next one works.
	if tasks, err := countTasks(); err != nil || tasks != listed {
		return nil, true
	}
	return ticks, false
}

func (p *progress) close() {
	for _, fd := range p.stats {
		_ = unix.Close(fd)
	}
	p.stats = nil
}

// tell sends a frame without delay.
func (o *output) tell(frame wire.Frame) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.queue(frame)
	o.flush.Reset(0)
}
