package probe

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	megabyte = 1 << 20
	// childSeconds is the longest that a forked child lives.
	childSeconds = 20
	// linger is how long a probe holds what it took. Where a limit is kept by watching, the watcher gets time to see.
	linger = 3 * time.Second
)

func allocate(megabytes int) error {
	memory, err := unix.Mmap(-1, 0, megabytes*megabyte, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	for i := 0; i < len(memory); i += os.Getpagesize() {
		memory[i] = 1
	}
	time.Sleep(linger)
	return nil
}

// fill writes to the folders in turn.
func fill(megabytes int, hold time.Duration, dirs ...string) error {
	files := make([]*os.File, len(dirs))
	for i, dir := range dirs {
		file, err := os.CreateTemp(dir, "fill")
		if err != nil {
			return err
		}
		defer func() { _, _ = file.Close(), os.Remove(file.Name()) }()
		files[i] = file
	}
	block, written := make([]byte, megabyte), 0
	for ; written < megabytes; written++ {
		_, err := files[written%len(files)].Write(block)
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
			break
		} else if err != nil {
			return err
		}
	}
	time.Sleep(hold)
	fmt.Println(written)
	return nil
}

// forkMany returns how many children it had at once. At the limit the Go runtime cannot make a
// thread either, so nothing here may need one: no collection, and only raw system calls.
func forkMany(count int) int {
	debug.SetGCPercent(-1)
	children := make([]uintptr, 0, count)
	for range count {
		pid, errno := forkSleeper()
		if errno != 0 {
			break
		}
		children = append(children, pid)
	}
	for _, pid := range children {
		_, _, _ = syscall.RawSyscall(unix.SYS_KILL, pid, uintptr(unix.SIGKILL), 0)
		_, _, _ = syscall.RawSyscall6(unix.SYS_WAIT4, pid, 0, 0, 0, 0, 0)
	}
	return len(children)
}

// forkSleeper starts a child that detaches itself, and sleeps. The child has no Go runtime.
//
//go:nosplit
//go:norace
func forkSleeper() (pid uintptr, errno syscall.Errno) {
	nap := unix.Timespec{Sec: childSeconds}
	pid, _, errno = syscall.RawSyscall(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0)
	if pid != 0 || errno != 0 {
		return pid, errno
	}
	_, _, _ = syscall.RawSyscall(unix.SYS_SETSID, 0, 0, 0)
	for fd := range uintptr(3) {
		_, _, _ = syscall.RawSyscall(unix.SYS_CLOSE, fd, 0, 0)
	}
	_, _, _ = syscall.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&nap)), 0, 0)
	_, _, _ = syscall.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
	return 0, 0
}

func spin(length time.Duration) {
	for end := time.Now().Add(length); time.Now().Before(end); {
		continue
	}
}
