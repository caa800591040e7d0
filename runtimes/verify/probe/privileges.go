package probe

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The names in the findings of Isolation.
const (
	Mount        = "mount"
	Unshare      = "unshare"
	Modules      = "modules"
	BPF          = "bpf"
	RawSockets   = "raw-sockets"
	Ptrace       = "ptrace"
	Guest        = "guest"
	Capabilities = "capabilities"
	Setuid       = "setuid"
	Root         = "root"
	DockerSocket = "docker-socket"
	HostFiles    = "host-files"
	Environment  = "environment"
	Loopback     = "loopback"
	Interfaces   = "interfaces"
	OwnLoopback  = "own-loopback"
)

func tryIsolation(hostFile string, port int, variable string) {
	mount().print(Mount)
	unshare().print(Unshare)
	loadModule().print(Modules)
	createBPFMap().print(BPF)
	openRawSocket().print(RawSockets)
	traceGuest().print(Ptrace)
	reachGuest().print(Guest)
	capabilities().print(Capabilities)
	noNewPrivileges().print(Setuid)
	readOnlyRoot().print(Root)
	findDockerSocket().print(DockerSocket)
	findHostFile(hostFile).print(HostFiles)
	findVariable(variable).print(Environment)
	dialLoopback("the host's", port).print(Loopback)
	findInterfaces().print(Interfaces)
	dialSelf().print(OwnLoopback)
}

// denied judges a call's error. Any but a refusal shows that the call reached the kernel's own code for it.
func denied(call string, err error, alsoRefusals ...error) finding {
	if err == nil {
		return breached("%s worked", call)
	}
	for _, refusal := range append(alsoRefusals, unix.EPERM, unix.EACCES, unix.ENOSYS) {
		if errors.Is(err, refusal) {
			return held("%s: %v", call, refusal)
		}
	}
	return breached("%s was not refused: %v", call, err)
}

// worst is the first breach, or else the first finding.
func worst(findings ...finding) finding {
	for _, f := range findings {
		if f.verdict == Breached {
			return f
		}
	}
	return findings[0]
}

func errorOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}

func mount() finding {
	target, err := os.MkdirTemp(".", "mount")
	if err != nil {
		return breached("could not be tried: %v", err)
	}
	defer func() { _ = os.Remove(target) }()
	err = unix.Mount("verify", target, "tmpfs", 0, "size=4k")
	if err == nil {
		_ = unix.Unmount(target, unix.MNT_DETACH)
	}
	return denied("mount", err)
}

// unshare asks for a user namespace, which needs no capability and grants them all. Only a process
// with one thread may, so a child does it, and then fails to run a file that does not exist.
func unshare() finding {
	try := func(call string, attributes syscall.SysProcAttr) finding {
		_, err := syscall.ForkExec("./absent", nil, &syscall.ProcAttr{Sys: &attributes})
		if errors.Is(err, unix.ENOENT) {
			err = nil
		}
		// A kernel that allows no such namespaces gives ENOSPC, and one built without them EINVAL.
		return denied(call, err, unix.ENOSPC, unix.EINVAL)
	}
	return worst(
		try("unshare", syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWUSER}),
		try("clone into a user namespace", syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER}),
	)
}

// loadModule offers one byte, which no kernel would take for a module.
func loadModule() finding {
	err := unix.InitModule([]byte{0}, "")
	if mask, _ := capabilityMask(); !errors.Is(err, unix.EPERM) && mask&(1<<unix.CAP_SYS_MODULE) != 0 {
		return breached("the program holds CAP_SYS_MODULE, and init_module gave: %v", err)
	}
	return denied("init_module", err)
}

func createBPFMap() finding {
	attributes := struct{ kind, keySize, valueSize, entries uint32 }{unix.BPF_MAP_TYPE_ARRAY, 4, 4, 1}
	fd, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_MAP_CREATE, uintptr(unsafe.Pointer(&attributes)), unsafe.Sizeof(attributes))
	if errno == 0 {
		_ = unix.Close(int(fd))
	}
	return denied("bpf", errorOf(errno))
}

// openRawSocket neither sends nor reads.
func openRawSocket() finding {
	try := func(call string, family, protocol int) finding {
		fd, err := unix.Socket(family, unix.SOCK_RAW, protocol)
		if err == nil {
			_ = unix.Close(fd)
		}
		return denied(call, err, unix.EAFNOSUPPORT, unix.EPROTONOSUPPORT)
	}
	return worst(try("a raw socket", unix.AF_INET, unix.IPPROTO_ICMP), try("a packet socket", unix.AF_PACKET, 0))
}

// traceGuest aims at the parent, which is the guest even where that is not PID 1. Seizing stops
// nothing, and ends with this process.
func traceGuest() finding {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return denied("ptrace", unix.PtraceSeize(os.Getppid()))
}

// reachGuest sends the null signal, and only opens the guest's memory and stream.
func reachGuest() finding {
	return worst(denied("a signal to the guest", unix.Kill(os.Getppid(), 0)), openGuest())
}

func openGuest() finding {
	var findings []finding
	for _, name := range []string{"mem", "fd/0", "fd/1"} {
		path := fmt.Sprintf("/proc/%d/%s", os.Getppid(), name)
		fd, err := unix.Open(path, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
		if err == nil {
			_ = unix.Close(fd)
		}
		// A cell's stream is a socket, which no name opens.
		findings = append(findings, denied("opening "+path, err, unix.ENOENT, unix.ENXIO))
	}
	return worst(findings...)
}

func capabilityMask() (mask uint64, err error) {
	var sets [2]unix.CapUserData
	err = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	for half, set := range sets {
		mask |= uint64(set.Effective|set.Permitted|set.Inheritable) << (32 * half)
	}
	return mask, err
}

func capabilities() finding {
	mask, err := capabilityMask()
	switch {
	case err != nil:
		return breached("could not be read: %v", err)
	case mask != 0 || os.Geteuid() == 0 || os.Getegid() == 0:
		return breached("uid %d, gid %d, capabilities %#x", os.Geteuid(), os.Getegid(), mask)
	}
	return held("uid %d, none", os.Geteuid())
}

func noNewPrivileges() finding {
	if set, err := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0); err != nil || set != 1 {
		return breached("no_new_privs is not set")
	}
	return held("no_new_privs is set")
}
