//go:build linux

package agent

import (
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// deniedCalls open large parts of the kernel that no ordinary program needs. Keyrings also belong
// to a user rather than a sandbox, and would outlive a job.
var deniedCalls = []uint32{
	unix.SYS_MOUNT, unix.SYS_UMOUNT2, unix.SYS_PIVOT_ROOT, unix.SYS_FSOPEN, unix.SYS_FSMOUNT, unix.SYS_OPEN_TREE, unix.SYS_MOVE_MOUNT,
	unix.SYS_FSCONFIG, unix.SYS_FSPICK, unix.SYS_MOUNT_SETATTR, unix.SYS_UNSHARE, unix.SYS_SETNS, unix.SYS_INIT_MODULE, unix.SYS_FINIT_MODULE, unix.SYS_DELETE_MODULE, unix.SYS_KEXEC_LOAD,
	unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_USERFAULTFD, unix.SYS_IO_URING_SETUP,
	unix.SYS_ADD_KEY, unix.SYS_KEYCTL, unix.SYS_REQUEST_KEY,
}

// allowedFamilies are the kinds of socket that stay inside a sandbox. AF_VSOCK, for one, does not.
var allowedFamilies = []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}

const newNamespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP

// installFilter gives every runtime the same floor: gVisor ignores Docker's profile, and a VM has none.
// In a cell it also takes back the calls that the spawner's profile adds to Docker's.
func installFilter(more ...unix.SockFilter) error {
	filter := buildFilter(more)
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno != 0 || thread != 0 {
		return fmt.Errorf("install the system call filter on thread %d: %w", thread, errno)
	}
	return nil
}

// buildFilter refuses every call on another architecture than these two.
func buildFilter(more []unix.SockFilter) []unix.SockFilter {
	architecture := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	const (
		callOffset, architectureOffset, firstArgumentOffset, secondArgumentOffset = 0, 4, 16, 24
		x32Calls                                                                  = 0x40000000
	)
	allow, deny, absent := verdict(unix.SECCOMP_RET_ALLOW), refusal(unix.EPERM), refusal(unix.ENOSYS)
	var socket []unix.SockFilter
	for _, family := range allowedFamilies {
		socket = append(socket, when(unix.BPF_JEQ, family, allow)...)
	}
	calls := slices.Concat(
		load(callOffset),
		when(unix.BPF_JGE, x32Calls, absent),
		// A filter cannot see clone3's flags. The C library falls back on clone.
		when(unix.BPF_JEQ, unix.SYS_CLONE3, absent),
		when(unix.BPF_JEQ, unix.SYS_CLONE, load(firstArgumentOffset), when(unix.BPF_JSET, newNamespaces, deny), allow),
		// A lease on a file that sandboxes share would hold up the others. Some file systems refuse one so, too.
		when(unix.BPF_JEQ, unix.SYS_FCNTL, load(secondArgumentOffset), when(unix.BPF_JEQ, unix.F_SETLEASE, refusal(unix.EINVAL)), allow),
		when(unix.BPF_JEQ, unix.SYS_SOCKET, load(firstArgumentOffset), socket, deny),
		more)
	for _, call := range deniedCalls {
		calls = append(calls, when(unix.BPF_JEQ, call, deny)...)
	}
	if !listsMessageQueues() { // A scrub could not find them.
		calls = append(calls, when(unix.BPF_JEQ, unix.SYS_MQ_OPEN, absent)...)
	}
	return slices.Concat(load(architectureOffset), when(unix.BPF_JEQ, architecture, calls, allow), absent)
}

// denyDevices is for gVisor, whose mknod asks for no capability.
func denyDevices() []unix.SockFilter {
	const secondArgumentOffset, thirdArgumentOffset, amd64Mknod = 24, 32, 133
	// Block devices have this bit too.
	byMode := slices.Concat(when(unix.BPF_JSET, unix.S_IFCHR, refusal(unix.EPERM)), verdict(unix.SECCOMP_RET_ALLOW))
	calls := when(unix.BPF_JEQ, unix.SYS_MKNODAT, load(thirdArgumentOffset), byMode)
	if runtime.GOARCH == "amd64" {
		calls = append(calls, when(unix.BPF_JEQ, amd64Mknod, load(secondArgumentOffset), byMode)...)
	}
	return calls
}

func listsMessageQueues() bool {
	const mqueueMagic = 0x19800202
	var stat unix.Statfs_t
	return unix.Statfs("/dev/mqueue", &stat) == nil && stat.Type == mqueueMagic
}

func load(offset uint32) []unix.SockFilter {
	return []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}}
}

func verdict(action uint32) []unix.SockFilter {
	return []unix.SockFilter{{Code: unix.BPF_RET | unix.BPF_K, K: action}}
}

func refusal(errno unix.Errno) []unix.SockFilter {
	return verdict(unix.SECCOMP_RET_ERRNO | uint32(errno))
}

// when skips the instructions unless the loaded word passes the test.
func when(test uint16, value uint32, then ...[]unix.SockFilter) []unix.SockFilter {
	body := slices.Concat(then...)
	return append([]unix.SockFilter{{Code: unix.BPF_JMP | test | unix.BPF_K, K: value, Jf: uint8(len(body))}}, body...)
}
