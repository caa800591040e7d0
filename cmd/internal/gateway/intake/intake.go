// Package intake queues jobs for callers who are owed an answer at once: it refuses what no worker
// would take, and tells a repeated job from another under the same id.
package intake

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

// ErrConflict reports another job under a known id.
var ErrConflict = errors.New("the id belongs to another job, whose result stands")

// submitTimeout leaves time to store the largest job.
const submitTimeout = 2 * time.Minute

// Desk is safe for concurrent use.
type Desk struct {
	Ledger *ledger.Ledger
	Broker *broker.Broker
	Store  *store.Store
	Offers *Offers
}

// Ticket stands for an accepted job, and holds none of its content. Close it when done.
type Ticket struct {
	Queue, ID string
	// Status is "queued", or how the job stood if it had been submitted before.
	Status jobs.Status

	ledger  *ledger.Ledger
	broker  *broker.Broker
	pending *broker.Pending
}

// Submit queues a job whose Queue is set, unless that very job is known already. With listen, the
// ticket hears of the result without a lookup. Once begun, a submission does not stop for ctx.
func (d Desk) Submit(ctx context.Context, job jobs.Job, traceParent string, listen bool) (*Ticket, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), submitTimeout)
	defer cancel()
	ticket, err := d.submit(ctx, job, traceParent, listen)
	// A stream that is electing a leader looks like none at all, and the caller must be told to try again.
	if errors.Is(err, broker.ErrUnknownQueue) && d.Offers.serves(ctx, job.Queue) {
		return nil, fmt.Errorf("the queue %q has workers, but its stream does not answer", job.Queue)
	}
	return ticket, err
}

func (d Desk) submit(ctx context.Context, job jobs.Job, traceParent string, listen bool) (*Ticket, error) {
	message, err := broker.NewMessage(job)
	if err != nil {
		return nil, err
	}
	// The client would otherwise buffer the job, and send it after the caller was told that it failed.
	if err := d.Broker.Check(); err != nil {
		return nil, err
	}
	message.TraceParent = traceParent
	ticket := &Ticket{Queue: message.Queue, ID: message.ID, Status: jobs.StatusQueued, ledger: d.Ledger, broker: d.Broker}
	if job.ID != "" {
		if known, err := d.recognise(ctx, message, ticket); known || err != nil {
			return ticket, err
		}
	}
	if err := d.Offers.Refusal(ctx, job); err != nil {
		return nil, err
	}
	if listen {
		ticket.pending, err = d.Broker.Start(ctx, message)
		return ticket, err
	}
	if message.Seq, err = d.Broker.Publish(ctx, message); err != nil || job.ID == "" {
		return ticket, err
	}
	// Two jobs that race for an id both get this far, and the loser must not be told that it was accepted.
	_, err = d.recognise(ctx, message, ticket)
	return ticket, err
}

// recognise reports whether a message other than this one owns the id, and ErrConflict if that is another job.
func (d Desk) recognise(ctx context.Context, message broker.Message, ticket *Ticket) (known bool, err error) {
	// The queue first: a job leaves it only after it has a row.
	first, err := d.Broker.Queued(ctx, message.Queue, message.ID)
	if err != nil && !errors.Is(err, broker.ErrNotFound) {
		return false, err
	}
	known = err == nil && first.Seq != message.Seq
	record, err := d.Store.Summary(ctx, message.Queue, message.ID)
	if err == nil {
		known, ticket.Status = message.Seq == 0 || record.Seq != message.Seq, record.Result.Status
	} else if !errors.Is(err, store.ErrNotFound) {
		return false, err
	}
	if !known {
		ticket.Status = jobs.StatusQueued
		return false, nil
	}
	conflict, err := d.Ledger.Conflicts(ctx, message)
	if conflict {
		return true, ticket.conflict()
	}
	return true, err
}

func (t *Ticket) conflict() error { return fmt.Errorf("id: %q: %w", t.ID, ErrConflict) }

// Result waits for the job's result. A job that was known already may have one, which lookup finds.
func (t *Ticket) Result(ctx context.Context, lookup broker.Lookup) (jobs.Result, error) {
	if t.pending == nil {
		return t.broker.Wait(ctx, t.Queue, t.ID, lookup)
	}
	result, err := t.pending.Result(ctx)
	if err == nil && result.Reason == jobs.ReasonIDConflict {
		return jobs.Result{}, t.conflict()
	}
	return result, err
}

// Close stops listening. The job runs on.
func (t *Ticket) Close() {
	if t.pending != nil {
		t.pending.Close()
	}
}
