//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// program is a list of system calls that a new process makes, the last of which is exec.
//
// Neither os/exec nor runc would do. The first cannot mount between fork and exec, and after exec every change of
// privileges must be signalled to each of Go's threads. The second starts two more Go programs for a container.
// This process shares the spawner's memory until exec, so making it copies nothing.
type program struct {
	calls   []call
	failure failure

	names []string
	// kept are the objects that the calls point to.
	kept []unsafe.Pointer
	// link carries the pauses, and ends at exec. theirs is the process's end of it.
	link   *os.File
	theirs int
}

type call struct {
	number uintptr
	args   [6]uintptr
}

// failure is written by the process before it exits. left counts the failed call and those after it.
type failure struct{ left, errno uintptr }

// scratch is the descriptor that each call which opens something gets, as it is the lowest that is free.
const scratch = 0

// cloneAndRun starts a process that makes the calls, and gives its id or a negated error number.
// It is in assembly because the process has no stack of its own.
//
//go:noescape
func cloneAndRun(flags uintptr, calls *call, count int, failed *failure) int

// newProgram begins by closing every descriptor but those given, as they are other cells'.
func newProgram(keep ...int) (*program, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(ends[0], true); err != nil {
		closeAll(ends[:]...)
		return nil, err
	}
	p := &program{link: os.NewFile(uintptr(ends[0]), "link"), theirs: ends[1], calls: make([]call, 0, 128), names: make([]string, 0, 128)}
	from := 0
	for _, fd := range append(slices.Sorted(slices.Values(append(keep, p.theirs))), math.MaxInt32) {
		if fd > from {
			p.add("close descriptors, which needs Linux 5.9", unix.SYS_CLOSE_RANGE, from, fd-1)
		}
		from = max(from, fd+1)
	}
	return p, nil
}

// add takes ints, strings, and unsafe.Pointers to what is on the heap.
func (p *program) add(name string, number uintptr, args ...any) {
	added := call{number: number}
	for i, arg := range args {
		switch arg := arg.(type) {
		case int:
			added.args[i] = uintptr(arg)
		case string:
			added.args[i] = p.keep(unsafe.Pointer(unsafe.StringData(arg + "\x00")))
		case unsafe.Pointer:
			added.args[i] = p.keep(arg)
		default:
			panic(fmt.Sprintf("a system call cannot take a %T", arg))
		}
	}
	p.calls, p.names = append(p.calls, added), append(p.names, name)
}

func (p *program) keep(object unsafe.Pointer) uintptr {
	p.kept = append(p.kept, object)
	return uintptr(object)
}

func (p *program) mount(source, target, kind string, flags int, options string) {
	p.add("mount "+target, unix.SYS_MOUNT, source, target, kind, flags, options)
}

func (p *program) writeFile(path, content string) {
	p.add("open "+path, unix.SYS_OPENAT, unix.AT_FDCWD, path, unix.O_WRONLY)
	p.add("write "+path, unix.SYS_WRITE, scratch, content, len(content))
	p.add("close "+path, unix.SYS_CLOSE, scratch)
}

// join enters the cgroups that cgroup.openEntrances has opened.
func (p *program) join(entrances []int) {
	for _, fd := range entrances {
		p.add("join the cell's cgroup", unix.SYS_WRITE, fd, "0", 1)
	}
}

// pause has the process wait for the function that is given to finish.
func (p *program) pause() {
	p.add("pause", unix.SYS_WRITE, p.theirs, "p", 1)
	p.add("pause", unix.SYS_READ, p.theirs, unsafe.Pointer(new(byte)), 1)
}

// exec gives the program the files as its first descriptors.
func (p *program) exec(argv, env []string, files ...int) error {
	arguments, err := syscall.SlicePtrFromStrings(argv)
	variables, envErr := syscall.SlicePtrFromStrings(env)
	for number, fd := range files {
		p.add("pass a descriptor on", unix.SYS_DUP3, fd, number, 0)
	}
	const sigsetBytes = 8
	p.add("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, unsafe.Pointer(new(uint64)), 0, sigsetBytes)
	p.add("run "+argv[0], unix.SYS_EXECVE, argv[0], unsafe.Pointer(unsafe.SliceData(arguments)), unsafe.Pointer(unsafe.SliceData(variables)))
	return errors.Join(err, envErr)
}

// clone starts the process as the first of a new PID namespace. Call finish afterwards.
func (p *program) clone() (int, error) {
	// One of Go's signal handlers must never run in it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before unix.Sigset_t
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{Val: [16]uint64{math.MaxUint64}}, &before); err != nil {
		return 0, err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }()
	pid := cloneAndRun(unix.CLONE_VM|unix.CLONE_NEWPID|uintptr(unix.SIGCHLD), &p.calls[0], len(p.calls), &p.failure)
	if pid < 0 {
		return 0, unix.Errno(-pid)
	}
	return pid, nil
}

// finish returns once the process, if there is one, no longer uses our memory. It calls atPause if the process pauses.
// If that fails, it must kill the process.
func (p *program) finish(atPause func() error) (err error) {
	defer runtime.KeepAlive(p)
	defer func() { _ = p.link.Close() }()
	closeAll(p.theirs)
	for signal := make([]byte, 1); ; {
		if _, readErr := io.ReadFull(p.link, signal); readErr != nil {
			break
		}
		if err = atPause(); err == nil {
			_, _ = p.link.Write(signal) // It fails only if the process has died.
		}
	}
	if err == nil && p.failure.errno != 0 {
		err = fmt.Errorf("%s: %w", p.names[len(p.names)-int(p.failure.left)], unix.Errno(p.failure.errno))
	}
	return err
}
