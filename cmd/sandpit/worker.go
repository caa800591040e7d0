package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type workerCommand struct{ app.WorkerSettings }

func (*workerCommand) Help() string {
	return `It needs NATS, Postgres and Docker, and any number can share a host. SIGTERM or Ctrl-C drains it; a second signal stops it at once.

Examples:

	export SANDPIT_NATS_URL=nats://localhost:4222 SANDPIT_DATABASE_URL=postgres://localhost/sandpit
	sandpit worker
	sandpit worker --queues interactive:4,batch --slots 16 --listen 127.0.0.1:9090
	sandpit worker --egress-allow example.org,*.example.com`
}

func (c *workerCommand) Run(ctx context.Context, p *app.Process) error {
	return app.RunWorker(ctx, p, c.WorkerSettings)
}
