package access_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/access"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const maxFileBytes = 8 << 20

// served is a real sandbox behind a real link.
type served struct {
	sandboxio.Client
	files   sandboxio.Files
	broker  *broker.Broker
	sandbox runtimes.Live
	touches atomic.Int64
	// stop ends Serve with a cause, and waits for it.
	stop func(cause error)

	mu      sync.Mutex
	records map[uint32][]record
}

type record struct {
	labels  map[string]string
	outcome runtimes.Outcome
}

func TestALiveSandboxIsReachedOverALink(t *testing.T) {
	conn, err := broker.Dial(testenv.NATS(t))
	must.Succeed(t, err)
	defer conn.Close()
	s := &served{records: map[uint32][]record{}}
	s.broker, err = broker.New(conn)
	must.Succeed(t, err)
	s.Dial = func(ctx context.Context) (conn net.Conn, err error) {
		// A loaded machine can keep the holder silent for too long.
		for err = broker.ErrNoHolder; errors.Is(err, broker.ErrNoHolder); {
			conn, err = s.broker.DialSandbox(ctx, "q", "a")
		}
		return conn, err
	}
	s.files = s.Files("")

	runtime := testenv.Engine(t).Runtime(runtimes.Docker)
	spec := runtimes.Spec{
		Image: testenv.Image(t, "python"), Live: true, Storage: runtimes.Storage{OnDisk: true},
		Size: runtimes.Size{MemoryMB: 256, CPUs: 1, Pids: 128, DiskMB: 64, CarryMB: 1},
	}
	sandbox, err := runtime.Start(t.Context(), runtime.(runtimes.Resizing).Generalize(spec))
	must.Succeed(t, err)
	defer func() { must.Succeed(t, sandbox.Destroy(t.Context())) }()
	must.Succeed(t, sandbox.Resize(t.Context(), spec.Size), sandbox.Load(t.Context(), runtimes.Load{}))
	s.sandbox = sandbox.(runtimes.Live)
	s.serve(t)
	defer func() { s.stop(nil) }()

	t.Run("files", s.testFiles)
	t.Run("trees", s.testTrees)
	t.Run("refusals", s.testRefusals)
	t.Run("watching", s.testWatching)
	t.Run("processes", s.testProcesses)
	t.Run("terminal", s.testTerminal)
	t.Run("ports", s.testPorts)
	t.Run("samples are no activity", s.testSamples)
	t.Run("a move and an end", s.testMoveAndEnd)
}

func (s *served) serve(t *testing.T) {
	listener, err := s.broker.ListenSandbox("q", "a", func() bool { return true })
	must.Succeed(t, err)
	ctx, cancel := context.WithCancelCause(context.Background())
	done := make(chan struct{})
	s.stop = func(cause error) {
		cancel(cause)
		<-done
	}
	go func() {
		defer close(done)
		access.Serve(ctx, listener, access.Target{
			Sandbox: s.sandbox, Dir: "/workspace", MaxFileBytes: maxFileBytes,
			Env:     func() []string { return []string{"A=base", "B=base"} },
			Touch:   func() { s.touches.Add(1) },
			Samples: func() []sandboxio.Sample { return []sandboxio.Sample{{CPUMS: 7}} },
			Record: func(p runtimes.Launched, origin access.Origin, outcome runtimes.Outcome) {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.records[p.ID] = append(s.records[p.ID], record{origin.Labels, outcome})
			},
		})
	}()
}

func (s *served) recorded(t *testing.T, id uint32) (found record) {
	t.Helper()
	testenv.Eventually(t, "the process is recorded", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(s.records[id]) > 0 {
			found = s.records[id][0]
		}
		return len(s.records[id]) > 0
	})
	return found
}

func shell(line string) jobs.Process { return jobs.Process{Command: jobs.Command{Shell: line}} }

func (s *served) start(t *testing.T, process jobs.Process) (*sandboxio.Output, sandboxio.Selector) {
	t.Helper()
	output, err := s.StartAttached(t.Context(), process)
	must.Succeed(t, err)
	return output, sandboxio.ByID(output.Process.ID)
}

func finish(t *testing.T, output *sandboxio.Output) (stdout, stderr string, exit jobs.ProcessExit) {
	t.Helper()
	defer output.Close()
	var out, errs strings.Builder
	exit, err := output.Copy(&out, &errs)
	must.Succeed(t, err)
	return out.String(), errs.String(), exit
}

