package conformance_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

var storedSize = runtimes.Size{MemoryMB: 64, CPUs: 1, Pids: 32, DiskMB: 8, CarryMB: 1}

// tarOf takes entries such as "folder/", "file=text", "link->target" and "-deleted", each perhaps after "mode:uid ".
func tarOf(t *testing.T, entries ...string) []byte {
	var content bytes.Buffer
	archive := tar.NewWriter(&content)
	for _, entry := range entries {
		header := &tar.Header{Mode: 0o755, ModTime: time.Unix(1e9, 0)}
		if n, _ := fmt.Sscanf(entry, "%o:%d", &header.Mode, &header.Uid); n == 2 {
			_, entry, _ = strings.Cut(entry, " ")
		}
		name, text, isFile := strings.Cut(entry, "=")
		header.Name, header.Gid = name, header.Uid
		if isFile {
			header.Size = int64(len(text))
		} else if name, target, isLink := strings.Cut(entry, "->"); isLink {
			header.Typeflag, header.Name, header.Linkname = tar.TypeSymlink, name, target
		} else if entry[0] == '-' {
			header.Typeflag, header.Name = tar.TypeChar, entry[1:]
		}
		must.Succeed(t, archive.WriteHeader(header))
		_, err := io.WriteString(archive, text)
		must.Succeed(t, err)
	}
	must.Succeed(t, archive.Close())
	return content.Bytes()
}

// countedLayer also gives how often it has been opened.
func countedLayer(content []byte) (runtimes.Layer, *atomic.Int64) {
	opened := new(atomic.Int64)
	return runtimes.Layer{Key: fmt.Sprintf("%x", sha256.Sum256(content)), Open: func(context.Context) (io.ReadCloser, error) {
		opened.Add(1)
		return io.NopCloser(bytes.NewReader(content)), nil
	}}, opened
}

func layersOf(contents ...[]byte) (layers []runtimes.Layer) {
	for _, content := range contents {
		layer, _ := countedLayer(content)
		layers = append(layers, layer)
	}
	return layers
}

// storedBox starts a sandbox of the bash image as the pool and the runner do.
func storedBox(t *testing.T, runtime runtimes.Runtime, spec runtimes.Spec) box {
	t.Helper()
	spec.Image, spec.Size = testenv.Image(t, "bash"), storedSize
	sandbox, err := runtime.Start(t.Context(), runtime.(runtimes.Resizing).Generalize(spec))
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.WithoutCancel(t.Context()))) })
	must.Succeed(t, sandbox.Resize(t.Context(), storedSize), sandbox.Load(t.Context(), runtimes.Load{}))
	return box{sandbox}
}

// changes checks the names in a tree's changes, spelt as for tarOf.
func (b box) changes(t *testing.T, tree runtimes.Tree, want string) []byte {
	t.Helper()
	var content bytes.Buffer
	must.Succeed(t, b.Sandbox.(runtimes.Changing).Changes(t.Context(), tree, &content, 64<<20))
	var names []string
	for archive := tar.NewReader(bytes.NewReader(content.Bytes())); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		must.Succeed(t, err)
		names = append(names, map[byte]string{tar.TypeChar: "-"}[header.Typeflag]+header.Name)
	}
	if got := strings.Join(names, " "); got != want {
		t.Fatalf("the %s's changes are %q, not %q", tree, got, want)
	}
	return content.Bytes()
}

func TestStorage(t *testing.T) {
	cases := map[string]func(*testing.T, runtimes.Runtime){
		"workspace": workspaceLayers, "root": writableRoot, "user": namedUser, "hostile": hostileRoot, "tmp": rootTmp,
		"memory": func(t *testing.T, runtime runtimes.Runtime) { oneQuota(t, runtime, false) },
		"disk":   func(t *testing.T, runtime runtimes.Runtime) { oneQuota(t, runtime, true) },
		"once":   unpackedOnce, "broken": brokenLayers,
	}
	engine := testenv.Engine(t)
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		for title, check := range cases {
			t.Run(name+"/"+title, func(t *testing.T) {
				t.Parallel()
				check(t, engine.Runtime(name))
			})
		}
	}
}

