package conformance_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

var savedSize = runtimes.Size{MemoryMB: 128, CPUs: 1, Pids: 64, DiskMB: 64, CarryMB: 1}

// savable is a live sandbox, called as its holder calls it.
type savable struct {
	runtimes.Live
	// read is how much of each launched command's output has been seen.
	read map[uint32]int64
}

func startSavable(t *testing.T, runtime runtimes.Runtime, spec runtimes.Spec) savable {
	t.Helper()
	sandbox, err := runtime.Start(t.Context(), runtime.(runtimes.Resizing).Generalize(spec))
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.WithoutCancel(t.Context()))) })
	live := sandbox.(runtimes.Live)
	if spec.Memory == nil {
		must.Succeed(t, live.Resize(t.Context(), spec.Size), live.Load(t.Context(), runtimes.Load{}))
	} else {
		must.Succeed(t, live.SetLimits(t.Context(), spec.Size), live.Thaw(t.Context()))
	}
	return savable{live, map[uint32]int64{}}
}

func (s savable) want(t *testing.T, script, want string) {
	t.Helper()
	process, err := s.Start(t.Context(), runtimes.Command{Exec: shell(script)})
	must.Succeed(t, err)
	if got, err := process.Wait(t.Context()); err != nil || string(got.Stdout.Data) != want {
		t.Fatalf("%s\ngave %q, stderr %q, %v\nwant %q", script, got.Stdout.Data, got.Stderr.Data, err, want)
	}
}

func (s savable) launch(t *testing.T, command runtimes.Command) uint32 {
	t.Helper()
	launched, err := s.Launch(t.Context(), command, "")
	must.Succeed(t, err)
	return launched.ID
}

// ask types a line, and gives the next that the command prints between < and >.
func (s savable) ask(t *testing.T, id uint32, line string) (answer string) {
	t.Helper()
	must.Succeed(t, s.Process(id).Input(t.Context(), strings.NewReader(line+"\n")))
	ctx, cancel := context.WithTimeout(t.Context(), patient)
	defer cancel()
	var output string
	answered := errors.New("answered")
	_, err := s.Attach(ctx, id, s.read[id], func(chunk runtimes.Chunk) error {
		output, s.read[id] = output+string(chunk.Data), chunk.Offset+int64(len(chunk.Data))
		_, rest, _ := strings.Cut(output, "<")
		var found bool
		if answer, _, found = strings.Cut(rest, ">"); found {
			return answered
		}
		return nil
	})
	if !errors.Is(err, answered) {
		t.Fatalf("%s gave %q, %v", line, output, err)
	}
	return answer
}

func (s savable) wantAnswer(t *testing.T, id uint32, line, want string) {
	t.Helper()
	if got := s.ask(t, id, line); got != want {
		t.Errorf("%s is %q, not %q", line, got, want)
	}
}

func (s savable) checkpoint(t *testing.T) []byte {
	t.Helper()
	var content bytes.Buffer
	must.Succeed(t, s.Freeze(t.Context()), s.Live.(runtimes.Checkpointing).Checkpoint(t.Context(), &content), s.Thaw(t.Context()))
	return content.Bytes()
}

// copyOf starts a copy that has seen as much output as its source.
func (s savable) copyOf(t *testing.T, runtime runtimes.Runtime, spec runtimes.Spec, memory runtimes.Layer) savable {
	t.Helper()
	spec.Memory = &memory
	copied := startSavable(t, runtime, spec)
	maps.Copy(copied.read, s.read)
	return copied
}

func (s savable) wantChanges(t *testing.T, tree runtimes.Tree, want string) []byte {
	t.Helper()
	must.Succeed(t, s.Freeze(t.Context()))
	defer func() { must.Succeed(t, s.Thaw(t.Context())) }()
	return box{s.Live}.changes(t, tree, want)
}

func remembering(t *testing.T) runtimes.Command {
	return runtimes.Command{Exec: runtimes.Exec{Argv: []string{"python3", "-B", "-c", testdata(t, "remember.py")}}, OpenStdin: true}
}

