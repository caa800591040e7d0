// Package printer waits for a job on behalf of someone who watches it: it prints the output as it is
// written, and cancels the job if they stop waiting.
package printer

import (
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// cancelPatience is how long a cancel's outcome is waited for. The cancel itself holds for longer.
const cancelPatience = 5 * time.Second

// Await returns the result of a published job. If ctx ends first it cancels the job, and returns
// the result of that, or else an unfinished state that says how far it got.
func Await(ctx context.Context, b *broker.Broker, pending *broker.Pending, queue, id string) jobs.Result {
	result, err := pending.Result(ctx)
	if err == nil {
		return result
	}
	ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), cancelPatience)
	defer stop()
	state := broker.NewResult(queue, id, jobs.StatusQueued, nil)
	if err := b.Cancel(ctx, queue, id); err != nil {
		state.Message = "The job may still run, as it could not be cancelled: " + err.Error() + "."
		return state
	}
	if result, err = pending.Result(ctx); err == nil {
		return result
	}
	state.Message = "The job's cancel is stored, but no worker has confirmed it yet."
	return state
}

// Run publishes a job, prints its output if there is a printer, and returns what Await does.
// A printer that cannot write cancels the job too, and its error comes with the result.
func Run(ctx context.Context, b *broker.Broker, message broker.Message, printer *Printer) (jobs.Result, error) {
	// The frames under a known id may be those of another job.
	_, unknown := b.Get(ctx, message.Queue, message.ID)
	// A publish that is given up halfway may still be stored, and would then run unwatched.
	pending, err := b.Start(context.WithoutCancel(ctx), message)
	if err != nil {
		return jobs.Result{}, err
	}
	defer pending.Close()
	if printer == nil {
		return Await(ctx, b, pending, message.Queue, message.ID), nil
	}

	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	following, stopFollowing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopFollowing()
	followed := make(chan struct{})
	go func() {
		defer close(followed)
		if errors.Is(unknown, broker.ErrNotFound) {
			// Whatever the frames do not bring, the result does.
			_ = b.Follow(following, message.Queue, message.ID, 0, b.Get, printer.Frame)
		}
		if printer.err != nil {
			stopWaiting()
		}
	}()
	result := Await(waiting, b, pending, message.Queue, message.ID)
	if len(result.Steps) == 0 || ctx.Err() != nil {
		stopFollowing()
	}
	defer context.AfterFunc(ctx, stopFollowing)()
	<-followed
	return result, printer.Finish(result)
}
