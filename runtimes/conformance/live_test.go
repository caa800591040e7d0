package conformance_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
)

var liveSize = runtimes.Size{MemoryMB: 64, CPUs: 1, Pids: 64, DiskMB: 32, CarryMB: 1}

// liveBox is a live sandbox that is called directly.
type liveBox struct {
	runtimes.Live
	box box
}

func newLiveBox(t *testing.T, runtime runtimes.Runtime, storage runtimes.Storage) liveBox {
	spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Size: liveSize, Storage: storage, Live: true}
	if resizing, resizes := runtime.(runtimes.Resizing); resizes {
		spec = resizing.Generalize(spec)
	}
	sandbox, err := runtime.Start(t.Context(), spec)
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.WithoutCancel(t.Context()))) })
	must.Succeed(t, sandbox.Resize(t.Context(), liveSize), sandbox.Load(t.Context(), runtimes.Load{}))
	return liveBox{sandbox.(runtimes.Live), box{sandbox}}
}

func TestLive(t *testing.T) {
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newLiveBox(t, newCells(t, name), runtimes.Storage{WritableRoot: true, RootTmp: true, OnDisk: true})
			t.Run("launch", b.launching)
			t.Run("output", b.wholeOutput)
			t.Run("limits of a command", b.timeLimits)
			t.Run("leftovers", b.leftovers)
			t.Run("freeze", b.freezing)
			t.Run("freeze against SIGCONT", b.freezingAgainstSignals)
			t.Run("suspend", b.suspending)
			t.Run("users", b.users)
			t.Run("trees", b.trees)
			t.Run("watch", b.watching)
			t.Run("attributes", func(t *testing.T) { b.attributes(t, name) })
			t.Run("export", b.exporting)
			t.Run("proxy", b.proxying)
			t.Run("memory", b.memoryLimits)
			t.Run("shared memory", b.sharedMemory)
			t.Run("processes", b.processLimits)
			t.Run("disk", b.fullDisk)
		})
	}
	t.Run("container", func(t *testing.T) {
		t.Parallel()
		b := newLiveBox(t, newContainers(t, runtimes.Docker), runtimes.Storage{})
		t.Run("launch", b.launching)
		t.Run("freeze", b.freezing)
		t.Run("watch", b.watching)
		t.Run("export", b.exporting)
		t.Run("disk", b.fullDisk)
		if _, err := b.FilesAs("root").Stat(t.Context(), "/"); !isUserError(err) {
			t.Errorf("as root without a writable root: %v", err)
		}
	})
	t.Run(emulated, func(t *testing.T) {
		t.Parallel()
		b := newLiveBox(t, newMachines(t, microvm.Emulation), runtimes.Storage{})
		t.Run("launch", b.launching)
		t.Run("freeze", b.freezing)
		t.Run("watch", b.watching)
	})
}

func isUserError(err error) bool {
	_, is := errors.AsType[*runtimes.UserError](err)
	return is
}

// expect runs a script as a job in the sandbox would, and checks its output.
func (b liveBox) expect(t *testing.T, user, script, want string) {
	t.Helper()
	p, err := b.Start(t.Context(), runtimes.Command{Exec: shell(script), User: user})
	must.Succeed(t, err)
	if got, err := p.Wait(t.Context()); err != nil || string(got.Stdout.Data) != want {
		t.Fatalf("%s\ngave %q, stderr %q, limit %q, %v\nwant %q", script, got.Stdout.Data, got.Stderr.Data, got.Limit, err, want)
	}
}

// background is a launched command whose output can be awaited.
type background struct {
	runtimes.Process
	about runtimes.Launched
	live  runtimes.Live
	read  int64
}

func (b liveBox) launch(t *testing.T, command runtimes.Command, tag string) *background {
	t.Helper()
	about, err := b.Launch(t.Context(), command, tag)
	must.Succeed(t, err)
	p := &background{Process: b.Process(about.ID), about: about, live: b}
	t.Cleanup(func() { must.Succeed(t, p.Kill(context.WithoutCancel(t.Context()))) })
	return p
}

func (b liveBox) launchShell(t *testing.T, script string) *background {
	t.Helper()
	return b.launch(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"bash", "-c", script}}, OpenStdin: true}, "")
}

