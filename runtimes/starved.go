package runtimes

import (
	"context"
	"errors"
	"time"
)

// The bound on the starved time that is not counted against a step's timeout.
const (
	starvedPerTimeout         = 10
	leastStarved, mostStarved = 30 * time.Second, 10 * time.Minute
)

// ErrStarved reports a step that was ended before it had had its time, as the host kept it from CPU for too long.
var ErrStarved = errors.New("the host was too busy")

// MostStarved is the Exec.MostStarved of a job's step with this timeout.
func MostStarved(timeout time.Duration) time.Duration {
	return min(max(starvedPerTimeout*timeout, leastStarved), mostStarved)
}

// Meter reads how much CPU time a sandbox has used. It is safe for concurrent use.
type Meter func(ctx context.Context) (time.Duration, error)

// Metered is a Sandbox that may be watched from outside. A wrapper that embeds Sandbox hides it.
type Metered interface {
	// Meter is nil unless the sandbox also measures starved time.
	Meter() Meter
}

// Watch asks how long a step has been starved. The first for a step begins the watch on it.
type Watch struct {
	// Since is when the step was sent to the guest, and tells it from others.
	Since time.Time
	// Every is how often its threads are to be looked at.
	Every time.Duration
	// Rest is set if the step is asleep or over. Nothing counts from now to the next Watch.
	Rest bool `json:",omitempty"`
}
