package conformance_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
	"github.com/sandpit-run/sandpit/runtimes/native"
)

// TestAbilities has one sandbox for each runtime. Each case leaves no process in it.
func TestAbilities(t *testing.T) {
	all := setups()
	all["native"] = func(t *testing.T) runtimes.Runtime { return native.Runtime{GuestPath: testenv.Guest(t)} }
	for name, setUp := range all {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBox(t, setUp(t), runtimes.Size{MemoryMB: 128, CPUs: 1, Pids: 24, DiskMB: 16, CarryMB: 1}, nil)
			must.Succeed(t, b.Load(t.Context(), runtimes.Load{}))
			t.Run("cancelled step", b.cancelledStep)
			t.Run("working folder", b.workingFolder)
			t.Run("side by side", b.sideBySide)
			t.Run("cancelled step in a shared sandbox", b.cancelledStep)
			t.Run("background", b.background)
			t.Run("stdin", b.stdin)
			t.Run("slow reader", b.slowReader)
			t.Run("signals", b.signals)
			t.Run("terminal", b.terminal)
			t.Run("refused commands", b.refusedCommands)
			t.Run("files", b.files)
			t.Run("refused files", b.refusedFiles)
			if name != "native" { // It has no limits, and no user of its own.
				t.Run("rights", b.rights)
				t.Run("memory", b.memory)
				t.Run("disk", b.disk)
				t.Run("fork bomb", b.forkBomb)
			}
			t.Run("scrub", b.scrub)
			t.Run("dial", b.dial) // On gVisor, no scrub passes after TCP has been used.
		})
	}
}

// scattered prints the ids of a child, and of an orphan with a session and an environment of its own.
const scattered = `sleep 600 & echo $! $(env -i setsid sleep 600 >/dev/null & echo $!); `

func (b box) cancelledStep(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	exec := shell(scattered + "wait")
	exec.OnOutput = func(bool, []byte) { cancel() }
	outcome, err := b.Exec(ctx, exec)
	pids := strings.Fields(string(outcome.Stdout.Data))
	if !errors.Is(err, context.Canceled) || len(pids) != 2 {
		t.Fatalf("%+v, %v", outcome, err)
	}
	b.wantAlive(t, strings.Join(pids, " "), 0)
}

func (b box) workingFolder(t *testing.T) {
	b.step(t, "mkdir -p a/b; echo 'echo found' >a/b/tool; chmod +x a/b/tool; touch file", "")
	for _, dir := range []string{"a/b", "/workspace/a/b/"} {
		exec := inFolder(dir, shell(""))
		exec.Argv, exec.Env = []string{"python3", "-Sc", "import os; print(os.environ['PWD'] == os.getcwd(), flush=True); os.system('./tool')"}, []string{"PWD=/stale"}
		if got, err := b.Exec(t.Context(), exec); err != nil || string(got.Stdout.Data) != "True\nfound\n" {
			t.Errorf("in %s: %s%s, %v", dir, got.Stdout.Data, got.Stderr.Data, err)
		}
	}
	for dir, reason := range map[string]string{"/absent": "/absent: no such file", "file": "/workspace/file: not a directory"} {
		got, err := b.Exec(t.Context(), inFolder(dir, shell("echo ran")))
		if said := string(got.Stderr.Data); err != nil || got.ExitCode != 126 || !strings.Contains(said, "working folder") || !strings.Contains(said, reason) {
			t.Errorf("in %s: exit %d, %s, %v", dir, got.ExitCode, said, err)
		}
	}
	b.step(t, "rm -r a file", "")
}

func (b box) sideBySide(t *testing.T) {
	kept, killed := b.startShell(t, scattered+"read line; exit 3"), b.startShell(t, scattered+"wait")
	keptPids, killedPids := kept.await(t, "\n"), killed.await(t, "\n")
	if running := b.Running(); len(running) != 2 || running[0].ID() != kept.ID() || running[1].ID() != killed.ID() {
		t.Fatalf("running: %v", running)
	}
	// A step kills only what it left itself.
	left, err := b.Exec(t.Context(), shell(scattered))
	must.Succeed(t, err)
	b.wantAlive(t, strings.TrimSpace(string(left.Stdout.Data)), 0)
	b.wantAlive(t, keptPids+" "+killedPids, 4)

	must.Succeed(t, killed.Kill(t.Context()))
	b.wantAlive(t, killedPids, 0)
	if got := killed.wait(t); got.Signal != "SIGKILL" || got.Limit != "" {
		t.Errorf("killed: %+v", got)
	}
	brief := shell("sleep 600")
	brief.Timeout = 50 * time.Millisecond
	if got := b.start(t, runtimes.Command{Exec: brief}).wait(t); got.Limit != runtimes.LimitTime {
		t.Errorf("out of time: %+v", got)
	}
	b.wantAlive(t, keptPids, 2)
	kept.send(t, "\n")
	if got := kept.wait(t); got.ExitCode != 3 || string(got.Stdout.Data) != keptPids+"\n" || len(b.Running()) > 0 {
		t.Errorf("kept: %+v, and %d running", got, len(b.Running()))
	}
}

