//go:build linux

package agent

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	// keptCapabilities let the guest start programs as their user, kill them, and handle their files.
	keptCapabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER |
		1<<unix.CAP_KILL | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETUID
	// rootCapabilities are all that a program can have, and only beside a writable root. They are over files and users.
	rootCapabilities = keptCapabilities | 1<<unix.CAP_FSETID
	// CellCapabilities are all that the guest of a cell starts with, in its own user namespace.
	CellCapabilities = keptCapabilities | 1<<unix.CAP_SYS_RESOURCE
	// Niceness keeps the guest on time while hundreds of processes compete for the sandbox's CPU.
	Niceness = -20
	// Without TimerSlack, Go's monitor thread wakes every 20 µs whenever the guest works, on the program's CPU quota.
	TimerSlack = time.Millisecond
)

// CellCapabilitySets gives the inheritable and the bounding set with which the guest of a cell is started.
func CellCapabilitySets(writableRoot bool) (inheritable, bounding uint32) {
	if writableRoot {
		// Without no_new_privs, it takes SYS_ADMIN to install the filter.
		return CellCapabilities | rootCapabilities | 1<<unix.CAP_SYS_ADMIN, rootCapabilities
	}
	return CellCapabilities, 0
}

// confine sets what every program will inherit, and gives up what the guest needed only for that.
func confine(setup wire.Setup, kept uint32) error {
	if os.Getpid() != 1 {
		return errors.New("the guest is not the sandbox's first process")
	}
	runtime.GOMAXPROCS(1)
	var rules []unix.SockFilter
	if setup.Kernel == wire.GVisor && (setup.WritableRoot || setup.User != "") {
		rules = denyDevices()
	}
	if setup.WritableRoot {
		return confineWithRoot(setup.Kernel, kept, rules)
	}
	if setup.Cell && setup.Kernel == wire.Linux {
		// The spawner has done the rest before there were threads, each of which would now need a signal.
		return errors.Join(checkProfile(), forbidNewPrivileges(), holdThreads(), installFilter())
	}
	// Now or never: nothing can be made inheritable once it has left the bounding set.
	err := setCapabilities(func(sets *unix.CapUserData) { sets.Inheritable = 1 << unix.CAP_SETUID })
	if err := errors.Join(err, narrowBoundingSet(0), forbidNewPrivileges()); err != nil {
		return fmt.Errorf("restrict programs: %w", err)
	}
	if setup.Kernel == wire.Linux {
		if err := holdThreads(); err != nil {
			return err
		}
		// Where the priority is refused, limits hold all the same, only later.
		_ = allThreads(unix.SYS_SETPRIORITY, unix.PRIO_PROCESS, 0, Niceness&math.MaxUint32)
		_ = allThreads(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(TimerSlack), 0)
	}
	if err := setCapabilities(func(sets *unix.CapUserData) { sets.Effective, sets.Permitted = kept, kept }); err != nil {
		return fmt.Errorf("drop capabilities: %w", err)
	}
	return installFilter(rules...)
}

// confineWithRoot lets a program that is root, or setuid root, have rootCapabilities and no others.
func confineWithRoot(kernel wire.Kernel, kept uint32, rules []unix.SockFilter) error {
	if kernel == wire.Linux {
		// Each change below signals all threads, and would wait for ever under such a label.
		if err := checkProfile(); err != nil {
			return err
		}
	}
	err := narrowBoundingSet(rootCapabilities)
	if kernel == wire.Linux {
		err = errors.Join(err, holdThreads())
	}
	err = errors.Join(err, installFilter(rules...), setCapabilities(func(sets *unix.CapUserData) { *sets = unix.CapUserData{Effective: kept, Permitted: kept} }))
	if err != nil {
		return fmt.Errorf("restrict root: %w", err)
	}
	return nil
}

// guardAgainstRoot closes what the kernel allows between processes of one user. What remains are the signals that Go
// cannot catch, and the worker takes a guest that is lost to those for the program's doing.
func guardAgainstRoot(kernel wire.Kernel) error {
	if kernel == wire.GVisor {
		// gVisor lets root stop the first process. What ran meanwhile was not watched, so the guest does not go on.
		resumed := make(chan os.Signal, 1)
		signal.Notify(resumed, unix.SIGCONT)
		go func() {
			<-resumed
			os.Exit(1)
		}()
	}
	// Unlike a signal that is ignored, one that is caught has its usual effect in a program.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS, unix.SIGFPE,
		unix.SIGSEGV, unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGSYS)
	// Only a process whose group is all three of the guest's may trace it or change its limits, and none can be two at once.
	if err := errors.Join(syscall.Setresgid(-1, -1, guest.ServerUID), unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)); err != nil {
		return fmt.Errorf("guard the guest against root: %w", err)
	}
	return nil
}

// checkProfile refuses an AppArmor label under which Docker's profile lets no signal through, so that no program could be killed.
func checkProfile() error {
	if bytes.Contains(readProc(1, "attr/apparmor/current"), []byte("//&unconfined")) {
		return errors.New("a cell cannot take Docker's AppArmor profile while the sysctl kernel.apparmor_restrict_unprivileged_unconfined is 1")
	}
	return nil
}

func forbidNewPrivileges() error {
	if set, _ := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0); set == 1 {
		return nil
	}
	return allThreads(unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1, 0)
}

// setCapabilities changes those of every thread. It drops all from number 32 on.
func setCapabilities(change func(*unix.CapUserData)) error {
	header, sets := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, new([2]unix.CapUserData)
	if err := unix.Capget(header, &sets[0]); err != nil {
		return err
	}
	change(&sets[0])
	sets[1] = unix.CapUserData{}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(sets)), 0); errno != 0 {
		return errno
	}
	return nil
}

// passOnOnly narrows this thread's inheritable set, for good.
func passOnOnly(inheritable, kept uint32) error {
	sets := [2]unix.CapUserData{{Effective: kept, Permitted: kept, Inheritable: inheritable}}
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
}

func allThreads(call, first, second, third uintptr) error {
	if _, _, errno := syscall.AllThreadsSyscall6(call, first, second, third, 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

func narrowBoundingSet(kept uint32) error {
	for capability := uintptr(0); ; capability++ {
		held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, capability, 0, 0, 0)
		if errors.Is(err, unix.EINVAL) && capability > 0 { // Past the kernel's last one.
			return nil
		}
		if held == 1 && kept&(1<<capability) == 0 {
			err = allThreads(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability, 0)
		}
		if err != nil {
			return err
		}
	}
}

// keepPriority keeps the children of this thread from inheriting its priority. gVisor has none.
func keepPriority() error {
	attributes, err := unix.SchedGetAttr(0, 0)
	if err == nil {
		attributes.Flags = unix.SCHED_FLAG_RESET_ON_FORK
		err = unix.SchedSetAttr(0, attributes, 0)
	}
	return err
}
