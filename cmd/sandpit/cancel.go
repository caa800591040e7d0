package main

import (
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

type cancelCommand struct {
	IDs []string `arg:"" optional:"" name:"id" help:"The jobs' ids."`
	queueFlag
	Label  labels             `placeholder:"NAME=VALUE" help:"Cancel every unfinished job that has all these labels; without --queue, in every queue."`
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*cancelCommand) Help() string {
	return `A cancel holds for a queued or running job, also while no worker is up. A finished job stays as it is. A label also stops the jobs that a running batch has yet to submit.

Examples:

	sandpit cancel my-job another-job
	sandpit cancel --label batch=nightly`
}

// Validate is called by the parser.
func (c *cancelCommand) Validate() error {
	if (len(c.IDs) == 0) == (len(c.Label) == 0) {
		return errors.New("give either ids or --label")
	}
	return nil
}

func (c *cancelCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	if len(c.Label) > 0 {
		return servers.CancelLabelled(ctx, string(c.Queue), c.Label)
	}
	var states []jobs.Result
	var failure error
	for _, id := range c.IDs {
		state, err := servers.Find(ctx, string(c.Queue), id)
		if err == nil && !state.Status.Finished() {
			err = servers.Broker.Cancel(ctx, state.Queue, id)
		}
		if err != nil {
			p.Note("%v", err)
			failure = terminal.ErrReported
			continue
		}
		states = append(states, jobs.Result{Queue: state.Queue, ID: id, Status: state.Status})
	}
	// A worker confirms within a moment. If none is up, the cancel waits for one.
	confirming, stop := context.WithTimeout(ctx, 3*time.Second)
	defer stop()
	for _, state := range states {
		if err := p.Println(state.ID + " " + cancelOutcome(confirming, servers, state)); err != nil {
			return err
		}
	}
	return failure
}

// cancelOutcome waits for a job to finish, and says whether the cancel came in time.
func cancelOutcome(ctx context.Context, servers *app.Servers, state jobs.Result) string {
	if !state.Status.Finished() {
		var err error
		if state, err = servers.Broker.Wait(ctx, state.Queue, state.ID, servers.Get); err != nil {
			return "will be cancelled"
		}
	}
	if state.Status == jobs.StatusCancelled {
		return "cancelled"
	}
	return "had finished already: " + string(state.Status)
}
