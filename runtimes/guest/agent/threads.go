//go:build linux

package agent

import (
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// holdThreads makes Go start exactly the guest's share of threads now. It keeps idle ones for ever,
// and would crash if it needed another while a program had used up the cgroup's process limit.
func holdThreads() error {
	for {
		switch threads, err := guestThreads(); {
		case err != nil || threads == wire.GuestThreads:
			return err
		case threads < wire.GuestThreads:
			occupyThreads()
		default: // Go started one of its own on the way.
			endThread()
		}
	}
}

// occupyThreads takes idle threads until Go has had to start the missing ones.
func occupyThreads() {
	release := make(chan struct{})
	var holders sync.WaitGroup
	defer holders.Wait()
	defer close(release)
	for threads, err := guestThreads(); err == nil && threads < wire.GuestThreads; threads, err = guestThreads() {
		locked := make(chan struct{})
		holders.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			close(locked)
			<-release
		})
		<-locked
	}
}

func endThread() {
	ending := make(chan int)
	goOnDoomedThread(func() { ending <- unix.Gettid() })
	awaitThreadsEnd(<-ending)
}

// goOnDoomedThread relies on Go ending the thread of a goroutine that returns while locked to it.
func goOnDoomedThread(work func()) {
	locked := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // Go never ends the main thread.
			goOnDoomedThread(work)
			runtime.UnlockOSThread()
			close(locked)
			return
		}
		close(locked)
		work()
	}()
	<-locked
}

func awaitThreadsEnd(id int) {
	for task := "/proc/self/task/" + strconv.Itoa(id); exists(task); {
		time.Sleep(100 * time.Microsecond)
	}
}

func guestThreads() (int, error) {
	var tasks unix.Stat_t
	if err := unix.Stat("/proc/self/task", &tasks); err != nil {
		return 0, fmt.Errorf("count the guest's threads: %w", err)
	}
	return int(tasks.Nlink) - 2, nil // A folder has two links of its own.
}
