package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/janitor"
)

type janitorCommand struct {
	DryRun   bool               `help:"Say what would be removed, and change nothing."`
	JSON     bool               `help:"Print one sweep's actions as a JSON array."`
	Listen   string             `env:"SANDPIT_LISTEN" placeholder:"HOST:PORT" help:"Where to serve /healthz, /readyz and /metrics while on a schedule; by default nowhere."`
	Janitor  janitorSettings    `embed:"" group:"Janitor"`
	Servers  clientSettings     `embed:"" group:"Servers"`
	Backends deploymentSettings `embed:"" group:"Runtimes"`
}

func (*janitorCommand) Help() string {
	return `It sweeps once, or until it is stopped when given a schedule. Every worker runs one too. With SANDPIT_DEPLOYMENT set, it sweeps sandboxes even while NATS and Postgres are away.

Examples:

	sandpit janitor --dry-run
	sandpit janitor --history-retention 90d --output-retention 12h
	sandpit janitor --schedule "@every 30s"`
}

func (c *janitorCommand) Run(ctx context.Context, console *console) (err error) {
	var schedule janitor.Schedule
	if c.Janitor.Schedule != "" {
		if schedule, err = janitor.ParseSchedule(c.Janitor.Schedule); err != nil {
			return err
		}
	}
	ctx, servers, err := c.connect(ctx, console)
	if err != nil {
		return err
	}
	defer servers.Close()
	if err := c.migrate(ctx, servers.store); err != nil {
		return err
	}
	backends, err := c.Backends.openDeployment(ctx, servers.store, console)
	if err != nil {
		return err
	}
	defer backends.Close()

	config := c.Janitor.config(console, backends)
	config.DryRun = c.DryRun
	if servers.store != nil {
		config.Ledger, config.Store = servers.ledger(worker.NewID(), console), servers.store
		if servers.broker != nil {
			config.Broker = servers.broker
		}
		console.metrics.WatchDeployment(servers.store)
	}
	if schedule != nil {
		return stoppedCleanly(ctx, c.serve(ctx, console, config, schedule))
	}
	// The table says all that the log would.
	config.Log = nil
	actions, err := janitor.New(config).Sweep(ctx)
	return errors.Join(c.print(console, actions, err == nil), err)
}

// connect does not need the servers to be up. A deployment named with no server has only its sandboxes swept.
func (c *janitorCommand) connect(ctx context.Context, console *console) (_ context.Context, opened *servers, err error) {
	if c.Servers.embedded() && c.Backends.Deployment == "" {
		return c.Servers.open(ctx, console, needs{nats: true, database: true})
	}
	opened = &servers{}
	if c.Servers.DatabaseURL == "" {
		if c.Backends.Deployment == "" {
			return nil, nil, errors.New("set SANDPIT_DATABASE_URL, or SANDPIT_DEPLOYMENT to sweep only sandboxes")
		}
		console.note("only sandboxes are swept, as SANDPIT_DATABASE_URL is not set")
		return ctx, opened, nil
	}
	if opened.store, err = store.New(ctx, c.Servers.DatabaseURL); err != nil {
		return nil, nil, fmt.Errorf("SANDPIT_DATABASE_URL: %w", err)
	}
	if c.Servers.NATSURL == "" {
		console.note("queues and stored objects are not swept, as SANDPIT_NATS_URL is not set")
		return ctx, opened, nil
	}
	if opened.broker, err = c.Servers.openBroker(console.log); err != nil {
		console.log.Warn("going on without NATS for now", "error", err)
		opened.broker, err = c.Servers.openBroker(console.log, nats.RetryOnFailedConnect(true))
	}
	if err != nil {
		opened.Close()
	}
	return ctx, opened, err
}

// migrate brings the database up to date if it is there. It may be away only if the deployment is named.
func (c *janitorCommand) migrate(ctx context.Context, database *store.Store) error {
	if database == nil {
		return nil
	}
	checkCtx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	switch away := database.Check(checkCtx); {
	case away != nil && c.Backends.Deployment == "":
		return fmt.Errorf("cannot reach Postgres, which knows the deployment's id: %w; start it, or set SANDPIT_DEPLOYMENT", away)
	case away == nil && !c.DryRun:
		_, err := database.Migrate(ctx)
		return err
	}
	return nil
}

func (c *janitorCommand) serve(ctx context.Context, console *console, config janitor.Config, schedule janitor.Schedule) error {
	if c.Listen != "" {
		// It has work to do whichever server is away, so it is ready as long as it runs.
		stop, err := serveInBackground(c.Listen, probes(console, func() error { return nil }), console.log)
		if err != nil {
			return err
		}
		defer stop()
	}
	console.log.Info("janitor started", "schedule", c.Janitor.Schedule, "dry_run", c.DryRun)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return janitor.New(config).Run(ctx, schedule) })
	// With no worker up, this answers get requests, and settles cancels without waiting for a sweep.
	if ledger := config.Ledger; ledger != nil && config.Broker != nil && !c.DryRun {
		group.Go(func() error { return ledger.Run(ctx, nil, nil) })
	}
	return group.Wait()
}

func (c *janitorCommand) print(console *console, actions []janitor.Action, whole bool) error {
	if c.JSON {
		return console.printJSON(append([]janitor.Action{}, actions...))
	}
	if len(actions) == 0 {
		if !whole {
			return nil
		}
		return console.println("nothing to clean up")
	}
	rows := make([][]string, len(actions))
	for i, action := range actions {
		rows[i] = []string{action.Kind, action.Name, strconv.FormatInt(action.Count, 10), action.Reason, action.Detail}
	}
	if c.DryRun {
		defer console.note("this was a dry run: nothing has changed")
	}
	return console.printTable([]string{"KIND", "NAME", "COUNT", "REASON", "DETAIL"}, rows)
}
