package worker

import (
	"errors"
	"fmt"
	"testing"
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
)

func TestDecide(t *testing.T) {
	const soon, lost, stopped = 400 * time.Millisecond, jobs.ReasonSandboxLost, jobs.ReasonWorkerLost
	var (
		broken  = errors.New("broken")
		outage  = fmt.Errorf("%w: Docker", runner.ErrOutage)
		invalid = &jobs.InvalidError{Field: "files"}
		first   = &store.Claim{Attempts: 1}
		last    = &store.Claim{Attempts: 3}
		beyond  = &store.Claim{Attempts: 4, LastFault: store.Fault{Reason: stopped}}
		command = ledger.Submission{Job: jobs.Job{Sandbox: "box"}}
		ended   = &live.Stopped{Verdict: ledger.Verdict{Status: jobs.StatusCancelled, Reason: jobs.ReasonSandboxEnded}}
		oneTry  = ledger.Submission{Job: jobs.Job{MaxAttempts: 1}}
	)
	type summary struct {
		action        action
		status        jobs.Status
		reason, fault string
		counted       bool
		delay         time.Duration
		unexpected    bool
	}
	for name, test := range map[string]struct {
		events events
		want   summary
	}{
		"the program gave a verdict":    {events{claim: first, started: true}, summary{action: finish, counted: true}},
		"a verdict beats a late cancel": {events{claim: first, started: true, stopped: errCancelled}, summary{action: finish, counted: true}},
		"a verdict beats a late drain":  {events{claim: first, started: true, stopped: health.ErrDraining}, summary{action: finish, counted: true}},

		"the same job has finished": {events{err: store.ErrFinished}, summary{action: answerDuplicate}},
		"another job has the id":    {events{err: store.ErrConflict}, summary{action: answerDuplicate}},
		"invalid":                   {events{err: invalid}, summary{action: finish, status: jobs.StatusRejected, reason: jobs.ReasonInvalidJob}},
		"not offered":               {events{err: &plan.NotOfferedError{}}, summary{action: finish, status: jobs.StatusRejected, reason: jobs.ReasonInvalidJob}},
		"files that cannot be laid": {events{err: invalid, claim: first}, summary{action: finish, status: jobs.StatusRejected, reason: jobs.ReasonInvalidJob, counted: true}},
		"expired in the queue":      {events{err: errExpired}, summary{action: finish, status: jobs.StatusExpired, reason: jobs.ReasonNotStarted}},
		"expired by the claim":      {events{err: errExpired, claim: first}, summary{action: finish, status: jobs.StatusExpired, reason: jobs.ReasonNotStarted}},
		"cancelled in the queue":    {events{err: errCancelled}, summary{action: finish, status: jobs.StatusCancelled, reason: jobs.ReasonCancelled}},
		"cancelled while running": {
			events{err: broken, stopped: errCancelled, claim: first, started: true},
			summary{action: finish, status: jobs.StatusCancelled, reason: jobs.ReasonCancelled, counted: true},
		},

		"a command that was pulled":  {events{err: errForHolder, submission: command}, summary{action: handBack, delay: 2 * time.Second}},
		"a command with no sandbox":  {events{err: ended, submission: command}, summary{action: finish, status: jobs.StatusCancelled, reason: jobs.ReasonSandboxEnded}},
		"a command before its start": {events{err: ended, stopped: ended, submission: command, claim: first}, summary{action: retry}},
		"a command whose sandbox ends": {
			events{err: ended, stopped: ended, submission: command, claim: first, started: true},
			summary{action: finish, status: jobs.StatusCancelled, reason: jobs.ReasonSandboxEnded, counted: true},
		},
		"a command is never tried again": {
			events{err: broken, submission: command, claim: first, started: true},
			summary{action: finish, status: jobs.StatusError, reason: lost, fault: lost, counted: true},
		},

		"a drain before the claim":    {events{err: health.ErrDraining}, summary{action: handBack}},
		"another waits for memory":    {events{err: capacity.ErrBusy}, summary{action: handBack}},
		"behind an earlier message":   {events{err: errBehindEarlier}, summary{action: handBack, delay: soon}},
		"held by another claim":       {events{err: store.ErrHeld, deliveries: 50}, summary{action: handBack, delay: time.Second}},
		"for another replica":         {events{err: errElsewhere, deliveries: 50}, summary{action: handBack, delay: 10 * time.Second}},
		"a fault before the claim":    {events{err: broken}, summary{action: handBack, delay: 2 * time.Second, unexpected: true}},
		"a sandbox is lost":           {events{err: broken, claim: first, started: true}, summary{action: retry, fault: lost, counted: true, delay: soon}},
		"its own sandbox won't start": {events{err: broken, claim: first}, summary{action: retry, fault: lost, counted: true, delay: soon}},
		"an outage before the start":  {events{err: outage, claim: last}, summary{action: retry, delay: soon}},
		"an outage between steps":     {events{err: outage, claim: first, started: true}, summary{action: retry, fault: lost, counted: true, delay: soon}},
		"the last sandbox is lost": {
			events{err: broken, claim: last, started: true}, summary{action: finish, status: jobs.StatusError, reason: lost, fault: lost, counted: true},
		},
		"starved past the bound": {
			events{err: runtimes.ErrStarved, claim: first, started: true}, summary{action: retry, fault: jobs.ReasonStarved, counted: true, delay: soon},
		},
		"the last worker died": {events{err: errAttemptsUsedUp, claim: beyond}, summary{action: finish, status: jobs.StatusError, reason: stopped}},

		"a drain while running":       {events{err: broken, stopped: health.ErrDraining, claim: last, started: true}, summary{action: retry, fault: stopped}},
		"a drain before the only try": {events{err: broken, stopped: health.ErrDraining, claim: first, submission: oneTry}, summary{action: retry}},
		"a drain during the only try": {
			events{err: broken, stopped: health.ErrDraining, claim: first, started: true, submission: oneTry},
			summary{action: finish, status: jobs.StatusError, reason: stopped, fault: stopped, counted: true},
		},

		"taken over while running": {events{err: broken, stopped: store.ErrFenced, claim: last, started: true}, summary{action: abandon}},
		"taken over by the commit": {events{claim: first, started: true, recordErr: store.ErrFenced}, summary{action: abandon}},
		"the result is not stored": {events{claim: first, started: true, recordErr: broken}, summary{action: handBack, delay: 2 * time.Second, unexpected: true}},
		"started while it expired": {events{err: errExpired, recordErr: ledger.ErrTried}, summary{action: handBack, delay: soon}},
	} {
		t.Run(name, func(t *testing.T) {
			test.events.deliveries = max(test.events.deliveries, 2)
			fate := decide(test.events)
			got := summary{fate.action, fate.verdict.Status, fate.verdict.Reason, fate.fault.Reason, fate.counted, fate.delay, fate.unexpected}
			if got != test.want {
				t.Errorf("got %+v, want %+v", got, test.want)
			}
		})
	}
}
