//go:build linux

package agent

import (
	"fmt"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// holdThreads makes Go start exactly the guest's share of threads now. It keeps idle ones for ever,
// and would crash if it needed another while a program had used up the cgroup's process limit.
func holdThreads() error {
	release, quitting := make(chan struct{}), make(chan int)
	defer close(release)
	for {
		switch threads, err := guestThreads(); {
		case err != nil || threads == wire.GuestThreads:
			return err
		case threads < wire.GuestThreads:
			locked := make(chan struct{})
			go holdThread(locked, release, quitting)
			<-locked
		default: // Go started one of its own on the way.
			for task := "/proc/self/task/" + strconv.Itoa(<-quitting); exists(task); {
				time.Sleep(100 * time.Microsecond)
			}
		}
	}
}

// holdThread occupies a thread until release, or else ends it once its id is taken from quitting.
func holdThread(locked chan<- struct{}, release <-chan struct{}, quitting chan<- int) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		quitting = nil // Go never ends the main thread.
	}
	close(locked)
	select {
	case <-release:
		runtime.UnlockOSThread()
	case quitting <- unix.Gettid():
	}
}

func guestThreads() (int, error) {
	var tasks unix.Stat_t
	if err := unix.Stat("/proc/self/task", &tasks); err != nil {
		return 0, fmt.Errorf("count the guest's threads: %w", err)
	}
	return int(tasks.Nlink) - 2, nil // A folder has two links of its own.
}
