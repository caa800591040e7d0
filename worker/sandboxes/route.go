package sandboxes

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// Route deals with a job for a live sandbox that has come to a process other than its holder. It gives a verdict if the job
// can never run. Otherwise the job stays in its queue, where the holder takes it: a paused sandbox is resumed for it.
// With remind, the holder is told of the job, which it may have missed.
func (c *Control) Route(ctx context.Context, job ledger.Submission, remind bool) (verdict ledger.Verdict, err error) {
	id := job.Job.Sandbox
	row, err := c.row(ctx, job.Queue, id)
	if err == nil && (row.State == jobs.SandboxQueued || row.State == jobs.SandboxPaused) {
		// A repeat is answered from the record, and wakes nothing.
		if record, err := c.Store.Summary(ctx, job.Queue, job.ID); err == nil && record.Result.Status.Finished() {
			return ledger.Verdict{Status: record.Result.Status}, nil
		}
		if err = c.Budgets.CheckJob(ctx, job.Job); err == nil {
			row, err = c.Want(ctx, job.Queue, id, job.Seq)
		}
		remind = true
	}
	switch exceeded, overQuota := errors.AsType[*quotas.Exceeded](err); {
	case overQuota:
		return exceeded.Verdict(), nil
	case errors.Is(err, broker.ErrNotFound):
		return ledger.Rejected(&jobs.InvalidError{Field: "sandbox", Problem: fmt.Sprintf("%q is unknown in queue %q", id, job.Queue)}), nil
	case err != nil:
		return verdict, err
	case row.State == jobs.SandboxEnded:
		return c.afterEnd(ctx, job, row)
	case row.State == jobs.SandboxRunning && remind:
		c.Broker.Tell(job.Queue, id, broker.Order{Do: broker.OrderRun, Name: job.ID})
	}
	return verdict, nil
}

// afterEnd gives the verdict on a job whose sandbox has ended.
func (c *Control) afterEnd(ctx context.Context, job ledger.Submission, row store.Sandbox) (ledger.Verdict, error) {
	record, err := c.Store.Summary(ctx, job.Queue, job.ID)
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return ledger.Verdict{}, err
	}
	switch {
	case record.UnderWay:
		return ledger.Verdict{Status: jobs.StatusError, Reason: jobs.ReasonWorkerLost, Message: "The sandbox's worker was lost while the job ran."}, nil
	case row.Reason == jobs.ReasonWorkerLost && job.Submitted.Before(*row.EndedAt):
		return ledger.Verdict{Status: jobs.StatusError, Reason: jobs.ReasonWorkerLost, Message: "The sandbox's worker was lost before the job began."}, nil
	}
	return ledger.Verdict{Status: jobs.StatusRejected, Reason: jobs.ReasonSandboxEnded, Message: "sandbox: " + broker.SandboxEnded(row.SandboxState).Error()}, nil
}

// RouteStored is Route for a job that was not pulled. It reports whether it has given the job its result.
func (c *Control) RouteStored(ctx context.Context, message broker.Message) (settled bool, err error) {
	job, err := c.Ledger.Read(ctx, message)
	if err != nil || job.Invalid != nil || job.Job.Sandbox == "" {
		return false, err
	}
	verdict, err := c.Route(ctx, job, true)
	if err != nil || verdict.Status == "" {
		return false, err
	}
	// Only the first message under an id may decide it. A later one is answered when it is pulled.
	if first, err := c.Broker.Queued(ctx, job.Queue, job.ID); err != nil || first.Seq != job.Seq {
		return false, ignore(err, broker.ErrNotFound)
	}
	err = c.Ledger.SettleQueued(ctx, job, verdict)
	return err == nil, ignore(err, store.ErrHeld)
}

// routeSeen routes a job as it is published, so that no backlog delays the resume or the refusal that it needs.
func (c *Control) routeSeen(ctx context.Context, seen broker.Message) error {
	job, err := c.Ledger.Read(ctx, seen)
	if err != nil || job.Invalid != nil || job.Job.Sandbox == "" {
		return err
	}
	if row, err := c.Store.Sandbox(ctx, job.Queue, job.Job.Sandbox); err == nil && row.State == jobs.SandboxRunning {
		return nil
	}
	message, err := c.Broker.AwaitStored(ctx, seen)
	if err == nil {
		_, err = c.RouteStored(ctx, message)
	}
	return ignore(err, broker.ErrNotFound)
}

func ignore(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
