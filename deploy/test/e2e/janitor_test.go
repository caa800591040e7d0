package e2e

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/janitor"
)

func remains(t *testing.T, deployment string) []string {
	t.Helper()
	left, err := testenv.Remains(deployment)
	must.Succeed(t, err)
	return left
}

func TestTheJanitorCleansUpAfterAWorkerWithNoServerUp(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	deployment, away := testenv.Deployment(t), testenv.HangsUp(t)
	shell := NewShell(t, Frugal...).With(
		"SANDPIT_DEPLOYMENT="+deployment, "SANDPIT_NATS_URL="+testenv.NATS(t), "SANDPIT_DATABASE_URL="+testenv.Postgres(t))
	cutOff := shell.With("SANDPIT_NATS_URL=nats://"+away, "SANDPIT_DATABASE_URL=postgres://sandpit@"+away+"/sandpit")

	// A worker with no container loses its guest's volume, and makes it again. Its spawner would stay for a minute.
	worker := shell.With("SANDPIT_WARM=none", "SANDPIT_POOL_MEMORY_MB=1", "SANDPIT_JANITOR_SCHEDULE=1s").Start(nil, "worker")
	worker.Await("worker started")
	spawners, err := testenv.Spawners(deployment)
	must.Succeed(t, err, exec.Command("docker", append([]string{"kill"}, spawners...)...).Run())
	worker.Await("no sandbox mounts it")
	if result := JSON[jobs.Result](shell.Run("run", "--json", shell.Write("job.sh", "echo hello"))); result.Stdout != "hello\n" || result.Attempts != 1 {
		t.Errorf("got %+v", result)
	}
	// With no pool it dies with no sandbox half started, which a janitor would spare for a minute.
	shell.Start(nil, "run", "-l", "bash", "-c", "echo began; sleep 280", "--timeout", "290").Await("began")
	worker.Signal(syscall.SIGKILL)
	worker.Wait()
	// It would have left this, had it been starting a spawner.
	must.Succeed(t, os.Mkdir(testenv.SocketDirPrefix(deployment)+"1", 0o700))

	cutOff.With("SANDPIT_DEPLOYMENT=").Run("janitor").Want(1, "SANDPIT_DEPLOYMENT")
	testenv.Eventually(t, "a dry run finds something", func() bool {
		return len(JSON[[]janitor.Action](shell.Run("janitor", "--dry-run", "--json").Want(0))) > 0
	})
	if _, volumes, err := testenv.Leftovers(deployment); len(volumes) == 0 {
		t.Error("a dry run removed the volumes", err)
	}
	scheduled := cutOff.Start(nil, "janitor", "--schedule", "@every 1s")
	testenv.Eventually(t, "nothing is left", func() bool { return len(remains(t, deployment)) == 0 })
	scheduled.Signal(syscall.SIGTERM)
	scheduled.Wait().Want(0, "cannot reach Postgres")
	cutOff.Run("janitor").Want(1, "cannot reach Postgres")
}

func TestTheJanitorAloneExpiresAndForgetsJobs(t *testing.T) {
	t.Parallel()
	shell := NewShell(t, "SANDPIT_NATS_URL="+testenv.NATS(t), "SANDPIT_DATABASE_URL="+testenv.Postgres(t))
	shell.Run("migrate").Want(0)
	shell.Run("submit", "--job", shell.Write("job.json", `{"id":"late","language":"bash","code":":","start_within_s":0.001}`)).Want(0)
	if table := shell.Run("janitor", "--history-retention", "1.5d").Want(0).Stdout; !strings.Contains(table, "default/late") {
		t.Errorf("the janitor printed:\n%s", table)
	}
	testenv.Eventually(t, "the row is deleted", func() bool {
		return strings.Contains(shell.Run("janitor", "--history-retention", "1s").Want(0).Stdout, "history")
	})
	shell.Run("janitor", "--schedule", "often").Want(1, `"often"`, "@every")
	for _, bad := range []string{"0d", "-1d", "1h1d", "d", "999999d", "soon"} {
		shell.Run("janitor", "--history-retention="+bad).Want(2, "--history-retention")
	}
}
