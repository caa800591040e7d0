package upload

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// Room shares out memory. A holder gets, or stands in line for, no more than half of it or one
// large share, so cannot shut the others out. It is safe for concurrent use.
type Room struct {
	all           *semaphore.Weighted
	half, largest int64
	patience      time.Duration

	mutex   sync.Mutex
	holders map[string]*allowance
}

type allowance struct {
	*semaphore.Weighted
	users int
}

// NewRoom is for shares that are kept as long as a job or a client likes. None counts as more than half.
func NewRoom(bytes int64, patience time.Duration) *Room { return newRoom(bytes, bytes/2, patience) }

func newRoom(bytes, largest int64, patience time.Duration) *Room {
	return &Room{all: semaphore.NewWeighted(bytes), half: bytes / 2, largest: largest, patience: patience, holders: map[string]*allowance{}}
}

// Reserve waits in line, and gives ErrBusy once the room's patience is over.
func (r *Room) Reserve(ctx context.Context, holder string, size int64) (release func(), err error) {
	if size <= smallBytes {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, r.patience, ErrBusy)
	defer cancel()
	own, ownShare, share := r.enter(holder), min(size, r.half), min(size, r.largest)
	if own.Acquire(ctx, ownShare) != nil {
		r.leave(holder)
		return nil, context.Cause(ctx)
	}
	giveUp := func() {
		own.Release(ownShare)
		r.leave(holder)
	}
	if r.all.Acquire(ctx, share) != nil {
		giveUp()
		return nil, context.Cause(ctx)
	}
	return func() {
		r.all.Release(share)
		giveUp()
	}, nil
}

func (r *Room) enter(holder string) *allowance {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.holders[holder] == nil {
		r.holders[holder] = &allowance{Weighted: semaphore.NewWeighted(r.half)}
	}
	r.holders[holder].users++
	return r.holders[holder]
}

func (r *Room) leave(holder string) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.holders[holder].users--; r.holders[holder].users == 0 {
		delete(r.holders, holder)
	}
}
