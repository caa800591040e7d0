package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/faults"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

var (
	errCancelled = errors.New("the job was cancelled")
	// errNotNow hands a job back, with nothing amiss.
	errNotNow    = errors.New("the job is for later")
	errElsewhere = fmt.Errorf("%w, and for another replica", errNotNow)
)

// lifetimes end one after the other in a drain.
type lifetimes struct {
	// admitting covers the wait for memory, running the program, and writing the calls to NATS and Postgres.
	admitting, running, writing context.Context
}

// task is one delivery of a job, from its pull to its ack or hand-back.
type task struct {
	*Worker
	delivery   pulled
	log        *slog.Logger
	submission ledger.Submission
	// stop ends the program, or the wait to start it.
	stop  context.CancelCauseFunc
	claim atomic.Pointer[store.Claim]
	// unconfirmed is set while Postgres does not confirm that this worker can decide the job.
	unconfirmed atomic.Bool
	stages      []Stage
}

func (w *Worker) newTask(delivery pulled) *task {
	now := time.Now()
	// Submitted is by the clock of NATS, which may be ahead.
	submitted := now.Add(-max(now.Sub(delivery.Submitted), 0))
	return &task{
		Worker: w, delivery: delivery, log: w.config.Log.With("queue", delivery.Queue, "job", delivery.ID),
		stages: []Stage{{Name: "queue", Start: submitted, End: now}},
	}
}

// lap ends a stage, which began where the one before ended.
func (t *task) lap(name string) {
	t.stages = append(t.stages, Stage{Name: name, Start: t.stages[len(t.stages)-1].End, End: time.Now()})
}

func (t *task) handle(life lifetimes, done func()) {
	defer done()
	faults.DiePulled.Strike()
	if faults.BreakAckOrder.Set() {
		t.delivery.Ack()
	}
	life.running, t.stop = context.WithCancelCause(life.running)
	defer t.stop(nil)
	defer t.tasks.add(t)()

	stopHeartbeat := t.heartbeat(life.writing)
	err := t.answer(life)
	stopHeartbeat()

	switch {
	case err == nil:
		faults.DiePublished.Strike()
		t.health.setFailure(t.delivery.Queue, nil)
		t.delivery.Ack()
	case errors.Is(err, store.ErrFenced):
		// Acks go by sequence, not by holder: any word from here would touch the new holder's delivery.
		t.log.Warn("another replica has taken the job over")
	case errors.Is(err, errDraining), errors.Is(err, errNoRoom):
		t.delivery.HandBack(0)
	case errors.Is(err, errElsewhere):
		// Redeliveries come before new jobs, so many such at a fixed pace would keep this replica from its own.
		t.delivery.HandBack(time.Duration(min(t.delivery.Count, 100)) * 200 * time.Millisecond)
	case errors.Is(err, errNotNow), errors.Is(err, store.ErrHeld):
		t.delivery.HandBack(time.Duration(min(t.delivery.Count, 5)) * 200 * time.Millisecond)
	default:
		t.log.Warn("job handed back", "error", err)
		t.health.setFailure(t.delivery.Queue, err)
		t.delivery.HandBack(time.Duration(min(t.delivery.Count, 5)) * time.Second)
	}
}

// heartbeat holds the delivery and the claim, and stops the job if it is cancelled or taken over.
// The two run apart, so that an outage of NATS does not cost the lease in Postgres.
func (t *task) heartbeat(ctx context.Context) (stop func()) {
	interval := t.config.Topology.Lease / 3
	ctx, cancel := context.WithCancel(ctx)
	var group sync.WaitGroup
	for _, beat := range []func(context.Context){t.keepDelivery, t.keepClaim} {
		group.Go(func() {
			ticker := time.NewTicker(interval)
			defer ticker.Stop()
			for {
				select {
				case <-ctx.Done():
					return
				case <-ticker.C:
					beatCtx, done := context.WithTimeout(ctx, interval)
					beat(beatCtx)
					done()
				}
			}
		})
	}
	return func() {
		cancel()
		group.Wait()
	}
}

func (t *task) keepDelivery(ctx context.Context) {
	// A replica that is cut off from Postgres must not keep the job from those that are not.
	if !t.unconfirmed.Load() {
		t.delivery.Keep()
	}
	// The subscription misses a cancel that is sent while the connection is down.
	if cancelled, _ := t.config.Broker.Cancelled(ctx, t.delivery.Queue, t.delivery.ID); cancelled {
		t.stop(errCancelled)
	}
}

func (t *task) keepClaim(ctx context.Context) {
	claim := t.claim.Load()
	if claim == nil {
		t.unconfirmed.Store(t.config.Store.Check(ctx) != nil)
		return
	}
	err := t.config.Store.Renew(ctx, *claim, t.config.Topology.Lease)
	t.unconfirmed.Store(err != nil)
	if errors.Is(err, store.ErrFenced) && !faults.BreakFencing.Set() {
		t.stop(store.ErrFenced)
	}
}

// persist repeats a call to NATS until it succeeds, fails with one of the final errors, or ctx ends.
// It waits out an outage, but gives up on a call that keeps failing while the worker's checks find nothing wrong.
// A limit above 0 bounds each try.
func (t *task) persist(ctx context.Context, what string, limit time.Duration, call func(context.Context) error, final ...error) error {
	return t.retry(ctx, what, limit, 30*time.Second, func(error) bool { return true }, call, final...)
}

// persistSQL is persist for a call to Postgres, whose errors say whether they can pass.
func (t *task) persistSQL(ctx context.Context, what string, limit time.Duration, call func(context.Context) error, final ...error) error {
	return t.retry(ctx, what, limit, checkInterval, store.Permanent, call, final...)
}

func (t *task) retry(ctx context.Context, what string, limit, patience time.Duration, hopeless func(error) bool,
	call func(context.Context) error, final ...error,
) error {
	var hopelessSince time.Time
	for delay := 50 * time.Millisecond; ; delay = min(2*delay, time.Second) {
		tryCtx, done := ctx, context.CancelFunc(func() {})
		if limit > 0 {
			tryCtx, done = context.WithTimeout(ctx, limit)
		}
		err := call(tryCtx)
		done()
		if err == nil || isAny(err, final...) {
			if !hopelessSince.IsZero() {
				t.health.setFailure(t.delivery.Queue, nil)
			}
			return err
		}
		err = fmt.Errorf("cannot %s: %w", what, err)
		if delay == 50*time.Millisecond && ctx.Err() == nil {
			t.log.Warn("trying on", "error", err)
			t.health.setFailure(t.delivery.Queue, err)
			defer t.health.retrying(t.delivery.Queue)()
		}
		if hopelessSince.IsZero() || !hopeless(err) || t.health.problem() != nil {
			hopelessSince = time.Now()
		}
		if time.Since(hopelessSince) > patience {
			return err
		}
		if ended := pause(ctx, delay); ended != nil {
			return errors.Join(ended, err)
		}
	}
}

func isAny(err error, targets ...error) bool {
	for _, target := range targets {
		if errors.Is(err, target) {
			return true
		}
	}
	return false
}
