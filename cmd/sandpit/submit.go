package main

import (
	"context"
	"errors"
	"io"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

type submitCommand struct {
	JSON bool `name:"json" help:"Print the id, queue and status as JSON."`
	jobSource
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*submitCommand) Help() string {
	return `It prints the id once the job is stored. It takes a job as run does, or a file of them as batch does. An invalid job is stored too, for its rejected result, and the exit code is then 1.

Examples:

	id=$(sandpit submit train.py --timeout 10m --label run=7)
	sandpit get --wait "$id"
	sandpit submit jobs.jsonl`
}

func (c *submitCommand) Run(ctx context.Context, p *app.Process) error {
	if len(c.Paths) == 0 && c.Job+c.Code+c.Command+c.Project+c.From == "" && p.Piped() {
		c.Job = "-"
	}
	draft, err := c.read(ctx, p)
	if err != nil {
		return err
	}
	defer draft.Close()
	next, err := draft.Submissions(ctx)
	if err != nil {
		return err
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	var failure error
	for {
		submission, err := next()
		if errors.Is(err, io.EOF) {
			return failure
		}
		if err == nil {
			err = c.submit(ctx, p, servers, submission)
		}
		if errors.As(err, new(*jobs.InvalidError)) {
			p.Note("%s: %s: %v", submission.ID, jobs.StatusRejected, err)
			failure = terminal.ErrReported
		} else if err != nil {
			return err
		}
	}
}

func (c *submitCommand) submit(ctx context.Context, p *app.Process, servers *app.Servers, submission jobfile.Submission) error {
	status, err := servers.Submit(ctx, submission)
	if err != nil {
		return err
	}
	if c.JSON {
		err = p.PrintJSON(map[string]any{"id": submission.ID, "queue": submission.Queue, "status": status})
	} else {
		err = p.Println(submission.ID)
	}
	return errors.Join(err, submission.Invalid)
}
