// Package fuzzing holds what fuzz targets share. `make fuzz` runs them.
package fuzzing

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Scripts are seeds for Archive: a plain tree, and the known ways out of a folder.
var Scripts = []string{
	"d a\nf a/b text\nl a/c b\nh a/d a/b\nf4755 e\nc g\np i",
	"f ../secret x\nf /outside/secret x",
	"l a ..\nf a/secret x\nd700 a",
	"l a /outside/secret\nf a x\nh b a",
	"d a\nl a/b ..\nl c a/b/..\nh d c/secret\nh e a/b",
	"d a\nl a /outside\nf a/b x\nh c ../secret",
	"d .git\nf .git/config x\nf a/.GIT/b\nl c .git\nf c/d x",
}

var kinds = map[byte]byte{'f': tar.TypeReg, 'd': tar.TypeDir, 'l': tar.TypeSymlink, 'h': tar.TypeLink, 'c': tar.TypeChar, 'p': tar.TypeFifo}

// Archive makes a tar archive of a script, as a fuzzer seldom gets a header's checksum right.
// Each line has a kind with an optional mode, a name, and a file's content or a link's target.
func Archive(script string) []byte {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for line := range strings.SplitSeq(script, "\n") {
		words := append(strings.SplitN(line, " ", 3), "", "")
		if words[0] == "" {
			continue
		}
		header := &tar.Header{Typeflag: words[0][0], Name: words[1], Linkname: words[2], Mode: 0o755, ModTime: time.Unix(1e9, 0)}
		if kind, ok := kinds[header.Typeflag]; ok {
			header.Typeflag = kind
		}
		if mode, err := strconv.ParseUint(words[0][1:], 8, 12); err == nil {
			header.Mode = int64(mode)
		}
		if header.Typeflag == tar.TypeReg {
			header.Size, header.Linkname = int64(len(words[2])), ""
		}
		// What the format cannot hold is left out.
		if out.WriteHeader(header) == nil {
			_, _ = io.WriteString(out, words[2][:header.Size])
		}
	}
	_ = out.Close() // A buffer cannot fail.
	return archive.Bytes()
}

// Entries reads an archive that must be whole, and gives its headers and the contents of its files.
func Entries(t *testing.T, archive []byte) (headers []*tar.Header, contents map[string]string) {
	t.Helper()
	contents = map[string]string{}
	for in := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return headers, contents
		}
		must.Succeed(t, err)
		content, err := io.ReadAll(in)
		must.Succeed(t, err)
		headers, contents[header.Name] = append(headers, header), string(content)
	}
}

// Secret is the content of the file ../secret, or /outside/secret, that lies beside the folder of Confined.
const Secret = "\x00\nthe secret"

// Confined gives act an empty folder, and fails the test if anything outside that has changed. It needs root, as act runs on a
// thread with a root folder of its own, so that an escape harms nothing. So act may neither start goroutines nor end the test.
func Confined(t *testing.T, act func(folder string)) {
	t.Helper()
	const folder = "/outside/folder"
	root := t.TempDir()
	must.Succeed(t, os.MkdirAll(root+folder, 0o755), os.WriteFile(root+"/outside/secret", []byte(Secret), 0o600))
	before, done := describe(t, root, root+folder), make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine.
		err := syscall.Unshare(syscall.CLONE_FS)
		if err == nil {
			err = errors.Join(syscall.Chroot(root), syscall.Chdir("/"))
		}
		if err == nil {
			act(folder)
		}
		done <- err
	}()
	must.Succeed(t, <-done)
	if after := describe(t, root, root+folder); !maps.Equal(before, after) {
		t.Fatalf("outside the folder, %q became %q", before, after)
	}
}

func describe(t *testing.T, root, except string) map[string]string {
	found := map[string]string{}
	must.Succeed(t, filepath.Walk(root, func(name string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		if name == except && info.IsDir() {
			return fs.SkipDir
		}
		stat := info.Sys().(*syscall.Stat_t)
		content, _ := os.ReadFile(name) // A folder has none.
		found[name] = fmt.Sprint(stat.Ino, stat.Mode, stat.Uid, stat.Gid, stat.Nlink, stat.Mtim, string(content))
		return nil
	}))
	return found
}

// Pieces gives data at most size+1 bytes at a time, as a network might.
func Pieces(data []byte, size uint8) io.Reader { return &pieces{bytes.NewReader(data), int(size) + 1} }

type pieces struct {
	from io.Reader
	size int
}

func (p *pieces) Read(into []byte) (int, error) { return p.from.Read(into[:min(len(into), p.size)]) }