func (b box) background(t *testing.T) {
	b.step(t, "mkdir -p sub; mkfifo sub/go sub/done", "")
	// The child writes to its stdout after the command has ended.
	command := b.start(t, runtimes.Command{Exec: inFolder("sub", shell(`(read x <go; echo late; echo lived >done; exec sleep 600) & echo $!`))})
	pid := strings.TrimSpace(string(command.wait(t).Stdout.Data))
	b.step(t, "echo >sub/go; cat sub/done; rm -r sub", "lived\n")
	b.wantAlive(t, pid, 1)
	must.Succeed(t, command.Kill(t.Context()))
	b.wantAlive(t, pid, 0)
}

// noise is the same bytes each time, more of them than any window or pipe holds.
func noise() []byte {
	data := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func (b box) stdin(t *testing.T) {
	sum := b.startShell(t, `read line; echo "got $line"; sha256sum`)
	sum.send(t, "first\n")
	sum.await(t, "got first\n")
	must.Succeed(t, sum.Input(t.Context(), bytes.NewReader(noise())), sum.CloseInput(t.Context()))
	if got := sum.await(t, " "); got != fmt.Sprintf("%x", sha256.Sum256(noise())) {
		t.Errorf("the sum is %s", got)
	}
	sum.wait(t)
	if err := sum.Input(t.Context(), strings.NewReader("late")); !errors.Is(err, os.ErrProcessDone) {
		t.Errorf("after the end: %v", err)
	}

	deaf := b.startShell(t, "exec sleep 600")
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if err := deaf.Input(ctx, bytes.NewReader(noise())); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("input that nobody reads: %v", err)
	}
	b.step(t, "echo unharmed", "unharmed\n")
}

func (b box) slowReader(t *testing.T) {
	const size = 8 << 20
	exec, first, resume, total := shell(fmt.Sprint("head -c ", size, " /dev/zero; touch wrote")), make(chan struct{}), make(chan struct{}), 0
	exec.OnOutput = func(_ bool, data []byte) {
		if total += len(data); total == len(data) {
			close(first)
			<-resume
		}
	}
	process, err := b.Start(t.Context(), runtimes.Command{Exec: exec, Uncapped: true})
	must.Succeed(t, err)
	<-first
	b.step(t, "sleep 0.2; test -e wrote || echo waiting", "waiting\n")
	close(resume)
	if got, err := process.Wait(t.Context()); err != nil || got.ExitCode != 0 || total != size || len(got.Stdout.Data) > 0 {
		t.Errorf("%d bytes, exit %d, %v", total, got.ExitCode, err)
	}
}

func (b box) signals(t *testing.T) {
	command := b.startShell(t, `trap 'echo caught' USR1; echo ready; while :; do :; done`)
	command.await(t, "ready")
	must.Succeed(t, command.Signal(t.Context(), "SIGUSR1"))
	command.await(t, "caught")
	wantRefusal(t, command.Signal(t.Context(), "USR9"), nil, "not the name of a signal")
	wantRefusal(t, command.Resize(t.Context(), runtimes.TerminalSize{Rows: 1, Columns: 1}), nil, "no terminal")
	must.Succeed(t, command.Signal(t.Context(), "SIGTERM"))
	if got := command.wait(t); got.Signal != "SIGTERM" {
		t.Errorf("%+v", got)
	}
	wantRefusal(t, command.Signal(t.Context(), "SIGTERM"), os.ErrProcessDone, "")
}

