// Package memory bounds the memory that large request bodies and results take, and shares it among tokens.
package memory

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// FreeBytes need no reservation. It is about what a connection costs anyway.
const FreeBytes = 8 << 10

// ErrBusy reports that no memory, or no disk, came free in time.
var ErrBusy = errors.New("the gateway has no room for another large body or answer just now")

// Budget is an amount of memory. One token holds or waits for no more than half of it, or a single
// larger reservation, so it cannot shut the others out. A Budget is safe for concurrent use.
type Budget struct {
	total           *semaphore.Weighted
	half, maxCharge int64
	maxWait         time.Duration

	mutex  sync.Mutex
	quotas map[string]*quota
}

// quota is one token's half of a budget. It is forgotten when no request uses it.
type quota struct {
	*semaphore.Weighted
	requests int
}

// NewBudget makes a budget in which a reservation above maxCharge counts as maxCharge, so that any size can be served.
func NewBudget(bytes, maxCharge int64, maxWait time.Duration) *Budget {
	return &Budget{total: semaphore.NewWeighted(bytes), half: bytes / 2, maxCharge: maxCharge, maxWait: maxWait, quotas: map[string]*quota{}}
}

// Reserve waits for memory, and returns ErrBusy if none has come free after maxWait.
func (b *Budget) Reserve(ctx context.Context, token string, size int64) (release func(), err error) {
	if size <= FreeBytes {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, b.maxWait, ErrBusy)
	defer cancel()
	own, ownCharge, charge := b.openQuota(token), min(size, b.half), min(size, b.maxCharge)
	if own.Acquire(ctx, ownCharge) != nil {
		b.closeQuota(token)
		return nil, context.Cause(ctx)
	}
	releaseQuota := func() {
		own.Release(ownCharge)
		b.closeQuota(token)
	}
	if b.total.Acquire(ctx, charge) != nil {
		releaseQuota()
		return nil, context.Cause(ctx)
	}
	return func() {
		b.total.Release(charge)
		releaseQuota()
	}, nil
}

func (b *Budget) openQuota(token string) *quota {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.quotas[token] == nil {
		b.quotas[token] = &quota{Weighted: semaphore.NewWeighted(b.half)}
	}
	b.quotas[token].requests++
	return b.quotas[token]
}

func (b *Budget) closeQuota(token string) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.quotas[token].requests--; b.quotas[token].requests == 0 {
		delete(b.quotas, token)
	}
}