func (s *served) run(t *testing.T, line string) {
	t.Helper()
	output, _ := s.start(t, shell(line))
	if _, stderr, exit := finish(t, output); exit.ExitCode != 0 {
		t.Fatalf("%s: %+v, %s", line, exit, stderr)
	}
}

func await(t *testing.T, output *sandboxio.Output, want string) {
	t.Helper()
	for seen := ""; !strings.Contains(seen, want); {
		piece, err := output.Next()
		if seen += string(piece.Data); err != nil {
			t.Fatalf("got %q without %q, then %v", seen, want, err)
		}
	}
}

func (s *served) read(t *testing.T, path string) []byte {
	t.Helper()
	reader, err := s.files.Read(t.Context(), path)
	must.Succeed(t, err)
	defer reader.Close()
	content, err := io.ReadAll(reader)
	must.Succeed(t, err)
	return content
}

func second[T any](_ T, err error) error { return err }

func noise(size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	return content
}

func (s *served) testFiles(t *testing.T) {
	ctx, content := t.Context(), noise(5<<20)
	const name = "f/a b&c?.bin"
	info, err := s.files.Write(ctx, name, 0o750, bytes.NewReader(content))
	if err != nil || info.Path != "/workspace/"+name || info.Size != 5<<20 || info.Mode != 0o750 || info.Type != jobs.TypeFile || info.Owner == "" {
		t.Fatalf("write: %+v, %v", info, err)
	}
	broken := errors.New("the source broke")
	if _, err := s.files.Write(ctx, name, 0, io.MultiReader(bytes.NewReader(content[:2<<20]), iotest.ErrReader(broken))); !errors.Is(err, broken) {
		t.Errorf("a cut write: %v", err)
	}
	if !bytes.Equal(s.read(t, name), content) {
		t.Error("the file is not what was written whole")
	}
	must.Succeed(t, second(s.files.Write(ctx, "empty", 0, strings.NewReader(""))))
	if got := s.read(t, "empty"); len(got) != 0 {
		t.Errorf("an empty file has %q", got)
	}
	must.Succeed(t, s.files.SetAttributes(ctx, name, "user.app.", map[string]string{"k": "v"}))
	if got, err := s.files.Attributes(ctx, name, "user.app."); err != nil || !maps.Equal(got, map[string]string{"k": "v"}) {
		t.Errorf("attributes: %v, %v", got, err)
	}
	if info, err := s.files.Move(ctx, name, "moved"); err != nil || info.Name != "moved" {
		t.Errorf("move: %+v, %v", info, err)
	}
	must.Succeed(t, s.files.Remove(ctx, "moved"))
	if _, err := s.files.Stat(ctx, "moved"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("after removal: %v", err)
	}
}

func (s *served) testTrees(t *testing.T) {
	ctx := t.Context()
	must.Succeed(t, second(s.files.MakeFolder(ctx, "t/d/e")))
	s.run(t, "cd t; echo hi > d/x; touch d/e/deep; ln -s d link")
	archive, err := s.files.Pack(ctx, "t")
	must.Succeed(t, err)
	defer archive.Close()
	must.Succeed(t, s.files.Unpack(ctx, "copy", archive))
	entries, err := s.files.List(ctx, "copy", 2)
	must.Succeed(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, strings.TrimPrefix(entry.Path, "/workspace/copy/")+":"+entry.Type+entry.Target)
	}
	if want := []string{"d:folder", "d/e:folder", "d/x:file", "link:linkd"}; !slices.Equal(got, want) {
		t.Errorf("listed %q, want %q", got, want)
	}
	if info, err := s.files.Resolve(ctx, "copy/link"); err != nil || info.Path != "/workspace/copy/d" || info.Type != jobs.TypeFolder {
		t.Errorf("resolved %+v, %v", info, err)
	}
	if status, body := s.ask(t, "GET", "/files?path=copy/link", ""); status != http.StatusOK || !strings.HasPrefix(body, `{"entries":[{"name":"e"`) {
		t.Errorf("reading a folder: %d %s", status, body)
	}

	var cut bytes.Buffer
	must.Succeed(t, tar.NewWriter(&cut).WriteHeader(&tar.Header{Name: "big", Size: 100}))
	if err := s.files.Unpack(ctx, "cut", &cut); !errors.Is(err, fs.ErrInvalid) {
		t.Errorf("an archive that is cut: %v", err)
	}
}

