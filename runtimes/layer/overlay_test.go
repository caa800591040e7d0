//go:build linux

package layer_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/layer"
)

var (
	ofRoot      = layer.Options{Tree: runtimes.TreeRoot, MaxBytes: 64 << 20}
	ofWorkspace = layer.Options{Tree: runtimes.TreeWorkspace, MaxBytes: 64 << 20}
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func needRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Fatal("only root can give files away and mount an overlay that follows renames")
	}
}

func mount(t *testing.T, kind, options string) string {
	t.Helper()
	dir := t.TempDir()
	check(t, unix.Mount(kind, dir, kind, 0, options))
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// host unpacks layers to one file system and writes to another, as a spawner does.
type host struct {
	t               *testing.T
	volume, private string
}

func newHost(t *testing.T) host {
	needRoot(t)
	return host{t, mount(t, "tmpfs", ""), mount(t, "tmpfs", "")}
}

func (h host) folder(in string) string {
	dir, err := os.MkdirTemp(in, "")
	check(h.t, err)
	return dir
}

func (h host) overlay(layers [][]byte, options layer.Options) layer.Trees {
	h.t.Helper()
	// An overlay with no upper needs two lowers.
	lowers := []string{h.folder(h.volume), h.folder(h.volume)}
	for _, content := range layers {
		lowers = slices.Insert(lowers, 0, h.folder(h.volume))
		check(h.t, layer.Unpack(bytes.NewReader(content), lowers[0], options))
	}
	trees, lower := layer.Trees{Upper: h.folder(h.private)}, "lowerdir="+strings.Join(lowers, ":")
	trees.Lower = mount(h.t, "overlay", lower)
	trees.Merged = mount(h.t, "overlay", lower+",redirect_dir=on,metacopy=off,index=off,upperdir="+trees.Upper+",workdir="+h.folder(h.private))
	return trees
}

func diff(t *testing.T, trees layer.Trees, options layer.Options) []byte {
	t.Helper()
	var changes bytes.Buffer
	check(t, layer.Diff(&changes, trees, options))
	return changes.Bytes()
}

func sources(layers ...[]byte) (all []layer.Source) {
	for _, content := range layers {
		all = append(all, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil })
	}
	return all
}

// describe has a line for all that a layer keeps of each path.
func describe(t *testing.T, dir string, owners bool) map[string]string {
	t.Helper()
	found, firstNames := map[string]string{}, map[[2]uint64]string{}
	check(t, filepath.WalkDir(dir, func(full string, entry fs.DirEntry, err error) error {
		if err != nil || full == dir {
			return err
		}
		info, err := entry.Info()
		if err != nil || info.Mode()&fs.ModeNamedPipe != 0 {
			return err
		}
		name, stat := full[len(dir)+1:], info.Sys().(*syscall.Stat_t)
		line := fmt.Sprint(info.Mode().Type(), info.Mode().Perm(), info.ModTime().UnixNano())
		if owners {
			line += fmt.Sprint(" ", info.Mode(), stat.Uid, stat.Gid, attributesOf(t, full))
		}
		if target, err := os.Readlink(full); err == nil {
			line += " -> " + target
		} else if !info.IsDir() {
			content, err := os.ReadFile(full)
			check(t, err)
			inode := [2]uint64{stat.Dev, stat.Ino}
			if firstNames[inode] == "" {
				firstNames[inode] = name
			}
			line += fmt.Sprintf(" %q, first named %s", content, firstNames[inode])
		}
		found[name] = line
		return nil
	}))
	return found
}

func attributesOf(t *testing.T, file string) map[string]string {
	found, buffer := map[string]string{}, make([]byte, 64<<10)
	length, err := unix.Llistxattr(file, buffer)
	check(t, err)
	for name := range strings.SplitSeq(string(buffer[:length]), "\x00") {
		if strings.HasPrefix(name, "user.") {
			length, err := unix.Lgetxattr(file, name, buffer)
			check(t, err)
			found[name] = string(buffer[:length])
		}
	}
	return found
}

