package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type migrateCommand struct {
	Servers app.ServerSettings `embed:"" group:"Servers"`
	Queues  app.QueueSettings  `embed:"" group:"Queues"`
}

func (*migrateCommand) Help() string {
	return `Workers do the same when they start. With this, jobs can be queued before any has. It also registers the queues that it finds in NATS, so that patterns in SANDPIT_QUEUES match them. Without SANDPIT_NATS_URL only the database is migrated.

Examples:

	sandpit migrate
	sandpit migrate --queues interactive,batch --queue-max-jobs 50000`
}

func (c *migrateCommand) Run(ctx context.Context, p *app.Process) error {
	return app.Migrate(ctx, p, c.Servers, c.Queues)
}
