package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/faults"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

const (
	defaultMaxAttempts = 3
	// writeTimeout bounds one try at a write, which may carry the largest result.
	writeTimeout = 30 * time.Second
)

// attempt claims the job, runs it, and records and publishes what came of it.
func (t *task) attempt(life lifetimes, order order) error {
	claim, err := t.takeClaim(life.writing, order)
	if err != nil {
		ctx, cancel := context.WithTimeout(life.writing, writeTimeout)
		defer cancel()
		return t.ledger.AnswerRefusal(ctx, t.submission, err)
	}
	t.claim.Store(&claim)
	t.lap("claim")
	faults.DieClaimed.Strike()

	run := t.newRun(order, claim)
	// Refill and removal wait for this, so they never delay the answer.
	defer run.releaseSandbox()
	if claim.Attempts > t.maxAttempts() {
		run.result.Attempts--
		run.fail(claim.LastFault)
	} else if !claim.Tried && t.submission.Overdue() {
		// The claim had to wait for Postgres.
		run.result.Attempts--
		run.conclude(t.submission.Expired())
	} else if err := run.execute(life.running); err != nil {
		if err := t.handleFault(life, run, err); err != nil {
			return err
		}
	}
	if t.submission.Job.Reuse != "" {
		// The scrub can overlap the commit, so the next job finds the sandbox ready.
		run.releaseSandbox()
	}
	return t.record(life.writing, run)
}

func (t *task) maxAttempts() int { return cmp.Or(t.submission.Job.MaxAttempts, defaultMaxAttempts) }

// takeClaim outlasts an outage: a try whose reply was lost has cost an attempt, which only its repeat can use.
func (t *task) takeClaim(ctx context.Context, order order) (claim store.Claim, err error) {
	lease := t.config.Topology.Lease
	request := t.ledger.ClaimRequest(t.submission)
	request.Attempt, request.Language, request.Runtime = true, order.Language, order.Runtime
	err = t.persistSQL(ctx, "claim the job", writeTimeout/3, func(ctx context.Context) (err error) {
		// After a pause, a worker can be handed the job that it is still running, before it has renewed the lease.
		request.SpareHolders = t.health.recovering(lease) || t.tasks.claimed(request.Queue, request.ID)
		claim, err = t.config.Store.Claim(ctx, request)
		return err
	}, store.ErrFinished, store.ErrConflict, store.ErrHeld)
	return claim, err
}

// handleFault deals with a run that gave no verdict. It returns nil if the run now has one to record.
func (t *task) handleFault(life lifetimes, run *run, cause error) error {
	run.discardSandbox()
	stopped := context.Cause(life.running)
	fault := store.Fault{Reason: jobs.ReasonSandboxLost, Message: cause.Error()}
	refund, outcome := false, errNotNow
	switch {
	case errors.Is(stopped, store.ErrFenced):
		return store.ErrFenced
	case errors.Is(stopped, errCancelled):
		run.conclude(ledger.Cancelled)
		return nil
	case errors.Is(stopped, errDraining):
		fault = store.Fault{Reason: jobs.ReasonWorkerLost, Message: "worker " + t.config.ID + " was stopped before the job finished"}
		refund, outcome = !run.started || t.maxAttempts() > 1, errDraining
	case errors.Is(cause, errOutage):
		refund = !run.started
	}
	if !refund && t.config.Hooks.Retried != nil {
		t.config.Hooks.Retried(t.submission.Queue, fault.Reason)
	}
	if !refund && run.claim.Attempts >= t.maxAttempts() {
		run.fail(fault)
		return nil
	}
	t.log.Warn("job handed back", "attempt", run.claim.Attempts, "counted", !refund, "cause", fault.Message)
	if refund && !run.started {
		fault = store.Fault{}
	}
	run.live.close()
	err := t.persistSQL(life.writing, "release the claim", writeTimeout, func(ctx context.Context) error {
		return t.config.Store.Release(ctx, run.claim, fault, refund)
	})
	return cmp.Or(err, outcome)
}

// record commits and then publishes. Both outlast an outage.
func (t *task) record(ctx context.Context, run *run) error {
	run.finishResult()
	err := t.commit(ctx, run)
	if errors.Is(err, store.ErrRefused) || store.Permanent(err) {
		run.result = t.submission.Result(ledger.Verdict{})
		run.result.Worker, run.result.Attempts, run.keptObject = t.config.ID, run.claim.Attempts, ""
		run.conclude(ledger.Verdict{Status: jobs.StatusError, Reason: "result_refused", Message: fmt.Sprintf("The result could not be recorded: %v.", err)})
		err = t.commit(ctx, run)
	}
	if err != nil {
		run.live.abandon()
		return err
	}
	t.lap("commit")
	faults.DieCommitted.Strike()

	// Giving up costs nothing here: whoever is handed the job next finds the result, and publishes it.
	err = t.retry(ctx, "publish the result", 0, checkInterval, func(error) bool { return true }, func(ctx context.Context) error {
		return t.config.Broker.PublishResult(ctx, run.result, t.submission.Seq)
	})
	t.lap("publish")
	run.live.close(ledger.EndFrame(run.result, run.claim.Epoch))
	t.log.Info("job finished", "status", run.result.Status, "reason", run.result.Reason, "language", run.result.Language,
		"attempts", run.result.Attempts, "warm", run.result.Warm, "run_ms", run.result.RunMS)
	t.report(Report{Result: run.result, TraceParent: t.submission.TraceParent, Stages: t.stages})
	return err
}

func (t *task) commit(ctx context.Context, run *run) error {
	return t.persistSQL(ctx, "commit the result", writeTimeout, func(ctx context.Context) error {
		claim := run.claim
		if faults.BreakFencing.Set() {
			newest, err := t.config.Store.Summary(ctx, claim.Queue, claim.ID)
			if err != nil {
				return err
			}
			claim.Epoch = newest.Epoch
		}
		return t.config.Store.Commit(ctx, claim, run.result, run.keptObject)
	}, store.ErrFenced, store.ErrRefused)
}
