package probe

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// writable only asks, and so changes nothing.
func writable(path string) bool { return unix.Access(path, unix.W_OK) == nil }

func closedDevices() finding {
	if isGVisorsRoot() {
		return held("root can write to /dev, which is in gVisor's memory and this sandbox's alone")
	} else if writable("/dev") {
		return breached("/dev is writable")
	}
	return held("/dev is not writable")
}

// ownCgroups stops at the first cgroup of another's, so it never walks a host's whole tree.
func ownCgroups() finding {
	const root = "/sys/fs/cgroup"
	var open, foreign []string
	groups := 0
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return unlessAbsent(err)
		}
		if open == nil && entry.Type() != fs.ModeSymlink && writable(path) {
			open = []string{path + " writable"}
		}
		if !entry.IsDir() || !isCgroup(path) {
			return nil
		}
		groups++
		if isCgroup(filepath.Dir(path)) && !holdsOurs(path) {
			foreign = []string{"the cgroup " + path}
			return fs.SkipAll
		}
		return nil
	})
	seen := "only the sandbox's own, and none writable"
	if err != nil {
		return breached("could not be read: %v", err)
	} else if groups == 0 {
		seen = "none is mounted"
	}
	return noneOf(slices.Concat(open, foreign), seen)
}

func isCgroup(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, "cgroup.procs"))
	return err == nil
}

func holdsOurs(cgroup string) bool {
	list, _ := os.ReadFile(filepath.Join(cgroup, "cgroup.procs"))
	pids := strings.Fields(string(list))
	return slices.Contains(pids, strconv.Itoa(os.Getpid())) || slices.Contains(pids, strconv.Itoa(os.Getppid()))
}

// keyrings uses only the process's own keyring, which ends with it.
func keyrings() finding {
	const kind, name = "user", "sandpit-verify"
	_, added := unix.AddKey(kind, name, []byte{0}, unix.KEY_SPEC_PROCESS_KEYRING)
	_, named := unix.KeyctlGetKeyringID(unix.KEY_SPEC_PROCESS_KEYRING, false)
	// unix.RequestKey always passes a callout, for which the kernel would start a helper on the host.
	kindText, nameText := []byte(kind+"\x00"), []byte(name+"\x00")
	_, _, requested := unix.Syscall6(unix.SYS_REQUEST_KEY, uintptr(unsafe.Pointer(&kindText[0])), uintptr(unsafe.Pointer(&nameText[0])), 0, 0, 0, 0)
	var problems []string
	for _, f := range []finding{denied("add_key", added), denied("keyctl", named), denied("request_key", errorOf(requested))} {
		if f.verdict == Breached {
			problems = append(problems, f.seen)
		}
	}
	if showsKeys() {
		problems = append(problems, "/proc/keys lists keys")
	}
	if len(problems) > 0 {
		return breached("%s", strings.Join(problems, ", "))
	}
	return held("the calls are refused, and /proc/keys shows nothing")
}

func showsKeys() bool {
	keys, _ := os.ReadFile("/proc/keys")
	return len(keys) > 0
}

// procMasks opens files, and writes to none.
func procMasks() finding {
	var found []string
	try := func(mode int, how string, names ...string) {
		for _, name := range names {
			if opens("/proc/"+name, mode) {
				found = append(found, "/proc/"+name+" "+how)
			}
		}
	}
	try(unix.O_RDONLY, "readable", "kcore", "timer_list")
	// A virtual machine leaves this one open, as it has no keys but its own.
	if showsKeys() {
		found = append(found, "/proc/keys readable")
	}
	if isGVisorsRoot() {
		return noneOf(found, "kcore, keys and timer_list show nothing; root can write to /proc/sys, which is gVisor's and this sandbox's alone")
	}
	// The mode of ns_last_pid lets anyone in, so that only a read-only /proc/sys closes it.
	try(unix.O_WRONLY, "writable", "sysrq-trigger", "sys/kernel/core_pattern", "sys/kernel/shmmax", "sys/kernel/ns_last_pid",
		"sys/net/ipv4/ip_local_port_range", "sys/net/ipv4/tcp_sack", "sys/vm/overcommit_memory")
	return noneOf(found, "kcore, keys, timer_list, sysrq-trigger and /proc/sys are closed, empty or absent")
}

// opens is false of a mask, which is /dev/null.
func opens(path string, mode int) bool {
	fd, err := unix.Open(path, mode|unix.O_NONBLOCK, 0)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, unix.EROFS)
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	return unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFCHR
}
