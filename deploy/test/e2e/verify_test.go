package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/runtimes/verify"
)

func TestVerifyReportsAndExitsByItsProbes(t *testing.T) {
	t.Parallel()
	shell := NewShell(t)
	report := JSON[verify.Report](shell.Run("verify", "--runtime", "docker", "--json", "--image", testenv.Image(t, "bash")).Want(0))
	if !report.Passed || report.Runtime != "docker" || len(report.Results) < 25 {
		t.Errorf("got %+v", report)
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
