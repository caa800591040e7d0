package worker

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
	"github.com/sandpit-run/sandpit/worker/internal/health"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// These end an attempt early. This file says what follows from each.
var (
	errCancelled      = errors.New("the job was cancelled")
	errExpired        = errors.New("the job did not start in time")
	errAttemptsUsedUp = errors.New("the job has no attempt left")
	errBehindEarlier  = errors.New("an earlier message with this id is unfinished")
	errElsewhere      = errors.New("only another replica can run the job")
	errForHolder      = errors.New("the job is left to the holder of its sandbox")
)

// events is what happened to one delivery.
type events struct {
	submission ledger.Submission
	worker     string
	// deliveries is 1 the first time that NATS delivers the job.
	deliveries uint64
	// claim is nil if the job was not claimed.
	claim *store.Claim
	// started is set if a program may have begun.
	started bool
	// err is why the program gave no verdict, or nil.
	err error
	// stopped is why the attempt was told to stop, or nil.
	stopped error
	// recordErr is why the fate that was first decided could not be recorded, or nil.
	recordErr error
}

// action is what becomes of a delivery.
type action int

const (
	// finish records a result, and acks.
	finish action = iota
	// answerDuplicate publishes the result that the id already has, and acks.
	answerDuplicate
	// retry releases the claim, and hands the job back.
	retry
	// handBack returns the job to its queue, and records nothing.
	handBack
	// abandon leaves the job to the replica that has taken it over.
	abandon
)

// fate is the decision on a delivery.
type fate struct {
	action action
	// verdict replaces the program's own, unless it is empty.
	verdict ledger.Verdict
	// counted is set if the claim costs the job an attempt.
	counted bool
	// fault is what history shows for a try that gave no result. An empty one leaves no trace.
	fault store.Fault
	// delay is how long a job that is handed back waits.
	delay time.Duration
	// cause is the error behind any action but finish. If it is unexpected, it makes the worker report not ready.
	cause      error
	unexpected bool
}

// decide turns what happened into a fate. The first case that applies wins.
func decide(e events) fate {
	_, invalid := errors.AsType[*jobs.InvalidError](e.err)
	_, notOffered := errors.AsType[*plan.NotOfferedError](e.err)
	exceeded, overQuota := errors.AsType[*quotas.Exceeded](e.err)
	refused, isRefused := errors.AsType[*live.Stopped](e.err)
	stopped, sandboxStopped := errors.AsType[*live.Stopped](e.stopped)
	claimed := e.claim != nil
	switch {
	case errors.Is(e.recordErr, store.ErrFenced):
		return fate{action: abandon}
	case e.recordErr != nil:
		return postpone(e.recordErr, e.deliveries)
	case e.err == nil:
		return fate{action: finish, counted: true}
	case errors.Is(e.err, store.ErrFinished), errors.Is(e.err, store.ErrConflict):
		return fate{action: answerDuplicate, cause: e.err}
	case invalid, notOffered:
		return fate{action: finish, verdict: ledger.Rejected(e.err), counted: claimed}
	case overQuota:
		return fate{action: finish, verdict: exceeded.Verdict()}
	case errors.Is(e.err, errExpired):
		return fate{action: finish, verdict: e.submission.Expired()}
	case errors.Is(e.err, errAttemptsUsedUp):
		return fate{action: finish, verdict: attemptsUsedUp(e.submission.Job, e.claim.LastFault)}
	case errors.Is(e.stopped, store.ErrFenced):
		return fate{action: abandon}
	case errors.Is(e.err, errCancelled), claimed && errors.Is(e.stopped, errCancelled):
		return fate{action: finish, verdict: ledger.Cancelled, counted: claimed}
	case sandboxStopped && e.started:
		return fate{action: finish, verdict: stopped.Verdict, counted: true}
	case sandboxStopped && claimed:
		return fate{action: retry, cause: stopped}
	case e.stopped != nil && !claimed && e.submission.Job.Sandbox != "":
		return postpone(errForHolder, e.deliveries)
	case isRefused:
		return fate{action: finish, verdict: refused.Verdict}
	case !claimed:
		return postpone(e.err, e.deliveries)
	}

	// The job was claimed, and a fault of ours ended the try.
	lost := fate{action: retry, counted: true, cause: e.err, delay: backOff(e.deliveries, 5, 200*time.Millisecond)}
	lost.fault = store.Fault{Reason: jobs.ReasonSandboxLost, Message: e.err.Error()}
	switch {
	case errors.Is(e.stopped, health.ErrDraining):
		lost.fault = store.Fault{Reason: jobs.ReasonWorkerLost, Message: "worker " + e.worker + " was stopped before the job finished"}
		// A drain costs no attempt, but max_attempts: 1 promises that the program starts only once.
		lost.counted, lost.cause, lost.delay = e.started && maxAttempts(e.submission.Job) == 1, e.stopped, 0
	case errors.Is(e.err, runner.ErrOutage):
		lost.counted = e.started
	case errors.Is(e.err, runtimes.ErrStarved):
		lost.fault.Reason = jobs.ReasonStarved
	}
	switch {
	case lost.counted && e.claim.Attempts >= maxAttempts(e.submission.Job):
		return fate{action: finish, verdict: attemptsUsedUp(e.submission.Job, lost.fault), counted: true, fault: lost.fault}
	case !lost.counted && !e.started:
		lost.fault = store.Fault{}
	}
	return lost
}

