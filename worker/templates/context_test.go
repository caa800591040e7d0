package templates

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

// archiveOf takes entries written as folder/, link->target, hardlink=>target and file=content.
func archiveOf(t testing.TB, modified time.Time, entries ...string) []byte {
	t.Helper()
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for _, entry := range entries {
		header, content := &tar.Header{Name: entry, Typeflag: tar.TypeDir, Mode: 0o644, ModTime: modified}, ""
		if name, target, found := strings.Cut(entry, "->"); found {
			header.Typeflag, header.Name, header.Linkname = tar.TypeSymlink, name, target
		} else if name, target, found := strings.Cut(entry, "=>"); found {
			header.Typeflag, header.Name, header.Linkname = tar.TypeLink, name, target
		} else if name, text, found := strings.Cut(entry, "="); found {
			header.Typeflag, header.Name, header.Size, content = tar.TypeReg, name, int64(len(text)), text
		}
		must.Succeed(t, out.WriteHeader(header))
		_, err := io.WriteString(out, content)
		must.Succeed(t, err)
	}
	must.Succeed(t, out.Close())
	return archive.Bytes()
}

func treeOf(t *testing.T, archive []byte) (*entry, error) {
	contents := &spool.Spool{}
	t.Cleanup(contents.Close)
	return readContext(t.Context(), bytes.NewReader(archive), contents)
}

func lastStep(t *testing.T, instructions string, archive []byte) step {
	t.Helper()
	files, err := treeOf(t, archive)
	must.Succeed(t, err)
	steps, _, err := stepsOf(t, "FROM a\n"+instructions, nil, files)
	must.Succeed(t, err)
	return steps[len(steps)-1]
}

func TestCopyTakesWhatDockerWould(t *testing.T) {
	archive := archiveOf(t, time.Now(), "./", "./a.txt=a", "b.txt=old", "b.txt=b", "src/lib/c.py=c", "src/", "src/up->../a.txt", "same=>a.txt",
		"out->/../../src/lib", "my file=m", "odd[1]=o", "loop->loop")
	for instruction, want := range map[string]string{
		"COPY a.txt b":                        `/workspace/b a.txt 644 "a"`,
		"COPY /a.txt .":                       `/workspace/ a.txt 644 "a"`,
		"COPY ../../a.txt /x/":                `/x/ a.txt 644 "a"`,
		"COPY --chmod=4750 *.txt /x":          `/x/ a.txt 4750 "a", b.txt 4750 "b"`,
		"COPY src /x":                         `/x/ lib/, lib/c.py 644 "c", up -> ../a.txt`,
		"COPY src/up same /x/":                `/x/ up 644 "a", same 644 "a"`,
		"COPY out /x":                         `/x/ c.py 644 "c"`,
		"COPY s*/*/?.py none* loo? /x":        `/x/ c.py 644 "c", loop -> loop`,
		`COPY ["my file", "odd[1]", "/x y/"]`: `/x y/ my file 644 "m", odd[1] 644 "o"`,
	} {
		step := lastStep(t, instruction, archive)
		to := step.copy.to
		if step.copy.intoFolder {
			to += "/"
		}
		if got := to + " " + strings.Join(copied(t, step), ", "); got != want {
			t.Errorf("%s: got %s, want %s", instruction, got, want)
		}
	}
}

func TestAStepChangesOnlyWithWhatItDependsOn(t *testing.T) {
	now := time.Now()
	files := archiveOf(t, now, "a=1", "b=2")
	seen := map[string]string{}
	for _, different := range []struct {
		instructions string
		archive      []byte
	}{
		{"RUN a", files}, {"RUN b", files}, {`RUN ["a"]`, files}, {"ENV A=1\nRUN a", files}, {"ARG A=2\nRUN a", files},
		{"USER sandpit\nRUN a", files}, {"WORKDIR /x\nRUN a", files},
		{"COPY a /x", files}, {"COPY a /x/", files}, {"COPY a /y", files}, {"COPY --chown=1 a /x", files}, {"COPY --chmod=600 a /x", files},
		{"COPY a /x", archiveOf(t, now, "a=2")}, {"COPY . /x", files}, {"COPY . /x", archiveOf(t, now, "a=1", "c=2")},
		{"COPY . /x", archiveOf(t, now, "a=1", "b->a")}, {"COPY . /x", archiveOf(t, now, "a=1", "b->c")}, {"COPY . /x", archiveOf(t, now, "a=1", "b/")},
	} {
		digest := string(lastStep(t, different.instructions, different.archive).digest)
		if earlier, found := seen[digest]; found {
			t.Errorf("%q counts as %q", different.instructions, earlier)
		}
		seen[digest] = different.instructions
	}
	later := archiveOf(t, now.Add(time.Hour), "unrelated=3", "a=1")
	if seen[string(lastStep(t, "# Moved down.\n\nENV A=1\ncopy   a /x", later).digest)] != "COPY a /x" {
		t.Error("times, other files or the layout changed a COPY")
	}
}

