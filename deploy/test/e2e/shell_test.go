package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Shell runs sandpit commands in a folder of its own, with no SANDPIT_* variables but those in Env.
type Shell struct {
	Dir string
	Env []string
	t   testing.TB
}

// NewShell has an embedded stack of its own, which is used unless env names servers.
func NewShell(t testing.TB, env ...string) *Shell {
	return &Shell{t: t, Dir: t.TempDir(), Env: append([]string{"SANDPIT_DIR=" + t.TempDir()}, env...)}
}

// With gives a copy with more variables. An empty value unsets one.
func (s *Shell) With(env ...string) *Shell {
	return &Shell{t: s.t, Dir: s.Dir, Env: slices.Concat(s.Env, env)}
}

// Write saves a file in the shell's folder, and gives its name back.
func (s *Shell) Write(name, content string) string {
	s.t.Helper()
	path := filepath.Join(s.Dir, name)
	must.Succeed(s.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must.Succeed(s.t, os.WriteFile(path, []byte(content), 0o644))
	return name
}

// Command is a command that has not been started, for a test that must set its streams.
func (s *Shell) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(testenv.Sandpit(s.t), args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = s.Dir, testenv.Environ(s.Env...), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// Start starts a command, which is killed when the test ends. stdin may be nil.
func (s *Shell) Start(stdin io.Reader, args ...string) *Call {
	s.t.Helper()
	c := &Call{t: s.t, cmd: s.Command(args...), exited: make(chan struct{})}
	c.cmd.Stdin, c.cmd.Stdout, c.cmd.Stderr = stdin, &c.stdout, &c.stderr
	must.Succeed(s.t, c.cmd.Start())
	go func() {
		defer close(c.exited)
		_ = c.cmd.Wait() // Call.Wait gives the outcome
	}()
	s.t.Cleanup(func() { c.Signal(syscall.SIGKILL); <-c.exited })
	return c
}

// Run runs a command to its end.
func (s *Shell) Run(args ...string) Outcome {
	s.t.Helper()
	return s.Start(nil, args...).Wait()
}

// Pipe is Run with input.
func (s *Shell) Pipe(stdin string, args ...string) Outcome {
	s.t.Helper()
	return s.Start(strings.NewReader(stdin), args...).Wait()
}

// Call is a command that has been started.
type Call struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr transcript
	exited         chan struct{}
}

// Signal does nothing to a command that has exited.
func (c *Call) Signal(signal os.Signal) { _ = c.cmd.Process.Signal(signal) }

// Log is what the command has printed on stderr so far.
func (c *Call) Log() string { return c.stderr.String() }

// Exited reports whether the command has ended.
func (c *Call) Exited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

// Await returns once the command has printed text on either stream.
func (c *Call) Await(text string) {
	c.t.Helper()
	c.await(c.t, "it prints "+text, func() bool { return strings.Contains(c.stdout.String()+c.stderr.String(), text) })
}

func (c *Call) await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, what, func() bool {
		exited := c.Exited()
		held := holds()
		if exited && !held {
			t.Fatalf("%s ended before %s: %s\n%s", c.cmd.Args[1:], what, c.cmd.ProcessState, c.Log())
		}
		return held
	})
}

// Wait waits for the command's end.
func (c *Call) Wait() Outcome {
	c.t.Helper()
	testenv.Await(c.t, strings.Join(c.cmd.Args, " ")+" exits", c.exited)
	return Outcome{t: c.t, args: c.cmd.Args[1:], Code: c.cmd.ProcessState.ExitCode(), Stdout: c.stdout.String(), Stderr: c.stderr.String()}
}

// Outcome is how a command ended.
type Outcome struct {
	// Code is -1 if a signal killed the command.
	Code           int
	Stdout, Stderr string

	t    testing.TB
	args []string
}

// Want ends the test unless the command exited with code, and has each of the texts on stderr.
func (o Outcome) Want(code int, onStderr ...string) Outcome {
	o.t.Helper()
	if o.Code != code || slices.ContainsFunc(onStderr, func(text string) bool { return !strings.Contains(o.Stderr, text) }) {
		o.t.Fatalf("sandpit %.200q: want exit code %d and %q on stderr, got %d\nstdout: %.2000s\nstderr: %.4000s", o.args, code, onStderr, o.Code, o.Stdout, o.Stderr)
	}
	return o
}

// Prints fails the test unless stdout is exactly this.
func (o Outcome) Prints(stdout string) Outcome {
	o.t.Helper()
	if o.Stdout != stdout {
		o.t.Errorf("sandpit %.200q printed %.2000q, want %.2000q\nstderr: %.4000s", o.args, o.Stdout, stdout, o.Stderr)
	}
	return o
}

// Lines reads each line of a command's stdout as JSON.
func Lines[T any](o Outcome) (values []T) {
	o.t.Helper()
	for line := range strings.Lines(o.Stdout) {
		var value T
		if err := json.Unmarshal([]byte(line), &value); err != nil {
			o.t.Fatalf("sandpit %.200q printed %.2000q: %v", o.args, line, err)
		}
		values = append(values, value)
	}
	return values
}

// JSON reads the one line of JSON that a command printed.
func JSON[T any](o Outcome) T {
	o.t.Helper()
	values := Lines[T](o)
	if len(values) != 1 {
		o.t.Fatalf("sandpit %.200q printed %d lines, want 1\nstderr: %.4000s", o.args, len(values), o.Stderr)
	}
	return values[0]
}

// transcript can be read while it is written.
type transcript struct {
	mutex sync.Mutex
	text  bytes.Buffer
}

func (t *transcript) Write(data []byte) (int, error) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.text.Write(data)
}

func (t *transcript) String() string {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.text.String()
}
