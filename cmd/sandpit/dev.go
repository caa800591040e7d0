package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type devCommand struct{ app.DevSettings }

func (*devCommand) Help() string {
	return `That is NATS, a private Postgres, a worker and the HTTP gateway. The data outlives a restart. Once all is ready, the file env in the data directory holds the addresses and credentials.

Examples:

	sandpit dev
	sandpit dev --dir ./data --listen 127.0.0.1:0 --queues default,batch
	set -a; . ./data/env; set +a   # in another shell`
}

func (c *devCommand) Run(ctx context.Context, p *app.Process) error {
	return app.RunDev(ctx, p, c.DevSettings)
}
