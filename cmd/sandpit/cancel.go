package main

import (
	"context"
	"errors"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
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
	return servers.Cancel(ctx, string(c.Queue), c.IDs)
}
