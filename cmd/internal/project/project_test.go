package project

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

func write(t *testing.T, path, content string) {
	t.Helper()
	must.Succeed(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
}

func paths(in Input) (names []string) {
	for _, file := range in.Files {
		names = append(names, file.Path)
	}
	return slices.Sorted(slices.Values(names))
}

func TestAFolderLeavesOutWhatGitDoes(t *testing.T) {
	t.Chdir(t.TempDir())
	must.Succeed(t, exec.Command("git", "init", "--quiet", "--template=").Run())
	write(t, ".git/info/exclude", "private\n")
	write(t, ".gitignore", ".env\n/top\napp/from-above\n")
	write(t, "app/.gitignore", "\ufeff*.log\r\n!keep.log\r\n# note\r\nbuild/\r\n!build/wanted\r\n/anchored\r\ndocs/**\r\n!docs/index\r\n"+
		"**/a/b\r\n[!k]x\r\n{p,q}\r\nspaced  \r\n\\#hash\r\n[broken\r\n")
	write(t, "app/sub/.gitignore", "!*.log\nlocal\n")
	for name := range strings.FieldsSeq(`.env top from-above private x.log keep.log build/wanted sub/build anchored sub/anchored docs/index
		docs/other a/a/b a/c kx jx p {p,q} spaced #hash [broken sub/y.log sub/local local sub/.env`) {
		write(t, filepath.Join("app", name), name)
	}
	listed, err := exec.Command("git", "-C", "app", "-c", "core.excludesFile="+os.DevNull, "ls-files", "--others", "--exclude-standard").Output()
	var in Input
	must.Succeed(t, err, in.Add("app", "."))
	if want := strings.Fields(string(listed)); len(want) < 10 || !slices.Equal(paths(in), want) {
		t.Errorf("got  %q\nwant %q", paths(in), want)
	}
}

func TestAFolderGivesOnlyItsOwnPlainFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "outside", "secret")
	write(t, "app/tool", "\xff")
	write(t, "app/.git/config", "")
	must.Succeed(t, os.Chmod("app/tool", 0o755), os.Symlink("tool", "app/inner"), os.Symlink("../outside", "app/outer"), os.Symlink(".", "app/loop"),
		syscall.Mkfifo("app/fifo", 0o644), os.Symlink("app", "link"))
	var skipped []string
	in := Input{Skipped: func(path, _ string) { skipped = append(skipped, filepath.Base(path)) }}
	must.Succeed(t, in.Add("link", "in"))
	if !slices.Equal(paths(in), []string{"in/inner", "in/tool"}) || !slices.Equal(skipped, []string{"fifo", "loop", "outer"}) {
		t.Fatalf("took %q, and skipped %q", paths(in), skipped)
	}
	if tool := in.Files[1]; !tool.Executable || string(tool.Base64) != "\xff" {
		t.Errorf("got %+v", tool)
	}
}

func TestARepositoryArrivesWhole(t *testing.T) {
	t.Chdir(t.TempDir())
	git := func(folder string, args ...string) string {
		t.Helper()
		output, err := exec.Command("git", append([]string{"-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.com"}, args...)...).CombinedOutput()
		if err != nil {
			t.Fatalf("git %s: %v: %s", args, err, output)
		}
		return string(output)
	}
	write(t, "app/.gitignore", "*.pack\nconfig\nignored\n")
	write(t, "app/ignored", "")
	git("app", "init", "--template=")
	git("app", "add", ".")
	git("app", "commit", "--message=first")
	// This leaves .git/refs with no file in it.
	git("app", "gc")
	in := Input{Git: true}
	must.Succeed(t, in.Add("app", "copy"))
	for _, file := range in.Files {
		write(t, file.Path, file.Content+string(file.Base64))
	}
	if got := git("copy", "log", "--format=%s") + git("copy", "status", "--short", "--ignored") + git("copy", "fsck"); got != "first\n" || !in.HasRepository() {
		t.Errorf("got %q from %q", got, paths(in))
	}
}

func TestInputStopsWhereAJobWouldBeInvalid(t *testing.T) {
	in := Input{bytes: maxInputBytes - 2}
	if _, err := in.Read("small", strings.NewReader("12")); err != nil {
		t.Error(err)
	}
	if err := in.Add("/dev/zero", "endless"); err == nil || !strings.Contains(err.Error(), "64 MiB") {
		t.Errorf("got %v", err)
	}
	largest := jobs.Job{Language: "sh", Code: ":", StdinBase64: make([]byte, maxInputBytes-1)}
	must.Succeed(t, largest.Validate())
	if largest.Code += ":"; largest.Validate() == nil {
		t.Error("a job may hold more than Input takes")
	}
}

func TestArtifactsStayInTheirFolder(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "outside/file", "mine")
	write(t, "out/short", "old")
	must.Succeed(t, os.Symlink("../outside", "out/folder"), os.Symlink("../outside/file", "out/link"))
	artifacts := []jobs.Artifact{{Path: "short", Size: 9}}
	for _, path := range []string{"../outside/file", "folder/file", ".git/hooks/pre-commit", "a/.GIT/config", "link", "deep/er/plot.png"} {
		artifacts = append(artifacts, jobs.Artifact{Path: path, Size: 3})
	}
	saved, err := WriteArtifacts("out", artifacts, func(string) (io.ReadCloser, error) { return io.NopCloser(strings.NewReader("new")), nil })
	if saved != 2 || err == nil || !strings.Contains(err.Error(), "5 of 7") {
		t.Errorf("saved %d, %v", saved, err)
	}
	for path, want := range map[string]string{"outside/file": "mine", "out/short": "old", "out/link": "new", "out/deep/er/plot.png": "new"} {
		if got, err := os.ReadFile(path); string(got) != want {
			t.Errorf("%s holds %q, %v; want %q", path, got, err, want)
		}
	}
	if left, _ := filepath.Glob("out/.*"); len(left) > 0 {
		t.Errorf("%q is left", left)
	}
}