// say sends input, and gives the output up to a text.
func (p *background) say(t *testing.T, input, until string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patient)
	defer cancel()
	if input != "" {
		must.Succeed(t, p.Input(ctx, strings.NewReader(input)))
	}
	var output []byte
	outcome, err := p.live.Attach(ctx, p.ID(), p.read, func(chunk runtimes.Chunk) error {
		if output = append(output, chunk.Data...); bytes.Contains(output, []byte(until)) {
			return io.EOF
		}
		return nil
	})
	if !errors.Is(err, io.EOF) {
		t.Fatalf("no %q in %q (%+v, %v)", until, output, outcome, err)
	}
	before, _, _ := strings.Cut(string(output), until)
	p.read += int64(len(before) + len(until))
	return before
}

func (p *background) wait(t *testing.T) runtimes.Outcome {
	t.Helper()
	return (&started{Process: p.Process}).wait(t)
}

func (b liveBox) about(t *testing.T, id uint32) runtimes.Launched {
	t.Helper()
	listed, err := b.Launched(t.Context())
	must.Succeed(t, err)
	at := slices.IndexFunc(listed, func(l runtimes.Launched) bool { return l.ID == id })
	if at < 0 {
		t.Fatalf("no command %d in %+v", id, listed)
	}
	return listed[at]
}

func (b liveBox) launching(t *testing.T) {
	ctx := t.Context()
	command := runtimes.Command{Exec: inFolder("~", shell(`echo $$ $PWD; read line; echo $line >&2; read line; exit 3`)), OpenStdin: true}
	p := b.launch(t, command, "tag")
	if got := p.say(t, "", "\n"); got != fmt.Sprint(p.about.PID, " /tmp/home") {
		t.Errorf("%q from %+v", got, p.about)
	}
	_, err := b.Launch(ctx, command, "tag")
	wantRefusal(t, err, fs.ErrExist, "tag")
	p.say(t, "aside\n", "aside\n")
	if got := b.about(t, p.ID()); got.Ended || got.Written != p.read || got.Tag != "tag" || got.User != "sandpit" || !slices.Equal(got.Argv, command.Argv) {
		t.Errorf("%+v", got)
	}
	must.Succeed(t, p.CloseInput(ctx))
	if got := p.wait(t); got.ExitCode != 3 || !b.about(t, p.ID()).Ended {
		t.Errorf("%+v", got)
	}
	var chunks []string
	got, err := b.Attach(ctx, p.ID(), p.read-3, func(chunk runtimes.Chunk) error {
		chunks = append(chunks, fmt.Sprintf("%d %t %s", chunk.Offset-p.read, chunk.Stderr, chunk.Data))
		return nil
	})
	if err != nil || got.ExitCode != 3 || !slices.Equal(chunks, []string{"-3 true de\n"}) {
		t.Errorf("after its end: %q, %+v, %v", chunks, got, err)
	}

	p = b.launch(t, command, "tag")
	must.Succeed(t, p.Kill(ctx))
	if !b.about(t, p.ID()).Ended || p.wait(t).Signal != "SIGKILL" {
		t.Error("it outlived its kill")
	}
	b.expect(t, "", fmt.Sprintf("kill -0 %d || echo gone", p.about.PID), "gone\n")
	_, err = b.Process(1e6).Wait(ctx)
	wantRefusal(t, err, fs.ErrNotExist, "no process")
	if got := b.launch(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"absent"}}}, "").wait(t); got.ExitCode != 127 {
		t.Errorf("%+v", got)
	}
}

func (b liveBox) wholeOutput(t *testing.T) {
	const written = 5 << 20
	p := b.launchShell(t, "echo; read line; head -c 5M /dev/zero")
	var next int64
	_, err := b.Attach(t.Context(), p.ID(), 0, func(chunk runtimes.Chunk) error {
		if chunk.Offset != next {
			return fmt.Errorf("a gap from %d to %d", next, chunk.Offset)
		}
		if next += int64(len(chunk.Data)); chunk.Offset > 0 {
			return nil
		}
		// The reader falls behind, and holds up no other call.
		must.Succeed(t, p.CloseInput(t.Context()))
		testenv.Eventually(t, "the journal is full", func() bool { return b.about(t, p.ID()).Written > 1<<20 })
		return nil
	})
	if err != nil || next != written+1 {
		t.Errorf("read %d bytes, %v", next, err)
	}
}

