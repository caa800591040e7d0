package main

import (
	"context"
	"fmt"
	"strings"
)

type migrateCommand struct {
	Servers serverSettings `embed:"" group:"Servers"`
	Queues  queueSettings  `embed:"" group:"Queues"`
}

func (*migrateCommand) Help() string {
	return `Workers do the same when they start. With this, jobs can be queued before any has. Without SANDPIT_NATS_URL only the database is migrated.

Examples:

	sandpit migrate
	sandpit migrate --queues interactive,batch --queue-max-jobs 50000`
}

func (c *migrateCommand) Run(ctx context.Context, console *console) (err error) {
	servers := &servers{}
	defer servers.Close()
	if servers.store, err = c.Servers.openStore(ctx); err != nil {
		return err
	}
	version, err := servers.store.Migrate(ctx)
	if err != nil {
		return err
	}
	if err := console.println(fmt.Sprint("schema version: ", version)); err != nil {
		return err
	}
	if c.Servers.NATSURL == "" {
		console.note("no queue was created, as SANDPIT_NATS_URL is not set")
		return nil
	}
	if servers.broker, err = c.Servers.openBroker(console.log); err != nil {
		return err
	}
	if err := c.Queues.create(ctx, servers); err != nil {
		return err
	}
	return console.println("queues: " + strings.Join(c.Queues.Queues.names(), ", "))
}
