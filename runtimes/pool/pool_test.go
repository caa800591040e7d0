package pool

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

func TestAWarmSandboxServesOneJobAtOnce(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		began := time.Now()
		first := r.job(python, "")
		r.expect("time taken", time.Since(began), jobTakes)
		r.expect("warm", first.Warm, true)
		second := r.job(python, "")
		r.expect("same sandbox", first.ID() == second.ID(), false)
		time.Sleep(5 * time.Second)
		r.with(func() { r.expect("removed", fakeOf(first).removed, true) })
	})
}

func TestMissesWaitForBoundedStarts(t *testing.T) {
	withPool(t, Config{Slots: 32}, func(r fixture) {
		r.expect("warm", r.together(32, func() *Lease { return r.job(python, "") }), 0)
		time.Sleep(time.Minute)
		r.expect("most starts at once", r.seen().mostStarting, r.maxTasks())
		if most := r.seen().mostRemoving; most > r.maxTasks() {
			r.t.Errorf("%d removals ran at once", most)
		}
	})
}

func TestAnImageIsBuiltOnceAndDelaysNoOther(t *testing.T) {
	withPool(t, Config{Slots: 16}, func(r fixture) {
		ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
		defer cancel()
		errs := make(chan error)
		for range 8 {
			go func() {
				_, err := r.Acquire(ctx, Request{Runtime: runtimes.Docker, Spec: unbuilt})
				errs <- err
			}()
		}
		r.expect("starts", r.seen().starts, 1)
		began := time.Now()
		r.acquire(python, "")
		r.expect("wait", time.Since(began), startTakes)
		for range 8 {
			r.expect("error", <-errs, context.DeadlineExceeded)
		}
	})
}

func TestBackgroundTasksNeverRunBesideSpacedShortJobs(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		for i := range 200 {
			lease := r.acquire(python, "")
			time.Sleep(jobTakes)
			// The subpool grows during the first seconds.
			if seen := r.seen(); !lease.Warm || i > 20 && seen.starting+seen.removing > 0 {
				r.t.Fatalf("job %d: warm %v, beside %+v", i, lease.Warm, seen)
			}
			lease.Release(true)
			time.Sleep(250*time.Millisecond - jobTakes)
		}
	})
}

func TestALongJobHoldsTheRefillOnlyBriefly(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		r.acquire(python, "")
		time.Sleep(shortJob - time.Millisecond)
		r.expect("starts under way", r.seen().starting, 0)
		time.Sleep(time.Millisecond)
		r.expect("starts under way", r.seen().starting, 1)
	})
}

func TestEndlessShortJobsCannotStarveBackgroundTasks(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		used := fakeOf(r.job(python, ""))
		for began := time.Now(); time.Since(began) < maxTaskDelay+2*removeTakes; {
			r.job(python, "busy")
		}
		r.with(func() { r.expect("removed", used.removed, true) })
	})
}

func TestAnEmptySubpoolRefillsAtOnce(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		for range minKept {
			r.acquire(python, "")
		}
		r.expect("starts under way", r.seen().starting, minKept+1)
	})
}

func TestAnUncleanSandboxIsRemovedAtOnce(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python, bigger)
		r.acquire(bigger, "")
		lease := r.acquire(python, "key")
		lease.Release(false)
		lease.Release(true)
		r.expect("removals under way", r.seen().removing, 1)
		r.expect("reused", r.job(python, "key").Reused, false)
	})
}

func TestDeadAndOldSandboxesAreReplaced(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		killAll := func() {
			r.with(func() {
				for _, s := range r.sandboxes {
					s.die()
				}
			})
		}
		r.warm(python)
		killAll()
		time.Sleep(5 * time.Second)
		r.expect("starts", r.seen().starts, 2*minKept)
		r.expect("live", r.seen().live, minKept)

		killAll()
		r.expect("given a dead one", r.job(python, "").member.dead(), false)

		time.Sleep(runtimes.MaxIdle)
		r.expect("warm", r.job(python, "").Warm, true)
	})
}

