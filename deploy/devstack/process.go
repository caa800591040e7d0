package devstack

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

// inheritedDir is where a process finds the directory that startProcess hands it. Unlike the real path, this one
// needs no right to enter the directories above it, and is always short.
const inheritedDir = "/proc/self/fd/3"

// process is a child that does not outlive us. It is told to stop by SIGINT if its command has a Pdeathsig, and by
// the end of its standard input in any case; the kernel does both for us if we are killed.
type process struct {
	cmd     *exec.Cmd
	stdin   io.Closer
	logPath string
	exited  chan struct{}
	err     error // set before exited is closed
}

func startProcess(cmd *exec.Cmd, dir *os.File, logPath string) (*process, error) {
	// The directory may be another user's, who could have left a link here.
	log, err := os.OpenFile(logPath, os.O_CREATE|os.O_WRONLY|os.O_TRUNC|os.O_APPEND|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles, cmd.Dir = log, log, []*os.File{dir}, "/"
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	// Ctrl-C at a terminal must not reach the database while the worker drains.
	cmd.SysProcAttr.Setsid = true
	p := &process{cmd: cmd, logPath: logPath, exited: make(chan struct{})}
	if p.stdin, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the thread that forked ends, so that thread is kept for as long as the child runs.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.exited)
		p.err = cmd.Start()
		started <- p.err
		if p.err == nil {
			p.err = cmd.Wait()
		}
	}()
	return p, <-started
}

func (p *process) stop() error {
	// Either may fail because the process has gone, which is the aim.
	_ = p.stdin.Close()
	if signal := p.cmd.SysProcAttr.Pdeathsig; signal != 0 {
		_ = p.cmd.Process.Signal(signal)
	}
	select {
	case <-p.exited:
		return nil
	case <-time.After(stopTimeout):
		return errors.Join(fmt.Errorf("embedded Postgres did not stop within %s", stopTimeout), p.cmd.Process.Kill())
	}
}

// failure says in one line why the process exited.
func (p *process) failure() error {
	lines := strings.Split(strings.TrimSpace(p.logTail()), "\n")
	cause := lines[len(lines)-1]
	for _, line := range slices.Backward(lines) {
		if strings.Contains(line, "FATAL") || strings.Contains(line, "PANIC") || strings.Contains(line, "rror") {
			cause = line
			break
		}
	}
	return fmt.Errorf("%s: %s (the log is %s)", p.cmd.ProcessState, cause, p.logPath)
}

func (p *process) logTail() string {
	log, _ := os.ReadFile(p.logPath) // the exit status is reported without it
	return string(log[max(0, len(log)-4096):])
}