func (b liveBox) timeLimits(t *testing.T) {
	sleeps, spins := shell("sleep 600"), shell("while :; do :; done")
	sleeps.Timeout, spins.CPULimit = 100*time.Millisecond, 100*time.Millisecond
	if got := b.launch(t, runtimes.Command{Exec: sleeps}, "").wait(t); got.Limit != runtimes.LimitTime {
		t.Errorf("%+v", got)
	}
	if got := b.box.start(t, runtimes.Command{Exec: spins}).wait(t); got.Limit != runtimes.LimitCPU || got.CPU < spins.CPULimit {
		t.Errorf("%+v", got)
	}
}

func (b liveBox) leftovers(t *testing.T) {
	const script = "mkfifo gate%[1]d; (read line <gate%[1]d; head -c 3M /dev/zero && echo >wrote%[1]d) &"
	b.expect(t, "", fmt.Sprintf(script, 1), "")
	b.launchShell(t, fmt.Sprintf(script, 2)).wait(t)
	b.expect(t, "", "echo >gate1; echo >gate2; until [ -e wrote1 -a -e wrote2 ]; do sleep 0.1; done; rm gate? wrote?; echo done", "done\n")
}

func (b liveBox) freezing(t *testing.T) {
	ctx := t.Context()
	p := b.launch(t, runtimes.Command{
		Exec: runtimes.Exec{Argv: []string{"bash", "--norc", "-i"}, Env: []string{"PS1=prompt>"}}, Terminal: &runtimes.TerminalSize{Rows: 24, Columns: 200},
	}, "")
	p.say(t, "", "prompt>")
	p.say(t, "sh -c 'kill -STOP $$'\n", "prompt>")
	p.say(t, `sh -c 'echo run""ning; read line; echo got $line >got; cat got'`+"\n", "running")

	must.Succeed(t, b.Freeze(ctx), b.Freeze(ctx), p.Input(ctx, strings.NewReader("this\n")))
	brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	if _, err := b.Start(brief, runtimes.Command{Exec: shell("true")}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a start while frozen: %v", err)
	}
	if _, err := b.Stat(ctx, "got"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a program ran while frozen: %v", err)
	}
	must.Succeed(t, b.Thaw(ctx), b.Thaw(ctx))
	if got := p.say(t, "", "prompt>"); !strings.Contains(got, "got this") || strings.Contains(got, "Stopped") {
		t.Errorf("after the thaw: %q", got)
	}
	if got := p.say(t, "rm got; jobs\n", "prompt>"); strings.Count(got, "Stopped") != 1 {
		t.Errorf("the job that was stopped before: %q", got)
	}

	// A shell that starts one job after another is caught at any point of that.
	p.say(t, `echo loop""ing; until [ -e enough ]; do /bin/true || echo fail""ed; done; rm enough`+"\n", "looping")
	for range 25 {
		must.Succeed(t, b.Freeze(ctx), b.Thaw(ctx))
		time.Sleep(rand.N(20 * time.Millisecond))
	}
	must.Succeed(t, b.WriteFile(ctx, "enough", 0, strings.NewReader("")))
	if got := p.say(t, "", "prompt>"); strings.Contains(got, "Stopped") || strings.Contains(got, "failed") {
		t.Errorf("after many thaws: %q", got)
	}
	must.Succeed(t, b.Freeze(ctx), p.Kill(ctx), b.Thaw(ctx))
}

func (b liveBox) freezingAgainstSignals(t *testing.T) {
	ctx := t.Context()
	p := b.launchShell(t, `(echo ready; while kill -CONT $$; do sleep 0.001; done) & read line; echo >woke; echo woke; wait`)
	p.say(t, "", "ready")
	must.Succeed(t, b.Freeze(ctx), p.Input(ctx, strings.NewReader("\n")))
	wantRefusal(t, p.Signal(ctx, "SIGCONT"), nil, "frozen")
	time.Sleep(100 * time.Millisecond)
	if _, err := b.Stat(ctx, "woke"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a program ran while frozen: %v", err)
	}
	must.Succeed(t, b.Thaw(ctx))
	p.say(t, "", "woke")
	must.Succeed(t, b.Remove(ctx, "woke"))
}

