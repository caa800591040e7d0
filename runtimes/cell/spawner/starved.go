//go:build linux

package spawner

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	// pausePerThread keeps the looks at a cell with many threads to a few percent of a CPU.
	pausePerThread = 500 * time.Microsecond
	// threadSlack is how far a thread may run ahead of the others, as they take turns on a busy host.
	threadSlack = 50 * time.Millisecond
)

// cpuMark is a cell's CPU use at some moment.
type cpuMark struct {
	at time.Time
	// upkeep is the part of used that gVisor's own processes took, once they are known.
	used, upkeep time.Duration
}

// stepWatch looks at a cell's threads from outside, to feed a stepClock. The cell's mutex guards it.
//
// No counter would do in its place. A thread's own record of its waits ends with it, and includes throttling and
// waits for its siblings. Pressure needs cgroup v2, and is averaged over the CPUs that a thread has been on.
type stepWatch struct {
	since time.Time
	every time.Duration
	clock stepClock
	// timer is nil while the watch rests.
	timer   *time.Timer
	threads map[int]*thread
	// runnable are the threads that the last look found so. They are the likeliest to be so at the next.
	runnable []*thread
}

type thread struct {
	id      int
	isGuest bool
	// These are the kernel's record of it, which is read once it has been seen runnable. due is the least that the clock could show.
	seen             bool
	ran, waited, due time.Duration
	// waiting bounds a wait that has not ended, and so is not on record.
	waiting time.Duration
}

func (c *sandbox) markCPU() {
	c.mark = cpuMark{at: time.Now(), used: c.cgroup.cpuUsed()}
	for _, pid := range c.gVisors {
		const exactCPUClock = 2
		var used unix.Timespec
		_ = unix.ClockGettime(int32(^pid<<3|exactCPUClock), &used) // If it has ended, so has the cell.
		c.mark.upkeep += time.Duration(used.Nano())
	}
}

// findGVisors finds runsc's two children, its kernel and its file server. Programs run in children of the kernel's.
func (c *sandbox) findGVisors() {
	for word := range strings.FieldsSeq(string(readWhole(c.cgroup.dir(c.cgroup.byController["cpu"]) + "/cgroup.procs"))) {
		pid, _ := strconv.Atoi(word)
		if fields := bytes.Fields((&thread{id: pid}).stat()); len(fields) > 1 && string(fields[1]) == strconv.Itoa(c.first.pid) {
			if c.gVisors = append(c.gVisors, pid); len(c.gVisors) == 2 {
				return
			}
		}
	}
}

// watchStep gives how long the step has been starved so far.
func (c *sandbox) watchStep(request runtimes.Watch) (time.Duration, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.removed {
		return 0, errors.New("the cell has been removed")
	}
	w := c.watch
	switch {
	case w == nil || !w.since.Equal(request.Since):
		if c.kernel == wire.GVisor && c.gVisors == nil {
			c.findGVisors()
		}
		// A short step gets no watch, so this one is late. Its first span reaches back to the step's start.
		w = &stepWatch{since: request.Since, every: max(request.Every, time.Millisecond), clock: stepClock{cpus: c.size.CPUs}}
		if c.watch = w; request.Since.After(c.mark.at) {
			c.mark.at = time.Now().Add(-max(0, time.Since(request.Since)))
		}
		c.look(w)
	case w.timer == nil:
		c.markCPU()
		w.clock.spent = 0
	default:
		w.timer.Stop()
		c.look(w)
	}
	if w.timer = nil; !request.Rest {
		c.lookLater(w)
	}
	return w.clock.starved(), nil
}

// lookLater picks a moment that a program cannot foresee.
func (c *sandbox) lookLater(w *stepWatch) {
	pause := max(w.every, time.Duration(len(w.threads))*pausePerThread)
	var timer *time.Timer
	timer = time.AfterFunc(pause/2+rand.N(pause), func() {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		if c.watch == w && w.timer == timer && !c.removed {
			c.look(w)
			c.lookLater(w)
		}
	})
	w.timer = timer
}

// look advances the clock to now.
func (c *sandbox) look(w *stepWatch) {
	before, wereRunnable, isFirst := c.mark, w.runnable, w.threads == nil
	programs, guests := c.listThreads(w)
	w.runnable = findRunnable(programs, int(math.Ceil(c.size.CPUs)))
	// A step waits for the guest to start it, to take its output, and to see its end.
	if len(w.runnable) == 0 && len(guests) > 0 && (len(programs) == 0 || slices.ContainsFunc(programs, (*thread).isWriting)) {
		w.runnable = findRunnable(guests, 1)
	}
	c.markCPU()
	s := span{length: c.mark.at.Sub(before.at), used: max(0, c.mark.used-before.used), width: len(w.runnable)}
	s.upkeep = c.mark.upkeep - before.upkeep
	for _, t := range wereRunnable {
		if !slices.Contains(w.runnable, t) {
			t.account(&s, w.clock.own)
			t.waiting = 0
		}
	}
	for _, t := range w.runnable {
		if !t.seen && !isFirst {
			s.waited += s.length // It may have followed others, which no look has found.
		}
		t.account(&s, w.clock.own)
		s.waiting = max(s.waiting, t.waiting)
	}
	excused := w.clock.excused
	w.clock.advance(s)
	if c.excused += w.clock.excused - excused; isFirst {
		// The mark may be from before the step, and so may some of the use.
		w.clock.own = min(w.clock.own, w.clock.wall)
	}
}

