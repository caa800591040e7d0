// Package results loads jobs' results for HTTP requests. A large result is loaded only once there is memory for it.
package results

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// SmallBytes of a result are read in one query, and need no reservation.
	SmallBytes = 256 << 10
	// LookupTimeout bounds a request's query to NATS and Postgres, so that an outage gives an error and not a hang.
	LookupTimeout = 15 * time.Second
)

// Ledger finds the states and results of jobs.
type Ledger interface {
	Get(ctx context.Context, queue, id string) (jobs.Result, error)
	State(ctx context.Context, queue, id string) (jobs.Result, error)
	GetWithin(ctx context.Context, queue, id string, maxBytes int64) (result jobs.Result, leftOutBytes int64, err error)
}

// Loader holds at most one reservation, until Release. It is not safe for concurrent use: For makes one for each goroutine.
type Loader struct {
	Ledger Ledger
	Budget *memory.Budget

	token string
	// release is nil while nothing is reserved.
	release func()
}

// For returns a loader with no reservation, whose memory counts against a token.
func (l *Loader) For(token string) *Loader {
	return &Loader{Ledger: l.Ledger, Budget: l.Budget, token: token}
}

// State returns a job's state or result, without its output and artifacts.
func (l *Loader) State(ctx context.Context, queue, id string) (jobs.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, LookupTimeout)
	defer cancel()
	return l.Ledger.State(ctx, queue, id)
}

// Load returns a job's state or its whole result. It is a broker.Lookup.
func (l *Loader) Load(ctx context.Context, queue, id string) (jobs.Result, error) {
	brief, cancel := context.WithTimeout(ctx, LookupTimeout)
	defer cancel()
	result, leftOut, err := l.Ledger.GetWithin(brief, queue, id, SmallBytes)
	if err != nil || leftOut == 0 {
		return result, err
	}
	if err := l.Reserve(ctx, leftOut); err != nil {
		return jobs.Result{}, err
	}
	// The result is decoded as it arrives, which takes a busy machine a while.
	const slowestBytesPerSecond = 4 << 20
	whole, cancelWhole := context.WithTimeout(ctx, LookupTimeout+time.Duration(leftOut/slowestBytesPerSecond)*time.Second)
	defer cancelWhole()
	return l.Ledger.Get(whole, queue, id)
}

// Reserve waits for memory, unless the loader has a reservation already.
func (l *Loader) Reserve(ctx context.Context, size int64) (err error) {
	if size > SmallBytes && l.release == nil {
		l.release, err = l.Budget.Reserve(ctx, l.token, size)
	}
	return err
}

// Release ends the reservation, if there is one.
func (l *Loader) Release() {
	if l.release != nil {
		l.release()
		l.release = nil
	}
}