func TestBothEndsHonourDockerignore(t *testing.T) {
	const ignore = "\ufeff# Comment\r\n**/*.log\r\n/build\r\n!build/keep\r\nnode_modules/\r\n.dockerignore\r\n"
	entries := []string{
		".dockerignore=" + ignore, ".git/HEAD=h", "a.log=l", "build/junk=j", "build/keep=k", "node_modules/x/y=y", "src/caf\xe9=c", "src/deep.log=l",
	}
	const want = `.git/, .git/HEAD 644 "h", build/, build/keep 644 "k", link -> /etc/passwd, src/, src/caf` + "\xe9" + ` 644 "c"`
	dir := t.TempDir()
	for _, entry := range entries {
		name, content, _ := strings.Cut(entry, "=")
		name = filepath.Join(dir, name)
		must.Succeed(t, errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(content), 0o644), os.Chmod(name, 0o644)))
	}
	must.Succeed(t, errors.Join(os.Symlink("/etc/passwd", filepath.Join(dir, "link")), syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o644)))
	var packed, zipped bytes.Buffer
	must.Succeed(t, Pack(dir, &packed))
	out := gzip.NewWriter(&zipped)
	_, err := out.Write(archiveOf(t, time.Now(), append(entries, "link->/etc/passwd")...))
	must.Succeed(t, errors.Join(err, out.Close()))
	// The packed one has no .dockerignore left, so the worker cannot have done its work.
	for sender, archive := range map[string][]byte{"Pack": packed.Bytes(), "tar -cz": zipped.Bytes()} {
		if got := strings.Join(copied(t, lastStep(t, "COPY . .", archive)), ", "); got != want {
			t.Errorf("%s: got %s", sender, got)
		}
	}
}

func TestABadContextIsRefused(t *testing.T) {
	now := time.Now()
	var huge bytes.Buffer
	must.Succeed(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: 1 << 62}))
	var deep []string
	for i := range 101 {
		deep = append(deep, strings.Repeat("x", i+1)+strings.Repeat("/a", 1990)+"=")
	}
	for want, archive := range map[string][]byte{
		`"../a" lies outside`:             archiveOf(t, now, "b/../../a=1"),
		`"a" is both a folder and not`:    archiveOf(t, now, "a->/etc", "a/passwd=1"),
		`"b" is both a folder and not`:    archiveOf(t, now, "b/c=1", "b->/etc"),
		"a hard link to no file":          archiveOf(t, now, "a=>/etc/passwd"),
		"longer than 4096 bytes":          archiveOf(t, now, strings.Repeat("a", 4097)+"="),
		"more than 200000 files":          archiveOf(t, now, deep...),
		`limit of 2 GiB at "huge"`:        huge.Bytes(),
		"not a whole tar archive":         []byte("FROM sandpit/bash\n"),
		"unexpected EOF":                  archiveOf(t, now, "a=123")[:514],
		`.dockerignore: "[" is not a val`: archiveOf(t, now, ".dockerignore=a\n[\n"),
	} {
		_, err := treeOf(t, archive)
		wantRefusal(t, err, want)
	}
	away := errors.New("NATS is away")
	if _, err := FindDockerfile(io.MultiReader(bytes.NewReader(archiveOf(t, now, "a=1")[:600]), iotest.ErrReader(away)), "a"); !errors.Is(err, away) {
		t.Errorf("a failure of the source gave %v", err)
	}
}

func TestLinksCannotMultiplyTheWorkOfAContext(t *testing.T) {
	entries := []string{strings.Repeat("L", 3000) + "->.", "a->" + strings.Repeat("./", 1500) + "b", "b->" + strings.Repeat("./", 1500) + "f0"}
	for i := range 2500 {
		entries = append(entries, fmt.Sprintf("f%d=", i))
	}
	archive := archiveOf(t, time.Now(), entries...)
	files, err := treeOf(t, archive)
	must.Succeed(t, err)
	for instructions, want := range map[string]string{
		"COPY L*/L*/f* /x":                 "line 2: \"L*/L*/f*\" matches more or longer paths",
		"COPY a /x":                        `line 2: "a" is not in the context`,
		strings.Repeat("COPY f* /x\n", 81): "line 82: the sources of COPY come to more than 200000",
	} {
		_, _, err := stepsOf(t, "FROM a\n"+instructions, nil, files)
		wantRefusal(t, err, want)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := readContext(ctx, bytes.NewReader(archive), &spool.Spool{}); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled reading gave %v", err)
	}
}

func TestCopyNamesNothingOutsideItsDestination(t *testing.T) {
	path := rapid.Map(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "..", ".", "", "*"}), 1, 4), func(parts []string) string { return strings.Join(parts, "/") })
	anyEntry := rapid.Custom(func(t *rapid.T) string {
		name, target := path.Draw(t, "name")+"a", path.Draw(t, "target")
		return rapid.SampledFrom([]string{name + "/", name + "=1", name + "->" + target, name + "=>" + target}).Draw(t, "entry")
	})
	rapid.Check(t, func(r *rapid.T) {
		files, err := treeOf(t, archiveOf(t, time.Now(), rapid.SliceOfN(anyEntry, 0, 5).Draw(r, "entries")...))
		if err != nil {
			return
		}
		sources, _ := files.find(t.Context(), path.Draw(r, "source"))
		_ = (&copying{sources: sources}).each(func(header *tar.Header, _ *entry) error {
			if !filepath.IsLocal(header.Name) || filepath.Clean(header.Name) != header.Name {
				r.Fatalf("%q is copied", header.Name)
			}
			return nil
		})
	})
}
