// Package capacity admits jobs by the memory that they may use, and by the CPU that they do use.
//
// A job reserves its largest step's memory and disk, its files, what earlier steps can leave, and six times a limit on output above 1 MiB.
// Beyond a job for each slot, a worker pulls only with room for one of the default size, or of its jobs' average if that is less.
// One replica at a time may borrow beyond its share of the host. The others make room within 3 s, as their jobs end,
// and until then the host can be overcommitted by their shares.
package capacity

import (
	"context"
	"errors"
	"sync"
	"time"
)

// ErrBusy refuses a job while another waits for memory. A line of them here would be out of
// other replicas' reach, and would make a quiet queue's job wait behind them all.
var ErrBusy = errors.New("another job is waiting for memory")

// loanPause is long enough for the end of a loan to be recorded, and for a waiting neighbour to ask.
const loanPause = 1200 * time.Millisecond

// Budget is one replica's share of a host's memory. Each job reserves once, for its peak, and
// none passes one that waits, so none starves and no two wait on each other.
type Budget struct {
	hostMB int
	hooks  Hooks
	freed  chan struct{}

	mutex     sync.Mutex
	usage     Usage
	loanEnded time.Time
}

// Hooks connect a budget to the rest of the worker.
type Hooks struct {
	// Borrow asks the host's other replicas for room beyond the share, and Repaid tells them that the loan has ended.
	Borrow func(ctx context.Context, mb int) bool
	Repaid func()
	// Changed is called whenever there may be more room, or Usage.Waiting has turned false.
	Changed func()
}

// Usage is a budget at one moment.
type Usage struct {
	LimitMB, UsedMB, BorrowedMB int
	// AsideMB is the part of LimitMB that live sandboxes have.
	AsideMB int
	// Waiting is set while a job waits for room. No more should be pulled until it has some.
	Waiting bool
}

// NewBudget starts with the whole host, until Share says otherwise.
func NewBudget(hostMB int, hooks Hooks) *Budget {
	return &Budget{hostMB: hostMB, hooks: hooks, freed: make(chan struct{}, 1), usage: Usage{LimitMB: hostMB}}
}

// Usage reports the budget's state.
func (b *Budget) Usage() Usage {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.usage
}

// Share divides the host among this replica and its neighbours, less what one of them has borrowed.
func (b *Budget) Share(neighbours, borrowedMB int) {
	sharers := neighbours + 1
	if borrowedMB > 0 {
		sharers = max(neighbours, 1)
	}
	b.locked(func() { b.usage.LimitMB = max(b.hostMB-borrowedMB, 0) / sharers })
	b.signal()
}

// SetAside keeps so much of the share from jobs. One that needs more than is left still runs, alone.
func (b *Budget) SetAside(mb int) {
	b.locked(func() { b.usage.AsideMB = mb })
	b.signal()
}

// Reserve waits for room, or gives ErrBusy.
func (b *Budget) Reserve(ctx context.Context, mb int) (release func(), err error) {
	mb = min(mb, b.hostMB)
	waits := false
	b.locked(func() {
		if b.usage.Waiting {
			err = ErrBusy
			return
		}
		waits = !b.take(mb)
		b.usage.Waiting = waits
	})
	if waits {
		err = b.wait(ctx, mb)
		b.locked(func() { b.usage.Waiting = false })
		b.hooks.Changed()
	}
	if err != nil {
		return nil, err
	}
	return b.releaser(mb), nil
}

// TryReserve gives a running job more room, if that is free and no job waits for it.
func (b *Budget) TryReserve(mb int) (release func(), ok bool) {
	b.locked(func() { ok = !b.usage.Waiting && b.take(mb) })
	if !ok {
		return nil, false
	}
	return b.releaser(mb), true
}

func (b *Budget) releaser(mb int) func() {
	return func() {
		b.locked(func() {
			if b.usage.UsedMB -= mb; b.usage.UsedMB == 0 && b.usage.BorrowedMB > 0 {
				b.usage.BorrowedMB, b.loanEnded = 0, time.Now()
				b.hooks.Repaid()
			}
		})
		b.signal()
	}
}

func (b *Budget) wait(ctx context.Context, mb int) error {
	for {
		var taken, mayBorrow bool
		b.locked(func() {
			taken = b.take(mb)
			// The loan is noted before it is asked for, or a check-in in between would end it.
			if mayBorrow = !taken && b.usage.UsedMB == 0 && time.Since(b.loanEnded) > loanPause; mayBorrow {
				b.usage.BorrowedMB = mb
			}
		})
		if mayBorrow {
			taken = b.hooks.Borrow(ctx, mb)
			b.locked(func() {
				if taken {
					b.usage.UsedMB = mb
				} else {
					b.usage.BorrowedMB = 0
				}
			})
		}
		if taken {
			return nil
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-b.freed:
		case <-time.After(loanPause / 4):
		}
	}
}

// take needs the lock.
func (b *Budget) take(mb int) bool {
	fits := b.usage.UsedMB+mb <= b.usage.LimitMB-b.usage.AsideMB
	if fits {
		b.usage.UsedMB += mb
	}
	return fits
}

func (b *Budget) locked(change func()) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	change()
}

func (b *Budget) signal() {
	b.hooks.Changed()
	select {
	case b.freed <- struct{}{}:
	default:
	}
}