// account adds to a span what the kernel has recorded of the thread since it was last asked.
func (t *thread) account(s *span, now time.Duration) {
	var ran, waited time.Duration
	if _, _ = fmt.Sscan(string(t.read("schedstat")), &ran, &waited); ran == 0 {
		// It has ended or is yet to run, or the kernel keeps no such record.
		s.waited, t.waiting = s.waited+t.waiting+s.length, 0
		return
	}
	if ran != t.ran {
		t.waiting = 0
	}
	if t.due = max(t.due, now-threadSlack); t.seen {
		t.due += min(ran-t.ran, s.used)
	}
	s.waited, s.busiest = s.waited+waited-t.waited, max(s.busiest, t.due)
	t.seen, t.ran, t.waited, t.waiting = true, ran, waited, t.waiting+s.length
}

// isWriting is true of a thread that has been at work, and now waits for room in a pipe.
func (t *thread) isWriting() bool {
	return t.seen && bytes.HasSuffix(t.read("wchan"), []byte("pipe_write"))
}

// listThreads puts those first that were runnable. Under gVisor, none is known to be only the guest's.
func (c *sandbox) listThreads(w *stepWatch) (programs, guests []*thread) {
	file := c.cgroup.dir(c.cgroup.byController["cpu"]) + "/tasks"
	if c.cgroup.unified {
		file = c.cgroup.dir(cgroupMount) + "/cgroup.threads"
	}
	known := w.threads
	w.threads = make(map[int]*thread, len(known))
	for word := range strings.FieldsSeq(string(readWhole(file))) {
		id, _ := strconv.Atoi(word)
		if w.threads[id] = known[id]; known[id] == nil {
			isGuest := c.kernel == wire.Linux && unix.Access(fmt.Sprintf("/proc/%d/task/%d", c.first.pid, id), unix.F_OK) == nil
			w.threads[id] = &thread{id: id, isGuest: isGuest}
		}
	}
	listed := map[*thread]bool{}
	add := func(t *thread) {
		switch {
		case listed[t] || w.threads[t.id] != t:
		case t.isGuest:
			guests = append(guests, t)
		default:
			programs = append(programs, t)
		}
		listed[t] = true
	}
	for _, t := range w.runnable {
		add(t)
	}
	for _, t := range w.threads {
		add(t)
	}
	return programs, guests
}

// findRunnable finds up to most threads that could run side by side. Those that have confined themselves to one CPU cannot.
func findRunnable(threads []*thread, most int) (found []*thread) {
	var taken unix.CPUSet
	for _, t := range threads {
		if !bytes.HasPrefix(t.stat(), []byte(" R")) || (most > 1 && !t.takeCPU(&taken)) {
			continue
		}
		if found = append(found, t); len(found) == most {
			break
		}
	}
	return found
}

// takeCPU finds the thread a CPU that it may use, and that is not taken.
func (t *thread) takeCPU(taken *unix.CPUSet) bool {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(t.id, &allowed) != nil {
		return taken.Count() == 0
	}
	for cpu, left := 0, allowed.Count(); left > 0; cpu++ {
		if !allowed.IsSet(cpu) {
			continue
		}
		if left--; !taken.IsSet(cpu) {
			taken.Set(cpu)
			return true
		}
	}
	return false
}

// stat starts at the thread's state. That follows its name, which may hold anything.
func (t *thread) stat() []byte {
	text := t.read("stat")
	return text[bytes.LastIndexByte(text, ')')+1:]
}

// read gives nothing for a thread that has ended.
func (t *thread) read(file string) []byte {
	return readWhole(fmt.Sprintf("/proc/%d/task/%[1]d/%s", t.id, file))
}

// readWhole takes a third of the system calls of os.ReadFile.
func readWhole(path string) (text []byte) {
	fd, err := unix.Open(path, os.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer closeAll(fd)
	var buffer [1 << 10]byte
	for {
		n, _ := unix.Read(fd, buffer[:])
		if text = append(text, buffer[:max(n, 0)]...); n < len(buffer) {
			return text
		}
	}
}