func (s *served) ask(t *testing.T, method, path, body string) (status int, answer string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, "http://sandbox"+path, strings.NewReader(body))
	must.Succeed(t, err)
	response, err := s.RoundTrip(request)
	must.Succeed(t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	must.Succeed(t, err)
	return response.StatusCode, string(data)
}

func (s *served) testRefusals(t *testing.T) {
	ctx := t.Context()
	s.run(t, "ln -s loop loop; truncate -s 9M large; mkdir -m 500 locked")
	sleeper := shell("sleep 1000")
	sleeper.Tag = "only/one"
	must.Succeed(t, second(s.Start(ctx, sleeper)))
	with := func(change func(*jobs.Process)) error {
		process := shell("true")
		change(&process)
		return second(s.Start(ctx, process))
	}
	for name, test := range map[string]struct{ got, want error }{
		"no file":         {second(s.files.Read(ctx, "none")), fs.ErrNotExist},
		"no path":         {second(s.files.Stat(ctx, "")), fs.ErrInvalid},
		"a NUL":           {second(s.files.Stat(ctx, "a\x00")), fs.ErrInvalid},
		"a folder":        {second(s.files.Read(ctx, ".")), fs.ErrInvalid},
		"a loop":          {second(s.files.Resolve(ctx, "loop")), fs.ErrInvalid},
		"not ours":        {second(s.files.Write(ctx, "locked/new", 0, bytes.NewReader(noise(4<<20)))), fs.ErrPermission},
		"too much in":     {second(s.files.Write(ctx, "big", 0, bytes.NewReader(make([]byte, maxFileBytes+1)))), sandboxio.ErrTooLarge},
		"too much out":    {second(s.files.Read(ctx, "large")), sandboxio.ErrTooLarge},
		"no user's files": {second(s.Files("nobody-here").Stat(ctx, ".")), sandboxio.ErrUnknownUser},
		"no user":         {with(func(p *jobs.Process) { p.User = "nobody-here" }), sandboxio.ErrUnknownUser},
		"no cwd":          {with(func(p *jobs.Process) { p.Cwd = "none" }), fs.ErrInvalid},
		"a tag in use":    {with(func(p *jobs.Process) { p.Tag = sleeper.Tag }), fs.ErrExist},
		"a context's tag": {with(func(p *jobs.Process) { p.Tag = "context/a" }), fs.ErrInvalid},
		"no process":      {s.Kill(ctx, sandboxio.ByPID(99999)), fs.ErrNotExist},
		"no signal":       {s.Signal(ctx, sandboxio.ByTag(sleeper.Tag), "SIGNONE"), fs.ErrInvalid},
		"a late offset":   {second(s.Attach(ctx, sandboxio.ByTag(sleeper.Tag), 1)), fs.ErrInvalid},
		"a closed port":   {second(s.Port(ctx, 9)), sandboxio.ErrPortClosed},
		"a watched file":  {second(s.files.Watch(ctx, "large", false)), fs.ErrInvalid},
	} {
		if !errors.Is(test.got, test.want) {
			t.Errorf("%s: got %v, want %v", name, test.got, test.want)
		}
	}
	must.Succeed(t, s.Kill(ctx, sandboxio.ByTag(sleeper.Tag)))
	for _, request := range [][3]string{
		{"POST", "/processes", `{"command":"true","comand":1}`}, {"POST", "/processes", `{"command":"true"} {}`}, {"POST", "/processes", `{}`},
		{"PUT", "/files?path=a&mode=9", ""}, {"GET", "/files?path=a&archive=zip", ""}, {"GET", "/files/list?path=.&depth=0", ""}, {"GET", "/tunnels/0", ""},
	} {
		if status, body := s.ask(t, request[0], request[1], request[2]); status != http.StatusBadRequest || !strings.Contains(body, "invalid_request") {
			t.Errorf("%s: %d %s", request, status, body)
		}
	}
}

