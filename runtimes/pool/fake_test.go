package pool

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// These tests run on synctest's clock, so the times in them are exact, and cost nothing.
// The conformance suite drives the pool over real sandboxes.
const (
	startTakes  = 200 * time.Millisecond
	removeTakes = 70 * time.Millisecond
	scrubTakes  = 2 * time.Millisecond
	cellTakes   = 15 * time.Millisecond
	jobTakes    = 5 * time.Millisecond
	buildTakes  = 5 * time.Minute
)

var (
	errAway = errors.New("the daemon is away")
	python  = runtimes.Spec{Image: "python", Size: runtimes.Size{MemoryMB: 256}}
	bigger  = runtimes.Spec{Image: "python", Size: runtimes.Size{MemoryMB: 1024}}
	unbuilt = runtimes.Spec{Image: "unbuilt"}
)

// counts is what a fakeRuntime has seen.
type counts struct {
	starts, starting, mostStarting int
	removing, mostRemoving         int
	live                           int
}

type fakeRuntime struct {
	mu sync.Mutex
	counts
	away bool
	// cells makes the runtime resize and yield. starved holds up its spare starts, as busy programs would.
	cells, starved atomic.Bool
	sandboxes      []*fakeSandbox
}

func (r *fakeRuntime) with(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

func (r *fakeRuntime) seen() (c counts) {
	synctest.Wait()
	r.with(func() { c = r.counts })
	return c
}

func (*fakeRuntime) Name() string { return runtimes.Docker }

func (*fakeRuntime) Check(context.Context) (runtimes.Host, error) { return runtimes.Host{}, nil }

func (r *fakeRuntime) Yields() bool { return r.cells.Load() }

func (r *fakeRuntime) Generalize(spec runtimes.Spec) runtimes.Spec {
	if r.cells.Load() {
		spec.Size = runtimes.Size{MemoryMB: 1}
	}
	return spec
}

func (r *fakeRuntime) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	var away bool
	r.with(func() {
		r.starts++
		r.starting++
		r.mostStarting = max(r.mostStarting, r.starting)
		away = r.away
	})
	takes := startTakes
	switch {
	case spec.Image == unbuilt.Image, spec.Spare && r.starved.Load():
		takes = buildTakes
	case r.cells.Load():
		takes = cellTakes
	}
	select {
	case <-time.After(takes):
	case <-ctx.Done():
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.starting--
	if away || ctx.Err() != nil {
		return nil, errors.Join(errAway, ctx.Err())
	}
	s := &fakeSandbox{runtime: r, id: fmt.Sprint(len(r.sandboxes)), spec: spec, startedAt: time.Now(), done: make(chan struct{})}
	s.die = sync.OnceFunc(func() { close(s.done) })
	r.sandboxes = append(r.sandboxes, s)
	r.live++
	return s, nil
}

type fakeSandbox struct {
	runtimes.Sandbox
	runtime   *fakeRuntime
	id        string
	spec      runtimes.Spec
	startedAt time.Time
	done      chan struct{}
	die       func()

	removed, dirty, unscrubbable bool
	deadline                     time.Time
}

func (s *fakeSandbox) ID() string              { return s.id }
func (s *fakeSandbox) Done() <-chan struct{}   { return s.done }
func (s *fakeSandbox) SetDeadline(t time.Time) { s.deadline = t }

func (s *fakeSandbox) Scrub(context.Context) error {
	time.Sleep(scrubTakes)
	if s.unscrubbable {
		return errors.New("a file is left")
	}
	s.dirty = false
	return nil
}

func (s *fakeSandbox) Destroy(context.Context) (err error) {
	r := s.runtime
	r.with(func() {
		r.removing++
		r.mostRemoving = max(r.mostRemoving, r.removing)
	})
	time.Sleep(removeTakes)
	r.with(func() {
		r.removing--
		switch {
		case r.away:
			err = errAway
		case !s.removed:
			s.removed = true
			r.live--
			s.die()
		}
	})
	return err
}

// fixture is a running pool over a fakeRuntime.
type fixture struct {
	*Pool
	*fakeRuntime
	t    *testing.T
	stop func() error
}

// withPool runs test, then stops the pool and checks that it left nothing behind.
func withPool(t *testing.T, config Config, test func(r fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		fake := &fakeRuntime{}
		config.Runtimes, config.CPUs = []runtimes.Runtime{fake}, 2
		p := New(config)
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan error)
		go func() { ended <- p.Run(ctx) }()
		stop := sync.OnceValue(func() error { cancel(); return <-ended })
		defer func() {
			if err := stop(); err == nil && fake.seen().live > 0 {
				t.Errorf("Run returned no error, and left %d sandboxes", fake.seen().live)
			}
		}()
		test(fixture{p, fake, t, stop})
	})
}

func (r fixture) warm(specs ...runtimes.Spec) {
	for _, spec := range specs {
		r.Keep(runtimes.Docker, spec)
	}
	time.Sleep(5 * time.Second)
}

func (r fixture) acquire(spec runtimes.Spec, reuseKey string) *Lease {
	r.t.Helper()
	lease, err := r.Acquire(r.t.Context(), Request{Runtime: runtimes.Docker, Spec: spec, ReuseKey: reuseKey})
	if err != nil {
		r.t.Fatal(err)
	}
	s := fakeOf(lease)
	if s.spec.Key() != r.Generalize(spec).Key() || s.dirty || !s.deadline.IsZero() || time.Since(s.startedAt) >= runtimes.MaxIdle {
		r.t.Errorf("a job for %v got the sandbox %+v", spec, s)
	}
	s.dirty, s.deadline = true, time.Now().Add(time.Minute)
	return lease
}

func (r fixture) job(spec runtimes.Spec, reuseKey string) *Lease {
	r.t.Helper()
	lease := r.acquire(spec, reuseKey)
	time.Sleep(jobTakes)
	lease.Release(true)
	return lease
}

// together runs n jobs at once, and returns how many found a warm sandbox.
func (r fixture) together(n int, job func() *Lease) (warm int) {
	leases := make(chan *Lease)
	for range n {
		go func() { leases <- job() }()
	}
	for range n {
		if (<-leases).Warm {
			warm++
		}
	}
	return warm
}

func (r fixture) expect(what string, got, want any) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func fakeOf(lease *Lease) *fakeSandbox {
	s, _ := lease.Sandbox.(*fakeSandbox)
	return s
}
