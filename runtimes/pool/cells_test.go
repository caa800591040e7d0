package pool

import (
	"fmt"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

func withCells(t *testing.T, test func(r fixture)) {
	t.Helper()
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.cells.Store(true)
		r.warm(python)
		test(r)
	})
}

func TestOneSubpoolOfCellsServesEverySize(t *testing.T) {
	withCells(t, func(r fixture) {
		first := r.job(bigger, "key")
		r.expect("warm", first.Warm, true)
		r.expect("reused", first.Reused, false)
		second := r.job(python, "key")
		r.expect("sandbox", second.ID(), first.ID())
		r.expect("reused", second.Reused, true)
		r.expect("subpools", len(r.Stats()), 1)
	})
}

func TestTheFirstJobOfASizeBorrowsACellWhoseInterpreterHasOtherVariables(t *testing.T) {
	spec := func(queue, cpus string) runtimes.Spec {
		return runtimes.Spec{Image: "python", Ahead: &runtimes.Ahead{Interpreter: "python", Queue: queue, Env: []string{cpus}}}
	}
	withCells(t, func(r fixture) {
		r.warm(spec("a", "1"))
		lease, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.Docker, Spec: spec("a", "2")})
		r.expect("error", err, nil)
		r.expect("warm", lease.Warm, true)
		r.expect("its variable", fakeOf(lease).spec.Ahead.Env[0], "1")
		lease.Release(true)
		time.Sleep(time.Second)
		// These fail on a sandbox of another spec.
		r.expect("the second is warm", r.job(spec("a", "2"), "").Warm, true)
		r.expect("one with reuse is warm", r.job(spec("a", "3"), "key").Warm, false)
		r.expect("one of another queue is warm", r.job(spec("b", "2"), "").Warm, false)
	})
}

func TestKeptSpecsFollowARuntimeThatLosesItsCells(t *testing.T) {
	withCells(t, func(r fixture) {
		r.warm(bigger)
		r.job(python, "")
		r.job(python, "")
		r.cells.Store(false)
		time.Sleep(5 * time.Second)
		r.expect("stats", fmt.Sprint(r.Stats()), fmt.Sprint([]Stat{
			{Runtime: runtimes.Docker, Image: "python", Size: bigger.Size, Idle: minKept, Target: minKept},
			{Runtime: runtimes.Docker, Image: "python", Size: python.Size, Idle: minKept, Target: minKept},
		}))
		r.expect("live", r.seen().live, 2*minKept)
	})
}

func TestCellsAreReplacedBesideARunningJob(t *testing.T) {
	withCells(t, func(r fixture) {
		lease := r.acquire(python, "")
		r.expect("started as a spare", fakeOf(lease).spec.Spare, true)
		r.expect("starts at once", r.seen().starting, 0)
		time.Sleep(headStart)
		r.expect("starts under way", r.seen().starting, 1)
		r.acquire(python, "")
		r.acquire(python, "")
		r.expect("starts once two are missing", r.seen().starting, 2)
		lease.Release(true)
		r.expect("removals under way", r.seen().removing, 1)
	})
}

func TestNoJobWaitsForASpareStartThatYields(t *testing.T) {
	withCells(t, func(r fixture) {
		r.starved.Store(true)
		for range r.Stats()[0].Idle {
			r.job(python, "")
		}
		began := time.Now()
		lease := r.acquire(python, "")
		r.expect("wait", time.Since(began), cellTakes)
		r.expect("started as a spare", fakeOf(lease).spec.Spare, false)
	})
}

func TestCellsKeepUp(t *testing.T) {
	for name, load := range map[string]struct {
		together int
		period   time.Duration
	}{"20 a second": {1, 50 * time.Millisecond}, "160 a second on every slot": {4, 25 * time.Millisecond}} {
		t.Run(name, func(t *testing.T) {
			withCells(t, func(r fixture) {
				for range 200 {
					r.expect("warm", r.together(load.together, func() *Lease { return r.job(python, "") }), load.together)
					time.Sleep(load.period - jobTakes)
				}
				if wasted := r.seen().starts - 200*load.together; wasted > 2*r.config.Slots+minKept {
					r.t.Errorf("%d starts served no job", wasted)
				}
			})
		})
	}
}
