package disk

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
)

// archive gives each regular file its own name as content.
func archive(t *testing.T, headers ...tar.Header) []byte {
	t.Helper()
	var stream bytes.Buffer
	writer := tar.NewWriter(&stream)
	for _, header := range headers {
		var content []byte
		if header.Typeflag == 0 {
			content, header.Size = []byte(header.Name), int64(len(header.Name))
		}
		err := writer.WriteHeader(&header)
		if _, writeErr := writer.Write(content); errors.Join(err, writeErr) != nil {
			t.Fatal(err, writeErr)
		}
	}
	if err := writer.Close(); err != nil {
		t.Fatal(err)
	}
	return stream.Bytes()
}

func imageOf(stream []byte, mountPoints ...string) Disk {
	return Root("image", "sha256:1", func(_ context.Context, to io.Writer) error { _, err := to.Write(stream); return err }, mountPoints)
}

func cacheOf(parts ...io.Reader) Disk {
	return Cache(runtimes.Cache{Name: "test", Version: "1", Open: func(context.Context) (io.ReadCloser, error) {
		return io.NopCloser(io.MultiReader(parts...)), nil
	}})
}

func build(t *testing.T, disk Disk) (string, error) {
	return filecache.Cache{Dir: t.TempDir()}.Path(t.Context(), disk.Item)
}

// expect builds the disk, and has e2fsprogs judge it: each debugfs request must give an answer with the text.
func expect(t *testing.T, disk Disk, answers map[string]string) {
	t.Helper()
	path, err := build(t, disk)
	if err != nil {
		t.Fatal(err)
	}
	answers["stats -h"] = disk.Label
	for request, want := range answers {
		if got, err := exec.Command("/sbin/debugfs", "-R", request, path).CombinedOutput(); err != nil || !strings.Contains(string(got), want) {
			t.Errorf("%s: got %s (%v), want %q", request, got, err, want)
		}
	}
}

func TestRootHasTheImageAndItsMountPoints(t *testing.T) {
	image := archive(t,
		tar.Header{Name: "./", Typeflag: tar.TypeDir, Mode: 0o755},
		tar.Header{Name: "./usr/bin/su", Mode: 0o4755}, tar.Header{Name: "./usr/bin/twin", Typeflag: tar.TypeLink, Linkname: "./usr/bin/su"},
		tar.Header{Name: "lib", Typeflag: tar.TypeSymlink, Linkname: "usr/lib"},
		tar.Header{Name: "tmp", Typeflag: tar.TypeSymlink, Linkname: "/usr"},
		tar.Header{Name: "caches/wheel"}, tar.Header{Name: "usr/installed", Typeflag: tar.TypeLink, Linkname: "caches/wheel"},
		tar.Header{Name: "./etc/passwd"},
		tar.Header{Name: "device", Typeflag: tar.TypeBlock, Devmajor: 254})
	expect(t, imageOf(image, "/lib/shared"), map[string]string{
		"cat /usr/bin/twin": "usr/bin/su", "stat /usr/bin/su": "Mode:  0755", "cat /etc/passwd": "./etc/passwd\nsandpit:x:1000:",
		"stat /tmp": "Type: directory", "stat /dev": "Type: directory", "stat /usr/lib/shared": "Type: directory",
		"cat /usr/installed": "caches/wheel", "stat /device": "not found",
	})
}

func TestACacheIsReadableByAll(t *testing.T) {
	stream := archive(t, tar.Header{Name: "private/file", Mode: 0o600, Uid: 7})
	expect(t, cacheOf(bytes.NewReader(stream)), map[string]string{"stat /private": "Mode:  0755", "stat /private/file": "Mode:  0644"})
}

func TestNamesAndLinksMeanNothingOnTheHost(t *testing.T) {
	outside := t.TempDir()
	climbing := archive(t, tar.Header{Name: "../../../.." + outside + "/a"}, tar.Header{Name: outside + "/b"}, tar.Header{Name: "../../top"})
	expect(t, imageOf(climbing), map[string]string{"cat /top": "../../top"})
	for name, headers := range map[string][]tar.Header{
		"through a link":   {{Name: "link", Typeflag: tar.TypeSymlink, Linkname: outside}, {Name: "link/c"}},
		"below a file":     {{Name: "file"}, {Name: "file/deep/er/d"}},
		"link to the host": {{Name: "e", Typeflag: tar.TypeLink, Linkname: os.Args[0]}},
	} {
		if _, err := build(t, imageOf(archive(t, headers...))); err == nil {
			t.Errorf("%s: it was accepted", name)
		}
	}
	if written, _ := os.ReadDir(outside); len(written) != 0 {
		t.Errorf("the host got %v", written)
	}
}

func TestBrokenStreamsMakeNoDisk(t *testing.T) {
	whole := archive(t, tar.Header{Name: "file"})
	var huge bytes.Buffer
	if err := tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: maxBytes + 1}); err != nil {
		t.Fatal(err)
	}
	failsLate := func(_ context.Context, to io.Writer) error {
		_, _ = to.Write(whole)
		return errors.New("the daemon went away")
	}
	for want, disk := range map[string]Disk{
		`read "file": unexpected EOF`: imageOf(whole[:514]),
		"invalid tar header":          imageOf(bytes.Repeat([]byte("garbage!"), 200)),
		"larger than 32 GiB":          imageOf(huge.Bytes()),
		"the hash is wrong":           cacheOf(bytes.NewReader(whole), iotest.ErrReader(errors.New("the hash is wrong"))),
		"the daemon went away":        Root("image", "sha256:1", failsLate, nil),
	} {
		if _, err := build(t, disk); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestFolderIsCopiedAnewWhenItChanges(t *testing.T) {
	dir := t.TempDir()
	snapshot := func(changes ...error) Disk {
		disk, err := Folder(dir)
		if err := errors.Join(append(changes, err)...); err != nil {
			t.Fatal(err)
		}
		return disk
	}
	first := snapshot(os.WriteFile(filepath.Join(dir, "data"), []byte("one"), 0o600), os.Symlink("/etc/passwd", filepath.Join(dir, "link")),
		os.MkdirAll(filepath.Join(dir, "caf\xe9/in"), 0o755))
	expect(t, first, map[string]string{"cat /data": "one", "stat /data": "Mode:  0600", "stat /link": "Type: symlink", "stat /caf\xe9/in": "Type: directory"})
	if snapshot().Label != first.Label {
		t.Error("an unchanged folder got a new disk")
	}
	if snapshot(os.WriteFile(filepath.Join(dir, "data"), []byte("three"), 0o600)).Label == first.Label {
		t.Error("a changed folder kept its disk")
	}
	if _, err := Folder(filepath.Join(dir, "missing")); err == nil || !strings.Contains(err.Error(), "missing") {
		t.Errorf("a missing folder gave %v", err)
	}
}

func TestResolveFollowsLinksAndEndsOnLoops(t *testing.T) {
	links := map[string]string{"/var/run": "../run", "/run/x": "/opt", "/loop": "loop"}
	for name, want := range map[string]string{"/": "/", "/var/run/x/y": "/opt/y", "/var/lib": "/var/lib", "/loop/a": "/loop/a"} {
		if got := resolve(name, links); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}
