package pool

import (
	"time"

	"github.com/cenkalti/backoff/v7"
)

// A start or a removal takes far more CPU time than a short job, and would slow one that ran
// beside it. So while the pool keeps up, these chores wait for a lull, and leave half the cores free.
// Even on two cores a job's refill and removal run together, so as to be over before the next job.
const (
	// shortJob is the longest that chores wait for one job.
	shortJob = 100 * time.Millisecond
	// settle lets a result that was just published reach its reader.
	settle = 3 * time.Millisecond
	// behind is how long a chore may wait before the pool counts as not keeping up.
	behind = time.Second
	// idleTick is how often an idle pool looks for sandboxes that are dead, old or spare.
	idleTick = 500 * time.Millisecond

	firstRetry = 250 * time.Millisecond
	lastRetry  = 8 * time.Second
)

// pace decides which chores begin in one pass, and when the next pass is due.
type pace struct {
	now, next time.Time
	// lull is when no short job will be running, if no other arrives.
	lull time.Time
	// spare is how many more chores may run without taking cores from jobs.
	spare int
}

func (p *Pool) newPace(now time.Time) *pace {
	c := &pace{
		now: now, next: now.Add(idleTick),
		lull:  p.lastRelease.Add(settle),
		spare: max(p.config.CPUs/2, 2) - p.removing,
	}
	for lease := range p.leases {
		if end := lease.taken.Add(shortJob); end.After(c.lull) {
			c.lull = end
		}
	}
	for _, b := range p.backends {
		c.spare -= b.starting
	}
	return c
}

// reached reports whether t has come, and otherwise asks for a pass then.
func (c *pace) reached(t time.Time) bool {
	if !t.After(c.now) {
		return true
	}
	if t.Before(c.next) {
		c.next = t
	}
	return false
}

// allows reports whether a chore that has waited since then may begin.
func (c *pace) allows(since time.Time) bool {
	return c.reached(since.Add(behind)) || c.spare > 0 && c.reached(c.lull)
}

// maxChores bounds the starts in one runtime, and the removals. Both spend part of their time waiting.
func (p *Pool) maxChores() int { return min(2*p.config.CPUs, 32) }

// newBackOff gives the pauses after failed starts or removals.
func newBackOff() backoff.BackOff {
	return &backoff.ExponentialBackOff{InitialInterval: firstRetry, Multiplier: 2, MaxInterval: lastRetry}
}
