package main

import (
	"context"
	"fmt"
)

type releaseCommand struct {
	IDs []string `arg:"" name:"id" help:"The ids of jobs that kept their workspace."`
	queueFlag
	Client clientSettings `embed:"" group:"Servers"`
}

func (*releaseCommand) Help() string {
	return `A kept workspace otherwise lasts until it expires. Jobs that are already submitted can still start from it.

Examples:

	sandpit run build.cpp --id built --build-only --keep-workspace
	sandpit run --from built --language cpp < input.txt
	sandpit release built`
}

func (c *releaseCommand) Run(ctx context.Context, console *console) error {
	ctx, servers, err := c.Client.open(ctx, console, needs{nats: true})
	if err != nil {
		return err
	}
	defer servers.Close()
	var failure error
	for _, id := range c.IDs {
		if err := c.release(ctx, console, servers, id); err != nil {
			console.note("%v", err)
			failure = errReported
		}
	}
	return failure
}

func (c *releaseCommand) release(ctx context.Context, console *console, servers *servers, id string) error {
	state, err := c.find(ctx, servers, id)
	switch {
	case err != nil:
		return err
	case !state.Status.Finished():
		return fmt.Errorf("job %s is still %s, and has kept no workspace yet", id, state.Status)
	case state.Workspace == nil:
		return console.println(id + " kept no workspace")
	}
	if _, err := servers.broker.Release(ctx, state.Queue, id); err != nil {
		return fmt.Errorf("release the workspace of %s: %w", id, err)
	}
	return console.println(id + " released")
}