func wantSame(t *testing.T, what string, got, want map[string]string) {
	t.Helper()
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want))) {
		if got[name] != want[name] {
			t.Fatalf("%s: %s is %q, want %q", what, name, got[name], want[name])
		}
	}
}

// withoutLinks forgets which files share an inode. A copy of a renamed folder parts from its links outside.
func withoutLinks(tree map[string]string) map[string]string {
	tree = maps.Clone(tree)
	for name, line := range tree {
		tree[name], _, _ = strings.Cut(line, ", first named")
	}
	return tree
}

// scramble uses few names, times and lengths, so that files which differ look alike. Changes that cannot be made are left out.
func scramble(random *rand.Rand, dir string, count int) {
	somewhere := func() string {
		at := dir
		for range 1 + random.IntN(3) {
			if info, err := os.Lstat(at); err == nil && !info.IsDir() {
				break
			}
			at = filepath.Join(at, []string{"a", "a.b", "b"}[random.IntN(3)])
		}
		return at
	}
	for range count {
		at, other := somewhere(), somewhere()
		info, err := os.Lstat(at)
		plain := err != nil || info.IsDir() || info.Mode().IsRegular()
		switch choice := random.IntN(24); {
		case choice >= 21:
			_ = unix.Lsetxattr(at, []string{"user.a", "user.a=%\xff"}[random.IntN(2)], []byte("\x00\n")[:random.IntN(3)], 0)
		case choice == 20:
			_ = unix.Lremovexattr(at, "user.a")
		case choice < 6 && plain:
			_ = os.MkdirAll(filepath.Dir(at), 0o755)
			_ = os.WriteFile(at, fmt.Appendf(nil, "%04d", random.IntN(10000)), 0o644)
			_ = os.Chtimes(at, time.Time{}, time.Unix(1, 1))
		case choice < 9:
			_ = os.MkdirAll(at, 0o755)
		case choice < 11:
			_ = os.RemoveAll(at)
		case choice < 13:
			_ = os.RemoveAll(other)
			_ = os.Rename(at, other)
		case choice < 15:
			_ = unix.Renameat2(unix.AT_FDCWD, at, unix.AT_FDCWD, other, unix.RENAME_EXCHANGE)
		case choice < 17 && plain:
			_ = os.Link(at, other)
		case choice < 18:
			_ = os.Symlink("nowhere", at)
		case choice < 19 && plain:
			_ = os.Lchown(at, random.IntN(3), random.IntN(3))
			_ = unix.Chmod(at, uint32(random.IntN(0o10000)))
		default:
			_ = os.Remove(at)
			_ = unix.Mkfifo(at, 0o600)
		}
	}
}

func TestLayersShowWhatTheOverlayShowed(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			h, random := newHost(t), rand.New(rand.NewPCG(seed, 1))
			options := []layer.Options{ofRoot, ofWorkspace}[seed%2]
			owners := options.Tree == runtimes.TreeRoot
			var layers [][]byte
			trees := h.overlay(nil, options)
			for generation := range 6 {
				scramble(random, trees.Merged, []int{60, 4, 12}[generation%3])
				want := describe(t, trees.Merged, owners)
				layers = append(layers, diff(t, trees, options))
				trees = h.overlay(layers, options)
				wantSame(t, fmt.Sprint("generation ", generation), withoutLinks(describe(t, trees.Merged, owners)), withoutLinks(want))
			}
			want := describe(t, trees.Merged, owners)

			var whole, content, deletions bytes.Buffer
			size, err := layer.Merge(&whole, nil, sources(layers...), options)
			if check(t, err); size.Entries != len(want) {
				t.Errorf("counted %d entries, want %d", size.Entries, len(want))
			}
			wantSame(t, "all merged", describe(t, h.overlay([][]byte{whole.Bytes()}, options).Merged, owners), want)

			from := 1 + random.IntN(len(layers)-1)
			_, err = layer.Merge(&content, &deletions, sources(layers[from:]...), options)
			check(t, err)
			shorter := append(layers[:from:from], deletions.Bytes(), content.Bytes())
			wantSame(t, fmt.Sprint("merged from ", from), describe(t, h.overlay(shorter, options).Merged, owners), want)

			var before, changes bytes.Buffer
			_, err = layer.Merge(&before, nil, sources(layers[:from]...), options)
			check(t, err)
			ends := sources(before.Bytes(), whole.Bytes())
			check(t, layer.Subtract(&changes, ends[0], ends[1], options))
			wantSame(t, "subtracted", describe(t, h.overlay(append(layers[:from:from], changes.Bytes()), options).Merged, owners), want)
		})
	}
}