func (b box) terminal(t *testing.T) {
	const program = `
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH, signal.SIGINT])
print(os.environ["TERM"], all(map(os.isatty, range(3))))
print("size", *os.get_terminal_size())
signal.sigwait([signal.SIGWINCH])
print("size", *os.get_terminal_size())
print("hello", input().upper())
print("rest", os.read(0, 9))
signal.sigwait([signal.SIGINT])
print("interrupted", file=sys.stderr)`
	command := b.start(t, runtimes.Command{
		Exec: runtimes.Exec{Argv: []string{"python3", "-uc", program}}, Terminal: &runtimes.TerminalSize{Rows: 24, Columns: 80}, Uncapped: true,
	})
	command.await(t, "xterm-256color True\r\nsize 80 24\r\n")
	must.Succeed(t, command.Resize(t.Context(), runtimes.TerminalSize{Rows: 50, Columns: 132}))
	command.await(t, "size 132 50\r\n")
	command.send(t, "you\r")
	command.await(t, "you\r\nhello YOU\r\n")
	must.Succeed(t, command.CloseInput(t.Context()))
	command.await(t, "rest b''\r\n")
	command.send(t, "\x03")
	if got := command.wait(t); got.ExitCode != 0 || got.Signal != "" {
		t.Errorf("%+v", got)
	}
	command.await(t, "interrupted\r\n")
}

func wantRefusal(t *testing.T, err, kind error, words string) {
	t.Helper()
	if refusal, ok := errors.AsType[*runtimes.RefusedError](err); !ok || !strings.Contains(refusal.Problem, words) || (kind != nil && !errors.Is(err, kind)) {
		t.Errorf("got %v, want a refusal with %q of the kind %v", err, words, kind)
	}
}

func (b box) refusedCommands(t *testing.T) {
	_, err := b.Start(t.Context(), runtimes.Command{})
	wantRefusal(t, err, nil, "empty")
	_, err = b.Start(t.Context(), runtimes.Command{Exec: inFolder("absent", shell("true"))})
	wantRefusal(t, err, fs.ErrNotExist, "absent")
	absent := b.start(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"absent"}, OutputBytes: 100}})
	if got := absent.wait(t); got.ExitCode != 127 || string(got.Stderr.Data) != "absent: command not found\n" {
		t.Errorf("%+v", got)
	}
}

func (b box) read(t *testing.T, path string) []byte {
	t.Helper()
	var content bytes.Buffer
	must.Succeed(t, b.ReadFile(t.Context(), path, &content, 8<<20))
	return content.Bytes()
}

func (b box) files(t *testing.T) {
	ctx := t.Context()
	const odd = "caf\xe9 \n"
	must.Succeed(t,
		b.WriteFile(ctx, "d/e/large", 0, bytes.NewReader(noise())),
		b.WriteFile(ctx, "/workspace/d/run", 0o755, strings.NewReader("echo old")),
		b.WriteFile(ctx, "d/"+odd, 0, strings.NewReader("")),
		b.MakeFolder(ctx, "d/f/g"), b.MakeFolder(ctx, "d/f"), b.Move(ctx, "d/e/large", "d/f/g/moved"))
	b.step(t, "ln -s run d/link; sha256sum <d/f/g/moved; ls d/e", fmt.Sprintf("%x  -\n", sha256.Sum256(noise())))
	if !bytes.Equal(b.read(t, "d/f/g/moved"), noise()) {
		t.Error("the file came back changed")
	}
	must.Succeed(t, b.WriteFile(ctx, "d/link", 0, strings.NewReader("echo new")))
	b.step(t, "d/run; find d ! -user $(id -u) -o ! -group $(id -g)", "new\n")

	link, err := b.Stat(ctx, "d/link")
	if err != nil || link.Name != "link" || link.Mode.Type() != fs.ModeSymlink || link.Target != "run" {
		t.Errorf("%+v, %v", link, err)
	}
	listed, err := b.List(ctx, "d")
	must.Succeed(t, err)
	var names []string
	for _, info := range listed {
		names = append(names, info.Name+" "+info.Mode.String())
	}
	if got := strings.Join(names, ","); got != odd+" -rw-r--r--,e drwxr-xr-x,f drwxr-xr-x,link Lrwxrwxrwx,run -rwxr-xr-x" {
		t.Fatalf("listed %q", got)
	}
	if run := listed[4]; run.Size != 8 || time.Since(run.Modified).Abs() > time.Hour {
		t.Errorf("%+v", run)
	}
	b.step(t, "cd d/e; for i in $(seq 300); do : >$i; done", "")
	if listed, err = b.List(ctx, "d/e"); err != nil || len(listed) != 300 {
		t.Errorf("listed %d, %v", len(listed), err)
	}
	must.Succeed(t, b.Remove(ctx, "d"))
	b.step(t, "test -e d || echo gone", "gone\n")
}

