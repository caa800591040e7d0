// Package pool keeps started sandboxes ready, so that nothing boots on a job's path.
//
// Sandboxes of one runtime and spec share a subpool, which serves many sizes if the runtime can resize.
// Acquire and Release only move them about under a lock.
// One loop, in Run, compares each subpool with its demand and starts the slow work (starts,
// scrubs and removals) in goroutines of its own.
package pool

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// DefaultMemoryMB is the budget for idle sandboxes when Config gives none.
const DefaultMemoryMB = 512

// ErrClosed is Acquire's answer once Run has been told to stop.
var ErrClosed = errors.New("the sandbox pool has stopped")

// Config sets a pool up. Only Runtimes is required.
type Config struct {
	Runtimes []runtimes.Runtime
	// Slots is how many jobs start at once. It bounds how far one subpool grows.
	Slots int
	// MemoryMB is what idle sandboxes may hold together: their real use, not their limits.
	MemoryMB int
	// CPUs sets how many starts and removals run at once. The default is this machine's count.
	CPUs int
	Log  *slog.Logger
	// OnStart, if set, is called after every attempt to start a sandbox.
	OnStart func(runtime string, took time.Duration, err error)
}

// Pool hands out sandboxes. It is safe for concurrent use.
type Pool struct {
	config   Config
	backends map[string]*backend
	changed  chan struct{}
	tasks    sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	subpools map[subpoolKey]*subpool
	leases   map[*Lease]struct{}
	// kept holds what Keep was given. It was last matched with subpools at regrouped.
	kept      []placement
	regrouped time.Time
	// lastRelease is when a job was last answered.
	lastRelease time.Time
	toScrub     []*Lease
	toRemove    []*removal
	// removing leaves out the removals that yield.
	removing int
}

// backend is a runtime, and the starts under way in it.
type backend struct {
	runtimes.Runtime
	// starting leaves out first starts of an image, which may wait minutes for a build or a pull.
	// It also leaves out spare starts that yield, as jobs must not queue behind those.
	starting int
	images   map[string]imageState

	// resizing is nil if the sandboxes' sizes are fixed. yields is its answer in the latest pass.
	resizing runtimes.Resizing
	yields   bool
	// These count the tasks under way that yield.
	yieldingStarts, yieldingRemovals int
}

// New returns a pool that does nothing until Run is called.
func New(config Config) *Pool {
	config.Slots = max(config.Slots, 1)
	config.MemoryMB = cmp.Or(config.MemoryMB, DefaultMemoryMB)
	config.CPUs = cmp.Or(config.CPUs, runtime.GOMAXPROCS(0))
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	p := &Pool{
		config:   config,
		backends: map[string]*backend{},
		changed:  make(chan struct{}, 1),
		subpools: map[subpoolKey]*subpool{},
		leases:   map[*Lease]struct{}{},
	}
	for _, r := range config.Runtimes {
		resizing, _ := r.(runtimes.Resizing)
		p.backends[r.Name()] = &backend{Runtime: r, resizing: resizing, images: map[string]imageState{}}
	}
	return p
}

// Keep holds sandboxes of this spec ready even when no job asks for them.
func (p *Pool) Keep(runtime string, spec runtimes.Spec) {
	place, err := p.place(runtime, spec)
	if err != nil {
		p.config.Log.Error("cannot keep sandboxes warm", "error", err)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.kept = append(p.kept, place)
	p.subpoolFor(place).demand.kept = true
	p.wake()
}

// Run keeps the pool filled until ctx ends. Then it removes every sandbox, leased ones too, and reports
// any that it had to leave to a janitor.
func (p *Pool) Run(ctx context.Context) error {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		timer.Reset(p.reconcile(ctx))
		select {
		case <-ctx.Done():
		case <-p.changed:
		case <-timer.C:
		}
	}
	p.close()
	p.tasks.Wait()
	return p.removeAll(ctx)
}

// reconcile begins the tasks that are due, and returns how long the next pass may wait if nothing changes.
func (p *Pool) reconcile(ctx context.Context) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	schedule := p.newSchedule(time.Now())
	p.followBackends(schedule.now)
	p.beginScrubs(ctx)
	subpools := p.subpoolsByLastUse()
	for _, s := range subpools {
		p.retireUnusable(s, schedule.now)
	}
	p.setTargets(subpools, schedule.now)
	p.beginStarts(ctx, subpools, schedule)
	p.beginRemovals(ctx, schedule)
	return schedule.next.Sub(schedule.now)
}

func (p *Pool) wake() {
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

// close refuses all waiters, and retires every sandbox that no task holds.
func (p *Pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, s := range p.subpools {
		s.waiters.failAll(ErrClosed)
		p.retire(s.idle...)
		for _, c := range s.reuseGroups {
			c.waiters.failAll(ErrClosed)
			p.retire(c.idle...)
		}
	}
	for lease := range p.leases {
		p.retire(lease.member)
	}
	for _, lease := range p.toScrub {
		p.retire(lease.member)
	}
	clear(p.subpools)
	clear(p.leases)
	p.toScrub = nil
}
