package ledger

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

// ReplayLabel holds the id of the job that a replay repeats.
const ReplayLabel = "replay_of"

// ErrInputExpired reports a job that is still in history, but without its code and files.
var ErrInputExpired = errors.New("its input has passed its retention")

// Replay gives a job that repeats an earlier one, and has no id yet. Before it decodes the earlier one it calls reserve,
// if that is set, with its size. A job that cannot be repeated gives ErrInputExpired or a *jobs.InvalidError.
func (l *Ledger) Replay(ctx context.Context, queue, id string, reserve func(ctx context.Context, size int64) error) (jobs.Job, error) {
	record, err := l.Store.Summary(ctx, queue, id)
	recorded := err == nil
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return jobs.Job{}, err
	}
	refuse := func(why string) (jobs.Job, error) {
		return jobs.Job{}, &jobs.InvalidError{Problem: fmt.Sprintf("job %.200q cannot be replayed: %s", id, why)}
	}
	// Only a process has a row that no message made.
	if recorded && record.Seq == 0 && record.Result.Sandbox != "" {
		return refuse("it was a process of a live sandbox, whose user, variables and input are not recorded")
	}

	var job jobs.Job
	var invalid error
	err = l.readSizedJob(ctx, queue, id, func(text io.Reader, size int64) (err error) {
		if reserve != nil {
			if err := reserve(ctx, size); err != nil {
				return err
			}
		}
		if job, err = broker.DecodeJob(text); isInvalid(err) {
			invalid, err = err, nil
		}
		return err
	})
	switch {
	case recorded && errors.Is(err, broker.ErrNotFound):
		return jobs.Job{}, fmt.Errorf("job %.200q cannot be replayed: %w", id, ErrInputExpired)
	case err != nil:
		return jobs.Job{}, err
	case invalid != nil:
		return refuse("it is not valid: " + invalid.Error())
	case job.BuildTemplate != nil:
		return refuse("it built a template, and a build's files are not kept; build the template again")
	}

	// The start deadline was for whoever waited then. The reuse key may be another token's, whose sandbox is not to be shared.
	job.ID, job.Queue, job.StartWithinS, job.Reuse = "", queue, 0, ""
	if job.Labels == nil {
		job.Labels = map[string]string{}
	}
	job.Labels[ReplayLabel] = id
	if err := job.Validate(); err != nil {
		return refuse(fmt.Sprintf("with the label %s it is not valid: %v", ReplayLabel, err))
	}
	return job, nil
}
