package upgrade_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

// That release's janitor removes containers with the label sandpit.deployment and no deadline, and volumes that no container mounts.
func TestTheJanitorOf14233cbHasNoHoldOnASpawner(t *testing.T) {
	spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Size: runtimes.Size{MemoryMB: 64, CPUs: 1, Pids: 32, DiskMB: 8}}
	sandbox, err := testenv.Engine(t).Runtime(runtimes.Docker).Start(t.Context(), spec)
	must.Succeed(t, err)
	defer func() { must.Succeed(t, sandbox.Destroy(t.Context())) }()
	docker := func(args ...string) string {
		t.Helper()
		output, err := exec.Command("docker", args...).Output()
		must.Succeed(t, err)
		return strings.TrimSpace(string(output))
	}

	spawner, _, isCell := strings.Cut(sandbox.ID(), "/")
	if labels := docker("inspect", "--format={{json .Config.Labels}}", spawner); !isCell || strings.Contains(labels, `"sandpit.deployment"`) {
		t.Fatalf("the container of %s has the labels %s", sandbox.ID(), labels)
	}
	deployment := docker("inspect", `--format={{index .Config.Labels "sandpit.spawner"}}`, spawner)
	_, volumes, err := testenv.Leftovers(deployment)
	mounted := docker("inspect", "--format={{range .Mounts}}{{.Name}} {{end}}", spawner)
	if err != nil || len(volumes) != 1 || !strings.Contains(mounted, volumes[0]) {
		t.Errorf("the volumes are %s, and the spawner mounts %s: %v", volumes, mounted, err)
	}
}