// postpone hands a job back, with a delay that suits the cause.
func postpone(cause error, deliveries uint64) fate {
	later := fate{action: handBack, cause: cause}
	switch {
	case errors.Is(cause, health.ErrDraining), errors.Is(cause, capacity.ErrBusy):
		// Another replica may have room at once.
	case errors.Is(cause, store.ErrNoPlace):
		// With no delay it stays first in line. Nobody pulls it until a place is free.
	case errors.Is(cause, errForHolder):
		// The holder takes it out of the queue. Coming back only guards against one that has missed it, or is lost.
		later.delay = backOff(deliveries, 5, time.Second)
	case errors.Is(cause, errElsewhere):
		// Redeliveries come before new jobs, so many of these at a fixed pace would keep this replica from its own.
		later.delay = backOff(deliveries, 100, 200*time.Millisecond)
	case errors.Is(cause, errBehindEarlier), errors.Is(cause, store.ErrHeld), errors.Is(cause, ledger.ErrTried):
		later.delay = backOff(deliveries, 5, 200*time.Millisecond)
	default:
		later.delay, later.unexpected = backOff(deliveries, 5, time.Second), true
	}
	return later
}

func backOff(deliveries, mostSteps uint64, step time.Duration) time.Duration {
	return time.Duration(min(deliveries, mostSteps)) * step
}

// maxAttempts is 1 in a live sandbox, where a second try would not start from the same state.
func maxAttempts(job jobs.Job) int {
	if job.Sandbox != "" {
		return 1
	}
	return cmp.Or(job.MaxAttempts, 3)
}

func attemptsUsedUp(job jobs.Job, last store.Fault) ledger.Verdict {
	if job.Sandbox != "" {
		return ledger.Verdict{Status: jobs.StatusError, Reason: last.Reason, Message: fmt.Sprintf("The job ended because %.1000s. In a live sandbox it is not tried again.", last.Message)}
	}
	return ledger.Verdict{
		Status: jobs.StatusError, Reason: last.Reason,
		Message: fmt.Sprintf("The job used up max_attempts, %d; the last ended because %.1000s.", maxAttempts(job), last.Message),
	}
}

func resultRefused(cause error) ledger.Verdict {
	return ledger.Verdict{Status: jobs.StatusError, Reason: "result_refused", Message: fmt.Sprintf("The result could not be recorded: %v.", cause)}
}
