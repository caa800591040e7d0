package batch

import (
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// refusal is why one job can never be queued, while the others can.
type refusal struct{ error }

// publish waits out a full queue, and an outage of a queue that has worked. To publish again is safe, as the id stays the same.
func (r *run) publish(ctx context.Context, submission jobfile.Submission) (*broker.Pending, error) {
	const longestPause = time.Second
	wasEmpty := false
	for pause := 5 * time.Millisecond; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		// A publish that is given up halfway may still be stored, and would then run unwatched.
		pending, err := r.try(context.WithoutCancel(ctx), submission)
		switch {
		case err == nil:
			r.reached[submission.Queue] = true
			return pending, nil
		case errors.As(err, new(*jobs.InvalidError)):
			return nil, refusal{err}
		case errors.Is(err, broker.ErrQueueFull):
			if wasEmpty {
				return nil, refusal{errors.New("the job does not fit its queue, although no other is in it")}
			}
			backlog, backlogErr := r.Broker.Backlog(ctx, submission.Queue)
			wasEmpty = backlogErr == nil && backlog.Waiting+backlog.Taken == 0 && pause == longestPause
		case r.reached[submission.Queue]:
		case errors.Is(err, broker.ErrUnknownQueue) && (submission.Invalid != nil || submission.Queue != r.defaultQueue()):
			return nil, refusal{err}
		default:
			return nil, err
		}
		if r.waitedFor != err.Error() {
			r.waitedFor = err.Error()
			r.Waiting(err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
	return nil, context.Cause(ctx)
}

// defaultQueue is where a job that names no queue goes. If that is missing, the whole batch is at fault.
func (r *run) defaultQueue() string {
	job := jobs.Job{Queue: jobs.DefaultQueue}
	r.Amend(&job)
	return job.Queue
}

func (r *run) try(ctx context.Context, submission jobfile.Submission) (*broker.Pending, error) {
	stopped, err := r.stops.cover(submission.Queue, submission.Job.Labels)
	if err == nil && stopped {
		// Sent ahead of its job, the cancel keeps it from starting, and the job still gets its row.
		err = r.Broker.Cancel(ctx, submission.Queue, submission.ID)
	}
	if err != nil {
		return nil, err
	}
	return r.Broker.Start(ctx, submission.Message)
}