func TestCheckpoints(t *testing.T) {
	t.Parallel()
	engine := testenv.Engine(t)
	// Another deployment has spawners and layers of its own, as another host would.
	here, there := engine.Runtime(runtimes.GVisor), testenv.Engine(t).Runtime(runtimes.GVisor)
	spec := runtimes.Spec{Image: testenv.Image(t, "python"), Size: savedSize, Live: true, Storage: runtimes.Storage{
		WritableRoot: true, RootTmp: true, OnDisk: true,
		Root: layersOf(tarOf(t, "opt/", "opt/gone=x")), Workspace: layersOf(tarOf(t, "gone=x", "old/", "old/file=moved", "stays=x")),
	}}
	source := startSavable(t, here, spec)
	source.want(t, `rm gone; mv old new; echo one >linked; ln linked twin; echo home >~/file; echo shared >/dev/shm/file`, "")
	asRoot, err := source.Start(t.Context(), runtimes.Command{Exec: shell(`rm /opt/gone; echo root >roots; chmod 4750 roots`), User: "root"})
	must.Succeed(t, err)
	_, err = asRoot.Wait(t.Context())
	must.Succeed(t, err)
	python := source.launch(t, remembering(t))
	source.wantAnswer(t, python, "remembered.append(1)", "None")
	terminal := source.launch(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"sh"}}, Terminal: &runtimes.TerminalSize{Rows: 30, Columns: 90}})
	source.wantAnswer(t, terminal, `kept=variable; say() { printf '\74%s\76\n' "$*"; }; say ready`, "ready")
	// It has no timeout, as it must outlast all the copying.
	open := box{source.Live}.start(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"cat"}, OutputBytes: 1 << 10}, OpenStdin: true})
	const workspaceChanges = "-gone linked log new/ new/file -old roots twin"
	const rootChanges = "opt/ -opt/gone tmp/ tmp/home/ tmp/home/file tmp/mapped"
	source.wantChanges(t, runtimes.TreeWorkspace, workspaceChanges)
	source.wantChanges(t, runtimes.TreeRoot, rootChanges)

	content := source.checkpoint(t)
	memory, opened := countedLayer(content)
	first, second := source.copyOf(t, there, spec, memory), source.copyOf(t, there, spec, memory)
	if opened.Load() != 1 {
		t.Errorf("the checkpoint was fetched %d times", opened.Load())
	}

	t.Run("each goes on by itself", func(t *testing.T) {
		open.send(t, "still open\n")
		open.await(t, "still open\n")
		random := map[string]bool{}
		for name, s := range map[string]savable{"source": source, "first": first, "second": second} {
			random[s.ask(t, python, "os.getrandom(16).hex()")] = true
			random[s.ask(t, python, "open('/dev/urandom', 'rb').read(16).hex()")] = true
			s.wantAnswer(t, python, "remembered.append(2) or remembered", "[1, 2]")
			s.wantAnswer(t, python, "far.recv(99), far.send(b'back'), near.recv(99)", "(b'in flight', 4, b'back')")
			s.wantAnswer(t, python, "log.write('"+name+"') and log.flush() or mapped.__setitem__(slice(2, 4), b'cd')", "None")
			s.wantAnswer(t, terminal, "say $kept $(stty size)", "variable 30 90")
			conn, err := s.Dial(t.Context(), 8000)
			must.Succeed(t, err)
			s.wantAnswer(t, python, "listener.accept()[0].send(b'hello')", "5")
			if heard, err := io.ReadAll(conn); err != nil || string(heard) != "hello" {
				t.Errorf("%s: the server said %q, %v", name, heard, err)
			}
			must.Succeed(t, conn.Close())
			s.want(t, `echo two >>twin; cat log /tmp/mapped new/file linked ~/file /dev/shm/file; ls /opt/gone; ls; stat -c '%a %U' roots; stat -c %F /tmp/fifo`,
				"before\n"+name+"abcdmovedone\ntwo\nhome\nshared\nlinked\nlog\nnew\nroots\nstays\ntwin\n4750 root\nfifo\n")
		}
		if len(random) != 6 {
			t.Errorf("the random numbers repeat: %v", random)
		}
	})
	t.Run("a copy's changes are against the same layers, and it can be copied", func(t *testing.T) {
		first.wantChanges(t, runtimes.TreeWorkspace, workspaceChanges)
		first.wantChanges(t, runtimes.TreeRoot, rootChanges)
		first.wantAnswer(t, python, "remembered.append(3)", "None")
		again := first.copyOf(t, here, spec, layersOf(first.checkpoint(t))[0])
		again.wantAnswer(t, python, "remembered", "[1, 2, 3]")
		again.want(t, "cat log", "before\nfirst")
	})
	t.Run("a checkpoint that fails leaves its source as it was", func(t *testing.T) {
		saver := second.Live.(runtimes.Checkpointing)
		if _, broken := io.Pipe(); broken.Close() != nil || !errors.Is(saver.Checkpoint(t.Context(), broken), io.ErrClosedPipe) {
			t.Error("a checkpoint was written to nowhere")
		}
		second.wantAnswer(t, python, "os.remove('log')", "None")
		// Only later releases of runsc can save that.
		if err := saver.Checkpoint(t.Context(), io.Discard); err != nil && !strings.Contains(err.Error(), "has been deleted") {
			t.Error(err)
		}
		second.wantAnswer(t, python, "log.close(), near.send(b'on'), far.recv(9)", "(None, 2, b'on')")
		must.Succeed(t, saver.Checkpoint(t.Context(), io.Discard))
	})
	t.Run("stale", func(t *testing.T) {
		otherLayers, otherImage := spec, spec
		otherLayers.Storage.Root, otherImage.Image = nil, testenv.Image(t, "bash")
		for name, try := range map[string]struct {
			runtime runtimes.Runtime
			spec    runtimes.Spec
			content []byte
		}{
			"other layers":     {there, otherLayers, content},
			"another image":    {there, otherImage, content},
			"another runtime":  {engine.Runtime(runtimes.Docker), spec, content},
			"another host":     {there, spec, withFile(t, content, "makings", strings.Repeat("0", 64))},
			"refused by runsc": {there, spec, withFile(t, content, "checkpoint.img", "nonsense")},
			"a link":           {there, spec, tarOf(t, "makings->/etc/hostname")},
		} {
			try.spec.Memory = &layersOf(try.content)[0]
			if _, err := try.runtime.Start(t.Context(), try.spec); !errors.Is(err, runtimes.ErrStaleMemory) {
				t.Errorf("%s: %v", name, err)
			}
		}
	})
}

