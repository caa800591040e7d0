package pool

import (
	"context"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Request asks for a sandbox.
type Request struct {
	Runtime string
	Spec    runtimes.Spec
	// ReuseKey, unless empty, allows a scrubbed sandbox that has served only this key.
	ReuseKey string
}

// Lease is a sandbox that one job holds until it calls Release.
type Lease struct {
	runtimes.Sandbox
	// Warm is set if the job did not wait for a start, and Reused if another job had the sandbox first.
	Warm, Reused bool

	pool       *Pool
	reuseGroup *reuseGroup
	member     *member
	taken      time.Time
}

// Acquire returns a warm sandbox, or else waits for the next one to be ready. The caller must Resize it before use, unless its spec has Memory.
// It fails only if ctx ends, the pool stops, or a start made after the call fails.
func (p *Pool) Acquire(ctx context.Context, request Request) (*Lease, error) {
	w, err := p.enqueue(request)
	if err != nil {
		return nil, err
	}
	select {
	case <-w.served:
	case <-ctx.Done():
		if p.withdraw(w) {
			return nil, context.Cause(ctx)
		}
	}
	return w.lease, w.err
}

// Release gives the sandbox back, and returns at once. Call it after the job has been answered:
// refills and removals may wait for it. Unless clean is set, the sandbox is destroyed without delay,
// and never reused. Later calls do nothing.
func (l *Lease) Release(clean bool) {
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, held := p.leases[l]; !held {
		return
	}
	delete(p.leases, l)
	defer p.wake()
	p.lastRelease = time.Now()
	if l.reuseGroup != nil {
		l.reuseGroup.leased--
	}
	switch {
	case !clean:
		p.toRemove = slices.Insert(p.toRemove, 0, &removal{member: l.member, urgent: true})
	case l.reuseGroup != nil && l.member.jobs < maxJobs && l.member.usable(p.lastRelease):
		l.reuseGroup.scrubbing++
		p.toScrub = append(p.toScrub, l)
	default:
		p.retire(l.member)
	}
}

// waiter is one call of Acquire.
type waiter struct {
	subpool *subpool
	// reuseGroup is nil unless the job allows reuse.
	reuseGroup *reuseGroup
	since      time.Time
	served     chan struct{}
	lease      *Lease
	err        error
}

// waiters are served oldest first.
type waiters []*waiter

func (q *waiters) pop() *waiter {
	w := (*q)[0]
	*q = slices.Delete(*q, 0, 1)
	return w
}

func (q *waiters) remove(w *waiter) {
	*q = slices.DeleteFunc(*q, func(other *waiter) bool { return other == w })
}

func (q *waiters) failAll(err error) {
	for len(*q) > 0 {
		q.pop().fail(err)
	}
}

func (w *waiter) fail(err error) {
	if w.reuseGroup != nil {
		w.reuseGroup.leased--
	}
	w.err = err
	close(w.served)
}

func (p *Pool) enqueue(request Request) (*waiter, error) {
	place, err := p.place(request.Runtime, request.Spec)
	if err != nil {
		return nil, err
	}
	if !request.Spec.Reusable() {
		request.ReuseKey = ""
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, ErrClosed
	}
	s := p.subpoolFor(place)
	defer p.wake()
	now := time.Now()
	p.retireUnusable(s, now)
	w := &waiter{subpool: s, since: now, served: make(chan struct{})}
	s.demand.lastUse = now
	// A key that already has sandboxes reuses them, and adds no demand for fresh ones.
	if s.reuseGroups[request.ReuseKey] == nil {
		s.demand.record(now)
	}
	if request.ReuseKey == "" || !p.takeReused(w, request.ReuseKey) {
		p.takeFresh(w)
	}
	return w, nil
}

func (p *Pool) takeFresh(w *waiter) {
	s := w.subpool
	s.idle = p.retireIf(s.idle, (*member).dead)
	// A reused sandbox would keep the wrong interpreter for all its jobs.
	if len(s.idle)+s.target == 0 && w.reuseGroup == nil {
		s = p.lenderFor(s)
	}
	if len(s.idle) == 0 {
		s.waiters = append(s.waiters, w)
		return
	}
	m := s.idle[0]
	s.idle = slices.Delete(s.idle, 0, 1)
	p.serve(w, m, true)
}

func (p *Pool) serve(w *waiter, m *member, warm bool) {
	w.lease = &Lease{
		Sandbox: m.sandbox, Warm: warm, Reused: m.jobs > 0,
		pool: p, reuseGroup: w.reuseGroup, member: m, taken: time.Now(),
	}
	m.jobs++
	p.leases[w.lease] = struct{}{}
	close(w.served)
}

// withdraw reports false if the waiter has just been served.
func (p *Pool) withdraw(w *waiter) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case <-w.served:
		return false
	default:
	}
	w.subpool.waiters.remove(w)
	if w.reuseGroup != nil {
		w.reuseGroup.waiters.remove(w)
		w.reuseGroup.leased--
	}
	return true
}