func TestThePoolFollowsDemand(t *testing.T) {
	withPool(t, Config{Slots: 8}, func(r fixture) {
		burst := func() int { return r.together(8, func() *Lease { return r.job(bigger, "") }) }
		r.warm(python)
		r.expect("warm in the first burst", burst(), 0)
		time.Sleep(10 * time.Second)
		r.expect("warm in the second burst", burst(), 8)
		time.Sleep(5 * time.Minute)
		r.expect("live after a pause", r.seen().live, minKept+1)
		time.Sleep(rememberUsed)
		r.expect("live when idle", r.seen().live, minKept)
		r.expect("subpools", len(r.Stats()), 1)
		r.expect("stats", r.Stats()[0], Stat{Runtime: runtimes.Docker, Image: "python", Size: python.Size, Idle: 2, Target: 2})
	})
}

func TestTheBudgetIsSharedAndKept(t *testing.T) {
	withPool(t, Config{Slots: 16, MemoryMB: 100}, func(r fixture) {
		r.warm(python)
		r.together(16, func() *Lease { return r.job(bigger, "") })
		time.Sleep(10 * time.Second)
		r.expect("live", r.seen().live, 4)
		r.expect("the quiet spec is warm", r.job(python, "").Warm, true)
	})
}

func TestEndlessNewSpecsDoNotPileUp(t *testing.T) {
	withPool(t, Config{Slots: 4, MemoryMB: 1 << 20}, func(r fixture) {
		for memory := range 100 {
			r.job(runtimes.Spec{Image: "python", Size: runtimes.Size{MemoryMB: memory}}, "")
		}
		time.Sleep(10 * time.Second)
		r.expect("live", r.seen().live, maxLearned)
		r.expect("subpools", len(r.Stats()), maxLearned)
	})
}

func TestAnOutageIsRiddenOut(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		r.with(func() { r.away = true })
		r.together(minKept, func() *Lease { return r.job(python, "") })
		if _, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.Docker, Spec: python}); !errors.Is(err, errAway) {
			r.t.Errorf("a miss during the outage gave %v", err)
		}
		time.Sleep(time.Hour)
		if starts := r.seen().starts; starts > int(time.Hour/lastRetry)+20 {
			r.t.Errorf("%d starts were tried", starts)
		}
		r.with(func() { r.away = false })
		began := time.Now()
		r.job(python, "")
		if took := time.Since(began); took > 2*startTakes+jobTakes {
			r.t.Errorf("a job waited %v for the back-off", took)
		}
		time.Sleep(time.Minute)
		r.expect("live", r.seen().live, minKept)
	})
}

func TestAStartFromBeforeTheCallCannotFailIt(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.with(func() { r.away = true })
		r.Keep(runtimes.Docker, python)
		time.Sleep(startTakes / 2)
		r.with(func() { r.away = false })
		r.expect("warm", r.job(python, "").Warm, false)
	})
}

func TestStoppingRemovesEverything(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		r.job(bigger, "parked")
		held := r.acquire(python, "")
		r.job(python, "scrubbing")
		waiting := make(chan error)
		go func() {
			_, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.Docker, Spec: unbuilt})
			waiting <- err
		}()
		r.seen()
		r.expect("Run", r.stop(), nil)
		r.expect("a waiter", <-waiting, ErrClosed)
		r.expect("live", r.seen().live, 0)
		held.Release(true)
		_, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.Docker, Spec: python})
		r.expect("a late call", err, ErrClosed)
	})
}

func TestStoppingDuringAnOutageSaysWhatIsLeft(t *testing.T) {
	withPool(t, Config{}, func(r fixture) {
		r.warm(python)
		r.with(func() { r.away = true })
		if err := r.stop(); !errors.Is(err, errAway) {
			r.t.Errorf("Run gave %v", err)
		}
	})
}

func TestAnotherRuntimeNeverStandsIn(t *testing.T) {
	withPool(t, Config{}, func(r fixture) {
		r.warm(python)
		if _, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.GVisor, Spec: python}); err == nil {
			r.t.Error("a job for gvisor got a sandbox")
		}
	})
}
