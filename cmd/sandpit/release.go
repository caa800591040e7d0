package main

import (
	"context"
	"fmt"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
)

type releaseCommand struct {
	IDs []string `arg:"" name:"id" help:"The ids of jobs that kept their workspace."`
	queueFlag
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*releaseCommand) Help() string {
	return `A kept workspace otherwise lasts until it expires. Jobs that are already submitted can still start from it.

Examples:

	sandpit run build.cpp --id built --build-only --keep-workspace
	sandpit run --from built --language cpp < input.txt
	sandpit release built`
}

func (c *releaseCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	var failure error
	for _, id := range c.IDs {
		if err := c.release(ctx, p, servers, id); err != nil {
			p.Note("%v", err)
			failure = terminal.ErrReported
		}
	}
	return failure
}

func (c *releaseCommand) release(ctx context.Context, p *app.Process, servers *app.Servers, id string) error {
	state, err := servers.Find(ctx, string(c.Queue), id)
	switch {
	case err != nil:
		return err
	case !state.Status.Finished():
		return fmt.Errorf("job %s is still %s, and has kept no workspace yet", id, state.Status)
	case state.Workspace == nil:
		return p.Println(id + " kept no workspace")
	}
	if _, err := servers.Broker.Release(ctx, state.Queue, id); err != nil {
		return fmt.Errorf("release the workspace of %s: %w", id, err)
	}
	return p.Println(id + " released")
}
