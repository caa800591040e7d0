package worker

import (
	"context"
	"errors"
	"sync"
	"time"
)

// errNoRoom hands a job back while another waits for memory. A line of them here would be out of
// other replicas' reach, and would make a quiet queue's job wait behind them all.
var errNoRoom = errors.New("another job is waiting for memory")

// loanPause is long enough for the end of a loan to be recorded, and for a waiting neighbour to ask.
const loanPause = 1200 * time.Millisecond

// budget admits jobs by the memory that they may use. Each job reserves once, for its peak, and
// none passes one that waits, so none starves and no two wait on each other.
type budget struct {
	// totalMB is for the whole host; limitMB is this replica's share of it.
	totalMB int
	// borrow asks the host's other replicas for room beyond the share, and repaid tells them of its end.
	borrow          func(ctx context.Context, mb int) bool
	repaid, changed func()
	freed           chan struct{}

	mutex sync.Mutex
	now   budgetState
}

type budgetState struct {
	limitMB, usedMB, borrowedMB int
	// waiting is set while a job waits for room; pulling more would only hoard them.
	waiting   bool
	loanEnded time.Time
}

func newBudget(totalMB int, borrow func(context.Context, int) bool, repaid, changed func()) *budget {
	return &budget{
		totalMB: totalMB, borrow: borrow, repaid: repaid, changed: changed,
		freed: make(chan struct{}, 1), now: budgetState{limitMB: totalMB},
	}
}

func (b *budget) state() budgetState {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.now
}

func (b *budget) update(change func(*budgetState)) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	change(&b.now)
}

// share divides the host among this replica and its neighbours, less what one of them has borrowed.
func (b *budget) share(neighbours, borrowedMB int) {
	sharers := neighbours + 1
	if borrowedMB > 0 {
		sharers = max(neighbours, 1)
	}
	b.update(func(now *budgetState) { now.limitMB = max(b.totalMB-borrowedMB, 0) / sharers })
	b.signal()
}

func (b *budget) signal() {
	select {
	case b.freed <- struct{}{}:
	default:
	}
}

func (b *budget) reserve(ctx context.Context, mb int) (release func(), err error) {
	mb = min(mb, b.totalMB)
	waits := false
	b.update(func(now *budgetState) {
		if now.waiting {
			err = errNoRoom
			return
		}
		waits = !now.take(mb)
		now.waiting = waits
	})
	if waits {
		err = b.await(ctx, mb)
		b.update(func(now *budgetState) { now.waiting = false })
		b.changed()
	}
	if err != nil {
		return nil, err
	}
	return func() {
		b.update(func(now *budgetState) {
			if now.usedMB -= mb; now.usedMB == 0 && now.borrowedMB > 0 {
				now.borrowedMB, now.loanEnded = 0, time.Now()
				b.repaid()
			}
		})
		b.signal()
	}, nil
}

func (s *budgetState) take(mb int) bool {
	fits := s.usedMB+mb <= s.limitMB
	if fits {
		s.usedMB += mb
	}
	return fits
}

func (b *budget) await(ctx context.Context, mb int) error {
	for {
		taken := false
		if b.update(func(now *budgetState) { taken = now.take(mb) }); taken {
			return nil
		}
		if now := b.state(); now.usedMB == 0 && time.Since(now.loanEnded) > loanPause {
			// Set first, or a check-in in between would end the loan.
			b.update(func(now *budgetState) { now.borrowedMB = mb })
			if b.borrow(ctx, mb) {
				b.update(func(now *budgetState) { now.usedMB = mb })
				return nil
			}
			b.update(func(now *budgetState) { now.borrowedMB = 0 })
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-b.freed:
		case <-time.After(loanPause / 4):
		}
	}
}
