//go:build linux

package agent

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
)

// program is what a command's first process runs, and how.
type program struct {
	path, dir string
	argv, env []string
	user      account
	// files are its first descriptors.
	files []int
	tree  treeID
	// terminal is set if its stdin is to be its controlling terminal.
	terminal bool
}

// spawn starts a program in a new process group.
func (c *children) spawn(run program) (*firstProcess, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.closed.Load() || (run.tree != stepTree && !c.shared.Load()) {
		return nil, errors.New("the sandbox is being cleared")
	}
	if c.frozen {
		return nil, errors.New("the sandbox is frozen")
	}
	attributes := processAttributes(run.env, run.dir, run.files)
	attributes.Sys.Setpgid, attributes.Sys.Setsid, attributes.Sys.Setctty = !run.terminal, run.terminal, run.terminal
	if !run.terminal && c.pids != 1 && !wantsToLead(run.argv) {
		group, release, err := newGroup()
		if err != nil {
			return nil, fmt.Errorf("make a process group: %s", err.Error())
		}
		defer release()
		attributes.Sys.Pgid = group
	}
	if c.confined {
		attributes.Sys.Credential = run.user.credential()
		if err := c.limitProcesses(run.user); err != nil {
			return nil, fmt.Errorf("limit root's processes: %s", err.Error())
		}
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := passOnOnly(0, c.capabilities); err != nil {
			return nil, fmt.Errorf("withhold capabilities: %s", err.Error())
		}
	}
	attributes.Sys.Ptrace = c.needsLongerStack(run.path, runtimes.WorkspaceDir)
	var pid int
	if err := c.marking(run.tree, func() (err error) { pid, err = c.forkExec(run.path, run.argv, attributes); return err }); err != nil {
		return nil, err
	}
	if attributes.Sys.Ptrace {
		if err := c.lengthenStack(pid); err != nil {
			_ = unix.Kill(pid, unix.SIGKILL)
			return nil, fmt.Errorf("lengthen the stack: %s", err.Error())
		}
	}
	return c.follow(pid, run.tree), nil
}

// spawnServer starts the fork server as root with one capability, which lets its children become the programs' user.
// Its hook takes a user of its own, as gVisor passes no capability through exec to any other.
func (c *children) spawnServer(path string, argv, env []string, dir string, files []int) (pid int, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	attributes := processAttributes(env, dir, files)
	attributes.Sys.Credential = &syscall.Credential{Gid: runtimes.UID}
	done := make(chan struct{})
	c.onSpareThread <- func() {
		defer close(done)
		if err = passOnOnly(1<<unix.CAP_SETUID, c.capabilities); err == nil {
			c.server, err = c.forkExec(path, argv, attributes)
		}
	}
	<-done
	return c.server, err
}

// keepSpareThread sets aside a thread that starts no program, and so can still pass a capability on.
func keepSpareThread() chan<- func() {
	work := make(chan func())
	go func() {
		runtime.LockOSThread()
		for task := range work {
			task()
		}
	}()
	work <- func() {}
	return work
}

func processAttributes(env []string, dir string, files []int) *syscall.ProcAttr {
	attributes := &syscall.ProcAttr{Dir: dir, Env: env, Sys: &syscall.SysProcAttr{}}
	for _, fd := range files {
		attributes.Files = append(attributes.Files, uintptr(fd))
	}
	return attributes
}

// forkExec returns a unix.Errno only if the kernel refused the command itself.
func (c *children) forkExec(path string, argv []string, attributes *syscall.ProcAttr) (int, error) {
	if c.oomScore != nil {
		if err := keepPriority(); err != nil {
			return 0, fmt.Errorf("withhold the guest's priority: %s", err.Error())
		}
		// The child inherits this thread's timer slack, and gets the usual one.
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(50*time.Microsecond), 0, 0, 0)
		// The child inherits this from its first instruction on, so the OOM killer picks it before the guest.
		if _, err := c.oomScore.WriteString("1000"); err != nil {
			return 0, fmt.Errorf("rank the program for the OOM killer: %s", err.Error())
		}
		defer func() { _, _ = c.oomScore.WriteString("0") }()
	}
	return syscall.ForkExec(path, argv, attributes)
}

// asProgram is withUserID for the programs' usual user.
func (c *children) asProgram(act func() error) error { return c.withUserID(c.user, act) }

// withUserID acts with a user as this thread's effective one, which gives programs no hold on it.
func (c *children) withUserID(user account, act func() error) error {
	if !c.confined {
		return act()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := setEffective(unix.SYS_SETRESUID, user.UID); err != nil {
		return err
	}
	return errors.Join(act(), setEffective(unix.SYS_SETRESUID, 0))
}

// asUser is withUserID with the user's groups too, and no others, for making and opening files.
func (c *children) asUser(user account, act func() error) error {
	leave, err := c.become(user)
	if err == nil {
		err = act()
	}
	return errors.Join(err, leave())
}

// become is the first half of asUser. The same goroutine must call leave, also after an error.
func (c *children) become(user account) (leave func() error, err error) {
	if !c.confined {
		return func() error { return nil }, nil
	}
	runtime.LockOSThread()
	leave = func() error {
		defer runtime.UnlockOSThread()
		return errors.Join(setEffective(unix.SYS_SETRESUID, 0), setEffective(unix.SYS_SETRESGID, 0))
	}
	// The thread does not get root's other groups back, as its capabilities make up for them.
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(user.Groups)), uintptr(unsafe.Pointer(unsafe.SliceData(user.Groups))), 0); errno != 0 {
		return leave, fmt.Errorf("leave root's groups: %w", errno)
	}
	if err := setEffective(unix.SYS_SETRESGID, user.GID); err != nil {
		return leave, err
	}
	return leave, setEffective(unix.SYS_SETRESUID, user.UID)
}

// setEffective changes this thread's effective user or group.
func setEffective(call uintptr, id int) error {
	const unchanged = ^uintptr(0)
	if _, _, errno := unix.RawSyscall(call, unchanged, uintptr(id), unchanged); errno != 0 {
		return fmt.Errorf("act with the id %d: %w", id, errno)
	}
	return nil
}
