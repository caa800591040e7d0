package e2e

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// atTerminal is a command that has a terminal, as if someone had typed it.
type atTerminal struct {
	*Call
	keyboard *os.File
}

func startAtTerminal(t *testing.T, shell *Shell, args ...string) atTerminal {
	t.Helper()
	c := &Call{t: t, cmd: shell.Command(args...), exited: make(chan struct{})}
	keyboard, err := pty.StartWithSize(c.cmd, &pty.Winsize{Rows: 30, Cols: 100})
	must.Succeed(t, err)
	go func() {
		defer close(c.exited)
		_, _ = io.Copy(&c.stderr, keyboard) // It ends with an error once the command has gone.
		_ = c.cmd.Wait()
	}()
	t.Cleanup(func() { c.Signal(syscall.SIGKILL); <-c.exited; _ = keyboard.Close() })
	return atTerminal{c, keyboard}
}

// answers types keys, and waits until the screen shows a text.
func (a atTerminal) answers(keys, shown string) {
	a.t.Helper()
	_, err := a.keyboard.WriteString(keys)
	must.Succeed(a.t, err)
	a.Await(shown)
}

func (a atTerminal) wantRestored() {
	a.t.Helper()
	if modes, err := unix.IoctlGetTermios(int(a.keyboard.Fd()), unix.TCGETS); err != nil || modes.Lflag&unix.ICANON == 0 {
		a.t.Errorf("the terminal is left raw (%v)", err)
	}
}

