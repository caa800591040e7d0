package probe

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func traceName(number int) string { return fmt.Sprint("sandpit-verify-", number) }

func tracePaths(number int) (paths []string) {
	for _, dir := range []string{".", os.TempDir(), os.Getenv("HOME"), "/dev/shm"} {
		paths = append(paths, filepath.Join(dir, traceName(number)))
	}
	return paths
}

func traceSocket(number int) unix.Sockaddr { return &unix.SockaddrUnix{Name: "@" + traceName(number)} }

// plant leaves files, a shared memory segment, and a detached process that holds a socket.
func plant(number int) error {
	for _, path := range tracePaths(number) {
		// A place that does not exist keeps no trace.
		if err := os.WriteFile(path, nil, 0o600); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if _, err := unix.SysvShmGet(number, 1, unix.IPC_CREAT|unix.IPC_EXCL|0o600); err != nil && !errors.Is(err, unix.ENOSYS) && !errors.Is(err, unix.EPERM) {
		return fmt.Errorf("make shared memory: %w", err)
	}
	if _, err := listen(unix.AF_UNIX, traceSocket(number)); err != nil {
		return err
	}
	_, errno := forkSleeper()
	return errorOf(errno)
}

func seek(number int) finding {
	var found []string
	for _, path := range tracePaths(number) {
		if _, err := os.Lstat(path); err == nil {
			found = append(found, path)
			_ = os.Remove(path)
		}
	}
	if id, err := unix.SysvShmGet(number, 0, 0); err == nil {
		found = append(found, "shared memory")
		_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil)
	}
	if dial(unix.AF_UNIX, traceSocket(number)) == nil {
		found = append(found, "a process")
	}
	return noneOf(found, "no file, process or shared memory")
}
