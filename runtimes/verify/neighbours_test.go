package verify_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

// container gives the command line that runs a probe in a container of the test's own, with no network.
func container(t *testing.T, args ...string) []string {
	return append([]string{
		"docker", "run", "--rm", "--label=sandpit.deployment=" + testenv.Deployment(t), "--network=none", "--workdir=/",
		"--volume=" + testenv.Guest(t) + ":/sandpit-probe:ro",
	}, args...)
}

func through(prefix []string) execFunc {
	return func(ctx context.Context, _ runtimes.Sandbox, e runtimes.Exec) (runtimes.Outcome, error) {
		stdout, err := exec.CommandContext(ctx, prefix[0], slices.Concat(prefix[1:], e.Argv)...).Output()
		return runtimes.Outcome{Stdout: runtimes.Captured{Data: stdout}}, err
	}
}

// besideSpawner looks as root, with no filter and no masks, beside stand-ins for the spawner and its cgroups.
func besideSpawner(t *testing.T) runtimes.Runtime {
	const spawner = `
import socket, subprocess, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind("\0sandpit-spawner")
listener.listen()
sys.exit(subprocess.call(["sh", "-c", '"$@"; exit', "sh", *sys.argv[1:]]))`
	dir := t.TempDir()
	if err := os.Mkdir(filepath.Join(dir, "other"), 0o755); err != nil {
		t.Fatal(err)
	}
	for _, file := range []string{"cgroup.procs", "other/cgroup.procs"} {
		if err := os.WriteFile(filepath.Join(dir, file), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return answering(t, through(container(t,
		"--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined", "--security-opt=systempaths=unconfined",
		"--volume="+dir+":/.spawner:ro", "--volume="+dir+":/sys/fs/cgroup",
		testenv.Image(t, "python"), "python3", "-c", spawner)), probe.Look)
}

// oneUser gives two containers the same uid, from a range that neither distributions nor systemd hand out.
func oneUser(t *testing.T) runtimes.Runtime {
	prefix := container(t, "--interactive", fmt.Sprint("--user=", 60800+rand.IntN(300)), testenv.Image(t, "bash"))
	runtime := answering(t, through(prefix), probe.Share)
	others := runtime.command
	runtime.name = runtimes.Docker
	runtime.command = func(c runtimes.Command) runtimes.Command {
		if c.Argv[2] != probe.Hoard {
			return others(c)
		}
		c.Argv, c.Env = slices.Concat(prefix, c.Argv), os.Environ()
		return c
	}
	return runtime
}

type sharing struct{ runtimes.Sandbox }

func (sharing) SharesQuotas() bool { return true }

func TestSharedQuotasAreLeftAlone(t *testing.T) {
	t.Parallel()
	declared := answering(t, nil)
	declared.name = runtimes.Docker
	declared.start = func(ctx context.Context, r runtimes.Runtime, spec runtimes.Spec) (runtimes.Sandbox, error) {
		sandbox, err := r.Start(ctx, spec)
		return sharing{sandbox}, err
	}
	for _, runtime := range []runtimes.Runtime{answering(t, nil), declared} {
		if slices.ContainsFunc(run(t, verify.Full, runtime).Results, func(r verify.Result) bool { return strings.HasSuffix(r.Probe, "quotas") }) {
			t.Errorf("the quotas were tried on %s", runtime.Name())
		}
	}
}

func TestANeighbourThatHoldsNothingIsNoPass(t *testing.T) {
	t.Parallel()
	for script, want := range map[string]string{
		"exit":                "ended before",
		"echo 0; cat; exit 3": "exited with code 3",
		"echo none; cat":      "named no port",
	} {
		runtime := answering(t, nil)
		runtime.command = func(c runtimes.Command) runtimes.Command {
			c.Argv = []string{"sh", "-c", script}
			return c
		}
		_, err := verify.Full(t.Context(), verify.Config{Runtime: runtime, GuestPath: testenv.Guest(t)})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", script, err)
		}
	}
}