func TestLiveSandboxesOnTheCommandLine(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "python")
	dev := StartDev(t, "SANDPIT_NO_WORKER=true")
	startWorker := func() *Call {
		return dev.Shell(t).With("SANDPIT_RUNTIME=gvisor", "SANDPIT_RUNTIMES=gvisor", "SANDPIT_WARM=none", "SANDPIT_MEMORY_BUDGET_MB=4096",
			"SANDPIT_LEASE=60s").Start(nil, "worker")
	}
	worker := startWorker()
	user := func(t *testing.T) *Shell {
		return dev.Shell(t).With("SANDPIT_DATABASE_URL=", "SANDPIT_URL=", "SANDPIT_TOKEN=")
	}
	shell := user(t)
	shell.Write("box.json", "\ufeff{\"language\": \"python\", \"env\": {\"A\": \"1\"}, \"ttl_s\": 5,\r\n\"limits\": {\"memory_mb\": 256}}")
	shell.Run("sandbox", "create", "box.json", "--id", "box", "--ttl", "1h", "-e", "B=2", "--label", "note=\x1b[2J", "-f", shell.Write("given", "3")).Want(0).Prints("box\n")
	execArgs := func(args ...string) []string {
		return append([]string{"sandbox", "exec", "box", "--timeout", "2m"}, args...)
	}

	t.Run("exec", func(t *testing.T) {
		shell := user(t)
		shell.Run(execArgs(`echo $A $B $(cat given); exit 7`)...).Want(7).Prints("1 2 3\n")
		shell.Pipe("in", execArgs("--id", "words", "--", "sh", "-c", `cat; echo "$0"`, "$A --b")...).Want(0).Prints("in$A --b\n")
		shell.Run(execArgs("--context", "main", "x = 6")...).Want(0).Prints("")
		shell.Run("run", "--sandbox", "box", "--timeout", "2m", "--context", "main", shell.Write("cell.py", "x * 7")).Want(0).Prints("42\n")
		waiting := shell.Start(nil, execArgs("echo begun; sleep 100")...)
		waiting.Await("begun")
		waiting.Signal(syscall.SIGINT)
		waiting.Wait().Want(130)
		shell.Run("sandbox", "exec", "absent", "true").Want(125, "absent")
		if entries := JSON[[]store.Entry](dev.Shell(t).Run("jobs", "--sandbox", "box", "--json").Want(0)); len(entries) != 5 || entries[3].ID != "words" {
			t.Errorf("the history holds %+v", entries)
		}
	})

	t.Run("cp", func(t *testing.T) {
		shell := user(t)
		shell.Write("src/deep/a.txt", "a")
		shell.Run("sandbox", "cp", "src", "box:").Want(0)
		shell.Pipe("b", "sandbox", "cp", "-", "box:src/b").Want(0)
		shell.Run(execArgs("cd src; chmod 4755 b; ln -s deep/a.txt inner; ln -s /etc/passwd outer")...).Want(0)
		shell.Run("sandbox", "cp", "box:src", "back").Want(0, "outer is left out")
		shell.Run("sandbox", "cp", "box:src/inner", "back/deep").Want(0)
		shell.Run("sandbox", "cp", "box:src/b", "-").Want(0).Prints("b")
		shell.Run("sandbox", "cp", "box:absent", ".").Want(1, "absent")
		info, err := os.Stat(filepath.Join(shell.Dir, "back/b"))
		must.Succeed(t, err)
		if texts := page(t, shell.Dir+"/back/inner") + page(t, shell.Dir+"/back/deep/inner"); texts != "aa" || info.Mode()&(os.ModeSetuid|0o100) != 0o100 {
			t.Errorf("the copy has %q and %v", texts, info.Mode())
		}
	})

	t.Run("forward", func(t *testing.T) {
		shell := user(t)
		// It answers only at the end of its input, which must therefore get through.
		const server = `import socket; s = socket.create_server(("127.0.0.1", 7000)); print("up", flush=True); c = s.accept()[0]; c.sendall(c.makefile("rb").read().upper())`
		serving := shell.Start(nil, "sandbox", "shell", "box", "python3", "-c", server)
		forward := shell.Start(nil, "sandbox", "forward", "box", "0:7000")
		serving.Await("up")
		forward.Await("\n")
		forward.Await("127.0.0.1:")
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimSpace(forward.stdout.String()))
		must.Succeed(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, "hello")
		must.Succeed(t, err, conn.(*net.TCPConn).CloseWrite(), conn.SetDeadline(time.Now().Add(testenv.Patience)))
		if answer, err := io.ReadAll(conn); err != nil || string(answer) != "HELLO" {
			t.Errorf("the server answers %q, %v", answer, err)
		}
		serving.Wait().Want(0)
		forward.Signal(syscall.SIGINT)
		forward.Wait().Want(130)
	})

	t.Run("shell", func(t *testing.T) {
		shell := user(t)
		shell.Pipe("echo $A; echo oops >&2\nexit 3", "sandbox", "shell", "box").Want(3, "oops").Prints("1\n")
		shell.Pipe(strings.Repeat("x", 1<<20), "sandbox", "shell", "box", "wc -c").Want(0).Prints("1048576\n")
		left := startAtTerminal(t, shell, "sandbox", "shell", "box")
		left.Await("$ ")
		left.answers("~.", "left the sandbox's shell")
		left.Wait().Want(125)
		left.wantRestored()
	})

	// It has no subtest, as the second worker must outlast it.
	screen := startAtTerminal(t, shell, "sandbox", "shell", "box")
	screen.Await("$ ")
	screen.answers("kept=$((6 * 7)); stty size\r", "30 100")
	must.Succeed(t, pty.Setsize(screen.keyboard, &pty.Winsize{Rows: 40, Cols: 120}))
	screen.answers("until stty size | grep -q ^40; do sleep 0.1; done; stty size\r", "40 120")
	screen.answers("PS1='code$? '; sh -c 'echo asleep$A; exec sleep 1000'\r", "asleep1")
	screen.answers("\x03", "code130")
	shell.Run("sandbox", "pause", "box").Want(0).Prints("box is paused, and has kept its memory\n")
	screen.Await("the sandbox is paused")
	screen.answers("echo woken$kept\r", "woken42")
	screen.answers("for i in $(seq 100); do printf '<%d>' $i; read -t 0.02; done; echo end\r", "<2>")
	worker.Signal(syscall.SIGTERM)
	worker.Wait().Want(0)
	worker = startWorker()
	screen.Await("<100>end")
	screen.answers("echo moved$kept\r", "moved42")
	screen.answers("exit 5\r", "exit")
	if shown := screen.Wait().Want(5).Stderr; strings.Count(shown, "><") != 99 {
		t.Errorf("output was lost or repeated in the move:\n%s", shown)
	}
	screen.wantRestored()

	forks := strings.Fields(shell.Run("sandbox", "fork", "box", "-n", "2", "--label", "kind=fork").Want(0).Stdout)
	if listed := JSON[[]jobs.SandboxState](shell.Run("sandbox", "list", "--label", "kind=fork", "--json").Want(0)); len(listed) != 2 || len(forks) != 2 {
		t.Fatalf("fork printed %v, and list %v", forks, listed)
	}
	shell.Run("sandbox", "exec", forks[1], "--timeout", "2m", "--context", "main", "x").Want(0).Prints("6\n")
	shell.Run("sandbox", "snapshots", "--json").Want(0).Prints("[]\n")
	shell.Run("sandbox", "end", "--label", "kind=fork").Want(0).Prints(forks[1] + " ended\n" + forks[0] + " ended\n")
	if table := shell.Run("sandbox", "list").Want(0).Stdout; strings.Count(table, "\n") != 2 || !strings.Contains(table, `note=\x1b[2J`) {
		t.Errorf("list printed %q", table)
	}
	if state := JSON[jobs.SandboxState](shell.Run("sandbox", "extend", "box", "2h", "--json").Want(0)); state.TTLS != 7200 {
		t.Errorf("extend gives %+v", state)
	}
	shell.Run("sandbox", "end", "box", "absent").Want(1, "absent").Prints("box ended\n")
	shell.Run("sandbox", "shell", "box").Want(125, "has ended")
	shell.Run("sandbox", "resume", "box").Want(1, "has ended")
	worker.Signal(syscall.SIGTERM)
	worker.Wait().Want(0)
}
