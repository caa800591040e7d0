package docker_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestCommandsEndAsInAShell(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		sandbox := start(t, runtime, specFor(t, "bash"))
		must.Succeed(t, sandbox.Load(t.Context(), runtimes.Load{Files: []runtimes.File{
			{Path: "data"}, {Path: "bare", Content: []byte("exit 7"), Executable: true},
			{Path: ".local/bin/ls", Content: []byte("#!/bin/sh\nexit 8"), Executable: true},
		}}))
		for name, want := range map[string]int{"absent": 127, "./absent": 127, "./data": 126, "/tmp": 126, "./bare": 7, "ls": 8} {
			got := run(t, sandbox, command(name))
			if got.ExitCode != want || (want > 100) != strings.HasPrefix(string(got.Stderr.Data), name+": ") {
				t.Errorf("%s: exit %d, stderr %q", name, got.ExitCode, got.Stderr.Data)
			}
		}
		wantOutput(t, sandbox, "echo a >/dev/stdout; echo b >/dev/stderr; cat /dev/stdin; grep CapBnd /proc/self/status", "a\nCapBnd:\t0000000000000000\n")

		if runtime.Name() == runtimes.Docker { // The guest's own scheduling is not passed on.
			wantOutput(t, sandbox, "nice; cat /proc/self/timerslack_ns", "0\n50000\n")
		}

		unread := command("head", "-c1")
		unread.Stdin = bytes.Repeat([]byte("x"), 8<<20)
		if got := run(t, sandbox, unread); string(got.Stdout.Data) != "x" {
			t.Errorf("with input left unread: %+v", got)
		}
		for limit, want := range map[int]string{0: "", 1: "0", 5: "01289", 9: "012346789", 10: "0123456789"} {
			capped := command("printf", "0123456789")
			capped.OutputBytes = limit
			if got := run(t, sandbox, capped).Stdout; string(got.Data) != want || got.Dropped != int64(10-limit) {
				t.Errorf("a cap of %d: %q and %d dropped", limit, got.Data, got.Dropped)
			}
		}
	})
}

func TestAProgramCannotReachTheGuest(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		sandbox := start(t, runtime, specFor(t, "bash"))
		const forged = `\007\000\000\000\016{"Outcome":{}}`
		got := run(t, sandbox, command("bash", "-c", `
			for signal in KILL STOP TERM; do kill -$signal 1 && echo signalled; done
			for path in /proc/1/fd/{0,1,2} /proc/1/task/*/fd/1 /proc/1/mem /.sandpit/sandpit-guest /dev/.x; do printf '`+forged+`' >$path && echo wrote $path; done
			for fd in {3..20}; do printf '`+forged+`' >&$fd && echo wrote $fd; done
			exit 3`))
		if got.ExitCode != 3 || len(got.Stdout.Data) > 0 {
			t.Errorf("exit %d, stdout %q", got.ExitCode, got.Stdout.Data)
		}
		wantOutput(t, sandbox, "echo unharmed", "unharmed\n")
	})
}

func TestDiskIsExactWhateverWasCarriedIn(t *testing.T) {
	t.Parallel()
	spec := specFor(t, "bash")
	spec.Size.CarryMB = 8
	sandbox := start(t, testenv.Engine(t).Runtime(runtimes.Docker), spec)
	for _, carried := range []int{0, 5 << 20, 1} {
		must.Succeed(t, sandbox.Load(t.Context(), runtimes.Load{Files: []runtimes.File{{Path: "carried", Content: bytes.Repeat([]byte("x"), carried)}}}))
		got := run(t, sandbox, command("sh", "-c", "cat /dev/zero >full; wc -c <full"))
		if string(got.Stdout.Data) != "16777216\n" || got.Limit != runtimes.LimitDisk || got.WorkspaceBytes != 16<<20+runtimes.Footprint(int64(carried)) {
			t.Errorf("with %d bytes carried: %q, limit %q, workspace %d", carried, got.Stdout.Data, got.Limit, got.WorkspaceBytes)
		}
		must.Succeed(t, sandbox.Scrub(t.Context()))
	}
}

