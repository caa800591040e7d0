package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/health"
)

// retrier repeats one job's calls to NATS and Postgres. While it does, the job's queue gets no more
// slots, and the worker reports not ready.
type retrier struct {
	health *health.State
	log    *slog.Logger
	queue  string
}

// sqlPatience is short for an error that waiting cannot mend, and has no end for any other.
func sqlPatience(err error) time.Duration {
	if store.Permanent(err) {
		return health.CheckInterval
	}
	return math.MaxInt64
}

// do repeats call until it succeeds, fails with one of the final errors, or ctx ends. It waits out
// an outage of any length, but while the worker's checks find nothing wrong it gives up after patience.
func (r retrier) do(ctx context.Context, what string, patience func(error) time.Duration, call func() error, final ...error) error {
	isFinal := func(err error) bool {
		return err == nil || slices.ContainsFunc(final, func(target error) bool { return errors.Is(err, target) })
	}
	err := call()
	if isFinal(err) {
		return err
	}
	if ctx.Err() == nil {
		failure := fmt.Errorf("cannot %s: %w", what, err)
		r.log.Warn("retrying", "error", failure)
		defer r.health.Retrying(r.queue, failure)()
	}
	since := time.Now()
	_, _ = backoff.Retry(ctx, func() (struct{}, error) {
		if err = call(); r.health.Problem() != nil || patience(err) == math.MaxInt64 {
			since = time.Now()
		}
		if isFinal(err) || time.Since(since) > patience(err) {
			return struct{}{}, backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithMaxElapsedTime(0), backoff.WithBackOff(&backoff.ExponentialBackOff{
		InitialInterval: 50 * time.Millisecond, Multiplier: 2, MaxInterval: time.Second,
	}))
	if isFinal(err) {
		r.health.SetFailure(r.queue, nil)
		return err
	}
	return errors.Join(context.Cause(ctx), fmt.Errorf("cannot %s: %w", what, err))
}
