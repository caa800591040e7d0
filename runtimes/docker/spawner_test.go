package docker_test

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

func awaitRemoval(t *testing.T, container string) {
	t.Helper()
	testenv.Eventually(t, "the spawner and its cgroups are gone", func() bool {
		return len(testenv.Cgroups(container)) == 0 && dockerCLI(t, "ps", "--all", "--quiet", "--filter=id="+container) == ""
	})
}

func TestAKilledSpawnerEndsItsCellsAndIsReplaced(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		lost := startCell(t, runtime)
		dockerCLI(t, "kill", containerOf(lost))
		testenv.Await(t, "the cell ends", lost.Done())
		wantOutput(t, startCell(t, runtime), "echo again", "again\n")
		must.Succeed(t, lost.Destroy(t.Context()))
		awaitRemoval(t, containerOf(lost))
	})
}

func TestOnlyASpawnerThatStaysOutOfReachIsStopped(t *testing.T) {
	t.Parallel()
	runtime := testenv.Engine(t).Runtime(runtimes.Docker)
	spared := startCell(t, runtime)
	docker.FailDials(spared, 1)
	lost := startCell(t, runtime)
	if containerOf(lost) == containerOf(spared) {
		t.Fatal("the spawner was not retired")
	}
	docker.FailDials(lost, math.MaxInt64)
	wantOutput(t, startCell(t, runtime), "echo third", "third\n")
	testenv.Await(t, "the cell that is out of reach ends", lost.Done())
	wantOutput(t, spared, "echo unharmed", "unharmed\n")
}

func TestAJanitorKillsTheContainerOfAFrozenSpawner(t *testing.T) {
	t.Parallel()
	for name, freeze := range map[string][]string{"paused": {"pause"}, "stopped": {"kill", "--signal=STOP"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := docker.Config{Deployment: testenv.Deployment(t)}
			janitor := testenv.EngineWith(t, config)
			janitor.SetPatience(200 * time.Millisecond)
			sandbox := startCell(t, testenv.EngineWith(t, config).Runtime(runtimes.Docker))
			dockerCLI(t, append(freeze, containerOf(sandbox))...)
			testenv.Eventually(t, "the whole container is overdue", func() bool {
				return slices.ContainsFunc(resourcesOf(t, janitor, runtimes.KindSandbox), func(r runtimes.Resource) bool {
					return r.ID == containerOf(sandbox) && !r.Deadline.IsZero() && r.Deadline.Before(time.Now())
				})
			})
			// It could as well have frozen after the cell was listed.
			must.Succeed(t, janitor.Remove(t.Context(), runtimes.Resource{Kind: runtimes.KindSandbox, ID: sandbox.ID()}))
			testenv.Await(t, "the cell ends", sandbox.Done())
			awaitRemoval(t, containerOf(sandbox))
		})
	}
}

func TestAJanitorDoesNotBlameASpawnerForASlowDocker(t *testing.T) {
	t.Parallel()
	const patience = 1500 * time.Millisecond
	config := docker.Config{Deployment: testenv.Deployment(t)}
	runtime := testenv.EngineWith(t, config).Runtime(runtimes.Docker)
	overdue, spared := startCell(t, runtime), startCell(t, runtime)
	slow := alteredDaemon{tunnelStart: patience + 100*time.Millisecond}
	config.Host = slow.serve(t)
	janitor := testenv.EngineWith(t, config)
	janitor.SetPatience(patience)
	wantCells := func(when string, count int) {
		t.Helper()
		listed := resourcesOf(t, janitor, runtimes.KindSandbox)
		if len(listed) != count || !strings.Contains(listed[0].ID, "/") {
			t.Fatalf("%s: %+v", when, listed)
		}
	}
	wantCells("through a tunnel that is slow to start", 2)
	slow.stalls.Add(1)
	wantCells("after the tunnel has stalled", 2)
	slow.stalls.Add(1)
	must.Succeed(t, janitor.Remove(t.Context(), runtimes.Resource{Kind: runtimes.KindSandbox, ID: overdue.ID()}))
	wantCells("after a removal through a stalled tunnel", 1)
	wantOutput(t, spared, "echo unharmed", "unharmed\n")
}
