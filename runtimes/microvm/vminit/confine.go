package vminit

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

const cgroupMount = "/sys/fs/cgroup"

func (p Plan) tuneKernel() error {
	for name, value := range map[string]string{
		// A machine has little more memory than its limit. A larger request must not be refused
		// outright, but end as it does in a container: at the limit.
		"vm/overcommit_memory": "1",
		// These defaults shrink with the machine's memory, and would come before the sandbox's own limits.
		"kernel/threads-max": "1000000", "fs/file-max": "10000000",
		"net/ipv4/ip_unprivileged_port_start": "0",
		// A closed connection then frees its port at once, for the next job under reuse too.
		"net/ipv4/tcp_max_tw_buckets": "0",
		"kernel/hostname":             p.Hostname,
		"kernel/kptr_restrict":        "2",
		"kernel/dmesg_restrict":       "1",
	} {
		if err := write("/proc/sys/"+name, value); err != nil {
			return err
		}
	}
	const openFiles = 1 << 20
	return errors.Join(
		syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: openFiles, Max: openFiles}),
		syscall.Setrlimit(unix.RLIMIT_NPROC, &syscall.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}))
}

func write(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

func startLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(socket) }()
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK)
	return os.NewSyscallError("start the loopback device", unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request))
}

// limit moves init into a limited cgroup, and shows only that one, read-only.
func (p Plan) limit() error {
	const group, periodUS = cgroupMount + "/sandbox", 100_000
	if err := errors.Join(mount("cgroup2", cgroupMount, "cgroup2", dataOnly, ""), os.Mkdir(group, 0o755)); err != nil {
		return err
	}
	return errors.Join(
		write(cgroupMount+"/cgroup.subtree_control", "+memory +cpu +pids"),
		write(group+"/memory.max", strconv.FormatInt(p.MemoryBytes, 10)),
		write(group+"/cpu.max", fmt.Sprint(int(p.CPUs*periodUS), " ", periodUS)),
		write(group+"/pids.max", strconv.FormatInt(p.Pids, 10)),
		write(group+"/cgroup.procs", "1"),
		showReadOnly(group, cgroupMount))
}

func protectKernel() error {
	err := showReadOnly("/proc/sys", "/proc/sys")
	if trigger := "/proc/sysrq-trigger"; unix.Access(trigger, unix.F_OK) == nil {
		err = errors.Join(err, showReadOnly(trigger, trigger))
	}
	return err
}

func showReadOnly(source, target string) error {
	return errors.Join(mount(source, target, "", unix.MS_BIND, ""), mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|dataOnly, ""))
}
