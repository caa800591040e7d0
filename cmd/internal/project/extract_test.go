package project

import (
	"archive/tar"
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// archiveOf reads entries as "folder/", "link -> target", "name => hard link's target", "name |" for a FIFO, or a setuid file's name.
func archiveOf(t *testing.T, entries ...string) *bytes.Buffer {
	t.Helper()
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, entry := range entries {
		words := append(strings.Fields(entry), "", "")
		header := &tar.Header{Name: words[0], Linkname: words[2], Mode: 0o4755}
		header.Typeflag = map[string]byte{"": tar.TypeReg, "->": tar.TypeSymlink, "=>": tar.TypeLink, "|": tar.TypeFifo}[words[1]]
		var content []byte
		if strings.HasSuffix(entry, "/") {
			header.Typeflag = tar.TypeDir
		} else if header.Typeflag == tar.TypeReg {
			content, header.Size = []byte("new"), 3
		}
		must.Succeed(t, archive.WriteHeader(header))
		_, err := archive.Write(content)
		must.Succeed(t, err)
	}
	must.Succeed(t, archive.Close())
	return &buffer
}

func TestAnArchiveReachesNothingOutsideItsFolder(t *testing.T) {
	for _, c := range []struct {
		entries        []string
		skipped, fault string
	}{
		{entries: []string{"a/", "a/b/c", "a/up -> ../d", "d", "same => d", "same => d"}},
		{entries: []string{"mine-file"}},
		{entries: []string{"here -> .", "sly -> here/../secret"}},
		{entries: []string{"x -> ../secret", "y -> /etc", "a/z -> ../..", "pipe |"}, skipped: "x y a/z pipe"},
		{entries: []string{"a/up -> ..", "top => a/up", "far => ../secret", "near => mine-file"}, skipped: "top far near"},
		{entries: []string{".git/", ".git/config", "a/.GIT", "b/.git/hooks/x"}, skipped: ".git a/.GIT"},
		{entries: []string{"../secret"}, fault: "leads out"},
		{entries: []string{"/secret"}, fault: "leads out"},
		{entries: []string{"mine-folder/secret"}, fault: "in the way"},
		{entries: []string{"a/up -> ..", "a/up/out -> ../secret"}, fault: "in the way"},
		{entries: []string{"a/b/", "a -> ."}, fault: `"a"`},
		{entries: []string{"1", "2", "3", "4"}, fault: ErrTooLarge.Error()},
	} {
		t.Run(strings.Join(c.entries, ","), func(t *testing.T) {
			outer, err := filepath.EvalSymlinks(t.TempDir())
			folder, secret := filepath.Join(outer, "into"), filepath.Join(outer, "secret")
			write(t, secret, "old")
			must.Succeed(t, err, os.Mkdir(folder, 0o755), os.Symlink(secret, folder+"/mine-file"), os.Symlink(outer, folder+"/mine-folder"))
			var skipped []string
			extractor := Extractor{MaxBytes: 10, Skipped: func(path, _ string) { skipped = append(skipped, path) }}
			err = extractor.Extract(folder, archiveOf(t, c.entries...))
			if (err == nil) != (c.fault == "") || (err != nil && !strings.Contains(err.Error(), c.fault)) || strings.Join(skipped, " ") != c.skipped {
				t.Errorf("got %v, and skipped %v; want %q and %q", err, skipped, c.fault, c.skipped)
			}
			if text, _ := os.ReadFile(secret); string(text) != "old" {
				t.Errorf("the file outside holds %q", text)
			}
			must.Succeed(t, filepath.Walk(folder, func(name string, info fs.FileInfo, err error) error {
				if err != nil || strings.HasPrefix(info.Name(), "mine-") {
					return err
				}
				resolved, err := filepath.EvalSymlinks(name)
				if info.Mode()&fs.ModeSetuid != 0 || strings.HasPrefix(info.Name(), ".") || (!errors.Is(err, fs.ErrNotExist) && !strings.HasPrefix(resolved, folder)) {
					t.Errorf("%s is there as %v, and leads to %s", name, info.Mode(), resolved)
				}
				return nil
			}))
		})
	}
}
