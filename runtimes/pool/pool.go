// Package pool keeps started sandboxes ready, so that nothing boots on a job's path.
//
// Sandboxes of one runtime and spec share a shelf. Acquire and Release only move them about under
// a lock. One loop, in Run, compares each shelf with its demand and starts the slow work (starts,
// scrubs and removals) in goroutines of its own.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
	// Slots is how many jobs run at once. It bounds how far one shelf grows.
	Slots int
	// MemoryMB is what idle sandboxes may hold together: their real use, not their limits.
	MemoryMB int
	// CPUs sets how many starts and removals run at once. The default is this machine's count.
	CPUs int
	Log  *slog.Logger
	// OnStart, if set, hears of every attempt to start a sandbox.
	OnStart func(runtime string, took time.Duration, err error)
}

// Pool hands out sandboxes. It is safe for concurrent use.
type Pool struct {
	config   Config
	backends map[string]*backend
	changed  chan struct{}
	chores   sync.WaitGroup

	mu      sync.Mutex
	closed  bool
	shelves map[shelfKey]*shelf
	leases  map[*Lease]struct{}
	// lastRelease is when a job was last answered.
	lastRelease time.Time
	toScrub     []*Lease
	toRemove    []*removal
	removing    int
}

// backend is a runtime, and the starts under way in it.
type backend struct {
	runtimes.Runtime
	// starting leaves out first starts of an image, which may wait minutes for a build or a pull.
	starting int
	images   map[string]imageState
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
		shelves:  map[shelfKey]*shelf{},
		leases:   map[*Lease]struct{}{},
	}
	for _, r := range config.Runtimes {
		p.backends[r.Name()] = &backend{Runtime: r, images: map[string]imageState{}}
	}
	return p
}

// Keep holds sandboxes of this spec ready even when no job asks for them.
func (p *Pool) Keep(runtime string, spec runtimes.Spec) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s, err := p.shelfFor(runtime, spec)
	if err != nil {
		p.config.Log.Error("cannot keep sandboxes warm", "error", err)
		return
	}
	s.demand.kept = true
	p.wake()
}

// Run tends the pool until ctx ends. Then it removes every sandbox, leased ones too, and reports
// any that it had to leave to a janitor.
func (p *Pool) Run(ctx context.Context) error {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		timer.Reset(p.tend(ctx))
		select {
		case <-ctx.Done():
		case <-p.changed:
		case <-timer.C:
		}
	}
	p.close()
	p.chores.Wait()
	return p.removeAll(ctx)
}

// tend makes one pass, and returns how long the next may wait if nothing happens.
func (p *Pool) tend(ctx context.Context) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	pace := p.newPace(time.Now())
	p.beginScrubs(ctx)
	shelves := p.shelvesByRank()
	for _, s := range shelves {
		p.retireUnfit(s, pace.now)
	}
	p.share(shelves, pace.now)
	p.beginStarts(ctx, shelves, pace)
	p.beginRemovals(ctx, pace)
	return pace.next.Sub(pace.now)
}

func (p *Pool) wake() {
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

func (p *Pool) shelfFor(runtime string, spec runtimes.Spec) (*shelf, error) {
	b := p.backends[runtime]
	if b == nil {
		return nil, fmt.Errorf("the pool has no runtime %q", runtime)
	}
	key := shelfKey{runtime, spec.Key()}
	s := p.shelves[key]
	if s == nil {
		s = &shelf{key: key, backend: b, chains: map[string]*chain{}, backOff: newBackOff()}
		p.shelves[key] = s
	}
	// An equal spec may still carry a newer way to open its caches.
	s.spec = spec
	return s, nil
}

// close refuses all waiters, and retires every sandbox that no chore holds.
func (p *Pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, s := range p.shelves {
		s.waiters.failAll(ErrClosed)
		p.retire(s.idle...)
		for _, c := range s.chains {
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
	clear(p.shelves)
	clear(p.leases)
	p.toScrub = nil
}
