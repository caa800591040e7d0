package worker

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestNoJobPassesOneThatWaitsNorTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget(1000, nil, nil, func() {})
		random := rand.New(rand.NewPCG(3, 4))
		var group sync.WaitGroup
		var used, large atomic.Int64
		for range 600 {
			mb, duration := []int{10, 10, 300, 1000}[random.IntN(4)], time.Duration(1+random.IntN(900))*time.Millisecond
			behind := b.state().waiting
			group.Go(func() {
				release, err := b.reserve(t.Context(), mb)
				if behind != errors.Is(err, errNoRoom) {
					t.Errorf("behind a waiting job: %v; got %v", behind, err)
				}
				if err != nil {
					return
				}
				if large.Add(int64(mb / 1000)); used.Add(int64(mb)) > 1000 {
					t.Errorf("%d MB in use", used.Load())
				}
				time.Sleep(duration)
				used.Add(int64(-mb))
				release()
			})
			synctest.Wait()
			time.Sleep(100 * time.Millisecond)
			synctest.Wait()
		}
		group.Wait()
		if large.Load() == 0 || b.state() != (budgetState{limitMB: 1000}) {
			t.Fatalf("%d large jobs ran, and the budget ended as %+v", large.Load(), b.state())
		}
	})
}

func TestTheReservationCoversWhatStepsCarry(t *testing.T) {
	build := plan.Step{Kind: jobs.KindBuild, Limits: jobs.Limits{MemoryMB: 2048, DiskMB: 1024}}
	run := plan.Step{Kind: jobs.KindRun, Limits: jobs.Limits{MemoryMB: 256, DiskMB: 128}}
	for want, steps := range map[int][]plan.Step{
		389: {run, run, run}, 3077: {build, run}, 3205: {run, build}, 4362: {build, run, build, run},
	} {
		if got := peakMB(steps, 5<<20); got != want {
			t.Errorf("got %d MB, want %d", got, want)
		}
	}
}

func TestAJobAboveTheShareWaitsForALoan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var granted atomic.Bool
		b := newBudget(900, func(context.Context, int) bool { return granted.Load() }, func() {}, func() {})
		if b.share(2, 500); b.state().limitMB != 200 {
			t.Fatalf("beside a borrower: %+v", b.state())
		}
		if b.share(2, 0); b.state().limitMB != 300 {
			t.Fatalf("among three: %+v", b.state())
		}
		time.AfterFunc(time.Minute, func() { granted.Store(true) })
		began := time.Now()
		release, err := b.reserve(t.Context(), 800)
		if err != nil || time.Since(began) < time.Minute || b.state().borrowedMB != 800 {
			t.Fatalf("after %v: %+v, %v", time.Since(began), b.state(), err)
		}
		if release(); b.state().borrowedMB != 0 {
			t.Fatal("the loan outlived the job")
		}
		began = time.Now()
		if _, err := b.reserve(t.Context(), 800); err != nil || time.Since(began) < loanPause {
			t.Fatalf("the neighbours got no turn: %v, %v", time.Since(began), err)
		}
	})
}
