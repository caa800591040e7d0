package pool

import (
	"time"

	"github.com/cenkalti/backoff/v7"
)

// A start or a removal takes far more CPU time than a short job, and would slow one that ran
// beside it. So while the pool keeps up, these background tasks wait until no short job runs,
// and leave half the cores free. Even on two cores a job's refill and removal run together, so as to be
// over before the next job. The tasks of a runtime that yields by CPU weight wait for no job.
const (
	// headStart is how long such a runtime's pool may lack one sandbox. A start on an idle core still slows a job,
	// through the kernel's locks, and the shortest are over by then.
	headStart = 10 * time.Millisecond
	// shortJob is the longest that tasks wait for one job.
	shortJob = 100 * time.Millisecond
	// publishDelay lets a result that was just published reach its reader.
	publishDelay = 3 * time.Millisecond
	// maxTaskDelay is how long a task may wait before the pool counts as not keeping up.
	maxTaskDelay = time.Second
	// idleTick is how often an idle pool looks for sandboxes that are dead, old or spare.
	idleTick = 500 * time.Millisecond

	firstRetry = 250 * time.Millisecond
	lastRetry  = 8 * time.Second
)

// schedule decides which tasks begin in one pass, and when the next pass is due.
type schedule struct {
	now, next time.Time
	// quietAt is when no short job will be running, if no other arrives.
	quietAt time.Time
	// spare is how many more tasks may run without taking cores from jobs.
	spare int
}

func (p *Pool) newSchedule(now time.Time) *schedule {
	s := &schedule{
		now: now, next: now.Add(idleTick),
		quietAt: p.lastRelease.Add(publishDelay),
		spare:   max(p.config.CPUs/2, 2) - p.removing,
	}
	for lease := range p.leases {
		if end := lease.taken.Add(shortJob); end.After(s.quietAt) {
			s.quietAt = end
		}
	}
	for _, b := range p.backends {
		s.spare -= b.starting
	}
	return s
}

// reached reports whether t has come, and otherwise asks for a pass then.
func (s *schedule) reached(t time.Time) bool {
	if !t.After(s.now) {
		return true
	}
	if t.Before(s.next) {
		s.next = t
	}
	return false
}

// allows reports whether a task that has waited since then may begin.
func (s *schedule) allows(since time.Time) bool {
	return s.reached(since.Add(maxTaskDelay)) || s.spare > 0 && s.reached(s.quietAt)
}

// maxTasks bounds the starts in one runtime, and the removals. Both spend part of their time waiting.
func (p *Pool) maxTasks() int { return min(2*p.config.CPUs, 32) }

// newBackOff gives the pauses after failed starts or removals.
func newBackOff() backoff.BackOff {
	return &backoff.ExponentialBackOff{InitialInterval: firstRetry, Multiplier: 2, MaxInterval: lastRetry}
}
