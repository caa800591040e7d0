package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

const module = "github.com/sandpit-run/sandpit"

func TestMain(m *testing.M) { testenv.Main(m) }

// shell runs commands in one directory, with none of the caller's Sandpit settings.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

func (s shell) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = s.dir, testenv.Environ(s.env...)
	return cmd
}

// run gives the stdout of a command that must succeed.
func (s shell) run(program string, args ...string) string {
	s.t.Helper()
	var stderr strings.Builder
	cmd := s.command(program, args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		s.t.Fatalf("%s: %v\n%s%s", cmd, err, stdout, &stderr)
	}
	return strings.TrimSpace(string(stdout))
}

func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o700); err != nil {
		t.Fatal(err)
	}
}

// newcomer is a user with an empty home directory.
func newcomer(t *testing.T) shell {
	testenv.Image(t, "python")
	home := t.TempDir()
	return shell{t, home, []string{
		"HOME=" + home, "XDG_DATA_HOME=", "XDG_STATE_HOME=", "XDG_CACHE_HOME=", "XDG_CONFIG_HOME=",
		"SANDPIT_DEPLOYMENT=" + testenv.Deployment(t),
	}}
}

func wantHello(t *testing.T, sandpit string) {
	t.Helper()
	user := newcomer(t)
	// The test of the first job covers the default runtimes, which take longer to start.
	user.env = append(user.env, "SANDPIT_RUNTIMES=docker")
	write(t, filepath.Join(user.dir, "hello.py"), "import os\nprint('hello from', os.getuid())\n")
	if got := user.run(sandpit, "run", "hello.py"); got != "hello from 1000" {
		t.Errorf("it printed %q", got)
	}
}

func TestTheArchiveWorksOutsideTheCheckout(t *testing.T) {
	t.Parallel()
	elsewhere := shell{t: t, dir: t.TempDir()}
	elsewhere.run("make", "-C", testenv.Root(t), "dist", "DIST="+elsewhere.dir, "VERSION=v1.2.3")
	name := "sandpit-v1.2.3-linux-" + elsewhere.run("go", "env", "GOARCH")
	elsewhere.run("tar", "-xzf", name+".tar.gz")
	if said := elsewhere.run("sh", "-c", name+"/deploy/setup.sh run gvisor 2>&1"); said != "" {
		t.Errorf("its set-up found something missing: %s", said)
	}
	// People link the program into their PATH, and the guest must still be found.
	elsewhere.run("ln", "-s", filepath.Join(name, "sandpit"), "sandpit")
	sandpit := filepath.Join(elsewhere.dir, "sandpit")
	if got := elsewhere.run(sandpit, "version"); !strings.Contains(got, "v1.2.3") {
		t.Errorf("its version is %q", got)
	}
	wantHello(t, sandpit)
}

func TestGoInstallFromAGitURL(t *testing.T) {
	t.Parallel()
	work := shell{t: t, dir: t.TempDir()}
	repository := filepath.Join(work.dir, "sandpit.git")
	work.run("git", "init", "--quiet", "--bare", repository)
	git := shell{t, testenv.Root(t), []string{"GIT_DIR=" + repository, "GIT_WORK_TREE=.", "GIT_CONFIG_GLOBAL=" + os.DevNull}}
	git.run("git", "add", "--all")
	git.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "--message", "A release")
	git.run("git", "tag", "v0.1.0")

	// A module cache of its own, filled from the real one. With -trimpath, what is already compiled still serves.
	work.env = []string{
		"GOPROXY=file://" + work.run("go", "env", "GOMODCACHE") + "/cache/download," + work.run("go", "env", "GOPROXY"),
		"GOFLAGS=" + work.run("go", "env", "GOFLAGS") + " -trimpath -modcacherw -ldflags=-s",
		"GOMODCACHE=" + filepath.Join(work.dir, "modules"), "GOBIN=" + work.dir, "GOPRIVATE=" + module, "GOSUMDB=off",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GIT_ALLOW_PROTOCOL=file", "CGO_ENABLED=0",
	}
	work.run("go", "install", module+"/cmd/...@latest")
	wantHello(t, filepath.Join(work.dir, "sandpit"))
}

func TestTheFirstJobShowsItsOutputHowItRanAndWhatComesNext(t *testing.T) {
	t.Parallel()
	got := newcomer(t).run(filepath.Join(testenv.Root(t), "deploy/examples/first-job.sh"), testenv.Sandpit(t))
	want := regexp.MustCompile(`^Hello from a sandbox\.\n(.+\n)+\nThat was \S+hello\.py: it succeeded in \d+ ms, in a fresh gvisor sandbox.*\n\nTry next:\n.* run -c `)
	if !want.MatchString(got) || strings.Contains(got, "{") {
		t.Errorf("it printed:\n%s", got)
	}
}

func TestSystemdAcceptsTheUnits(t *testing.T) {
	t.Parallel()
	units, err := filepath.Glob("systemd/*.service")
	if err != nil || len(units) != 3 {
		t.Fatal(units, err)
	}
	work := shell{t: t, dir: t.TempDir()}
	for _, unit := range units {
		text, err := os.ReadFile(unit)
		if err != nil {
			t.Fatal(err)
		}
		path := filepath.Join(work.dir, filepath.Base(unit))
		write(t, path, strings.ReplaceAll(string(text), "/usr/local/bin/sandpit", testenv.Sandpit(t)))
		work.run("chmod", "644", path)
		// An unknown key is only a warning.
		if said, err := work.command("systemd-analyze", "verify", path).CombinedOutput(); err != nil || strings.Contains(string(said), "sandpit-") {
			t.Errorf("%s: %v\n%s", unit, err, said)
		}
		_, command, _ := strings.Cut(string(text), "ExecStart=/usr/local/bin/sandpit")
		command, _, _ = strings.Cut(command, "\n")
		work.run("sh", "-c", `"$0"`+command+" --help", testenv.Sandpit(t))
	}
}
