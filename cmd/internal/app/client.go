package app

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/batch"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

// These are the requests that client commands make of a deployment.

// Find returns a job's state. If named is empty it looks in the default queue, and then in the others,
// of which only one may have the id.
func (s *Servers) Find(ctx context.Context, named, id string) (jobs.Result, error) {
	result, missing := s.Get(ctx, cmp.Or(named, jobs.DefaultQueue), id)
	if named != "" || !absent(missing) {
		return result, missing
	}
	queues, err := s.Broker.Queues(ctx)
	if err != nil {
		return result, missing
	}
	var holders []string
	for _, queue := range queues {
		if queue == jobs.DefaultQueue {
			continue
		}
		if state, err := s.Get(ctx, queue, id); err == nil {
			result, holders = state, append(holders, queue)
		} else if !absent(err) {
			return state, fmt.Errorf("queue %s: %w", queue, err)
		}
	}
	switch len(holders) {
	case 0:
		return result, fmt.Errorf("job %q: %w in any queue", id, broker.ErrNotFound)
	case 1:
		return result, nil
	}
	return result, fmt.Errorf("the queues %s each have a job %q: give --queue", strings.Join(holders, " and "), id)
}

// absent tells a job that is not there from a lookup that failed.
func absent(err error) bool {
	return errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrUnknownQueue)
}

// Submit queues a job unless its id is known, and returns the job's status. If the id belongs to
// another job, the error is a *jobs.InvalidError.
func (s *Servers) Submit(ctx context.Context, submission jobfile.Submission) (jobs.Status, error) {
	state, err := jobs.Result{}, broker.ErrNotFound
	if submission.Job.ID != "" {
		state, err = s.Broker.Get(ctx, submission.Queue, submission.ID)
	}
	if errors.Is(err, broker.ErrNotFound) {
		state.Status = jobs.StatusQueued
		_, err = s.Broker.Publish(ctx, submission.Message)
	} else if err == nil {
		err = s.checkSameJob(ctx, submission)
	}
	if errors.Is(err, broker.ErrUnknownQueue) && submission.Invalid != nil {
		err = submission.Invalid
	}
	return state.Status, err
}

// checkSameJob fails if the job that already has this id differs from the submitted one.
func (s *Servers) checkSameJob(ctx context.Context, submission jobfile.Submission) error {
	conflict := &jobs.InvalidError{Field: "id", Problem: fmt.Sprintf("%q belongs to another job, whose result stands (%s)", submission.ID, jobs.ReasonIDConflict)}
	if first, err := s.Broker.Queued(ctx, submission.Queue, submission.ID); err == nil {
		body, err := s.Broker.JobBody(ctx, first.Queue, first.Body)
		same := jobfile.Parse(body, func(job *jobs.Job) { job.Queue, job.ID = first.Queue, first.ID })
		if err == nil && !bytes.Equal(same.Body, submission.Body) {
			return conflict
		}
		return err
	}
	// Only a worker can compare a job with one that has finished.
	waiting, stop := context.WithTimeout(ctx, 5*time.Second)
	defer stop()
	result, err := s.Broker.Run(waiting, submission.Message)
	if errors.Is(err, context.DeadlineExceeded) {
		s.process.Note("a job with the id %s has finished already; its result stands, and nothing runs", submission.ID)
		return nil
	}
	if result.Reason == jobs.ReasonIDConflict {
		return conflict
	}
	return err
}

// Cancel cancels jobs by their ids, and prints what became of each. It finds them as Find does.
func (s *Servers) Cancel(ctx context.Context, named string, ids []string) error {
	var states []jobs.Result
	var failure error
	for _, id := range ids {
		state, err := s.Find(ctx, named, id)
		if err == nil && !state.Status.Finished() {
			err = s.Broker.Cancel(ctx, state.Queue, id)
		}
		if err != nil {
			s.process.Note("%v", err)
			failure = terminal.ErrReported
			continue
		}
		states = append(states, jobs.Result{Queue: state.Queue, ID: id, Status: state.Status})
	}
	// A worker confirms within a moment. If none is up, the cancel waits for one.
	confirming, stop := context.WithTimeout(ctx, 3*time.Second)
	defer stop()
	for _, state := range states {
		if err := s.process.Println(state.ID + " " + s.cancelOutcome(confirming, state)); err != nil {
			return err
		}
	}
	return failure
}

// cancelOutcome waits for a job to finish, and says whether the cancel came in time.
func (s *Servers) cancelOutcome(ctx context.Context, state jobs.Result) string {
	if !state.Status.Finished() {
		var err error
		if state, err = s.Broker.Wait(ctx, state.Queue, state.ID, s.Get); err != nil {
			return "will be cancelled"
		}
	}
	if state.Status == jobs.StatusCancelled {
		return "cancelled"
	}
	return "had finished already: " + string(state.Status)
}

// Release gives up a job's kept workspace, and prints what it did. It finds the job as Find does.
func (s *Servers) Release(ctx context.Context, named, id string) error {
	state, err := s.Find(ctx, named, id)
	switch {
	case err != nil:
		return err
	case !state.Status.Finished():
		return fmt.Errorf("job %s is still %s, and has kept no workspace yet", id, state.Status)
	case state.Workspace == nil:
		return s.process.Println(id + " kept no workspace")
	}
	if _, err := s.Broker.Release(ctx, state.Queue, id); err != nil {
		return fmt.Errorf("release the workspace of %s: %w", id, err)
	}
	return s.process.Println(id + " released")
}