func (b liveBox) suspending(t *testing.T) {
	suspender := b.Live.(interface {
		Suspend(context.Context) (func() error, error)
	})
	content, written := noise(), make(chan error, 1)
	go func() { written <- b.WriteFile(t.Context(), "noise", 0, bytes.NewReader(content)) }()
	for range 20 {
		resume, err := suspender.Suspend(t.Context())
		must.Succeed(t, err)
		must.Succeed(t, resume(), resume())
	}
	must.Succeed(t, <-written)
	if !bytes.Equal(b.box.read(t, "noise"), content) {
		t.Error("the file came back changed")
	}
	must.Succeed(t, b.Remove(t.Context(), "noise"))
}

func (b liveBox) users(t *testing.T) {
	ctx := t.Context()
	_, err := b.Launch(ctx, runtimes.Command{Exec: shell("true"), User: "ada"}, "")
	if unread := b.FilesAs("ada").ReadFile(ctx, "x", io.Discard, 1); !isUserError(err) || !isUserError(unread) {
		t.Errorf("an unknown user: %v, %v", err, unread)
	}
	b.expect(t, "root", "useradd --create-home ada; echo $USER $HOME", "root /root\n")
	ada := b.FilesAs("ada")
	must.Succeed(t, ada.WriteFile(ctx, "~/own", 0o600, strings.NewReader("hers\n")))
	b.expect(t, "ada", "id -un >/dev/stdout; echo $USER $LOGNAME $HOME; cat ~/own", "ada\nada ada /home/ada\nhers\n")
	if got, err := ada.Stat(ctx, "~/own"); err != nil || got.Owner != "ada" || got.Group != "ada" || got.Path != "/home/ada/own" {
		t.Errorf("%+v, %v", got, err)
	}
	wantRefusal(t, b.ReadFile(ctx, "/home/ada/own", io.Discard, 100), fs.ErrPermission, "")
	wantRefusal(t, ada.WriteFile(ctx, "/etc/new", 0, strings.NewReader("")), fs.ErrPermission, "/etc/new")
	root := b.FilesAs("root")
	must.Succeed(t, root.ReadFile(ctx, "/home/ada/own", io.Discard, 100))
	wantRefusal(t, root.ReadFile(ctx, "/proc/self/environ", io.Discard, 1<<20), fs.ErrPermission, "")
	wantRefusal(t, root.Pack(ctx, "/proc/self", io.Discard), fs.ErrPermission, "")
	var first, second bytes.Buffer
	const bootID = "/proc/sys/kernel/random/boot_id"
	must.Succeed(t, b.ReadFile(ctx, bootID, &first, 100), b.ReadFile(ctx, bootID, &second, 100))
	if first.Len() != 37 || first.String() != second.String() {
		t.Errorf("the boot's id is %q, and then %q", &first, &second)
	}
}

func namesIn(t *testing.T, archive io.Reader) string {
	t.Helper()
	var names []string
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(names, " ")
		}
		must.Succeed(t, err)
		names = append(names, header.Name)
	}
}

func (b liveBox) trees(t *testing.T) {
	ctx, files := t.Context(), b.FilesAs("")
	must.Succeed(t, b.WriteFile(ctx, "from/in/large", 0, bytes.NewReader(noise())))
	b.expect(t, "", "cd from; ln -s /etc link; ln in/large same; mkfifo pipe", "")
	// Neither end may keep the other from the files while it waits.
	archive, packed := io.Pipe()
	go func() { _ = packed.CloseWithError(files.Pack(ctx, "from", packed)) }()
	must.Succeed(t, files.Unpack(ctx, "/tmp/new/to", archive))
	b.expect(t, "", "cd /tmp/new/to; cmp same /workspace/from/same; stat -c '%n %h %U' same; readlink link; ls", "same 2 sandpit\n/etc\nin\nlink\nsame\n")
	var single bytes.Buffer
	if must.Succeed(t, files.Pack(ctx, "from/in/large", &single)); namesIn(t, &single) != "large" {
		t.Error("a file was not packed under its name")
	}
	wantRefusal(t, files.Pack(ctx, "absent", io.Discard), fs.ErrNotExist, "absent")
	wantRefusal(t, files.Pack(ctx, "from/pipe", io.Discard), nil, "neither")
	for _, hostile := range [][]byte{tarOf(t, "../out=x"), tarOf(t, "up->..", "up/out=x"), noise()} {
		wantRefusal(t, files.Unpack(ctx, "/tmp/new/to", bytes.NewReader(hostile)), nil, "")
	}
	b.expect(t, "", "ls /tmp/new; rm -r /tmp/new from", "to\n")
}

