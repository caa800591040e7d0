package worker

import (
	"context"
	"sync"
	"time"
)

// budget admits jobs by the memory that they may use, oldest first. Each job reserves once, for its
// largest step, so none starves and no two wait on each other.
type budget struct {
	// totalMB is for the whole host; limitMB is this replica's share of it.
	totalMB int
	// borrow asks the host's other replicas for room beyond the share.
	borrow  func(ctx context.Context, mb int) bool
	changed func()
	turn    chan struct{}
	freed   chan struct{}

	mutex sync.Mutex
	now   budgetState
}

type budgetState struct {
	limitMB, usedMB, borrowedMB int
	// waiting is set while a job waits for room; pulling more would only hoard them.
	waiting bool
}

func newBudget(totalMB int, borrow func(context.Context, int) bool, changed func()) *budget {
	return &budget{
		totalMB: totalMB, borrow: borrow, changed: changed,
		turn: make(chan struct{}, 1), freed: make(chan struct{}, 1), now: budgetState{limitMB: totalMB},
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
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if !b.take(mb) {
		if err := b.await(ctx, mb); err != nil {
			return nil, err
		}
	}
	return func() {
		b.update(func(now *budgetState) {
			if now.usedMB -= mb; now.usedMB == 0 {
				now.borrowedMB = 0
			}
		})
		b.signal()
	}, nil
}

func (b *budget) take(mb int) (taken bool) {
	b.update(func(now *budgetState) {
		if taken = now.usedMB+mb <= now.limitMB; taken {
			now.usedMB += mb
		}
	})
	return taken
}

func (b *budget) await(ctx context.Context, mb int) error {
	b.update(func(now *budgetState) { now.waiting = true })
	defer b.changed()
	defer b.update(func(now *budgetState) { now.waiting = false })
	for !b.take(mb) {
		if b.state().usedMB == 0 {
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
		case <-time.After(500 * time.Millisecond):
		}
	}
	return nil
}
