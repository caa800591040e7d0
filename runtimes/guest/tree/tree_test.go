package tree_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

func writerFor(t *testing.T, dir string) tree.Writer {
	root, err := os.OpenRoot(dir)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = root.Close(); _ = tree.RemoveAll(dir) })
	return tree.Writer{Root: root, Owner: tree.KeepOwner}
}

func restore(t *testing.T, dir string, archive io.Reader) tree.Overlay {
	overlay, err := writerFor(t, dir).Restore(archive)
	must.Succeed(t, err)
	return overlay
}

func write(overlay tree.Overlay, name, content string) error {
	return overlay.WriteFile(name, false, strings.NewReader(content), int64(len(content)))
}

// describe lists all that a move must keep.
func describe(t *testing.T, dir string) (lines []string) {
	must.Succeed(t, filepath.WalkDir(dir, func(full string, entry fs.DirEntry, err error) error {
		if err != nil || full == dir {
			return err
		}
		info, err := entry.Info()
		target, _ := os.Readlink(full)
		var content []byte
		if entry.Type().IsRegular() {
			content, _ = os.ReadFile(full)
		}
		links := info.Sys().(*syscall.Stat_t).Nlink
		lines = append(lines, fmt.Sprintf("%q %v %d %d %q %x", full[len(dir):], info.Mode(), info.ModTime().UnixNano(), links, target, content))
		return err
	}))
	return lines
}

func archiveOf(t *testing.T, headers ...tar.Header) io.Reader {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, header := range headers {
		must.Succeed(t, writer.WriteHeader(&header))
	}
	must.Succeed(t, writer.Close())
	return &archive
}

func TestAMoveKeepsModesLinksAndTimes(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	writerFor(t, from)
	at := func(name string) string { return filepath.Join(from, name) }
	gappy := slices.Concat([]byte("start"), make([]byte, 70_000), []byte("middle"), make([]byte, 9_000))
	must.Succeed(t, os.MkdirAll(at("locked/deep"), 0o755), os.WriteFile(at("locked/deep/结果 \xff"), []byte("x"), 0o400),
		os.WriteFile(at("run"), gappy, 0o751), os.Link(at("run"), at("twin")), os.WriteFile(at("empty"), nil, 0o600),
		os.Symlink("/etc/passwd", at("out")), os.Symlink("missing", at("dangling")),
		os.Chtimes(at("run"), time.Time{}, time.Unix(1_000_000_000, 123_456_789)), os.Chmod(at("locked"), 0o555))
	var archive bytes.Buffer
	must.Succeed(t, tree.Pack(&archive, from, 1<<30), writerFor(t, to).Unpack(&archive))
	if want, got := describe(t, from), describe(t, to); len(want) != 8 || !slices.Equal(want, got) {
		t.Fatalf("want %.200q\n got %.200q", want, got)
	}
}

func TestAFileThatCannotFitIsNotSent(t *testing.T) {
	dir := t.TempDir()
	must.Succeed(t, os.WriteFile(dir+"/sparse", nil, 0o644), os.Truncate(dir+"/sparse", 2<<20))
	var archive bytes.Buffer
	if err := tree.Pack(&archive, dir, 1<<20); !errors.Is(err, runtimes.ErrTooLarge) || archive.Len() > 0 {
		t.Errorf("got %v after %d bytes", err, archive.Len())
	}
}

func TestHolesStayHoles(t *testing.T) {
	dir := t.TempDir()
	must.Succeed(t, restore(t, dir, archiveOf(t)).WriteFile("sparse", false, bytes.NewReader(make([]byte, 8<<20)), 8<<20))
	info, err := os.Stat(filepath.Join(dir, "sparse"))
	must.Succeed(t, err)
	if blocks := info.Sys().(*syscall.Stat_t).Blocks; info.Size() != 8<<20 || blocks > 64 {
		t.Fatalf("%d bytes in %d blocks", info.Size(), blocks)
	}
}

func TestHostileArchivesChangeNothingOutside(t *testing.T) {
	outside := t.TempDir()
	victim := filepath.Join(outside, "victim")
	must.Succeed(t, os.WriteFile(victim, []byte("safe"), 0o600))
	before := describe(t, outside)
	link := func(kind byte, name, target string) tar.Header {
		return tar.Header{Typeflag: kind, Name: name, Linkname: target}
	}
	climb := "../" + filepath.Base(outside)
	for name, headers := range map[string][]tar.Header{
		"absolute":                {{Name: victim}},
		"climbing":                {{Name: climb + "/victim"}},
		"below an absolute link":  {link(tar.TypeSymlink, "l", outside), {Name: "l/victim"}},
		"below a climbing link":   {link(tar.TypeSymlink, "l", climb), {Name: "l/new/file"}},
		"a folder over a link":    {link(tar.TypeSymlink, "l", outside), {Typeflag: tar.TypeDir, Name: "l", Mode: 0o777}},
		"a link over a folder":    {{Typeflag: tar.TypeDir, Name: "d", Mode: 0o777}, link(tar.TypeSymlink, "d", outside)},
		"a hard link out":         {link(tar.TypeLink, "h", victim)},
		"a hard link by a link":   {link(tar.TypeSymlink, "l", outside), link(tar.TypeLink, "h", "l/victim")},
		"a device":                {{Typeflag: tar.TypeChar, Name: "zero", Devmajor: 1, Devminor: 5}},
		"a FIFO":                  {{Typeflag: tar.TypeFifo, Name: "fifo"}},
		"a file below a file":     {{Name: "a"}, {Name: "a/b"}},
		"a path without an end":   {{Name: strings.Repeat("a/", 5000) + "b"}},
		"a file as the top level": {{Name: "."}},
	} {
		if err := writerFor(t, t.TempDir()).Unpack(archiveOf(t, headers...)); err == nil {
			t.Errorf("%s: unpacked", name)
		}
		if err := tree.CopyReadable(tar.NewWriter(io.Discard), archiveOf(t, headers...)); err == nil {
			t.Errorf("%s: copied", name)
		}
	}

	writer := restore(t, t.TempDir(), archiveOf(t, link(tar.TypeSymlink, "file", victim), link(tar.TypeSymlink, "dir", outside)))
	must.Succeed(t, write(writer, "file", "new"))
	if writer.Remove("dir/victim") == nil {
		t.Error("removed through a link")
	}
	must.Succeed(t, writer.Remove("dir"), writer.Remove("absent/too"), writer.Remove("file/below"))
	if after := describe(t, outside); !slices.Equal(before, after) {
		t.Fatalf("before %q\n after %q", before, after)
	}
}

