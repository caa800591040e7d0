package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

type submitCommand struct {
	JSON bool `name:"json" help:"Print the id, queue and status as JSON."`
	jobSource
	Client clientSettings `embed:"" group:"Servers"`
}

func (*submitCommand) Help() string {
	return `It prints the id once the job is stored. It takes a job as run does, or a file of them as batch does. An invalid job is stored too, for its rejected result, and the exit code is then 1.

Examples:

	id=$(sandpit submit train.py --timeout 10m --label run=7)
	sandpit get --wait "$id"
	sandpit submit jobs.jsonl`
}

func (c *submitCommand) Run(ctx context.Context, console *console) error {
	if len(c.Paths) == 0 && c.Job+c.Code+c.Command+c.Project+c.From == "" && console.piped() {
		c.Job = "-"
	}
	draft, err := c.read(ctx, console)
	if err != nil {
		return err
	}
	defer draft.Close()
	next, err := c.submissions(ctx, console, draft)
	if err != nil {
		return err
	}
	ctx, servers, err := c.Client.open(ctx, console, needs{nats: true})
	if err != nil {
		return err
	}
	defer servers.Close()
	var failure error
	for {
		submission, err := next()
		if errors.Is(err, io.EOF) {
			return failure
		}
		if err == nil {
			err = c.submit(ctx, console, servers.broker, submission)
		}
		if errors.As(err, new(*jobs.InvalidError)) {
			console.note("%s: %s: %v", submission.ID, jobs.StatusRejected, err)
			failure = errReported
		} else if err != nil {
			return err
		}
	}
}

// submissions gives a function that gives each job in turn, and then io.EOF.
func (c *submitCommand) submissions(ctx context.Context, console *console, draft *draft) (func() (jobfile.Submission, error), error) {
	if draft.several != nil {
		return func() (jobfile.Submission, error) {
			entry, err := draft.several.Next()
			return jobfile.Parse(entry.Text, draft.amend), err
		}, nil
	}
	only, err := draft.submission(ctx, console)
	var end error
	return func() (jobfile.Submission, error) {
		defer func() { end = io.EOF }()
		return only, end
	}, err
}

func (c *submitCommand) submit(ctx context.Context, console *console, b *broker.Broker, submission jobfile.Submission) error {
	state, err := jobs.Result{}, broker.ErrNotFound
	if submission.Job.ID != "" {
		state, err = b.Get(ctx, submission.Queue, submission.ID)
	}
	if errors.Is(err, broker.ErrNotFound) {
		state.Status = jobs.StatusQueued
		_, err = b.Publish(ctx, submission.Message)
	} else if err == nil {
		err = checkRepeat(ctx, console, b, submission)
	}
	if errors.Is(err, broker.ErrUnknownQueue) && submission.Invalid != nil {
		return submission.Invalid
	}
	if err != nil {
		return err
	}
	if c.JSON {
		err = console.printJSON(map[string]any{"id": submission.ID, "queue": submission.Queue, "status": state.Status})
	} else {
		err = console.println(submission.ID)
	}
	return errors.Join(err, submission.Invalid)
}

// checkRepeat fails if the job that has this id already is another.
func checkRepeat(ctx context.Context, console *console, b *broker.Broker, submission jobfile.Submission) error {
	conflict := &jobs.InvalidError{Field: "id", Problem: fmt.Sprintf("%q belongs to another job, whose result stands (%s)", submission.ID, jobs.ReasonIDConflict)}
	if first, err := b.Queued(ctx, submission.Queue, submission.ID); err == nil {
		body, err := b.JobBody(ctx, first.Queue, first.Body)
		same := jobfile.Parse(body, func(job *jobs.Job) { job.Queue, job.ID = first.Queue, first.ID })
		if err == nil && !bytes.Equal(same.Body, submission.Body) {
			return conflict
		}
		return err
	}
	// Only a worker can compare a job with one that has finished.
	waiting, stop := context.WithTimeout(ctx, 5*time.Second)
	defer stop()
	result, err := b.Run(waiting, submission.Message)
	if errors.Is(err, context.DeadlineExceeded) {
		console.note("a job with the id %s has finished already; its result stands, and nothing runs", submission.ID)
		return nil
	}
	if result.Reason == jobs.ReasonIDConflict {
		return conflict
	}
	return err
}