func (b box) refusedFiles(t *testing.T) {
	ctx := t.Context()
	b.step(t, "mkdir r; mkfifo r/fifo; echo precious >r/file; head -c 3000000 /dev/zero >r/large", "")
	wantRefusal(t, b.ReadFile(ctx, "r/absent", io.Discard, 1), fs.ErrNotExist, "r/absent")
	wantRefusal(t, b.ReadFile(ctx, "r/fifo", io.Discard, 1), nil, "not a regular file")
	wantRefusal(t, b.ReadFile(ctx, "r/file", io.Discard, 8), runtimes.ErrTooLarge, "more than 8 bytes")
	wantRefusal(t, b.ReadFile(ctx, "", io.Discard, 1), nil, "a path must")
	wantRefusal(t, b.WriteFile(ctx, "r/file/below", 0, rand.NewChaCha8([32]byte{})), nil, "not a directory")
	wantRefusal(t, b.WriteFile(ctx, "r", 0, strings.NewReader("")), nil, "not a regular file")
	wantRefusal(t, b.Move(ctx, "r/absent", "r/other"), fs.ErrNotExist, "")
	wantRefusal(t, b.Remove(ctx, "r/absent"), fs.ErrNotExist, "")
	wantRefusal(t, b.Remove(ctx, "."), fs.ErrPermission, "")
	_, err := b.List(ctx, "r/file")
	wantRefusal(t, err, nil, "not a directory")

	// A transfer that the caller breaks off costs neither the sandbox nor the old file.
	broken := errors.New("broken")
	_, closed := io.Pipe()
	must.Succeed(t, closed.Close())
	if err := b.ReadFile(ctx, "r/large", closed, 1<<30); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("into a closed pipe: %v", err)
	}
	if err := b.WriteFile(ctx, "r/file", 0, io.MultiReader(bytes.NewReader(noise()), iotest.ErrReader(broken))); !errors.Is(err, broken) {
		t.Errorf("from a broken reader: %v", err)
	}
	testenv.Eventually(t, "the half-written file is removed", func() bool { listed, _ := b.List(ctx, "r"); return len(listed) == 3 })
	b.step(t, "cat r/file; rm -r r", "precious\n")
}

func (b box) rights(t *testing.T) {
	ctx := t.Context()
	b.step(t, "mkdir -m 555 closed; ln -s /dev dev; ln -s /proc/self/environ environ", "")
	// The guest's own rights would get past this folder's mode.
	wantRefusal(t, b.WriteFile(ctx, "closed/x", 0, strings.NewReader("x")), fs.ErrPermission, "")
	wantRefusal(t, b.MakeFolder(ctx, "closed/x"), fs.ErrPermission, "")
	// This one is root's, and in a docker cell also read-only.
	wantRefusal(t, b.WriteFile(ctx, "dev/x", 0, strings.NewReader("x")), nil, "dev/")
	wantRefusal(t, b.MakeFolder(ctx, "/dev/x"), nil, "/dev/x")
	for _, path := range []string{"environ", "/proc/1/status"} {
		wantRefusal(t, b.ReadFile(ctx, path, io.Discard, 1<<20), fs.ErrPermission, "")
	}
	if !bytes.Contains(b.read(t, "/etc/passwd"), []byte("sandpit")) {
		t.Error("a file of the image's was not read")
	}
	must.Succeed(t, b.Remove(ctx, "closed"), b.Remove(ctx, "dev"), b.Remove(ctx, "environ"))
}

func (b box) dial(t *testing.T) {
	const server = `
import socket, threading
def echo(conn):
    with conn:
        while data := conn.recv(65536): conn.sendall(data)
        conn.sendall(b"bye")
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True: threading.Thread(target=echo, args=listener.accept()[:1]).start()`
	command := b.start(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"python3", "-c", server}, OutputBytes: 1 << 10}})
	port, err := strconv.ParseUint(command.await(t, "\n"), 10, 16)
	must.Succeed(t, err)
	connect := func() net.Conn {
		conn, err := b.Dial(t.Context(), uint16(port))
		must.Succeed(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		must.Succeed(t, conn.SetDeadline(time.Now().Add(patient)))
		go func() {
			_, _ = conn.Write(noise())
			_ = conn.(interface{ CloseWrite() error }).CloseWrite()
		}()
		return conn
	}
	// Nobody reads the first until the second is done.
	first, second := connect(), connect()
	for _, conn := range []net.Conn{second, first} {
		if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, append(noise(), "bye"...)) {
			t.Fatalf("%d bytes came back, %v", len(got), err)
		}
	}
	// Closing a connection frees its place, even if the server never answers or closes.
	const silent = "import socket, time\ns = socket.create_server(('127.0.0.1', 0), backlog=512)\nprint(s.getsockname()[1], flush=True)\ntime.sleep(600)"
	command = b.start(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"python3", "-c", silent}, OutputBytes: 1 << 10}})
	port, err = strconv.ParseUint(command.await(t, "\n"), 10, 16)
	must.Succeed(t, err)
	for range wire.MaxDialled + 1 {
		testenv.Eventually(t, "a connection is taken", func() bool {
			conn, err := b.Dial(t.Context(), uint16(port))
			return err == nil && conn.Close() == nil
		})
	}
	// No program can listen on port 0.
	_, err = b.Dial(t.Context(), 0)
	wantRefusal(t, err, nil, "127.0.0.1:0")
}