func (b liveBox) watching(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), patient)
	defer cancel()
	must.Succeed(t, b.MakeFolder(ctx, "watched/old"))
	events, ended := make(chan string, 1000), make(chan error, 1)
	go func() {
		defer close(events)
		ended <- b.FilesAs("").Watch(ctx, "watched", true, func() { events <- "ready" }, func(event runtimes.FileEvent) error {
			events <- event.Op + " " + event.Name
			return nil
		})
	}()
	until := func(last string) (seen []string) {
		t.Helper()
		for event := range events {
			if seen = append(seen, event); event == last {
				return seen
			}
		}
		t.Fatalf("no %q after %q: %v", last, seen, <-ended)
		return nil
	}
	until("ready")
	must.Succeed(t, b.WriteFile(ctx, "watched/old/file", 0, strings.NewReader("1")), b.WriteFile(ctx, "watched/old/file", 0, strings.NewReader("2")),
		b.Move(ctx, "watched/old", "watched/moved"), b.Remove(ctx, "watched/moved/file"))
	want := "create old/file, chmod old/file, write old/file, write old/file, rename old, create moved, remove moved/file"
	if got := strings.Join(until("remove moved/file"), ", "); got != want {
		t.Errorf("saw %s\nnot %s", got, want)
	}
	b.expect(t, "", "mkdir -p watched/a/b/c; echo >watched/a/b/c/deep", "")
	// What is made just as its folder is first looked at may be told twice.
	want = "create a, create a/b, create a/b/c, create a/b/c/deep, write a/b/c/deep"
	if got := strings.Join(slices.Compact(slices.Sorted(slices.Values(until("write a/b/c/deep")))), ", "); got != want {
		t.Errorf("saw %s\nnot %s", got, want)
	}
	wantRefusal(t, b.FilesAs("").Watch(ctx, "watched/a/b/c/deep", false, nil, nil), syscall.ENOTDIR, "")
	must.Succeed(t, b.Remove(ctx, "watched"))
	wantRefusal(t, <-ended, fs.ErrNotExist, "removed")
}

func (b liveBox) attributes(t *testing.T, runtime string) {
	ctx, files := t.Context(), b.FilesAs("")
	must.Succeed(t, b.WriteFile(ctx, "marked", 0, strings.NewReader("")), files.SetAttributes(ctx, "marked", "user.our.", nil))
	want, err := "map[]", files.SetAttributes(ctx, "marked", "user.other.", map[string]string{"a": "stays"})
	// That depends on the release of runsc.
	if runtime != runtimes.GVisor || !errors.Is(err, errors.ErrUnsupported) {
		must.Succeed(t, err, files.SetAttributes(ctx, "marked", "user.our.", map[string]string{"a": "1", "b": "2"}),
			files.SetAttributes(ctx, "marked", "our.", map[string]string{"b": "3"}))
		want = "map[other.a:stays our.b:3]"
	}
	if got, err := files.Attributes(ctx, "marked", ""); err != nil || fmt.Sprint(got) != want {
		t.Errorf("%v, %v", got, err)
	}
	must.Succeed(t, b.Remove(ctx, "marked"))
	_, err = files.Attributes(ctx, "marked", "")
	wantRefusal(t, err, fs.ErrNotExist, "marked")
}

func (b liveBox) exporting(t *testing.T) {
	ctx := t.Context()
	busy := b.launchShell(t, "mkdir out; head -c 2M /dev/zero >out/large; : >out/closed; chmod 0 out/closed; echo ready; while :; do echo >out/brief; rm out/brief; done")
	busy.say(t, "", "ready")
	if err := b.Export(ctx, io.Discard, 1000); !errors.Is(err, runtimes.ErrTooLarge) {
		t.Errorf("above its limit: %v", err)
	}
	collect := runtimes.Collect{Globs: []string{"out/*"}, MaxFiles: 10, MaxBytes: 8 << 20}
	if _, err := b.Collect(ctx, collect, func(string, int64, io.Reader) error { return io.ErrShortWrite }); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("given up: %v", err)
	}
	var archive bytes.Buffer
	sizes := map[string]int64{}
	_, err := b.Collect(ctx, collect, func(path string, size int64, _ io.Reader) error { sizes[path] = size; return nil })
	must.Succeed(t, err, b.Export(ctx, &archive, 8<<20), busy.Kill(ctx), b.Remove(ctx, "out"))
	if names := namesIn(t, &archive); !strings.Contains(names, "out/closed out/large") || sizes["out/large"] != 2<<20 {
		t.Errorf("exported %s, collected %v", names, sizes)
	}
}

