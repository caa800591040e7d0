package pool

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

var template = runtimes.Spec{Image: "python", Storage: runtimes.Storage{Root: []runtimes.Layer{{Key: "template"}}}}

// oneOff gives, in turn, an image of its own and a kept workspace of its own.
func oneOff(i int) runtimes.Spec {
	if i%2 == 0 {
		return runtimes.Spec{Image: fmt.Sprint("image-", i), ChosenImage: true}
	}
	return runtimes.Spec{Image: "python", Storage: runtimes.Storage{Workspace: []runtimes.Layer{{Key: fmt.Sprint(i)}}}}
}

func TestOneOffSpecsHoldNothingAndPushNothingOut(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.cells.Store(true)
		for range muchUsed {
			r.expect("a new template is warm", r.job(template, "").Warm, false)
			r.job(python, "")
			time.Sleep(time.Second)
		}
		before := r.seen()
		const jobs = 3 * maxCounted
		for i := range jobs {
			r.job(oneOff(i), "")
		}
		time.Sleep(2 * time.Second)
		r.expect("starts", r.seen().starts-before.starts, jobs)
		r.expect("sandboxes", r.seen().live, before.live)
		r.Pool.mu.Lock()
		r.expect("subpools", len(r.subpools), maxCounted+2)
		r.expect("images", len(r.backends[runtimes.Docker].images), 1)
		r.Pool.mu.Unlock()
		r.expect("the language is warm", r.job(python, "").Warm, true)
		r.expect("the template is warm", r.job(template, "").Warm, true)
		time.Sleep(rememberOnce)
		r.expect("pools that are left", len(r.Stats()), 1)
	})
}

func TestMuchUsedTemplatesGetOnlyTheMemoryThatLanguagesLeave(t *testing.T) {
	const cellMB = 4
	withPool(t, Config{Slots: 4, MemoryMB: 6 * cellMB}, func(r fixture) {
		r.cells.Store(true)
		r.warm(python)
		onDisk := template
		onDisk.Storage.OnDisk, onDisk.Size.DiskMB = true, 16000
		r.together(8, func() *Lease { return r.job(onDisk, "") })
		time.Sleep(2 * time.Second)
		// The template goes first, as the language's burst takes its memory away.
		r.expect("warm for the template", r.together(2, func() *Lease { return r.acquire(onDisk, "") }), 1)
		r.expect("warm for the language", r.together(5, func() *Lease { return r.acquire(python, "") }), 5)
	})
}

func TestACustomSpecThatCannotStartIsNotTriedWithoutAJob(t *testing.T) {
	withPool(t, Config{Slots: 4}, func(r fixture) {
		r.with(func() { r.away = true })
		for range 2 * muchUsed {
			_, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.Docker, Spec: runtimes.Spec{Image: "python", User: "unknown"}})
			r.expect("failed", err != nil, true)
		}
		time.Sleep(time.Minute)
		r.expect("starts", r.seen().starts, 2*muchUsed)
	})
}

func TestOnlyASandboxThatCanBeScrubbedIsReused(t *testing.T) {
	withCells(t, func(r fixture) {
		for want, specs := range map[bool][]runtimes.Spec{true: {oneOff(0)}, false: {template, oneOff(1), {Image: "python", User: "root"}}} {
			for _, spec := range specs {
				r.job(spec, "key")
				r.expect(spec.Key(), r.job(spec, "key").Reused, want)
			}
		}
		time.Sleep(maxCustomReuseWait + time.Second)
		r.expect("reused after a long wait", r.job(oneOff(0), "key").Reused, false)
	})
}

func TestLiveSandboxesComeWarm(t *testing.T) {
	withCells(t, func(r fixture) {
		kept, learned := runtimes.Spec{Image: "python", Live: true}, template
		learned.Live = true
		r.warm(kept)
		r.expect("one that is kept", r.acquire(kept, "").Warm, true)
		for range muchUsed {
			r.acquire(learned, "")
			time.Sleep(time.Second)
		}
		r.expect("one that is much used", r.acquire(learned, "").Warm, true)
	})
}

func TestNoCopyOfACheckpointWaitsInThePool(t *testing.T) {
	withCells(t, func(r fixture) {
		copied := runtimes.Spec{Image: "python", Live: true, Memory: &runtimes.Layer{Key: "checkpoint"}}
		before := r.seen()
		r.warm(copied)
		for range 2 * muchUsed {
			r.expect("warm", r.job(copied, "").Warm, false)
		}
		brief, cancel := context.WithTimeout(r.t.Context(), cellTakes/2)
		defer cancel()
		_, err := r.Acquire(brief, Request{Runtime: runtimes.Docker, Spec: copied})
		r.expect("given up", errors.Is(err, context.DeadlineExceeded), true)
		time.Sleep(cellTakes + 2*removeTakes)
		r.expect("starts", r.seen().starts-before.starts, 2*muchUsed+1)
		r.expect("sandboxes", r.seen().live, before.live)
	})
}
