package tree_test

import (
	"archive/tar"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// imageForCopy has a link to a folder, one to a file, and one to nothing.
func imageForCopy(t *testing.T) (writer tree.Writer, at func(string) string) {
	dir := t.TempDir()
	at = func(name string) string { return filepath.Join(dir, name) }
	must.Succeed(t, os.MkdirAll(at("usr/bin"), 0o755), os.Chmod(at("usr/bin"), 0o751), os.WriteFile(at("usr/bin/dash"), []byte("old"), 0o755),
		os.Symlink("usr/bin", at("bin")), os.Symlink("dash", at("usr/bin/sh")), os.Symlink("run/lock", at("lock")))
	return writerFor(t, dir), at
}

func wantModes(t *testing.T, at func(string) string, modes map[string]fs.FileMode) {
	t.Helper()
	for name, want := range modes {
		if info, err := os.Lstat(at(name)); err != nil {
			t.Error(err)
		} else if info.Mode() != want {
			t.Errorf("%s has the mode %v, not %v", name, info.Mode(), want)
		}
	}
}

func TestACopyMergesFoldersAndFollowsLinksToThem(t *testing.T) {
	writer, at := imageForCopy(t)
	must.Succeed(t, writer.CopyFolder(archiveOf(t,
		tar.Header{Name: "./", Mode: 0o500},
		tar.Header{Name: "bin/", Mode: 0o700}, tar.Header{Name: "bin/tool", Mode: 0o4755}, tar.Header{Name: "bin/sh", Mode: 0o700},
		tar.Header{Name: "twin", Typeflag: tar.TypeLink, Linkname: "bin/tool"},
		tar.Header{Name: "lock/unlisted/file", Mode: 0o600},
		tar.Header{Name: "shared/", Mode: 0o1577}, tar.Header{Name: "shared/link", Typeflag: tar.TypeSymlink, Linkname: "/absent"},
		tar.Header{Name: "usr/", Mode: 0o750},
	), "/"), writer.CopyFolder(strings.NewReader(""), "/bin/new/deep"))
	wantModes(t, at, map[string]fs.FileMode{
		"bin": fs.ModeSymlink | 0o777, "usr": fs.ModeDir | 0o750, "usr/bin": fs.ModeDir | 0o751, "usr/bin/dash": 0o755, "usr/bin/sh": 0o700,
		"usr/bin/tool": fs.ModeSetuid | 0o755, "twin": fs.ModeSetuid | 0o755, "run/lock/unlisted/file": 0o600,
		"shared": fs.ModeDir | fs.ModeSticky | 0o577, "shared/link": fs.ModeSymlink | 0o777, "usr/bin/new/deep": fs.ModeDir | 0o755,
	})
}

func TestAFileIsCopiedToAPathOrIntoAFolder(t *testing.T) {
	for to, want := range map[string]string{"/bin": "usr/bin/given", "/bin/named": "usr/bin/named", "/bin/sh": "usr/bin/dash", "/new/deep/named": "new/deep/named"} {
		writer, at := imageForCopy(t)
		must.Succeed(t, writer.CopyFile(archiveOf(t, tar.Header{Name: "from/given", Mode: 0o640}), to))
		wantModes(t, at, map[string]fs.FileMode{want: 0o640})
	}
}

func TestACopyThatCannotBeMadeNamesThePath(t *testing.T) {
	writer, _ := imageForCopy(t)
	for want, err := range map[string]error{
		`"/usr": is a directory`:          writer.CopyFolder(archiveOf(t, tar.Header{Name: "usr"}), "/"),
		`"/bin/dash": not a directory`:    writer.CopyFolder(archiveOf(t, tar.Header{Name: "dash/"}), "/bin"),
		`"/bin/dash/in": not a directory`: writer.CopyFolder(archiveOf(t), "/bin/dash/in"),
		`"../up" is too long, or leads`:   writer.CopyFolder(archiveOf(t, tar.Header{Name: "../up"}), "/usr"),
		`"/usr/bin": is a directory`:      writer.CopyFolder(archiveOf(t, tar.Header{Name: "."}), "/usr/bin"),
		`"/pipe": it is not a folder`:     writer.CopyFolder(archiveOf(t, tar.Header{Name: "pipe", Typeflag: tar.TypeFifo}), "/"),
		`"/a": the archive holds more`:    writer.CopyFile(archiveOf(t, tar.Header{Name: "a"}, tar.Header{Name: "b"}), "/a"),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestMeasureCountsAFileOnceAndStopsAtItsBound(t *testing.T) {
	dir := t.TempDir()
	must.Succeed(t, os.WriteFile(dir+"/a", make([]byte, 1<<20), 0o600), os.Link(dir+"/a", dir+"/b"), os.Symlink("/usr", dir+"/c"),
		os.Mkdir(dir+"/d", 0o700), os.WriteFile(dir+"/d/e", make([]byte, 1<<20), 0o600))
	if bytes, entries := tree.Measure(dir, 100); bytes>>20 != 2 || entries != 4 {
		t.Errorf("%d bytes in %d entries", bytes, entries)
	}
	if _, entries := tree.Measure(dir, 1); entries != 1 {
		t.Errorf("%d entries", entries)
	}
}
