package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/verify"
)

// watchForDeployment learns the name that a command makes up for its deployment, from the folder for a spawner's socket.
func watchForDeployment(t *testing.T, dir string) (name func() string) {
	watcher, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = unix.Close(watcher) })
	_, err = unix.InotifyAddWatch(watcher, dir, unix.IN_CREATE)
	must.Succeed(t, err)
	return func() string {
		events := make([]byte, 4096)
		_, err := unix.Read(watcher, events)
		found := regexp.MustCompile(`sandpit-spawner-([\w-]+)-\d+`).FindSubmatch(events)
		if found == nil {
			t.Fatal("no spawner was started:", err)
		}
		return string(found[1])
	}
}

func TestVerifyReportsAndExitsByItsProbes(t *testing.T) {
	t.Parallel()
	shell := NewShell(t)
	dir := t.TempDir()
	madeUp := watchForDeployment(t, dir)
	report := JSON[verify.Report](shell.With("RUNTIME_DIRECTORY="+dir).Run("verify", "--runtime", "docker", "--json", "--image", testenv.Image(t, "bash")).Want(0))
	if !report.Passed || report.Runtime != "docker" || len(report.Results) < 25 {
		t.Errorf("got %+v", report)
	}
	containers, volumes, err := testenv.Leftovers(madeUp())
	if folders, _ := os.ReadDir(dir); err != nil || len(containers)+len(volumes)+len(folders) > 0 {
		t.Errorf("it left %s, %s and %s: %v", containers, volumes, folders, err)
	}
	shell.Run("verify", "--runtime", "native").Want(1, "--unsafe-native")
	table := shell.Run("verify", "--runtime", "native", "--unsafe-native").Want(1).Stdout
	if !strings.Contains(table, "FAIL") || !strings.Contains(table, "To mend") {
		t.Errorf("verify printed:\n%s", table)
	}
}

// The hole is a mount of the worker's own temporary folder.
func TestAWorkerRefusesToStartWithAHoleInItsWalls(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	shared, err := os.MkdirTemp("/var/tmp", "shared")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(shared) })
	shell := NewShell(t, Frugal...).With(
		"SANDPIT_DEPLOYMENT="+testenv.Deployment(t), "SANDPIT_NATS_URL="+testenv.NATS(t), "SANDPIT_DATABASE_URL="+testenv.Postgres(t))
	if err := os.Chmod(shared, 0o755); err != nil {
		t.Fatal(err)
	}
	config := shell.Write("config.yaml", fmt.Sprintf("mounts: [{source: %[1]s, target: %[1]s}]\n", shared))
	shell.With("TMPDIR="+shared).Run("worker", "--config", config).Want(1, "host-files", shared, "mounts")
}
