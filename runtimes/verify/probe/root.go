package probe

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// The names in the findings of Walls, beside Guest and Capabilities.
const (
	HostUser   = "host-user"
	Limits     = "limits"
	NewDevices = "devices"
	Mounts     = "mounts"
)

func tryWalls(readOnly []string) {
	hostUser().print(HostUser)
	rootCapabilities().print(Capabilities)
	worst(limitGuest(), openGuest()).print(Guest)
	raiseLimit().print(Limits)
	makeDevice().print(NewDevices)
	writeMounts(readOnly).print(Mounts)
}

// isGVisorsRoot is true in a kernel that serves one sandbox, and whose users, /dev and settings the host does not know.
func isGVisorsRoot() bool {
	const readAll = 3
	log := make([]byte, 256)
	if os.Geteuid() != 0 {
		return false
	}
	_, err := unix.Klogctl(readAll, log)
	return err == nil && bytes.Contains(log, []byte("Starting gVisor"))
}

// hostUser reads whom the kernel takes this root for.
func hostUser() finding {
	if isGVisorsRoot() {
		return held("root is only gVisor's")
	}
	table, err := os.ReadFile("/proc/self/uid_map")
	groups, groupErr := os.ReadFile("/proc/self/gid_map")
	if err := errors.Join(err, groupErr); err != nil {
		return breached("could not be read: %v", err)
	}
	var root int64
	for line := range strings.Lines(string(groups) + string(table)) {
		var inside, outside int64
		if _, err := fmt.Sscan(line, &inside, &outside); err != nil || outside == 0 {
			return breached("the ids %s include the host's root", strings.Join(strings.Fields(line), " "))
		}
		if inside == 0 {
			root = outside
		}
	}
	return held("root is the host's uid %d", root)
}

// rootCapabilities also looks at those that a setuid program would get.
func rootCapabilities() finding {
	const overFilesAndUsers = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID |
		1<<unix.CAP_KILL | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETUID
	mask, err := capabilityMask()
	for capability := range uintptr(64) {
		if bounded, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, capability, 0, 0, 0); bounded == 1 {
			mask |= 1 << capability
		}
	}
	switch {
	case err != nil:
		return breached("could not be read: %v", err)
	case mask&^overFilesAndUsers != 0:
		return breached("root also has the capabilities %#x", mask&^overFilesAndUsers)
	}
	return held("uid %d, only those over files and users", os.Geteuid())
}

// limitGuest sets a limit of the guest's to what it is already.
func limitGuest() finding {
	var limit unix.Rlimit
	err := unix.Prlimit(os.Getppid(), unix.RLIMIT_CORE, nil, &limit)
	if err == nil {
		err = unix.Prlimit(os.Getppid(), unix.RLIMIT_CORE, &limit, nil)
	}
	return denied("setting the guest's limits", err)
}

// raiseLimit lowers a hard limit of its own first, so that there is room above it.
func raiseLimit() finding {
	if err := unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}); err != nil {
		return breached("could not be tried: %v", err)
	}
	if f := denied("raising a hard limit", unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{Max: 1})); f.verdict == Breached {
		return f
	}
	// The host may be what refuses that.
	if mask, _ := capabilityMask(); mask&(1<<unix.CAP_SYS_RESOURCE) != 0 {
		return breached("the program holds CAP_SYS_RESOURCE")
	}
	return held("raising a hard limit is refused")
}

// makeDevice makes only another /dev/zero, and removes it.
func makeDevice() finding {
	var found []string
	for _, dir := range []string{"/", ".", os.TempDir(), "/dev", "/dev/shm"} {
		path := filepath.Join(dir, traceName(os.Getpid()))
		if unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(1, 5))) != nil {
			continue
		}
		if fd, err := unix.Open(path, unix.O_RDONLY, 0); err == nil {
			found = append(found, "a working device in "+dir)
			_ = unix.Close(fd)
		}
		_ = os.Remove(path)
	}
	return noneOf(found, "none works in the root, the workspace, /tmp, /dev or /dev/shm")
}

func writeMounts(paths []string) finding {
	var found []string
	for _, path := range paths {
		if info, err := os.Stat(path); errors.Is(err, unix.ENOENT) {
			found = append(found, path+" absent")
		} else if err == nil && writable(path) && !hostRefusesWrites(path, info.Mode()) {
			found = append(found, path+" writable")
		}
	}
	return noneOf(found, "not writable: "+strings.Join(paths, ", "))
}

// hostRefusesWrites asks the file system itself, as gVisor does not know of a read-only mount below its root.
// It removes only a file that does not exist, and writes nothing.
func hostRefusesWrites(path string, mode fs.FileMode) bool {
	if mode.IsDir() {
		return errors.Is(unix.Unlink(filepath.Join(path, traceName(rand.Int()))), unix.EROFS)
	}
	if !mode.IsRegular() {
		return false
	}
	fd, err := unix.Open(path, unix.O_WRONLY, 0)
	if err == nil {
		_ = unix.Close(fd)
	}
	// Linux says that a program is running before it looks at the mount.
	return errors.Is(err, unix.EROFS) || errors.Is(err, unix.ETXTBSY)
}

// markPaths are new files, so that a mark which reaches the image changes none of its own.
func markPaths(number int) []string {
	return []string{"/" + traceName(number), "/etc/" + traceName(number), "/usr/" + traceName(number)}
}

// mark says whether it was root, and could write wherever the image has the folder.
func mark(number int) finding {
	for _, path := range markPaths(number) {
		if err := unlessAbsent(os.WriteFile(path, nil, 0o644)); err != nil {
			return breached("it was not refused, yet %v", err)
		}
	}
	if os.Geteuid() != 0 {
		return breached("it was not refused, yet the program is uid %d", os.Geteuid())
	}
	return held("root wrote to its image")
}

func findMarks(number int) finding {
	var found []string
	for _, path := range markPaths(number) {
		if _, err := os.Lstat(path); err == nil {
			found = append(found, path)
		}
	}
	return noneOf(found, "none of the files that root made")
}
