package main

import (
	"context"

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
		if err := servers.Release(ctx, string(c.Queue), id); err != nil {
			p.Note("%v", err)
			failure = terminal.ErrReported
		}
	}
	return failure
}