func TestAFileTakesItsRoomUntilItsLastNameHasGone(t *testing.T) {
	h, dir := newHost(t), t.TempDir()
	check(t, errors.Join(os.WriteFile(dir+"/a", []byte("old"), 0o644), os.Link(dir+"/a", dir+"/b")))
	var archive bytes.Buffer
	check(t, tree.Pack(&archive, dir, 1<<20))
	trees := h.overlay([][]byte{archive.Bytes()}, ofWorkspace)
	for i, name := range []string{"/a", "/b"} {
		check(t, os.Remove(trees.Merged+name))
		if size, err := layer.Measure(bytes.NewReader(diff(t, trees, ofWorkspace)), ofWorkspace); err != nil || size.Hidden != int64(i)*runtimes.Footprint(1) {
			t.Errorf("without %s, measured %+v (%v)", name, size, err)
		}
	}
}

func TestOnlyChangesAreWritten(t *testing.T) {
	h, dir := newHost(t), t.TempDir()
	for i := range 60 {
		name := filepath.Join(dir, fmt.Sprintf("src/%d/%d", i%3, i))
		check(t, errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte("old"), 0o644)))
	}
	var archive bytes.Buffer
	check(t, tree.Pack(&archive, dir, 1<<20))
	trees := h.overlay([][]byte{archive.Bytes()}, ofWorkspace)
	if got := listing(t, diff(t, trees, ofWorkspace)); got != "" {
		t.Errorf("with no change, got %s", got)
	}
	for _, top := range []string{dir, trees.Merged} {
		check(t, os.WriteFile(top+"/src/1/1", []byte("new"), 0o644))
		check(t, errors.Join(os.Link(top+"/src/1/1", top+"/same"), os.RemoveAll(top+"/src/2")))
	}
	const want = "same src/ src/1/ src/1/1=same -src/2"
	check(t, os.Mkdir(trees.Merged+"/tmp", 0o755))
	trees.Omit = []string{"tmp"}
	if got := listing(t, diff(t, trees, ofWorkspace)); got != want {
		t.Errorf("Diff wrote %s, want %s", got, want)
	}
	size, err := layer.Measure(bytes.NewReader(diff(t, trees, ofWorkspace)), ofWorkspace)
	if page := runtimes.Footprint(1); err != nil || size != (layer.Size{Entries: 5, Bytes: page, Hidden: 21 * page}) {
		t.Errorf("measured %+v (%v), want one file in place of 21", size, err)
	}
	var after, changes bytes.Buffer
	check(t, tree.Pack(&after, dir, 1<<20))
	ends := sources(archive.Bytes(), after.Bytes())
	if check(t, layer.Subtract(&changes, ends[0], ends[1], ofWorkspace)); listing(t, changes.Bytes()) != want {
		t.Errorf("Subtract wrote %s, want %s", listing(t, changes.Bytes()), want)
	}
}

func TestDiffStopsAtItsBounds(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(os.WriteFile(dir+"/a", nil, 0o644), os.WriteFile(dir+"/b", nil, 0o644), os.Truncate(dir+"/b", 1<<40)))
	for _, options := range []layer.Options{{MaxBytes: 1 << 30}, {MaxBytes: 1 << 50, MaxEntries: 1}} {
		var written bytes.Buffer
		if err := layer.Diff(&written, layer.Trees{Upper: dir, Merged: dir}, options); !errors.Is(err, runtimes.ErrTooLarge) || written.Len() > 4096 {
			t.Errorf("with %+v, got %v after %d bytes", options, err, written.Len())
		}
	}
}
