package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// admitTimeout bounds the lookups before a claim. It leaves time to fetch the largest job.
const admitTimeout = 2 * time.Minute

// order is a job with all that it refers to looked up.
type order struct {
	plan.Plan
	caches   []runtimes.Cache
	cacheEnv func(allow, own []string) []string
	// origin is the stored workspace to start from, or "".
	origin string
	// inputBytes is the room that the origin and the files take.
	inputBytes int64
}

// answer sees to it that the job has a recorded, published result. Any error leaves the message in its queue.
func (t *task) answer(life lifetimes) error {
	ctx, cancel := context.WithTimeout(life.writing, admitTimeout)
	defer cancel()
	order, err := t.admit(ctx)
	if err == nil {
		var release func()
		if release, err = t.reserve(life, order); err == nil {
			defer release()
		}
	}
	if (err == nil || errors.Is(err, errElsewhere)) && t.submission.Overdue() {
		if err := t.settle(life, t.submission.Expired()); !errors.Is(err, ledger.ErrTried) {
			return err
		}
	}
	var invalid *jobs.InvalidError
	var notOffered *plan.NotOfferedError
	switch {
	case errors.Is(err, errCancelled):
		return t.settle(life, ledger.Cancelled)
	case errors.As(err, &invalid), errors.As(err, &notOffered):
		return t.settle(life, ledger.Rejected(err))
	case err != nil:
		return err
	}
	t.lap("admit")
	return t.attempt(life, order)
}

func (t *task) settle(life lifetimes, verdict ledger.Verdict) error {
	ctx, cancel := context.WithTimeout(life.writing, admitTimeout)
	defer cancel()
	return t.ledger.Settle(ctx, t.submission, verdict)
}

func (t *task) admit(ctx context.Context) (order, error) {
	cancelled := make(chan error, 1)
	go func() { cancelled <- t.checkCancel(ctx) }()
	owner := make(chan error, 1)
	go func() { owner <- t.checkOwner(ctx) }()

	var readErr, planErr error
	var settled order
	t.submission, readErr = t.ledger.Read(ctx, t.delivery.Message)
	if planErr = t.submission.Invalid; readErr == nil && planErr == nil {
		settled, planErr = t.prepareOrder(ctx)
	}
	ownerErr, cancelErr := <-owner, <-cancelled
	// In this order: a message that waits behind another with its id must not be cancelled, rejected or expired.
	for _, err := range []error{readErr, ownerErr, cancelErr, planErr} {
		if err != nil {
			return order{}, err
		}
	}
	return settled, nil
}

func (t *task) checkCancel(ctx context.Context) error {
	cancelled, err := t.config.Broker.Cancelled(ctx, t.delivery.Queue, t.delivery.ID)
	if cancelled {
		return errCancelled
	}
	return err
}

// checkOwner holds a message back while an earlier one with its id is unfinished, so that the first one published wins.
func (t *task) checkOwner(ctx context.Context) error {
	first, err := t.config.Broker.Queued(ctx, t.delivery.Queue, t.delivery.ID)
	if errors.Is(err, broker.ErrNotFound) || (err == nil && first.Seq >= t.delivery.Seq) {
		return nil
	}
	if err != nil {
		return err
	}
	record, err := t.config.Store.Summary(ctx, t.delivery.Queue, t.delivery.ID)
	if errors.Is(err, store.ErrNotFound) || (err == nil && !record.Result.Status.Finished()) {
		return errNotNow
	}
	return err
}

func (t *task) prepareOrder(ctx context.Context) (order, error) {
	job := t.submission.Job
	made, err := plan.Make(job, t.config.Offer)
	if notOffered := (*plan.NotOfferedError)(nil); errors.As(err, &notOffered) {
		elsewhere, fleetErr := t.anotherCanRun(ctx, job)
		if fleetErr != nil {
			return order{}, fleetErr
		}
		// Just after an outage, the others may not have checked in again.
		if elsewhere || t.health.recovering(t.config.Topology.Lease) {
			return order{}, errElsewhere
		}
	}
	if err != nil {
		return order{}, err
	}
	settled := order{Plan: made}
	for _, file := range made.Files {
		settled.inputBytes += runtimes.Footprint(int64(len(file.Content)))
	}
	if job.From != "" {
		record, err := t.findOrigin(ctx)
		if err != nil {
			return order{}, err
		}
		settled.origin = record.WorkspaceObject
		settled.inputBytes += record.Result.Workspace.Bytes
	}
	if len(made.Caches) == 0 {
		return settled, nil
	}
	if t.config.Caches == nil {
		return order{}, &jobs.InvalidError{Field: "caches", Problem: "this worker has none"}
	}
	settled.caches, settled.cacheEnv, err = t.config.Caches.Resolve(ctx, made.Caches)
	return settled, err
}

// findOrigin looks up the job named by from. A workspace that was there at submission is still good.
func (t *task) findOrigin(ctx context.Context) (store.Record, error) {
	queue, from := t.submission.Queue, t.submission.Job.From
	refuse := func(problem string) (store.Record, error) {
		return store.Record{}, &jobs.InvalidError{Field: "from", Problem: fmt.Sprintf("job %q %s", from, problem)}
	}
	record, err := t.config.Store.Summary(ctx, queue, from)
	if errors.Is(err, store.ErrNotFound) {
		if record.Result, err = t.ledger.Get(ctx, queue, from); errors.Is(err, broker.ErrNotFound) {
			// Whether another queue has that id is not this queue's to know.
			return refuse(fmt.Sprintf("is unknown in queue %q; a job cannot continue from another queue", queue))
		}
		record.Result.Status = jobs.StatusQueued
	}
	kept := record.Result.Workspace
	switch {
	case err != nil:
		return store.Record{}, err
	case !record.Result.Status.Finished():
		return refuse("is unfinished; wait for its result first")
	case kept == nil:
		return refuse("kept no workspace; it needs keep_workspace, and must have run")
	case !kept.Kept:
		return refuse("could not keep its workspace: " + kept.Reason)
	case record.WorkspaceObject == "" || kept.ExpiresAt.Before(t.submission.Submitted):
		return refuse("kept a workspace that has expired, or was released")
	}
	return record, nil
}

// reserve waits for the most memory that the job can hold.
func (t *task) reserve(life lifetimes, order order) (release func(), err error) {
	ctx, cancel := context.WithCancelCause(life.running)
	defer cancel(nil)
	defer context.AfterFunc(life.admitting, func() { cancel(errDraining) })()
	return t.budget.reserve(ctx, peakMB(order.Steps, order.inputBytes))
}