// withFile replaces one file of a checkpoint.
func withFile(t *testing.T, checkpoint []byte, name, text string) []byte {
	var changed bytes.Buffer
	from, to := tar.NewReader(bytes.NewReader(checkpoint)), tar.NewWriter(&changed)
	for header, err := from.Next(); !errors.Is(err, io.EOF); header, err = from.Next() {
		must.Succeed(t, err)
		var content io.Reader = from
		if header.Name == name {
			content, header.Size = strings.NewReader(text), int64(len(text))
		}
		must.Succeed(t, to.WriteHeader(header))
		_, err = io.Copy(to, content)
		must.Succeed(t, err)
	}
	must.Succeed(t, to.Close())
	return changed.Bytes()
}

func TestCheckpointsOfOtherStorage(t *testing.T) {
	t.Parallel()
	runtime := testenv.Engine(t).Runtime(runtimes.GVisor)
	for name, storage := range map[string]runtimes.Storage{"plain": {}, "layers in memory": {Workspace: layersOf(tarOf(t, "given=x"))}} {
		t.Run(name, func(t *testing.T) {
			spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Size: savedSize, Live: true, Storage: storage}
			source := startSavable(t, runtime, spec)
			sh := source.launch(t, runtimes.Command{Exec: runtimes.Exec{Argv: []string{"sh"}}, OpenStdin: true})
			source.wantAnswer(t, sh, `exec 3>/tmp/open; echo a >&3; echo b >file; echo c >~/file; echo "<>"`, "")
			copied := source.copyOf(t, runtime, spec, layersOf(source.checkpoint(t))[0])
			copied.wantAnswer(t, sh, `echo d >&3; echo "<$(cat /tmp/open file ~/file)>"`, "a\nd\nb\nc")
		})
	}
}

func TestALiveSandboxKeepsItsHomeInItsRoot(t *testing.T) {
	t.Parallel()
	runtime := testenv.Engine(t).Runtime(runtimes.Docker)
	spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Size: savedSize, Live: true, Storage: runtimes.Storage{WritableRoot: true, RootTmp: true, OnDisk: true}}
	first := startSavable(t, runtime, spec)
	if first.Live.(runtimes.Checkpointing).CanCheckpoint() {
		t.Error("a cell on the host's kernel claims that it can be checkpointed")
	}
	first.want(t, `echo a >~/a; (while :; do echo >~/busy; sleep 0.01; done) >/dev/null 2>&1 & until test -e ~/busy; do sleep 0.01; done`, "")
	first.wantChanges(t, runtimes.TreeRoot, "tmp/ tmp/home/ tmp/home/a tmp/home/busy")
	first.want(t, `echo b >~/b`, "")
	must.Succeed(t, first.FilesAs("").SetAttributes(t.Context(), runtimes.HomeDir+"/b", "user.", map[string]string{"mark": "kept"}))
	spec.Storage.Root = layersOf(first.wantChanges(t, runtimes.TreeRoot, "tmp/ tmp/home/ tmp/home/a tmp/home/b tmp/home/busy"))
	second := startSavable(t, runtime, spec)
	second.want(t, `echo c >>~/b; cat ~/a ~/b`, "a\nb\nc\n")
	if got, err := second.FilesAs("").Attributes(t.Context(), runtimes.HomeDir+"/b", "user."); err != nil || got["mark"] != "kept" {
		t.Errorf("the copy's file has the attributes %v (%v)", got, err)
	}
}
