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
	// A sandbox that dies within earlyDeath delays its successor, or a crash loop would take a core.
	earlyDeath      = 10 * time.Second
	earlyDeathPause = time.Second
)

type shelfKey struct{ runtime, spec string }

// shelf holds the interchangeable sandboxes of one runtime and spec.
type shelf struct {
	key     shelfKey
	backend *backend
	spec    runtimes.Spec

	// idle holds sandboxes that no job has used, oldest first.
	idle     []*member
	starting int
	waiters  waiters
	// chains holds the used ones, by reuse key.
	chains map[string]*chain

	demand demand
	// target is the demand, cut to the shelf's share of the memory budget.
	target int
	// shortSince is when the shelf last fell below its target.
	shortSince time.Time
	failures   int
	backOff    backoff.BackOff
	retryAt    time.Time
}

// member is a sandbox in the pool's care.
type member struct {
	sandbox runtimes.Sandbox
	born    time.Time
	jobs    int
	// parked is when it was last scrubbed.
	parked time.Time
}

func (m *member) dead() bool {
	select {
	case <-m.sandbox.Done():
		return true
	default:
		return false
	}
}

func (m *member) fit(now time.Time) bool {
	return !m.dead() && now.Sub(m.born) < maxAge
}

// retireUnfit takes out the dead, the old, and the used ones that no follower came for.
func (p *Pool) retireUnfit(s *shelf, now time.Time) {
	s.idle = p.retireIf(s.idle, func(m *member) bool {
		if m.dead() {
			p.config.Log.Warn("a warm sandbox died", "runtime", s.key.runtime, "image", s.spec.Image, "sandbox", m.sandbox.ID())
			if now.Sub(m.born) < earlyDeath {
				s.retryAt = now.Add(earlyDeathPause)
			}
		}
		return !m.fit(now)
	})
	for key, c := range s.chains {
		c.idle = p.retireIf(c.idle, func(m *member) bool { return !m.fit(now) || now.Sub(m.parked) >= maxParked })
		if c.empty() {
			delete(s.chains, key)
		}
	}
}

func (p *Pool) retireIf(members []*member, unfit func(*member) bool) []*member {
	return slices.DeleteFunc(members, func(m *member) bool {
		if !unfit(m) {
			return false
		}
		p.retire(m)
		return true
	})
}

// unused reports whether forgetting the shelf would lose nothing.
func (s *shelf) unused() bool {
	return s.target+len(s.idle)+s.starting+len(s.waiters)+len(s.chains) == 0 && !s.demand.kept
}