// CancelLabelled cancels the unfinished jobs that have all the labels, and prints their ids. If named is
// empty it searches every queue.
func (s *Servers) CancelLabelled(ctx context.Context, named string, labels map[string]string) (err error) {
	queues := []string{named}
	if named == "" {
		if queues, err = s.Broker.Queues(ctx); err != nil {
			return err
		}
	}
	total := 0
	for _, queue := range queues {
		// Batches are stopped first, or they would fill the queue again behind the search.
		if err := batch.Stop(ctx, s.Broker, queue, labels); err != nil {
			return err
		}
		ids, err := s.Ledger("").CancelLabelled(ctx, queue, labels)
		for _, id := range ids {
			err = errors.Join(err, s.process.Println(id))
		}
		if total += len(ids); err != nil {
			return fmt.Errorf("queue %s: %w", queue, err)
		}
	}
	s.process.Note("jobs cancelled: %d", total)
	return nil
}

// WarnIfUnserved prints one note if, after a while, jobs wait in a queue and no worker runs any of them.
func (s *Servers) WarnIfUnserved(ctx context.Context, queue string) (stop func() bool) {
	return time.AfterFunc(10*time.Second, func() {
		if backlog, err := s.Broker.Backlog(ctx, queue); err == nil && backlog.Waiting > 0 && backlog.Taken == 0 {
			s.process.Note("still waiting: no worker is taking jobs from the queue %q; see `sandpit status`", queue)
		}
	}).Stop
}

// SaveArtifacts writes a job's artifacts into folder. It does nothing if folder is empty.
func (s *Servers) SaveArtifacts(ctx context.Context, result jobs.Result, folder string) error {
	if folder != "" && result.ArtifactsOmitted != "" {
		s.process.Note("artifacts are missing: %s", result.ArtifactsOmitted)
	}
	if folder == "" || len(result.Artifacts) == 0 {
		return nil
	}
	saved, err := project.WriteArtifacts(folder, result.Artifacts, func(path string) (io.ReadCloser, error) {
		content, _, err := s.Broker.OpenArtifact(ctx, result, path)
		return content, err
	})
	if err != nil {
		return fmt.Errorf("%w; `sandpit get %s --queue %s --out FOLDER` tries again", err, result.ID, result.Queue)
	}
	s.process.Note("artifacts saved in %s: %d", folder, saved)
	return nil
}

// History returns the newest jobs that match a filter, up to limit.
func (s *Servers) History(ctx context.Context, filter store.Filter, limit int) ([]store.Entry, error) {
	entries := []store.Entry{}
	for len(entries) < limit {
		filter.Limit = min(limit-len(entries), store.MaxPageSize)
		page, err := s.Store.History(ctx, filter)
		if err != nil {
			return nil, schemaHint(err)
		}
		if entries = append(entries, page...); len(page) < filter.Limit {
			break
		}
		filter.After = &page[len(page)-1]
	}
	return entries, nil
}

// schemaHint adds the next step to the error of a database that has no tables yet.
func schemaHint(err error) error {
	const undefinedTable = "SQLSTATE 42P01"
	if strings.Contains(err.Error(), undefinedTable) {
		return fmt.Errorf("%w; run `sandpit migrate`, or check SANDPIT_DATABASE_URL", err)
	}
	return err
}

// Status describes the queues and the workers. Without a database, the fields that only it knows are nil.
type Status struct {
	Queues  []queueStatus  `json:"queues"`
	Workers []store.Worker `json:"workers"`
}

type queueStatus struct {
	Queue       string  `json:"queue"`
	Backlog     int64   `json:"backlog"`
	BacklogAgeS float64 `json:"backlog_age_s"`
	Running     int64   `json:"running"`
	Workers     *int64  `json:"workers"`
	Slots       *int64  `json:"slots"`
}

// Status asks whichever of the two servers is connected.
func (s *Servers) Status(ctx context.Context) (status Status, err error) {
	status.Queues = []queueStatus{}
	if s.Store != nil {
		if err := status.readDatabase(ctx, s); err != nil {
			return status, schemaHint(err)
		}
	}
	if s.Broker != nil {
		err = status.readNATS(ctx, s)
	}
	return status, err
}

func (s *Status) readDatabase(ctx context.Context, servers *Servers) error {
	queues, err := servers.Store.Queues(ctx)
	if err != nil {
		return err
	}
	for _, queue := range queues {
		s.Queues = append(s.Queues, queueStatus{queue.Queue, queue.Backlog, queue.BacklogAgeS, queue.Running, &queue.Workers, &queue.Slots})
	}
	workers, err := servers.Store.Workers(ctx)
	s.Workers = append([]store.Worker{}, slices.DeleteFunc(workers, func(worker store.Worker) bool { return worker.State == store.WorkerStopped })...)
	return err
}

// readNATS overwrites the backlogs from the database, which are only as fresh as a worker's last report.
func (s *Status) readNATS(ctx context.Context, servers *Servers) error {
	names, err := servers.Broker.Queues(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		backlog, err := servers.Broker.Backlog(ctx, name)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(s.Queues, func(queue queueStatus) bool { return queue.Queue == name })
		if i < 0 {
			i, s.Queues = len(s.Queues), append(s.Queues, queueStatus{Queue: name, Running: backlog.Taken})
		}
		if s.Queues[i].Backlog, s.Queues[i].BacklogAgeS = backlog.Waiting, 0; !backlog.Oldest.IsZero() {
			s.Queues[i].BacklogAgeS = max(time.Since(backlog.Oldest), 0).Round(time.Millisecond).Seconds()
		}
	}
	return nil
}
