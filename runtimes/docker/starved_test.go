package docker_test

import (
	"errors"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// The step shares one CPU with busy neighbours, so it is starved however idle the machine is. It is judged by the
// CPU time that it got, so the machine may be busy too.
func TestAStarvedStepGetsItsTime(t *testing.T) {
	t.Parallel()
	const spin, timeout, neighbours = "while :; do :; done", 400 * time.Millisecond, 3
	engine := newEngine(t, docker.Config{Deployment: testenv.Deployment(t)})
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sandbox := start(t, engine.Runtime(name), specFor(t, "bash"))
			for range neighbours {
				_, err := start(t, engine.Runtime(name), specFor(t, "bash")).Start(t.Context(), runtimes.Command{Exec: command("sh", "-c", spin)})
				must.Succeed(t, err)
			}
			dockerCLI(t, "update", "--cpuset-cpus", "0", containerOf(sandbox))
			must.Succeed(t, sandbox.Resize(t.Context(), small))
			step := func(timeout time.Duration, argv ...string) runtimes.Exec {
				// With a limit on it, gVisor's CPU time is the host's count.
				return runtimes.Exec{Argv: argv, Timeout: timeout, MostStarved: patient, CPULimit: time.Hour}
			}

			for _, script := range []string{spin, "while :; do (:); done", "for i in 1 2 3 4; do " + spin + " & done; wait"} {
				got := run(t, sandbox, step(timeout, "sh", "-c", script))
				if got.Limit != runtimes.LimitTime || got.Starved < timeout || got.CPU < timeout/2 || got.CPU > 3*timeout {
					t.Errorf("%s: ended with the limit %q after %v, of which %v starved, with %v of CPU time", script, got.Limit, got.Wall, got.Starved, got.CPU)
				}
			}
			unlimited := step(timeout, "sh", "-c", spin)
			unlimited.CPULimit = 0
			if got := run(t, sandbox, unlimited); got.CPU > 2*timeout {
				t.Errorf("a step that was starved for %v of %v reports %v of CPU time", got.Starved, got.Wall, got.CPU)
			}
			if got := run(t, sandbox, step(time.Second, "sleep", "2")); got.Limit != runtimes.LimitTime {
				t.Errorf("a sleeper ended with the limit %q after %v, of which %v starved", got.Limit, got.Wall, got.Starved)
			}
			impatient := step(3*time.Second, "sh", "-c", spin)
			impatient.MostStarved = time.Millisecond
			if _, err := sandbox.Exec(t.Context(), impatient); !errors.Is(err, runtimes.ErrStarved) {
				t.Errorf("past the bound: got %v", err)
			}
		})
	}
}
