package docker_test

import (
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/native"
)

func TestCPUTimeIsLimitedForEachStep(t *testing.T) {
	t.Parallel()
	cells, containers := testenv.Engine(t), newEngine(t, docker.Config{Deployment: testenv.Deployment(t), NoCells: true})
	for name, runtime := range map[string]runtimes.Runtime{
		"cell": cells.Runtime(runtimes.Docker), "gVisor cell": cells.Runtime(runtimes.GVisor),
		"gVisor container": containers.Runtime(runtimes.GVisor),
		"native":           native.Runtime{GuestPath: testenv.Guest(t)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sandbox := start(t, runtime, specFor(t, "bash"))
			const limit = 900 * time.Millisecond
			for _, c := range []struct {
				script string
				want   runtimes.Limit
			}{
				{"while :; do :; done & while :; do :; done", runtimes.LimitCPU},
				{"exec sleep 1", ""},
			} {
				step := command("sh", "-c", c.script)
				step.CPULimit = limit
				got := run(t, sandbox, step)
				if got.Limit != c.want || (got.CPU > limit) != (c.want != "") {
					t.Errorf("%s: ended with the limit %q, after %v of CPU time", c.script, got.Limit, got.CPU)
				}
			}
		})
	}
}
