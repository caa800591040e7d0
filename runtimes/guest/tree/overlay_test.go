package tree_test

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

func symlink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
}

func stat(t *testing.T, elements ...string) fs.FileInfo {
	t.Helper()
	info, err := os.Lstat(filepath.Join(elements...))
	must.Succeed(t, err)
	return info
}

func TestOnlyLinksThatStayInsideAreFollowed(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "work")
	must.Succeed(t, os.Mkdir(dir, 0o755), os.Mkdir(dir+"-twin", 0o755))
	overlay := restore(t, dir, archiveOf(t, tar.Header{Name: "v1/deep/conf", Mode: 0o640},
		symlink("relative", "v1"), symlink("absolute", dir+"/v1/"), symlink("chain", "absolute/deep/.."), symlink("round", "../work/v1"),
		symlink("conf", "chain/deep/conf"), symlink("dangling", "v2/new"), symlink("folder", "v1"),
		symlink("up", ".."), symlink("twin", dir+"-twin"), symlink("v1/far", "../up/missing"), symlink("loop", "loop")))
	for name, want := range map[string]string{
		"relative/a": "v1/a", "absolute/b/c": "v1/b/c", "chain/d": "v1/d", "round/e": "v1/e", "conf": "v1/deep/conf", "dangling": "v2/new", "folder": "folder",
	} {
		must.Succeed(t, write(overlay, name, name))
		if content, err := os.ReadFile(filepath.Join(dir, want)); string(content) != name {
			t.Errorf("%s: %s holds %q, %v", name, want, content, err)
		}
	}
	for name, cause := range map[string]string{
		"up/a": "leads out", "twin/a": "leads out", "relative/far/a": "leads out", "loop/a": "too many levels",
	} {
		for _, err := range []error{write(overlay, name, "x"), overlay.Remove(name)} {
			if err == nil || !strings.Contains(err.Error(), cause) || !strings.Contains(err.Error(), name) {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
	must.Succeed(t, overlay.Remove("absolute/b"), overlay.Remove("relative"), overlay.Remove("conf"))
	if _, err := os.Lstat(dir + "/v1/b"); err == nil || stat(t, dir, "v1/deep/conf").Mode() != 0o640 {
		t.Error("the wrong files were removed")
	}
}

func TestAnEditIsSeenByToolsThatCompareTimes(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	at := func(name string, modified time.Time) tar.Header {
		return tar.Header{Name: name, Mode: 0o644, ModTime: modified, Format: tar.FormatPAX}
	}
	overlay := restore(t, dir, archiveOf(t, at("a.c", now), at("a.out", now.Add(time.Hour)), at("odd", now.AddDate(50, 0, 0))))
	must.Succeed(t, write(overlay, "a.c", "changed"))
	if ahead := stat(t, dir, "a.c").ModTime().Sub(stat(t, dir, "a.out").ModTime()); ahead <= 0 || ahead > time.Second {
		t.Errorf("the source is %v newer than what a faster clock stamped", ahead)
	}

	overlay = restore(t, dir, archiveOf(t))
	must.Succeed(t, write(overlay, "m.py", "n = 1"), write(overlay, "__pycache__/m.pyc", ""))
	before := stat(t, dir, "m.py").ModTime()
	must.Succeed(t, write(overlay, "m.py", "n = 2"))
	if after := stat(t, dir, "m.py").ModTime(); after.Unix() <= before.Unix() || after.After(time.Now()) {
		t.Errorf("a Python source went from %v to %v", before, after)
	}
}

// randomTree fills dir, and gives the names of its regular files that have no second name.
func randomTree(t *testing.T, random *rand.Rand, dir string) (files []string) {
	names := []string{"a", "a b", "a.", "..a", "-", "é\xff", "x\ny", `\`, "*", "PaxHeaders.0", strings.Repeat("n", 255)}
	folders, all := []string{"."}, []string{}
	for range 40 {
		name := filepath.Join(folders[random.IntN(len(folders))], names[random.IntN(len(names))])
		full := filepath.Join(dir, name)
		if _, err := os.Lstat(full); err == nil {
			continue
		}
		switch kind := random.IntN(6); {
		case kind < 2:
			must.Succeed(t, os.Mkdir(full, 0o700|fs.FileMode(random.IntN(0o100))))
			folders, all = append(folders, name), append(all, full)
		case kind == 2:
			must.Succeed(t, os.Symlink([]string{"", "/", "../"}[random.IntN(3)]+names[random.IntN(len(names))], full))
		case kind == 3 && len(files) > 0:
			must.Succeed(t, os.Link(filepath.Join(dir, files[0]), full))
			files = files[1:]
		default:
			content := make([]byte, []int{0, 1, 4096, 1 << 16, 140_000}[random.IntN(5)])
			for range min(3, len(content)) {
				content[random.IntN(len(content))] = 'x'
			}
			must.Succeed(t, os.WriteFile(full, content, 0o400|fs.FileMode(random.IntN(0o400))))
			files, all = append(files, name), append(all, full)
		}
	}
	for _, full := range all {
		must.Succeed(t, os.Chtimes(full, time.Time{}, time.Unix(random.Int64N(2e9)-1e9, random.Int64N(1e9))))
	}
	return files
}

func TestRandomTreesMoveWholeAndTakeEdits(t *testing.T) {
	for seed := range uint64(15) {
		random, from, to := rand.New(rand.NewPCG(seed, 0)), t.TempDir(), t.TempDir()
		files := randomTree(t, random, from)
		var archive bytes.Buffer
		must.Succeed(t, tree.Pack(&archive, from, 1<<30))
		overlay := restore(t, to, &archive)
		contents := map[string][]byte{}
		for _, name := range files {
			var err error
			contents[name], err = os.ReadFile(filepath.Join(from, name))
			must.Succeed(t, err, write(overlay, name, string(contents[name])))
		}
		if want, got := describe(t, from), describe(t, to); !slices.Equal(want, got) {
			t.Fatalf("seed %d, with every file sent again:\nwant %.200q\n got %.200q", seed, want, got)
		}
		for _, name := range files {
			content, old, executable := contents[name], stat(t, from, name), random.IntN(3) == 0
			if len(content) == 0 || random.IntN(4) == 0 {
				content = append(content, 0)
			} else {
				content[random.IntN(len(content))]++
			}
			must.Succeed(t, overlay.WriteFile(name, executable, bytes.NewReader(content), int64(len(content))))
			got, err := os.ReadFile(filepath.Join(to, name))
			must.Succeed(t, err)
			edited := stat(t, to, name)
			rightMode := edited.Mode() == old.Mode()
			if executable {
				rightMode = edited.Mode()&0o100 != 0 && edited.Mode()|0o111 == old.Mode()|0o111
			}
			if !bytes.Equal(got, content) || !rightMode || !edited.ModTime().After(old.ModTime()) {
				t.Fatalf("seed %d, %q: %v at %v became %v at %v, or has other content", seed, name, old.Mode(), old.ModTime(), edited.Mode(), edited.ModTime())
			}
		}
	}
}