func workspaceLayers(t *testing.T, runtime runtimes.Runtime) {
	layers := layersOf(
		tarOf(t, "big="+strings.Repeat("x", 12<<20), "edited=old\n", "gone=", "kept/", "600:0 kept/secret=mine\n", "moved/", "moved/file=in\n", "removed="),
		tarOf(t, "edited=newer\n", "-gone"))
	b := storedBox(t, runtime, runtimes.Spec{Storage: runtimes.Storage{Workspace: layers}})
	b.step(t, `ls; cat edited kept/secret; stat -c %U . kept/secret; wc -c <big; touch /etc/x 2>/dev/null || echo read-only`,
		"big\nedited\nkept\nmoved\nremoved\nnewer\nmine\nsandpit\nsandpit\n12582912\nread-only\n")
	b.changes(t, runtimes.TreeWorkspace, "")
	b.changes(t, runtimes.TreeRoot, "")
	b.step(t, `cat edited >/dev/null; echo more >>edited; cat edited; rm removed; perl -e 'rename "moved", "there" or die $!'; echo x >/tmp/x`, "newer\nmore\n")
	if err := b.Sandbox.(runtimes.Changing).Changes(t.Context(), runtimes.TreeWorkspace, io.Discard, 2000); !errors.Is(err, runtimes.ErrTooLarge) {
		t.Errorf("past the limit: %v", err)
	}
	changed := b.changes(t, runtimes.TreeWorkspace, "edited -moved -removed there/ there/file")

	child := storedBox(t, runtime, runtimes.Spec{Storage: runtimes.Storage{Workspace: append(layers, layersOf(changed)...)}})
	child.step(t, "ls; cat edited there/file", "big\nedited\nkept\nthere\nnewer\nmore\nin\n")
}

func writableRoot(t *testing.T, runtime runtimes.Runtime) {
	b := storedBox(t, runtime, runtimes.Spec{User: "root", Storage: runtimes.Storage{WritableRoot: true}})
	b.step(t, `id -u; stat -c %U /etc/passwd /usr; grep -c sandpit /etc/passwd /etc/hosts; touch /.sandpit/x 2>/dev/null || echo read-only`,
		"0\nroot\nroot\n/etc/passwd:1\n/etc/hosts:1\nread-only\n")
	b.changes(t, runtimes.TreeRoot, "")
	b.step(t, `set -e; { cat /etc/passwd; echo app:x:1234:1234::/:/bin/sh; } >/etc/new; mv /etc/new /etc/passwd; rm /usr/bin/tac
		mkdir /app; cp /usr/bin/id /app; chmod 4755 /app/id; echo own >/app/own; chown 1234:1234 /app/own; chmod 600 /app/own
		touch /tmp/x /workspace/y; ! mknod /app/device b 7 0 2>/dev/null`, "")
	root := layersOf(b.changes(t, runtimes.TreeRoot, "app/ app/id app/own etc/ etc/passwd usr/ usr/bin/ -usr/bin/tac"))
	b.changes(t, runtimes.TreeWorkspace, "y")

	storage := runtimes.Storage{Root: root, Workspace: layersOf(tarOf(t, "600:0 file=old\n"))}
	child := storedBox(t, runtime, runtimes.Spec{User: "app", Storage: storage})
	child.step(t, `id -un; cat /app/own; /app/id -u; echo new >>file; stat -c %U file; test -e /usr/bin/tac || echo gone; echo 2>/dev/null >/app/own || echo read-only`,
		"app\nown\n1234\napp\ngone\nread-only\n")
	if runtime.Name() != runtimes.Docker {
		return // The rest is the host kernel's.
	}
	storage.WritableRoot = true
	other := storedBox(t, runtime, runtimes.Spec{Storage: storage})
	other.step(t, "id -u; /app/id -u", "1000\n0\n")
	var roots []int
	for _, each := range []box{b, child, other} {
		got, err := each.Exec(t.Context(), shell("cat /proc/self/uid_map"))
		var inside, host, count int
		_, scanErr := fmt.Sscan(string(got.Stdout.Data), &inside, &host, &count)
		must.Succeed(t, err, scanErr)
		if inside != 0 || count != 65536 || host < 1<<31 || host%count != 0 || slices.Contains(roots, host) {
			t.Errorf("the ids are %q, and other cells' start at %d", got.Stdout.Data, roots)
		}
		roots = append(roots, host)
	}
}