func (s *served) testWatching(t *testing.T) {
	ctx := t.Context()
	must.Succeed(t, second(s.files.MakeFolder(ctx, "w/inner")))
	watcher, err := s.files.Watch(ctx, "w", true)
	must.Succeed(t, err)
	defer watcher.Close()
	polled, err := s.OpenWatcher(ctx, "", "w", true)
	must.Succeed(t, err)
	s.run(t, "touch w/inner/new")
	want := jobs.FileEvent{Name: "inner/new", Op: "create"}
	if got, err := watcher.Next(); err != nil || got != want || watcher.Folder.Path != "/workspace/w" {
		t.Errorf("streamed %+v, %v, in %s", got, err, watcher.Folder.Path)
	}
	testenv.Eventually(t, "a poll has the event", func() bool {
		polled, err := s.PollWatcher(ctx, polled.ID)
		must.Succeed(t, err)
		return slices.Contains(polled.Events, want)
	})
	must.Succeed(t, s.CloseWatcher(ctx, polled.ID))
	if _, err := s.PollWatcher(ctx, polled.ID); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a closed watcher: %v", err)
	}
	for i := range 17 {
		if _, err := s.OpenWatcher(ctx, "", "w", false); errors.Is(err, sandboxio.ErrTooMany) != (i == 16) {
			t.Errorf("watcher %d: %v", i, err)
		}
	}
}

func (s *served) testProcesses(t *testing.T) {
	ctx := t.Context()
	// It writes more than the guest keeps, once it has a reader.
	chatty := shell(`read -r _; echo "$A $B $PWD" >&2; seq 400000; exit 3`)
	chatty.Env, chatty.Cwd, chatty.Labels = map[string]string{"B": "own"}, "/tmp", map[string]string{"k": "v"}
	chatty.OpenStdin = true
	var want strings.Builder
	for i := range 400000 {
		fmt.Fprintln(&want, i+1)
	}
	output, selector := s.start(t, chatty)
	must.Succeed(t, s.Input(ctx, selector, strings.NewReader("\n")))
	if stdout, stderr, exit := finish(t, output); stdout != want.String() || stderr != "base own /tmp\n" || exit.ExitCode != 3 {
		t.Errorf("got %d of %d bytes, %q, %+v", len(stdout), want.Len(), stderr, exit)
	}
	got, ends := s.recorded(t, output.Process.ID), want.String()[:32<<10]+want.String()[want.Len()-32<<10:]
	if kept := got.outcome.Stdout; got.labels["k"] != "v" || got.outcome.ExitCode != 3 || string(kept.Data) != ends || int(kept.Dropped) != want.Len()-len(ends) {
		t.Errorf("recorded %v, code %d, %d bytes kept and %d dropped", got.labels, got.outcome.ExitCode, len(kept.Data), kept.Dropped)
	}
	if err := s.Input(ctx, selector, strings.NewReader("late")); !errors.Is(err, os.ErrProcessDone) {
		t.Errorf("input after the end: %v", err)
	}

	cat := shell("cat")
	cat.OpenStdin = true
	output, _ = s.start(t, cat)
	selector = sandboxio.ByPID(output.Process.PID)
	must.Succeed(t, s.Input(ctx, selector, strings.NewReader("one ")))
	await(t, output, "one ")
	must.Succeed(t, output.Close())
	readers := map[string]*sandboxio.Output{}
	for want, from := range map[string]int64{"one two": 0, "e two": 2, "two": sandboxio.FromNow} {
		var err error
		readers[want], err = s.Attach(ctx, selector, from)
		must.Succeed(t, err)
	}
	must.Succeed(t, s.Input(ctx, selector, strings.NewReader("two")), s.CloseInput(ctx, selector))
	for want, reader := range readers {
		if stdout, _, exit := finish(t, reader); stdout != want || exit.ExitCode != 0 {
			t.Errorf("got %q, want %q: %+v", stdout, want, exit)
		}
	}

	slow := shell("sleep 1000")
	slow.TimeoutS = 0.05
	output, _ = s.start(t, slow)
	if _, _, exit := finish(t, output); exit.Limit != "time" || exit.ExitCode != -1 {
		t.Errorf("past its time: %+v", exit)
	}
	output, selector = s.start(t, shell("exec sleep 1000"))
	must.Succeed(t, s.Signal(ctx, selector, "SIGTERM"))
	if _, _, exit := finish(t, output); exit.Signal != "SIGTERM" {
		t.Errorf("after a signal: %+v", exit)
	}

	must.Succeed(t, second(s.sandbox.Launch(ctx, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"sleep", "1000"}}}, "context/a")))
	for _, contexts := range []bool{false, true} {
		listed, err := s.Processes(ctx, contexts)
		if err != nil || slices.ContainsFunc(listed, func(p jobs.ProcessState) bool { return p.Context }) != contexts {
			t.Errorf("with contexts %v: %+v, %v", contexts, listed, err)
		}
	}
}