func TestUsageIsOfOneCommand(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		sandbox := start(t, runtime, specFor(t, "python"))
		heavy := run(t, sandbox, command("python3", "-c", "import os, time\nx = b'a' * (60 << 20)\nwhile time.process_time() < 1: pass\nos._exit(0)"))
		light := run(t, sandbox, command("true"))
		if heavy.PeakMemoryBytes < 58<<20 || heavy.Limit != "" || light.PeakMemoryBytes > 40<<20 || light.CPU > heavy.CPU/2 {
			t.Errorf("heavy %+v\nlight %+v", heavy, light)
		}
	})
}

func TestAWorkspaceMovesBetweenRuntimes(t *testing.T) {
	t.Parallel()
	engine, spec := testenv.Engine(t), specFor(t, "bash")
	from, to := start(t, engine.Runtime(runtimes.Docker), spec), start(t, engine.Runtime(runtimes.GVisor), spec)
	wantOutput(t, from, "mkdir d; echo old >d/a; ln d/a b; echo x >gone; ln -s /etc/passwd l; mkfifo p; touch -d @1000 b; chmod 500 d; truncate -s 1T huge", "")
	if err := from.Export(t.Context(), io.Discard, 1<<20); !errors.Is(err, runtimes.ErrTooLarge) {
		t.Fatalf("a sparse terabyte: %v", err)
	}
	wantOutput(t, from, "rm huge", "")
	var archive bytes.Buffer
	must.Succeed(t, from.Export(t.Context(), &archive, 1<<20))
	must.Succeed(t, to.Load(t.Context(), runtimes.Load{Archive: &archive, Remove: []string{"gone"}, Files: []runtimes.File{{Path: "l", Content: []byte("new\n")}}}))
	wantOutput(t, to, "ls; cat l b; find d l -prune -printf '%U %m\\n'; date -r d/a +%s", "b\nd\nl\nnew\nold\n1000 500\n1000 644\n1000\n")

	for name, load := range map[string]runtimes.Load{
		"not a directory": {Files: []runtimes.File{{Path: "b/c", Content: make([]byte, 1<<20)}}},
		"leads out":       {Files: []runtimes.File{{Path: "../tmp/a"}}},
		"damaged":         {Archive: strings.NewReader(strings.Repeat("not a tar", 1000))},
		"no space":        {Files: []runtimes.File{{Path: "large", Content: bytes.Repeat([]byte("x"), 20<<20)}}},
	} {
		if refusal, ok := errors.AsType[*runtimes.LoadError](from.Load(t.Context(), load)); !ok || !strings.Contains(refusal.Problem, name) {
			t.Errorf("%s: %v", name, refusal)
		}
	}
}

// The proxy answers only once it has seen output that was written while an upload was stuck.
func TestAStuckTunnelHoldsUpNeitherOutputNorTheEnd(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		sandbox := start(t, runtime, specFor(t, "python"))
		sawOutput, ended := make(chan struct{}, 16), make(chan struct{})
		closed := make(chan error, 1)
		exec := command("python3", "-uc", `
import socket
connect = lambda: socket.create_connection(("127.0.0.1", 13128))
stuck, live = connect(), connect()
stuck.sendall(b"s")
stuck.settimeout(0.3)
try:
    while True: stuck.send(bytes(1 << 16))
except TimeoutError: print("stuck")
live.sendall(b"l")
live.shutdown(socket.SHUT_WR)
print(len(live.makefile("rb").read()))`)
		exec.OnOutput = func(bool, []byte) { sawOutput <- struct{}{} }
		exec.Proxy = func(conn net.Conn) {
			first := make([]byte, 1)
			if _, _ = conn.Read(first); first[0] == 's' {
				<-ended
				_ = conn.SetDeadline(time.Now().Add(patient))
				_, err := io.Copy(io.Discard, conn)
				closed <- err
				return
			}
			_, _ = io.Copy(io.Discard, conn)
			<-sawOutput
			_, _ = conn.Write(make([]byte, 3_000_000))
		}
		got := run(t, sandbox, exec)
		close(ended)
		if string(got.Stdout.Data) != "stuck\n3000000\n" {
			t.Fatalf("stdout %q, stderr %q", got.Stdout.Data, got.Stderr.Data)
		}
		must.Succeed(t, <-closed)
		wantOutput(t, sandbox, "bash -c ': </dev/tcp/127.0.0.1/13128' || echo refused", "refused\n")
	})
}