func namedUser(t *testing.T, runtime runtimes.Runtime) {
	b := storedBox(t, runtime, runtimes.Spec{User: "root"})
	b.step(t, `id -un; stat -c %U /usr; touch /x 2>/dev/null || echo read-only; touch x /tmp/x`, "root\nroot\nread-only\n")

	// Many images have a user 1000 of their own.
	root := layersOf(tarOf(t, "etc/", "644:0 etc/passwd=root:x:0:0::/:/bin/sh\nnode:x:1000:1000::/:/bin/sh"))
	storedBox(t, runtime, runtimes.Spec{User: "node", Storage: runtimes.Storage{Root: root}}).step(t, "id -un; id -u sandpit", "node\n1000\n")
	storedBox(t, runtime, runtimes.Spec{Storage: runtimes.Storage{Root: root}}).step(t, "id -un; id -u node", "sandpit\n1000\n")

	_, err := runtime.Start(t.Context(), runtimes.Spec{Image: testenv.Image(t, "bash"), Size: storedSize, User: "absent"})
	if _, isUsers := errors.AsType[*runtimes.UserError](err); !isUsers {
		t.Errorf("an unknown user: %v", err)
	}
}

// hostileRoot has a link or a file wherever something is mounted.
func hostileRoot(t *testing.T, runtime runtimes.Runtime) {
	shared := t.TempDir()
	must.Succeed(t, os.Chmod(shared, 0o755), os.WriteFile(filepath.Join(shared, "file"), []byte("shared\n"), 0o600), os.Chown(filepath.Join(shared, "file"), runtimes.UID, -1))
	cache, _ := countedLayer(tarOf(t, "file=cached\n"))
	b := storedBox(t, runtime, runtimes.Spec{
		Mounts: []runtimes.Mount{{Source: shared, Target: "/srv/deep/shared"}},
		Caches: []runtimes.Cache{{Name: "one", Version: cache.Key, Open: cache.Open}},
		Storage: runtimes.Storage{WritableRoot: true, Root: layersOf(tarOf(t,
			".sandpit->/own", "caches=", "dev->/.spawner", "etc->/.spawner/store", "own/", "own/sandpit-guest=#!/bin/sh\n",
			"proc->/usr", "srv->/usr", "-sys", "tmp->../../..", "workspace="))},
	})
	b.step(t, `pwd; id -un; cat /caches/one/file /srv/deep/shared/file; grep -c localhost /etc/hosts; ls -A /tmp; ls -A /.spawner 2>/dev/null
		test -d /proc/1 && test -c /dev/null && test -L /lib && touch /tmp/x x && echo whole; touch /srv/deep/shared/x 2>/dev/null || echo read-only`,
		"/workspace\nsandpit\ncached\nshared\n2\nhome\nwhole\nread-only\n")
	b.changes(t, runtimes.TreeRoot, "")
}

func rootTmp(t *testing.T, runtime runtimes.Runtime) {
	root := layersOf(tarOf(t, "tmp/", "tmp/given=given\n", "tmp/home/", "tmp/home/old="))
	b := storedBox(t, runtime, runtimes.Spec{Storage: runtimes.Storage{Root: root, WritableRoot: true, RootTmp: true}})
	b.step(t, "cat /tmp/given; ls /tmp/home; touch /tmp/made /tmp/home/private", "given\n")
	b.changes(t, runtimes.TreeRoot, "tmp/ tmp/made")
}