func (s *served) testTerminal(t *testing.T) {
	output, selector := s.start(t, jobs.Process{Command: jobs.Command{Argv: []string{"sh"}}, Terminal: &jobs.Terminal{Rows: 24, Columns: 80}})
	keys, keyboard := io.Pipe()
	typed := make(chan error, 1)
	go func() { typed <- s.Input(t.Context(), selector, keys) }()
	must.Succeed(t, second(io.WriteString(keyboard, "stty size\n")))
	await(t, output, "24 80")
	must.Succeed(t, s.Resize(t.Context(), selector, jobs.Terminal{Rows: 50, Columns: 132}), second(io.WriteString(keyboard, "stty size\n")))
	await(t, output, "50 132")
	must.Succeed(t, keyboard.Close(), <-typed, s.Kill(t.Context(), selector))
	if _, _, exit := finish(t, output); exit.Signal != "SIGKILL" {
		t.Errorf("killed: %+v", exit)
	}
}

// echoServer answers each connection only once that has been half-closed.
const echoServer = `
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
while True:
    conn, _ = server.accept()
    with conn, conn.makefile("rb") as reader:
        conn.sendall(b"!")
        conn.sendall(reader.read())
`

func (s *served) testPorts(t *testing.T) {
	output, _ := s.start(t, jobs.Process{Command: jobs.Command{Argv: []string{"python3", "-c", echoServer}}})
	defer output.Close()
	await(t, output, "listening")
	conn, err := s.Port(t.Context(), 8000)
	must.Succeed(t, err)
	defer conn.Close()
	sent := noise(3 << 20)
	must.Succeed(t, second(conn.Write(sent)), conn.(interface{ CloseWrite() error }).CloseWrite())
	if got, err := io.ReadAll(conn); err != nil || string(got) != "!"+string(sent) {
		t.Errorf("got %d bytes back, then %v", len(got), err)
	}
}

func (s *served) testSamples(t *testing.T) {
	s.stop(nil)
	s.serve(t)
	before := s.touches.Load()
	if samples, err := s.Samples(t.Context()); err != nil || len(samples) != 1 || samples[0].CPUMS != 7 || before == 0 || s.touches.Load() != before {
		t.Errorf("%+v, %v, with %d touches before and %d after", samples, err, before, s.touches.Load())
	}
}

func (s *served) testMoveAndEnd(t *testing.T) {
	ctx := t.Context()
	moving := shell("echo before; cat")
	moving.OpenStdin = true
	output, selector := s.start(t, moving)
	await(t, output, "before")
	s.stop(nil)
	if _, err := output.Copy(io.Discard, io.Discard); err == nil {
		t.Error("a stream that was cut ended like a whole one")
	}
	s.serve(t)
	must.Succeed(t, s.Input(ctx, selector, strings.NewReader("after")), s.CloseInput(ctx, selector))
	if got := s.recorded(t, output.Process.ID).outcome; string(got.Stdout.Data) != "before\nafter" || got.Signal != "" {
		t.Errorf("after a move, recorded %+v", got)
	}

	last, _ := s.start(t, shell("echo last; sleep 1000"))
	await(t, last, "last")
	tunnel, err := s.Port(ctx, 8000)
	must.Succeed(t, err)
	defer tunnel.Close()
	must.Succeed(t, second(tunnel.Read(make([]byte, 1))), s.sandbox.Destroy(ctx))
	if _, err := io.ReadAll(tunnel); err == nil {
		t.Error("a tunnel ended cleanly with its sandbox")
	}
	if _, err := last.Copy(io.Discard, io.Discard); err == nil && last.Exit.Signal == "" {
		t.Errorf("a process ended cleanly with its sandbox: %+v", last.Exit)
	}
	s.stop(access.ErrEnded)
	if got := s.recorded(t, last.Process.ID).outcome; got.Signal != "SIGKILL" || string(got.Stdout.Data) != "last\n" {
		t.Errorf("at the end, recorded %+v", got)
	}
	for id, records := range s.records {
		if len(records) != 1 {
			t.Errorf("process %d has %d records", id, len(records))
		}
	}
}
