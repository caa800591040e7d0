package capacity

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestNoJobPassesOneThatWaitsNorTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBudget(1000, Hooks{Changed: func() {}})
		random := rand.New(rand.NewPCG(3, 4))
		var group sync.WaitGroup
		var used, large atomic.Int64
		for range 600 {
			mb, duration := []int{10, 10, 300, 1000}[random.IntN(4)], time.Duration(1+random.IntN(900))*time.Millisecond
			behind := b.Usage().Waiting
			group.Go(func() {
				release, err := b.Reserve(t.Context(), mb)
				if behind != errors.Is(err, ErrBusy) {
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
		if large.Load() == 0 || b.Usage() != (Usage{LimitMB: 1000}) {
			t.Fatalf("%d large jobs ran, and the budget ended as %+v", large.Load(), b.Usage())
		}
	})
}

func TestAJobAboveTheShareWaitsForALoan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var granted atomic.Bool
		b := NewBudget(900, Hooks{Borrow: func(context.Context, int) bool { return granted.Load() }, Repaid: func() {}, Changed: func() {}})
		if b.Share(2, 500); b.Usage().LimitMB != 200 {
			t.Fatalf("beside a borrower: %+v", b.Usage())
		}
		if b.Share(2, 0); b.Usage().LimitMB != 300 {
			t.Fatalf("among three: %+v", b.Usage())
		}
		time.AfterFunc(time.Minute, func() { granted.Store(true) })
		began := time.Now()
		release, err := b.Reserve(t.Context(), 800)
		if err != nil || time.Since(began) < time.Minute || b.Usage().BorrowedMB != 800 {
			t.Fatalf("after %v: %+v, %v", time.Since(began), b.Usage(), err)
		}
		if release(); b.Usage().BorrowedMB != 0 {
			t.Fatal("the loan outlived the job")
		}
		began = time.Now()
		if _, err := b.Reserve(t.Context(), 800); err != nil || time.Since(began) < loanPause {
			t.Fatalf("the neighbours got no turn: %v, %v", time.Since(began), err)
		}
	})
}

func TestEveryGainOfRoomIsTold(t *testing.T) {
	var b *Budget
	toldMB := 0
	b = NewBudget(1000, Hooks{Changed: func() { toldMB = b.Usage().LimitMB - b.Usage().UsedMB }})
	release, _ := b.TryReserve(100)
	if b.Share(1, 0); toldMB != 400 {
		t.Errorf("after a new share, %d MB are known to be free", toldMB)
	}
	if release(); toldMB != 500 {
		t.Errorf("after a release, %d MB are known to be free", toldMB)
	}
}
