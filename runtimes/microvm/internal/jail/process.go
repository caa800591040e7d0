// Package jail runs a virtual machine's monitor so that an escape from the machine gains little:
// in namespaces and a cgroup of its own, and never for longer than the process that started it.
package jail

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// initScript is the first process of the new PID namespace, whose death kills all the others. It waits
// until it is in its cgroup. It stays, rather than exec, because a program that changes its user,
// as Firecracker's jailer does, loses the signal that the parent's death sends.
const initScript = `read -r _ || exit; "$@" </dev/null; exit`

// Command is a program to confine. It gets no environment and no network.
type Command struct {
	Argv   []string
	Cgroup Cgroup
	// Root is nil for a program that takes a root folder and gives up its privileges by itself.
	Root *Root
}

// Process is a started Command.
type Process struct {
	cmd    *exec.Cmd
	output firstBytes
	done   chan struct{}
}

// Start returns once the program is on its way.
func Start(command Command) (*Process, error) { return start(command) }

// StartWithStream also gives a connection to the program's descriptor 3.
func StartWithStream(command Command) (*Process, net.Conn, error) {
	ours, theirs, err := guest.SocketPair()
	if err != nil {
		return nil, nil, fmt.Errorf("make a stream to %s: %w", command.Argv[0], err)
	}
	defer func() { _ = theirs.Close() }()
	file, err := theirs.File()
	if err != nil {
		return nil, nil, errors.Join(err, ours.Close())
	}
	defer func() { _ = file.Close() }()
	process, err := start(command, file)
	if err != nil {
		return nil, nil, errors.Join(err, ours.Close())
	}
	return process, ours, nil
}

func start(command Command, files ...*os.File) (*Process, error) {
	process := &Process{done: make(chan struct{})}
	cmd := exec.Command("/bin/sh", append([]string{"-c", initScript, "sandpit-microvm"}, command.Argv...)...)
	cmd.Env, cmd.Dir, cmd.ExtraFiles = []string{}, "/", files
	cmd.Stdout, cmd.Stderr = &process.output, &process.output
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS,
		Pdeathsig:  syscall.SIGKILL,
		Setsid:     true,
	}
	if root := command.Root; root != nil {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(root.UID), Gid: uint32(root.UID)}
	}
	process.cmd = cmd
	gate, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = gate.Close() }()

	started := make(chan error)
	go onThrowawayThread(func() { process.run(command.Root, started) })
	if err := <-started; err != nil {
		return nil, fmt.Errorf("confine %s: %w", command.Argv[0], err)
	}
	err = command.Cgroup.add(cmd.Process.Pid)
	if err == nil {
		_, err = io.WriteString(gate, "\n")
	}
	if err != nil {
		return nil, process.Abort(fmt.Errorf("limit %s: %w", command.Argv[0], err))
	}
	return process, nil
}

// run keeps its thread until the process ends, because the kernel takes the thread for the parent.
func (p *Process) run(root *Root, started chan<- error) {
	defer close(p.done)
	var err error
	if root != nil {
		err = root.enter()
	}
	if err == nil {
		err = p.cmd.Start()
	}
	started <- err
	if err == nil {
		_ = p.cmd.Wait() // Abort reports the state.
	}
}

// onThrowawayThread runs work on a thread that ends with it, so work may change the thread for good.
func onThrowawayThread(work func()) {
	runtime.LockOSThread()
	if syscall.Gettid() != os.Getpid() {
		work()
		return
	}
	// The main thread never ends, and /proc/self shows its mounts. Hold it while another is taken.
	taken := make(chan struct{})
	go onThrowawayThread(func() { close(taken); work() })
	<-taken
	runtime.UnlockOSThread()
}

// Done is closed once the program and all its children are gone.
func (p *Process) Done() <-chan struct{} { return p.done }

// Kill does not wait.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It fails only if the process is gone.
}

// Abort kills the program, waits until it is gone, and adds to the cause what it has printed.
func (p *Process) Abort(cause error) error {
	p.Kill()
	<-p.done
	if state := p.cmd.ProcessState; state.ExitCode() > 0 {
		cause = fmt.Errorf("%w; the monitor ended with %s", cause, state)
	}
	if printed := strings.TrimSpace(strings.ReplaceAll(string(p.output), "\r", "")); printed != "" {
		cause = fmt.Errorf("%w; it printed %q", cause, printed)
	}
	return cause
}

// ErrEnded is for those who find a process gone that they still needed.
var ErrEnded = errors.New("the machine stopped")

// firstBytes keeps the start of a console, where a cause comes before the kernel's panic.
type firstBytes []byte

func (f *firstBytes) Write(data []byte) (int, error) {
	const limit = 600
	*f = append(*f, data[:min(len(data), limit-len(*f))]...)
	return len(data), nil
}