func TestCopyReadableDropsPrivilegeAndSecrecy(t *testing.T) {
	var copied bytes.Buffer
	must.Succeed(t, tree.CopyReadable(tar.NewWriter(&copied), archiveOf(t,
		tar.Header{Name: "./bin/tool", Mode: 0o6700, Uid: 1000, PAXRecords: map[string]string{"SCHILY.xattr.security.capability": "x"}})))
	header, err := tar.NewReader(&copied).Next()
	must.Succeed(t, err)
	if header.Name != "bin/tool" || header.Mode != 0o755 || header.Uid != 0 || header.PAXRecords["SCHILY.xattr.security.capability"] != "" {
		t.Fatalf("%+v", header)
	}
}

func TestMatchesAreRegularFilesInside(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	outside := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	must.Succeed(t, err, os.WriteFile(outside+"/secret.txt", []byte("secret"), 0o644), os.Mkdir(at("a"), 0o755),
		os.WriteFile(at("a/b.txt"), []byte("1"), 0o644), os.WriteFile(at("a.txt"), []byte("2"), 0o644), os.WriteFile(at("other"), nil, 0o644),
		os.WriteFile(at("big.txt"), make([]byte, 100), 0o644), os.Symlink(at("a.txt"), at("in.txt")), os.WriteFile(at("z.txt"), nil, 0o644),
		os.Symlink(outside+"/secret.txt", at("out.txt")), os.Symlink(outside, at("folder")), os.Symlink("loop.txt", at("loop.txt")),
		syscall.Mkfifo(at("fifo.txt"), 0o644))
	var archive bytes.Buffer
	omitted, err := tree.PackMatches(&archive, dir, []string{"**/*.txt", "folder/*"}, 3, 50)
	must.Succeed(t, err)
	var got []string
	entries := tar.NewReader(&archive)
	for header, err := entries.Next(); err == nil; header, err = entries.Next() {
		content, _ := io.ReadAll(entries)
		got = append(got, header.Name+"="+string(content))
	}
	if want := []string{"a.txt=2", "a/b.txt=1", "in.txt=2"}; !slices.Equal(got, want) || omitted != 2 {
		t.Fatalf("got %q, and %d left out", got, omitted)
	}
}

func TestAFolderStandsForItsFiles(t *testing.T) {
	dir := t.TempDir()
	overlay := restore(t, dir, archiveOf(t, symlink("current", filepath.Join(dir, "out")), symlink("out/loop", "."), symlink("root", "/")))
	for _, name := range []string{"out/.a", "out/sub/b", "outer", "x/out/c", "z"} {
		must.Succeed(t, write(overlay, name, "1"))
	}
	collect := func(maxFiles int, globs ...string) string {
		var archive bytes.Buffer
		_, err := tree.PackMatches(&archive, dir, globs, maxFiles, 100)
		must.Succeed(t, err)
		var names []string
		entries := tar.NewReader(&archive)
		for header, err := entries.Next(); err == nil; header, err = entries.Next() {
			if names = append(names, header.Name); !tree.Matches(globs, header.Name) {
				t.Errorf("%q: the worker would refuse %q", globs, header.Name)
			}
		}
		return strings.Join(names, " ")
	}
	const out, all = "out/.a out/sub/b", "out/.a out/sub/b outer x/out/c z"
	for globs, want := range map[string]string{
		"out": out, "out/": out, "./out": out, "./out/.": out, "out//": out, "out/*": "out/.a", "out/s*": "out/sub/b", "out/**": out, "ou?": out, "out*/": out,
		"out out/sub out/.a": out, "out*": "outer", "o*t": out, "**/out": out + " x/out/c", "{x,z}": "x/out/c z", "*/sub": "out/sub/b",
		".": all, "./": all, "*": "outer z", "* out": out + " outer z", "**": all, "z": "z", "z/": "", "ou": "", "root": "", "root/etc/passwd": "",
		"current": "current/.a current/sub/b", "current/s*/b": "current/sub/b", "current/.a": "current/.a",
	} {
		if got := collect(100, strings.Fields(globs)...); got != want {
			t.Errorf("%s: got %q, want %q", globs, got, want)
		}
	}
	if got := collect(3, "out", "*"); got != "out/.a outer z" {
		t.Errorf("a folder crowded out files that match by name: %q", got)
	}
}
