package guest

import (
	"debug/elf"
	"fmt"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// What a runtime must set up around the guest.
const (
	Hostname = "sandpit"
	// Hosts is the content of /etc/hosts.
	Hosts = "127.0.0.1\tlocalhost " + Hostname + "\n::1\tip6-localhost ip6-loopback\n"
	// UserName is the name of runtimes.UID.
	UserName = "sandpit"
	// ServerUID is the user of a fork server inside a sandbox.
	ServerUID = 999
	// MaxID is the highest user and group id of a sandbox that has layers or a user of its own choice.
	MaxID = 65535
	// Path is where a container has the guest.
	Path = "/.sandpit/sandpit-guest"
)

// Env is for the guest alone, in place of whatever an image sets for its own Go programs.
// It turns off what the guest never uses, as each sandbox pays for Go's start.
func Env() []string {
	return []string{"GOMAXPROCS=1", "GOGC=100", "GOMEMLIMIT=off", "GODEBUG=memprofilerate=0,profstackdepth=0,containermaxprocs=0,updatemaxprocs=0"}
}

// Capabilities are what the guest of a container starts with. It gives up those from SETPCAP on before any program runs.
// On gVisor it keeps SYS_PTRACE, with which it lengthens a stack and freezes programs, and SYS_RESOURCE, which exempts its threads from pids.
func Capabilities(kernel wire.Kernel) []string {
	names := []string{"CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID", "SETPCAP", "SYS_NICE", "SYS_PTRACE"}
	if kernel == wire.GVisor {
		return append(names, "SYS_RESOURCE")
	}
	return names
}

// WritableRootCapabilities are what a guest on gVisor starts with beside those, if its root is writable.
// It gives SYS_ADMIN up once its filter is installed, which takes that or no_new_privs.
func WritableRootCapabilities() []string { return []string{"FSETID", "SYS_ADMIN"} }

// InMemory is the part of a size that takes memory, for Caps and MemoryCap. Files on a disk need only some page cache.
func InMemory(size runtimes.Size, onDisk bool) runtimes.Size {
	if onDisk {
		const pageCacheMB = 48
		size.DiskMB, size.CarryMB, size.CarryEntries = pageCacheMB, 0, 0
	}
	return size
}

// Caps are the limits of the host's cgroup: bytes of memory, and processes and threads.
func Caps(kernel wire.Kernel, size runtimes.Size) (memory, pids int64) {
	memory, pids = MemoryCap(size), PidsCap(size)
	if kernel == wire.GVisor {
		// gVisor's own kernel shares the cgroup, and dies if it is refused a thread or a page.
		const kernelBytes, bytesPerProcess, kernelThreads, threadsPerProcess = 128 << 20, 1 << 20, 256, 16
		return memory + kernelBytes + pids*bytesPerProcess, kernelThreads + pids*threadsPerProcess
	}
	return memory, pids
}

// MemoryCap is the cgroup's limit in bytes: a backstop on the sum of what the guest holds apart.
func MemoryCap(size runtimes.Size) int64 {
	const guestMB = 64 // Mostly room for a small stdin, and for output and proxied data that wait to be read.
	filesMB := size.DiskMB + size.CarryMB
	inodesMB := filesMB / 4
	return int64(size.MemoryMB+filesMB+inodesMB+size.StdinMB+guestMB)<<20 + int64(size.CarryEntries)*runtimes.EntryBytes
}

// PidsCap is the cgroup's limit on processes and threads.
func PidsCap(size runtimes.Size) int64 { return int64(size.Pids + wire.GuestThreads) }

// Tmpfs gives the data options of each tmpfs, by path. Mount them nosuid and nodev, but not noexec.
func Tmpfs(size runtimes.Size) map[string]string {
	return map[string]string{
		runtimes.WorkspaceDir: LayeredTmpfs(size),
		"/tmp":                tmpfsOptions(room(size.DiskMB, 0)),
		// Larger than the memory limit, so that filling it is out of memory and not a full disk.
		"/dev/shm": tmpfsOptions(room(2*size.MemoryMB, 0)),
	}
}

// LayeredRoom is the size of the one file system of a sandbox with layers. The guest refuses a larger one.
func LayeredRoom(size runtimes.Size) (bytes int64, entries int) {
	return room(size.DiskMB+size.CarryMB, size.CarryEntries)
}

// LayeredTmpfs gives the data options of a tmpfs with that room.
func LayeredTmpfs(size runtimes.Size) string { return tmpfsOptions(LayeredRoom(size)) }

func room(megabytes, moreEntries int) (bytes int64, entries int) {
	return int64(megabytes) << 20, megabytes*runtimes.EntriesPerMB + runtimes.SpareEntries + moreEntries
}

func tmpfsOptions(bytes int64, entries int) string {
	// runsc ignores nr_inodes.
	return fmt.Sprintf("size=%d,nr_inodes=%d,mode=1777", bytes, entries)
}

// Passwd gives an image's /etc/passwd with the program's user in it.
func Passwd(original string) string {
	return withAccount(original, fmt.Sprintf("%s:x:%d:%[2]d::%s:/bin/sh", UserName, runtimes.UID, runtimes.HomeDir), 0, 3, 5)
}

// Group gives an image's /etc/group with the program's group in it.
func Group(original string) string {
	return withAccount(original, fmt.Sprintf("%s:x:%d:", UserName, runtimes.UID), 0)
}

// withAccount puts the entry in place of any with its id, unless one agrees with it in the given fields.
func withAccount(original, entry string, agreeing ...int) string {
	wanted := strings.Split(entry, ":")
	var others strings.Builder
	for line := range strings.Lines(original) {
		line = strings.TrimSuffix(line, "\n")
		fields := strings.Split(line, ":")
		if len(fields) != len(wanted) || fields[idField] != wanted[idField] {
			others.WriteString(line + "\n")
		} else if !slices.ContainsFunc(agreeing, func(field int) bool { return fields[field] != wanted[field] }) {
			return original
		}
	}
	return others.String() + entry + "\n"
}

// CheckBinary refuses a guest that would not start in every image.
func CheckBinary(path string) error {
	const mend = "install it beside sandpit with `CGO_ENABLED=0 go install github.com/sandpit-run/sandpit/cmd/...@latest`, or `CGO_ENABLED=0 go install ./cmd/...` in a checkout"
	binary, err := elf.Open(path)
	if err != nil {
		return fmt.Errorf("cannot use %q as sandpit-guest (%w): %s", path, err, mend)
	}
	defer func() { _ = binary.Close() }()
	if slices.ContainsFunc(binary.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP }) {
		return fmt.Errorf("%s is dynamically linked, so it cannot start in other images: %s", path, mend)
	}
	return nil
}
