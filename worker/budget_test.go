package worker

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestJobsAreAdmittedInOrderAndWithinTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget(1000, nil, func() {})
		random := rand.New(rand.NewPCG(3, 4))
		var group sync.WaitGroup
		var used atomic.Int64
		admitted := make([]time.Time, 300)
		for i := range admitted {
			mb, duration := []int{10, 10, 300, 1000}[random.IntN(4)], time.Duration(1+random.IntN(900))*time.Millisecond
			group.Go(func() {
				release, err := b.reserve(t.Context(), mb)
				if admitted[i] = time.Now(); err != nil || used.Add(int64(mb)) > 1000 {
					t.Errorf("job %d: %d MB in use, %v", i, used.Load(), err)
				}
				time.Sleep(duration)
				used.Add(int64(-mb))
				release()
			})
			synctest.Wait()
		}
		group.Wait()
		if !slices.IsSortedFunc(admitted, time.Time.Compare) || b.state() != (budgetState{limitMB: 1000}) {
			t.Fatalf("a job was overtaken, or the budget ended as %+v", b.state())
		}
	})
}

func TestAJobAboveTheShareWaitsForALoan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var granted atomic.Bool
		b := newBudget(900, func(context.Context, int) bool { return granted.Load() }, func() {})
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
	})
}
