package pool

import (
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// maxAge leaves a job that takes an old sandbox time to load it before runtimes.MaxIdle.
	maxAge = runtimes.MaxIdle - 2*time.Minute
	// A sandbox that dies within earlyExit delays its successor, or a crash loop would take a core.
	earlyExit      = 10 * time.Second
	earlyExitPause = time.Second
)

type subpoolKey struct{ runtime, spec string }

// subpool holds the interchangeable sandboxes of one runtime and spec.
type subpool struct {
	key     subpoolKey
	backend *backend
	// spec is what is started, and asked is the latest spec that it stood in for.
	spec, asked runtimes.Spec

	// idle holds sandboxes that no job has used, oldest first.
	idle     []*member
	starting int
	// yielding is how many of those starts give way to running jobs.
	yielding int
	waiters  waiters
	// reuseGroups holds the used ones, by reuse key.
	reuseGroups map[string]*reuseGroup

	// state stands in for the image's if the spec is custom.
	state  imageState
	demand demand
	// target is the demand, cut to the subpool's share of the memory budget.
	target int
	// shortSince is when the subpool last fell below its target.
	shortSince time.Time
	failures   int
	backOff    backoff.BackOff
	retryAt    time.Time
}

func (s *subpool) custom() bool { return s.asked.Custom() }

// restores reports whether the sandboxes go on from a checkpoint. Their programs may run, so none waits here.
func (s *subpool) restores() bool { return s.asked.Memory != nil }

// imageState is a custom spec's own, as its first start may be slow, or fail, where others of its image do not.
func (s *subpool) imageState() imageState {
	if s.custom() {
		return s.state
	}
	return s.backend.images[s.spec.Image]
}

func (s *subpool) setImageState(state imageState) {
	if s.state = state; !s.custom() {
		s.backend.images[s.spec.Image] = state
	}
}

// member is a sandbox that the pool has started and not yet removed.
type member struct {
	sandbox   runtimes.Sandbox
	backend   *backend
	startedAt time.Time
	jobs      int
	// scrubbedAt is when it was last scrubbed.
	scrubbedAt time.Time
}

func (m *member) dead() bool {
	select {
	case <-m.sandbox.Done():
		return true
	default:
		return false
	}
}

func (m *member) usable(now time.Time) bool {
	return !m.dead() && now.Sub(m.startedAt) < maxAge
}

// retireUnusable retires the sandboxes that are dead or old, and the scrubbed ones that no job with their key came for.
func (p *Pool) retireUnusable(s *subpool, now time.Time) {
	s.idle = p.retireIf(s.idle, func(m *member) bool {
		if m.dead() {
			p.config.Log.Warn("a warm sandbox died", "runtime", s.key.runtime, "image", s.spec.Image, "sandbox", m.sandbox.ID())
			if now.Sub(m.startedAt) < earlyExit {
				s.retryAt = now.Add(earlyExitPause)
			}
		}
		return !m.usable(now)
	})
	reuseWait := maxReuseWait
	if s.custom() {
		reuseWait = maxCustomReuseWait
	}
	for key, c := range s.reuseGroups {
		c.idle = p.retireIf(c.idle, func(m *member) bool { return !m.usable(now) || now.Sub(m.scrubbedAt) >= reuseWait })
		if c.empty() {
			delete(s.reuseGroups, key)
		}
	}
}

func (p *Pool) retireIf(members []*member, unusable func(*member) bool) []*member {
	return slices.DeleteFunc(members, func(m *member) bool {
		if !unusable(m) {
			return false
		}
		p.retire(m)
		return true
	})
}

// unused reports whether forgetting the subpool would lose nothing.
func (s *subpool) unused() bool {
	return s.target+len(s.idle)+s.starting+len(s.waiters)+len(s.reuseGroups) == 0 && !s.demand.kept
}
