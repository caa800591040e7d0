//go:build linux

package spawner

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/layer"
)

// What a confined process has in view.
const unpackDir = "/files"

var diffTrees = layer.Trees{Upper: "/upper", Merged: "/merged", Lower: "/lower"}

const bufferBytes = 128 << 10

// tooLarge begins the refusal of a layer for its size.
const tooLarge = "it is above the limit"

// WorkOnLayer is the confined process that serves a cell.Hold or a cell.Changes, given in JSON, on its standard streams.
// For a cell.Checkpoint it writes a tree's changes to a file, and for a cell.Create it unpacks that.
func WorkOnLayer(text string) error {
	var request cell.Request
	if err := errors.Join(json.Unmarshal([]byte(text), &request), allowOnlyFileCalls()); err != nil {
		return err
	}
	options := layer.Options{Tree: request.Tree, MaxBytes: request.MaxBytes}
	// The root's rules keep every owner and mode, which programs that go on must find as they were.
	exact := layer.Options{Tree: runtimes.TreeRoot, MaxBytes: request.MaxBytes}
	switch request.Operation {
	case cell.Changes:
		return sendChanges(options, request.Live)
	case cell.Checkpoint:
		to := bufio.NewWriterSize(os.Stdout, bufferBytes)
		return errors.Join(layer.Diff(to, diffTrees, exact), to.Flush())
	case cell.Create:
		return layer.Unpack(bufio.NewReaderSize(os.Stdin, bufferBytes), unpackDir, exact)
	default:
		return receiveLayer(options)
	}
}

func receiveLayer(options layer.Options) error {
	if err := layer.Unpack(bufio.NewReaderSize(cell.ReadBody(impatient{os.Stdin}), bufferBytes), unpackDir, options); errors.Is(err, runtimes.ErrTooLarge) {
		return fmt.Errorf("%s of %d MB or %d files and folders", tooLarge, options.MaxBytes>>20, layer.DefaultMaxEntries)
	} else if err != nil {
		return err
	}
	bytes, err := diskUse(unpackDir)
	if err == nil {
		_, err = fmt.Fprint(os.Stderr, bytes)
	}
	return err
}

// impatient keeps a worker that has stopped from holding up the others that want the same layer.
type impatient struct{ *os.File }

func (f impatient) Read(into []byte) (int, error) {
	if err := f.SetReadDeadline(time.Now().Add(cell.LongestSilence)); err != nil {
		return 0, err
	}
	return f.File.Read(into)
}

func diskUse(dir string) (bytes int64, err error) {
	// A layer's paths may have the full length.
	if err := os.Chdir(dir); err != nil {
		return 0, err
	}
	err = filepath.WalkDir(".", func(name string, entry fs.DirEntry, err error) error {
		var stat syscall.Stat_t
		if err == nil {
			err = syscall.Lstat(name, &stat)
		}
		const blockBytes, inodeBytes = 512, 256
		if bytes += inodeBytes; entry != nil && entry.IsDir() {
			stat.Nlink = 1
		}
		bytes += stat.Blocks * blockBytes / max(1, int64(stat.Nlink))
		return err
	})
	return bytes, err
}

func sendChanges(options layer.Options, withHome bool) error {
	trees := diffTrees
	if options.Tree == runtimes.TreeRoot && !withHome {
		trees.Omit = []string{strings.TrimPrefix(runtimes.HomeDir, "/")}
	}
	var failure error
	err := cell.WriteBody(os.Stdout, func(body io.Writer) error {
		failure = layer.Diff(body, trees, options)
		return nil
	})
	var reply cell.Reply
	if failure != nil {
		reply = cell.Reply{Error: fmt.Sprintf("%.1000s", failure), NoRoom: errors.Is(failure, runtimes.ErrTooLarge)}
	}
	if refusal, isRefusal := errors.AsType[*runtimes.ExportError](failure); isRefusal {
		reply.Problem = fmt.Sprintf("%.1000s", refusal.Problem)
	}
	return errors.Join(err, cell.Send(os.Stdout, reply))
}

// fileCalls are all that Go's runtime and package layer need, apart from clone.
var fileCalls = []uint32{
	unix.SYS_READ, unix.SYS_WRITE, unix.SYS_PREAD64, unix.SYS_PWRITE64, unix.SYS_LSEEK, unix.SYS_FTRUNCATE, unix.SYS_CLOSE, unix.SYS_FCNTL,
	unix.SYS_OPENAT, unix.SYS_OPENAT2, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_STATX, unix.SYS_GETDENTS64, unix.SYS_READLINKAT, unix.SYS_CHDIR,
	unix.SYS_MKDIRAT, unix.SYS_MKNODAT, unix.SYS_SYMLINKAT, unix.SYS_LINKAT, unix.SYS_FCHOWNAT, unix.SYS_FCHMODAT, unix.SYS_UTIMENSAT,
	unix.SYS_FLISTXATTR, unix.SYS_FGETXATTR, unix.SYS_FSETXATTR,
	unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MADVISE, unix.SYS_MPROTECT, unix.SYS_FUTEX, unix.SYS_NANOSLEEP, unix.SYS_SCHED_YIELD, unix.SYS_CLOCK_GETTIME,
	unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT, unix.SYS_EVENTFD2, unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_TGKILL,
	unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK, unix.SYS_RESTART_SYSCALL, unix.SYS_EXIT, unix.SYS_EXIT_GROUP,
}

// allowOnlyFileCalls makes every other system call seem absent. It lets clone make threads, which cannot have a user namespace of their own.
func allowOnlyFileCalls() error {
	const callOffset, architectureOffset, firstArgumentOffset = 0, 4, 16
	load := func(offset uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
	}
	skip := func(test uint16, value uint32, ifSo, ifNot uint8) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: value, Jt: ifSo, Jf: ifNot}
	}
	allow := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}
	absent := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)}
	architecture := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	filter := []unix.SockFilter{load(architectureOffset), skip(unix.BPF_JEQ, architecture, 1, 0), absent, load(callOffset)}
	for _, call := range fileCalls {
		filter = append(filter, skip(unix.BPF_JEQ, call, 0, 1), allow)
	}
	filter = append(filter, skip(unix.BPF_JEQ, unix.SYS_CLONE, 0, 3), load(firstArgumentOffset), skip(unix.BPF_JSET, unix.CLONE_THREAD, 0, 1), allow, absent)
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno != 0 || thread != 0 {
		return fmt.Errorf("install the system call filter on thread %d: %w", thread, errno)
	}
	return nil
}