func (b liveBox) proxying(t *testing.T) {
	p := b.launchShell(t, "while read line; do cat </dev/tcp/127.0.0.1/13128 || echo closed; done")
	for _, word := range []string{"first", "second"} {
		must.Succeed(t, b.SetProxy(t.Context(), func(conn net.Conn) { _, _ = io.WriteString(conn, word) }))
		p.say(t, "\n", word)
	}
	must.Succeed(t, b.SetProxy(t.Context(), nil))
	p.say(t, "\n", "closed")
}

// holder takes 40 MB for each line that it reads, slowly enough for the guest to see it.
const holder = `exec perl -e '$| = 1; $one = "x" x 1e6; while (<STDIN>) { for (1..40) { push @held, "$one$_"; select undef, undef, undef, 0.002 } print "held\n" }'`

func (b liveBox) memoryLimits(t *testing.T) {
	ctx, larger := t.Context(), liveSize
	larger.MemoryMB = 256
	bystander, hog := b.launchShell(t, "cat"), b.launchShell(t, holder)
	must.Succeed(t, b.SetLimits(ctx, larger))
	hog.say(t, "\n", "held")
	hog.say(t, "\n", "held")
	if usage, err := b.Usage(ctx); err != nil || usage.MemoryBytes < 70<<20 || usage.CPU <= 0 {
		t.Errorf("%+v, %v", usage, err)
	}
	must.Succeed(t, b.SetLimits(ctx, liveSize))
	b.expect(t, "", fmt.Sprintf("kill -0 %d && echo spared", hog.about.PID), "spared\n")
	must.Succeed(t, hog.Input(ctx, strings.NewReader("\n")))
	if got := hog.wait(t); got.Limit != runtimes.LimitMemory {
		t.Errorf("%+v", got)
	}
	bystander.say(t, "still here", "still here")
}

// sharedMemory is filled slowly enough for the guest to see it, by a program that never sleeps.
func (b liveBox) sharedMemory(t *testing.T) {
	bystander := b.launchShell(t, `exec perl -e '$| = 1; $held = "x" x 2e6; print "ready"; print while <STDIN>'`)
	bystander.say(t, "", "ready")
	writer := b.launchShell(t, `exec perl -e 'open F, ">/dev/shm/x"; while (1) { syswrite F, "x" x 1e5; for (1..3e4) {} }'`)
	if got := writer.wait(t); got.Limit != runtimes.LimitMemory {
		t.Errorf("%+v", got)
	}
	bystander.say(t, "still here\n", "still here")
	must.Succeed(t, b.Remove(t.Context(), "/dev/shm/x"))
}

// processLimits has a program that is running already get more room.
func (b liveBox) processLimits(t *testing.T) {
	smaller := liveSize
	smaller.Pids = 4
	must.Succeed(t, b.SetLimits(t.Context(), smaller))
	p := b.launchShell(t, `exec perl -e '$| = 1; print "ready"; <STDIN>; for (1..8) { $pid = fork // die; $pid or sleep 600 } print "forked"; <STDIN>'`)
	p.say(t, "", "ready")
	must.Succeed(t, b.SetLimits(t.Context(), liveSize))
	p.say(t, "\n", "forked")
}

func (b liveBox) fullDisk(t *testing.T) {
	bystander := b.launchShell(t, "cat")
	wantRefusal(t, b.WriteFile(t.Context(), "endless", 0, rand.NewChaCha8([32]byte{})), syscall.ENOSPC, "no space")
	b.expect(t, "", "cat /dev/zero 2>&1 >endless | grep -o 'No space'", "No space\n")
	if usage, err := b.Usage(t.Context()); err != nil || usage.DiskBytes < 16<<20 {
		t.Errorf("%+v, %v", usage, err)
	}
	b.expect(t, "", "rm endless && echo removed", "removed\n")
	bystander.say(t, "still here", "still here")
}
