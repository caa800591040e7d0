package docker_test

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

func startLive(t *testing.T, runtime runtimes.Runtime) runtimes.Live {
	spec := specFor(t, "python")
	spec.Live = true
	live := start(t, runtime, spec).(runtimes.Live)
	must.Succeed(t, live.Resize(t.Context(), small), live.Load(t.Context(), runtimes.Load{}))
	return live
}

// cgroupOf gives a sandbox's limits on memory, processes and CPU time, under either version of cgroups.
func cgroupOf(t *testing.T, live runtimes.Live) (limits [3]int64) {
	process, err := live.Start(t.Context(), runtimes.Command{Exec: command("sh", "-c",
		`cd /sys/fs/cgroup; cat memory.max pids.max cpu.max memory/memory.limit_in_bytes pids/pids.max cpu/cpu.cfs_quota_us`)})
	must.Succeed(t, err)
	outcome, err := process.Wait(t.Context())
	must.Succeed(t, err)
	for i, field := range strings.Fields(string(outcome.Stdout.Data))[:len(limits)] {
		limits[i], err = strconv.ParseInt(field, 10, 64)
		must.Succeed(t, err)
	}
	return limits
}

func limitsFor(size runtimes.Size) [3]int64 {
	return [3]int64{guest.MemoryCap(size), guest.PidsCap(size), int64(size.CPUs * 100_000)}
}

func TestLiveSandboxes(t *testing.T) {
	inCellsAndContainers(t, func(t *testing.T, config docker.Config) {
		engine := newEngine(t, config)
		live := startLive(t, engine.Runtime(runtimes.Docker))

		t.Run("limits rise at once, and follow the use down", func(t *testing.T) {
			large := small
			large.MemoryMB, large.CPUs, large.Pids = 512, 0.75, 64
			must.Succeed(t, live.SetLimits(t.Context(), large))
			if got := cgroupOf(t, live); got != limitsFor(large) {
				t.Fatalf("raised to %v, not %v", got, limitsFor(large))
			}
			holding := make(chan struct{}, 2)
			hog := runtimes.Command{Exec: command("python3", "-c", "held = b'x' * (220 << 20); print(flush=True); input()"), OpenStdin: true}
			hog.OnOutput = func(bool, []byte) {
				select {
				case holding <- struct{}{}:
				default:
				}
			}
			process, err := live.Start(t.Context(), hog)
			must.Succeed(t, err)
			testenv.Await(t, "the memory is taken", holding)
			must.Succeed(t, live.SetLimits(t.Context(), small))
			if got, want := cgroupOf(t, live), limitsFor(small); got[0] <= want[0] || got[0] >= limitsFor(large)[0] || !slices.Equal(got[1:], want[1:]) {
				t.Errorf("lowered to %v, on the way to %v", got, want)
			}
			must.Succeed(t, process.Input(t.Context(), strings.NewReader("\n")))
			if outcome, err := process.Wait(t.Context()); err != nil || outcome.ExitCode != 0 || outcome.Signal != "" {
				t.Errorf("the program that held memory ended with %+v, %v", outcome, err)
			}
			testenv.Eventually(t, "the limits are back", func() bool { return cgroupOf(t, live) == limitsFor(small) })
			if usage, err := live.Usage(t.Context()); err != nil || usage.CPU <= 0 {
				t.Errorf("it has used %+v, %v", usage, err)
			}
		})

		t.Run("a deadline takes the place of the maximum age", func(t *testing.T) {
			endsWithin := func(least, most time.Duration) func() bool {
				return func() bool {
					resources, err := engine.Resources(t.Context())
					must.Succeed(t, err)
					return slices.ContainsFunc(resources, func(r runtimes.Resource) bool {
						return r.ID == live.ID() && time.Until(r.Deadline) > least && time.Until(r.Deadline) < most
					})
				}
			}
			testenv.Eventually(t, "it has a maximum age", endsWithin(time.Hour, 2*time.Hour))
			live.SetDeadline(time.Now().Add(72 * time.Hour))
			testenv.Eventually(t, "it may last for days", endsWithin(71*time.Hour, 73*time.Hour))
			live.SetDeadline(time.Time{})
			testenv.Eventually(t, "it has its maximum age again", endsWithin(time.Hour, 2*time.Hour))
		})

		t.Run("a janitor's kill is no limit", func(t *testing.T) {
			must.Succeed(t, engine.Remove(t.Context(), runtimes.Resource{Kind: runtimes.KindSandbox, ID: live.ID()}))
			testenv.Await(t, "it has ended", live.Done())
			if limit := live.Fatal(); limit != "" {
				t.Errorf("it was ended by the limit on %s", limit)
			}
		})
	})
}

func TestALiveSandboxThatLacksMemorySaysSo(t *testing.T) {
	t.Parallel()
	live := startLive(t, testenv.Engine(t).Runtime(runtimes.GVisor))
	// The guest would stop the program first, so it is told of more memory than the cell has.
	large := small
	large.MemoryMB = 4096
	must.Succeed(t, docker.GuestOf(live).SetLimits(t.Context(), large))
	_, _ = live.Start(t.Context(), runtimes.Command{Exec: command("python3", "-c", "while True: held = b'x' * (1 << 30)")}) // It may not live to answer.
	testenv.Await(t, "it has ended", live.Done())
	if limit := live.Fatal(); limit != runtimes.LimitMemory {
		t.Errorf("it was ended by %q", limit)
	}
}