// oneQuota fills the root, the workspace and /tmp, and resizes in place.
func oneQuota(t *testing.T, runtime runtimes.Runtime, onDisk bool) {
	const fill = `fill() { dd if=/dev/zero bs=1M count="$1" of="$2" 2>/dev/null; }; `
	b := storedBox(t, runtime, runtimes.Spec{User: "root", Storage: runtimes.Storage{WritableRoot: true, OnDisk: onDisk}})
	b.step(t, fill+"fill 3 /one; fill 3 /tmp/two; fill 3 three || echo full; rm /one three", "full\n")
	b.step(t, `awk '$5 == "/sys" { print substr($6, 1, 2) }' /proc/self/mountinfo`, "ro\n")
	larger := storedSize
	larger.DiskMB = 16
	if onDisk {
		// Its files then take more than all the memory that the cell may have.
		memory, _ := guest.Caps(map[string]wire.Kernel{runtimes.Docker: wire.Linux, runtimes.GVisor: wire.GVisor}[runtime.Name()], guest.InMemory(storedSize, true))
		larger.DiskMB += int(memory >> 20)
	}
	must.Succeed(t, b.Resize(t.Context(), larger))
	b.step(t, fill+fmt.Sprintf("fill %d /big && echo fits; rm /big", larger.DiskMB-4), "fits\n")
	must.Succeed(t, b.Resize(t.Context(), storedSize))
	b.step(t, fill+"fill 7 one && echo fits; fill 2 /two || echo full; rm /two", "fits\nfull\n")
	b.changes(t, runtimes.TreeWorkspace, "one")
}

func unpackedOnce(t *testing.T, runtime runtimes.Runtime) {
	layer, opened := countedLayer(tarOf(t, "file="+runtime.Name()))
	spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Storage: runtimes.Storage{Workspace: []runtimes.Layer{layer}}}
	must.Succeed(t, runtime.(runtimes.Layering).CheckStorage(t.Context(), spec))
	if opened.Load() != 0 {
		t.Error("the check has opened the layer")
	}
	failures := make([]error, 6)
	var preparing sync.WaitGroup
	for i := range failures {
		preparing.Go(func() { failures[i] = runtime.(runtimes.Layering).Prepare(t.Context(), spec) })
	}
	preparing.Wait()
	must.Succeed(t, failures...)
	storedBox(t, runtime, spec).step(t, "cat file", runtime.Name())
	if opened.Load() != 1 {
		t.Errorf("the layer was opened %d times", opened.Load())
	}
}

// brokenLayers must leave nothing under their key.
func brokenLayers(t *testing.T, runtime runtimes.Runtime) {
	good, _ := countedLayer(tarOf(t, "good="+runtime.Name()))
	for cause, content := range map[string]io.Reader{
		"the wrong hash":   io.MultiReader(bytes.NewReader(tarOf(t, "wrong=")), iotest.ErrReader(errors.New("the wrong hash"))),
		"out of the tree":  bytes.NewReader(tarOf(t, "../up=")),
		"in no folder":     bytes.NewReader(tarOf(t, "link->/", "link/through="+strings.Repeat("x", 4<<20))),
		"layer is damaged": strings.NewReader(strings.Repeat("no tar", 1000)),
	} {
		broken := runtimes.Layer{Key: good.Key, Open: func(context.Context) (io.ReadCloser, error) { return io.NopCloser(content), nil }}
		_, err := runtime.Start(t.Context(), runtimes.Spec{Image: testenv.Image(t, "bash"), Size: storedSize, Storage: runtimes.Storage{Workspace: []runtimes.Layer{broken}}})
		if err == nil || !strings.Contains(err.Error(), cause) || errors.Is(err, runtimes.ErrNoStorage) {
			t.Errorf("%s: %v", cause, err)
		}
	}
	storedBox(t, runtime, runtimes.Spec{Storage: runtimes.Storage{Workspace: []runtimes.Layer{good}}}).step(t, "ls", "good\n")
}

func TestContainersRefuseStorage(t *testing.T) {
	runtime := newContainers(t, runtimes.Docker)
	for _, spec := range []runtimes.Spec{{User: "root"}, {Storage: runtimes.Storage{WritableRoot: true}}, {Storage: runtimes.Storage{OnDisk: true}}} {
		spec.Image, spec.Size = testenv.Image(t, "bash"), storedSize
		_, err := runtime.Start(t.Context(), spec)
		for _, err := range []error{err, runtime.(runtimes.Layering).CheckStorage(t.Context(), spec), runtime.(runtimes.Layering).Prepare(t.Context(), spec)} {
			if !errors.Is(err, runtimes.ErrNoStorage) || !strings.Contains(err.Error(), "SANDPIT_CELLS") {
				t.Errorf("%+v: %v", spec, err)
			}
		}
	}
}