// hog takes memory slowly, so that the guest and not the kernel finds it, and then waits.
const hog = `python3 -c 'import time
held = []
while len(held) < 36: held.append(b"x" * (4 << 20)); time.sleep(0.02)
time.sleep(600)'`

func (b box) memory(t *testing.T) {
	bystander := b.startShell(t, "read line; echo still here")
	if got := b.startShell(t, hog).wait(t); got.Limit != runtimes.LimitMemory || got.Signal != "SIGKILL" || got.PeakMemoryBytes < 128<<20 {
		t.Errorf("%+v", got)
	}
	bystander.send(t, "\n")
	bystander.await(t, "still here")
	bystander.wait(t)

	// The limit also holds while no command runs.
	pid := strings.TrimSpace(string(b.startShell(t, hog+" & echo $!").wait(t).Stdout.Data))
	testenv.Eventually(t, "the background process is killed", func() bool {
		_, err := b.Stat(t.Context(), "/proc/"+pid)
		return errors.Is(err, fs.ErrNotExist)
	})

	// It holds for a step too, though the guest has stopped looking by now.
	time.Sleep(time.Second)
	if got, err := b.Exec(t.Context(), shell(hog)); err != nil || got.Limit != runtimes.LimitMemory {
		t.Errorf("%+v, %v", got, err)
	}
}

func (b box) disk(t *testing.T) {
	wantRefusal(t, b.WriteFile(t.Context(), "endless", 0, rand.NewChaCha8([32]byte{})), nil, "no space")
	if got := b.startShell(t, "head -c 12M /dev/zero >a; head -c 12M /dev/zero >/tmp/b; sleep 600").wait(t); got.Limit != runtimes.LimitDisk {
		t.Errorf("%+v", got)
	}
	if got := b.startShell(t, "sleep 0.1; rm a /tmp/b").wait(t); got.ExitCode != 0 || got.Signal != "" || got.Limit != "" {
		t.Errorf("clearing up: %+v", got)
	}
}

func (b box) forkBomb(t *testing.T) {
	const program = `
import os, time
while True:
    try: os.fork() or os.setsid()
    except OSError: os.write(1, b"full"); time.sleep(0.2)`
	bystander := b.startShell(t, "read line; echo still here")
	bomb := b.start(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"python3", "-Sc", program}, OutputBytes: 100}})
	bomb.await(t, "full")
	must.Succeed(t, bomb.Kill(t.Context()))
	b.step(t, "cat /proc/[0-9]*/comm | grep -c python", "0\n")
	bystander.send(t, "\n")
	bystander.await(t, "still here")
}

func (b box) scrub(t *testing.T) {
	command := b.startShell(t, scattered+"wait")
	pids := command.await(t, "\n")
	// The workspace can be taken while programs run.
	must.Succeed(t, b.WriteFile(t.Context(), "kept", 0, strings.NewReader("in the archive")))
	var archive bytes.Buffer
	if must.Succeed(t, b.Export(t.Context(), &archive, 1<<20)); !bytes.Contains(archive.Bytes(), []byte("in the archive")) {
		t.Error("the archive lacks the file")
	}
	must.Succeed(t, b.Scrub(t.Context()), b.Load(t.Context(), runtimes.Load{}))
	if got := command.wait(t); got.Signal != "SIGKILL" {
		t.Errorf("%+v", got)
	}
	b.wantAlive(t, pids, 0)
	b.step(t, "ls -A", "")
}

func inFolder(dir string, exec runtimes.Exec) runtimes.Exec {
	exec.Dir = dir
	return exec
}
