package janitor

import (
	"math/rand/v2"
	"slices"
	"time"
)

// leastShare is how many queues a scheduled sweep visits in any case. With no more than that, each sweep visits all.
const leastShare = 16

// round spreads the visits to many queues over the scheduled sweeps of one part, which never overlap.
type round struct {
	// length is about how long it takes to visit all.
	length time.Duration
	last   time.Time
	next   int
}

// share gives the queues whose turn it is.
func (r *round) share(queues []string) []string {
	now := time.Now()
	if r.last.IsZero() {
		// A janitor that is often restarted still comes to all.
		r.last, r.next = now, rand.N(len(queues)+1)
	}
	count := max(int(now.Sub(r.last).Seconds()/r.length.Seconds()*float64(len(queues)))+1, leastShare)
	if r.last = now; count >= len(queues) {
		return queues
	}
	first := r.next % len(queues)
	r.next = first + count
	return slices.Concat(queues[first:], queues[:first])[:count]
}

// due gives the queues that this sweep visits: all, unless it is a scheduled one.
func (s *sweep) due(queues []string) []string {
	if !s.scheduled {
		return queues
	}
	return s.round.share(queues)
}
