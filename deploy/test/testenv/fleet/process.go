package fleet

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Process is a program that a test started. It is killed when the test ends, and its log is shown if the test failed.
type Process struct {
	t      testing.TB
	name   string
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

func startProcess(t testing.TB, name string, env []string, path string, args ...string) *Process {
	p := &Process{t: t, name: name, cmd: exec.Command(path, args...), log: filepath.Join(t.TempDir(), "log"), exited: make(chan struct{})}
	log, err := os.Create(p.log)
	must.Succeed(t, err)
	defer log.Close()
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = testenv.Environ(env...), log, log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must.Succeed(t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // Wait gives the outcome
	}()
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			lines := strings.SplitAfter(p.Log(), "\n")
			t.Logf("the end of the log of %s:\n%s", p.name, strings.Join(lines[max(0, len(lines)-20):], ""))
		}
	})
	return p
}

// Signal does nothing to a process that has exited.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Kill ends the process as a crash would.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Freeze stops the process, as a paused VM or a long swap would.
func (p *Process) Freeze() { p.Signal(syscall.SIGSTOP) }

// Thaw ends a Freeze.
func (p *Process) Thaw() { p.Signal(syscall.SIGCONT) }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait gives the exit code, which is -1 after a signal.
func (p *Process) Wait() int {
	p.t.Helper()
	testenv.Await(p.t, p.name+" exits", p.exited)
	return p.cmd.ProcessState.ExitCode()
}

// Log is all that the process has printed.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.log)
	must.Succeed(p.t, err)
	return string(text)
}

// ownLoopback gives a loopback address that nothing else uses, so a port on it stays free while its server is down.
func ownLoopback() string {
	return fmt.Sprintf("127.%d.%d.%d", 1+rand.N(254), rand.N(256), 1+rand.N(254))
}

func freeAddress(t testing.TB) string {
	listener, err := net.Listen("tcp", ownLoopback()+":0")
	must.Succeed(t, err)
	defer listener.Close()
	return listener.Addr().String()
}
