package pool

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

func TestAFollowerWaitsForTheScrub(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		first := r.job(python, "a")
		began := time.Now()
		second := r.acquire(python, "a")
		r.expect("wait", time.Since(began), scrubTakes)
		r.expect("sandbox", second.ID(), first.ID())
		r.expect("first reused", first.Reused, false)
		r.expect("second reused and warm", second.Reused && second.Warm, true)
	})
}

func TestReuseNeedsNoRefills(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.warm(python)
		r.together(4, func() (lease *Lease) {
			for range 500 {
				lease = r.job(python, "a")
			}
			return lease
		})
		r.expect("starts", r.seen().starts, minKept+4)
	})
}

func TestAFailedScrubCountAndAgeEndReuse(t *testing.T) {
	for name, wearOut := range map[string]func(r fixture){
		"a failed scrub": func(r fixture) {
			lease := r.acquire(python, "a")
			fakeOf(lease).unscrubbable = true
			lease.Release(true)
		},
		"death": func(r fixture) {
			lease := r.job(python, "a")
			time.Sleep(time.Second)
			fakeOf(lease).die()
		},
		"count": func(r fixture) {
			for range maxJobs {
				r.job(python, "a")
			}
		},
		"age": func(r fixture) {
			lease := r.acquire(python, "a")
			time.Sleep(maxAge)
			lease.Release(true)
		},
		"no follower": func(r fixture) {
			r.job(python, "a")
			time.Sleep(maxReuseWait + time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withPool(t, Config{Slots: 4}, func(r fixture) {
				wearOut(r)
				r.expect("reused", r.job(python, "a").Reused, false)
			})
		})
	}
}

func TestEndlessNewKeysStayWithinTheBudget(t *testing.T) {
	withPool(t, Config{Slots: 4, MemoryMB: 200}, func(r fixture) {
		for key := range 50 {
			r.job(python, fmt.Sprint(key))
		}
		time.Sleep(10 * time.Second)
		r.expect("live", r.seen().live, 8)
		r.expect("the latest key is reused", r.job(python, "49").Reused, true)
		r.expect("a fresh job is warm", r.job(python, "").Warm, true)
	})
}

// Whatever the order of jobs, cancels and faults, no sandbox passes from one key to another,
// none is handed out unscrubbed, no call hangs, and in the end only the idle fresh ones are left.
func TestRandomTraffic(t *testing.T) {
	for seed := range uint64(20) {
		withPool(t, Config{Slots: 6, MemoryMB: 250}, func(r fixture) {
			r.warm(python)
			var owners sync.Map
			var slots sync.WaitGroup
			for slot := range uint64(6) {
				random := rand.New(rand.NewPCG(seed, slot))
				slots.Go(func() {
					for range 100 {
						r.with(func() { r.away = random.IntN(20) == 0 })
						randomJob(r, random, &owners)
					}
				})
			}
			slots.Wait()
			r.with(func() { r.away = false })
			time.Sleep(rememberUsed + time.Minute)
			r.expect(fmt.Sprint("live with seed ", seed), r.seen().live, minKept)
			r.expect(fmt.Sprint("subpools with seed ", seed), len(r.Stats()), 1)
		})
	}
}

func randomJob(r fixture, random *rand.Rand, owners *sync.Map) {
	request := Request{
		Runtime:  runtimes.Docker,
		Spec:     []runtimes.Spec{python, bigger}[random.IntN(2)],
		ReuseKey: []string{"", "a", "a", "b"}[random.IntN(4)],
	}
	patience := []time.Duration{time.Millisecond, startTakes, time.Minute}[random.IntN(3)]
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	lease, err := r.Acquire(ctx, request)
	if err != nil {
		r.expect("a minute passed with no answer", patience == time.Minute && ctx.Err() != nil, false)
		return
	}
	s := fakeOf(lease)
	owner, used := owners.LoadOrStore(lease.ID(), request.ReuseKey)
	if s.dirty || used != lease.Reused || owner != request.ReuseKey || used && owner == "" || s.spec.Key() != request.Spec.Key() {
		r.t.Errorf("%+v got %+v, which served %q", request, s, owner)
	}
	s.dirty, s.unscrubbable = true, random.IntN(10) == 0
	time.Sleep(time.Duration(random.IntN(50)) * time.Millisecond)
	lease.Release(random.IntN(10) > 0)
}
