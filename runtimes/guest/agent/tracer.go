//go:build linux

package agent

import (
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// holdByTracing needs the mutex. It is gVisor's freeze. There SIGSTOP will not do: a stopped shell on a terminal, or a stopped daemon,
// gets SIGHUP when any child leaves its group. A tracer's stop shows to nobody, and all go on when the tracer's thread ends.
func (c *children) holdByTracing() (release func()) {
	held, released := make(chan int), make(chan struct{})
	goOnDoomedThread(func() {
		c.traceAll()
		held <- unix.Gettid()
		<-released
	})
	tracer := <-held
	return func() {
		close(released)
		awaitThreadsEnd(tracer)
	}
}

func (c *children) traceAll() {
	seen := map[int]bool{}
	// A thread may have made another just before it stopped. The limit on processes ends that.
	for began := time.Now(); time.Since(began) < longestFreeze; {
		var found []int
		for pid, status := range c.descendants {
			threads, _ := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task")
			before, wasStopped := len(found), status.stopped && !seen[pid]
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				if seen[id] {
					continue
				}
				if seen[id] = true; wasStopped {
					continue
				}
				if unix.PtraceSeize(id) == nil {
					_ = unix.PtraceInterrupt(id) // It fails only for one that has ended.
				} else if id == pid && !status.dead && unix.Kill(pid, unix.SIGSTOP) == nil { // A debugger has it.
					c.stopped = append(c.stopped, pid)
				}
				found = append(found[:before], pid)
			}
		}
		if len(found) == 0 {
			return
		}
		awaitStill(found)
	}
}
