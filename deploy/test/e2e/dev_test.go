package e2e

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestDevKeepsItsDataAndServesWithoutAWorker(t *testing.T) {
	t.Parallel()
	dev := StartDev(t, "SANDPIT_QUEUE_MAX_JOBS=2")
	names := slices.Sorted(maps.Keys(dev.Env))
	if !slices.Equal(names, []string{"E2B_API_KEY", "E2B_API_URL", "E2B_SANDBOX_URL", "SANDPIT_DATABASE_URL", "SANDPIT_DEPLOYMENT", "SANDPIT_NATS_URL", "SANDPIT_SECRETS_KEY_FILE", "SANDPIT_TOKEN", "SANDPIT_URL"}) {
		t.Errorf("the file env has %v", names)
	}
	if info, err := os.Stat(filepath.Join(dev.Dir, "env")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file env is not private: %v, %v", info, err)
	}
	// With no server set, a command finds the one that runs on its data directory.
	local := NewShell(t, "SANDPIT_DIR="+dev.Dir)
	first := resultOf(local.Run("run", "--json", "-l", "bash", "-c", "echo before").Want(0))
	local.Run("dev", "--listen", ":0").Want(1, "another sandpit process is using it")
	dev.Stop()
	for line := range strings.Lines(dev.Log()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("a line of the log is not JSON: %s", line)
		}
	}
	if _, err := os.Stat(filepath.Join(dev.Dir, "env")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the file env is still there: %v", err)
	}

	dev.Start("--no-worker")
	shell := dev.Shell(t)
	if got := resultOf(shell.Run("get", first.ID).Want(0)); got.Stdout != "before\n" {
		t.Errorf("after a restart the result is %+v", got)
	}
	shell.Run("submit", "--id", "dropped", "-l", "bash", "-c", ":").Want(0)
	shell.Run("submit", "--id", "dropped", "-l", "bash", "-c", "other").Want(1, jobs.ReasonIDConflict)
	shell.Run("cancel", "dropped").Want(0)
	if got := resultOf(shell.Run("get", "--wait", "dropped").Want(0)); got.Status != jobs.StatusCancelled {
		t.Errorf("a cancelled job is %s", got.Status)
	}
	testenv.Eventually(t, "the cancelled job has left the queue", func() bool { return strings.Contains(shell.Run("status", "--json").Stdout, `"backlog":0`) })
	waiting := strings.Fields(shell.Pipe(bashLine("echo one")+bashLine("echo two"), "submit").Want(0).Stdout)
	shell.Pipe(bashLine(":"), "submit").Want(1, "the queue is full")
	if got := resultOf(shell.Run("get", waiting[1]).Want(0)); got.Status != jobs.StatusQueued {
		t.Errorf("a waiting job is %s", got.Status)
	}
	if status := shell.Run("status").Want(0).Stdout; !regexp.MustCompile(`(?s)default +2 .*No worker is up`).MatchString(status) {
		t.Errorf("the status is\n%s", status)
	}

	dev.Signal(syscall.SIGKILL)
	dev.Wait()
	dev.Start("--no-worker")
	shell = dev.Shell(t)
	batch := shell.Start(strings.NewReader(strings.Repeat(bashLine(":"), 3)), "batch", "--check", "--reuse")
	batch.Await("the queue is full")
	worker := shell.With(Frugal...).Start(nil, "worker", "--listen", "127.0.0.1:0", "--worker-id", "apart")
	batch.Wait().Want(0, "3 succeeded")
	if got := resultOf(shell.Run("get", "--wait", waiting[1]).Want(0)); got.Stdout != "two\n" || got.Worker != "apart" {
		t.Errorf("a job that waited through a crash has the result %+v", got)
	}
	if status := shell.Run("status").Want(0).Stdout; !regexp.MustCompile(`apart +ready`).MatchString(status) {
		t.Errorf("the status is\n%s", status)
	}
	t.Run("a second signal ends a drain", func(t *testing.T) { interruptDrain(t, dev.Shell(t), worker) })
}

func interruptDrain(t *testing.T, shell *Shell, worker *Call) {
	address := regexp.MustCompile(`"address":"([^"]+)"`).FindStringSubmatch(worker.Log())[1]
	probe := func(path string) int {
		response, err := http.Get("http://" + address + path)
		must.Succeed(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}
	shell.Start(nil, "run", "-l", "bash", "-c", "echo began; sleep 280", "--timeout", "290").Await("began")
	testenv.Eventually(t, "the worker is ready", func() bool { return probe("/readyz") == http.StatusOK })
	worker.Signal(syscall.SIGTERM)
	testenv.Eventually(t, "the worker is not ready", func() bool { return probe("/readyz") == http.StatusServiceUnavailable })
	if got := probe("/healthz"); got != http.StatusOK {
		t.Errorf("in a drain /healthz gives %d", got)
	}
	worker.Signal(syscall.SIGTERM)
	worker.Wait().Want(143)
}

func TestCallsShareAnEmbeddedStackThatEndsWithTheLast(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	deployment, dir := testenv.Deployment(t), t.TempDir()
	shell := NewShell(t, "SANDPIT_RUNTIMES=docker", "SANDPIT_DEPLOYMENT="+deployment, "SANDPIT_DIR="+dir)
	long := []string{"run", "-l", "bash", "-c", "echo began; sleep 280", "--timeout", "290"}
	killed, last := shell.Start(nil, long...), shell.Start(nil, long...)
	quick := shell.Start(nil, "run", shell.Write("hello.sh", "echo hello"))
	quick.Wait().Want(0).Prints("hello\n")
	killed.Await("began")
	last.Await("began")
	shell.With("SANDPIT_RUNTIME=gvisor").Run("run", "hello.sh").Want(125, "already running", "uses docker").Prints("")
	killed.Signal(syscall.SIGKILL)
	killed.Wait()
	last.Signal(syscall.SIGINT)
	last.Wait().Want(130)

	left := remains(t, deployment)
	if _, err := os.Stat(filepath.Join(dir, "env")); len(left) > 0 || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("after the last call %v are left, and the file env gives %v", left, err)
	}
	// The history needs no Docker; a job does, and says so in one line.
	shell = shell.With("DOCKER_HOST=unix://" + filepath.Join(shell.Dir, "no-docker"))
	if table := shell.Run("jobs", "--status", "succeeded").Want(0).Stdout; strings.Count(table, "succeeded") != 1 {
		t.Errorf("the history is\n%s", table)
	}
	if got := shell.Run("run", "hello.sh").Want(125, "cannot reach Docker", "start it"); strings.Count(got.Stderr, "\n") != 1 {
		t.Errorf("stderr is %q", got.Stderr)
	}
}

func TestByDefaultPythonRunsInGVisorAndAJobMayAskForDocker(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "python")
	shell := StartDev(t, "SANDPIT_RUNTIMES=", "SANDPIT_WARM=").Shell(t)
	lines := `{"language":"python","code":"print(1)"}` + "\n" + `{"language":"bash","code":"echo 1","runtime":"docker"}`
	var got []string
	for _, result := range Lines[jobs.Result](shell.Pipe(lines, "batch", "--timeout", "2m").Want(0)) {
		got = append(got, result.Runtime+" "+result.Stdout)
	}
	if !slices.Equal(got, []string{"gvisor 1\n", "docker 1\n"}) {
		t.Errorf("got %q", got)
	}
}
