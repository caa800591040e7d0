package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/janitor"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// config returns the configuration of a janitor, which records name as the worker of the jobs that it settles.
func (s sweepSettings) config(p *Process, b *backends, servers *Servers, name string) janitor.Config {
	config := janitor.Config{
		Inventories: []runtimes.Inventory{b.engine, b.vms}, Log: p.Log, OnAction: p.Metrics.JanitorAction,
		HistoryRetention: s.HistoryRetention, OutputRetention: s.OutputRetention, ImagesMaxMB: s.ImagesMaxMB,
	}
	if servers.Store != nil {
		config.Ledger, config.Store = servers.Ledger(name), servers.Store
	}
	if servers.Broker != nil {
		config.Broker = servers.Broker
	}
	if servers.Store != nil && servers.Broker != nil {
		config.Sandboxes = &sandboxes.Control{Broker: servers.Broker, Store: servers.Store, Ledger: config.Ledger, Log: p.Log, OnChange: p.Metrics.SandboxChanged}
	}
	return config
}

// scheduled returns the function that runs the janitor of a worker, or of `sandpit dev`.
func (s sweepSettings) scheduled(p *Process, b *backends, servers *Servers, name string) (run func(context.Context) error, err error) {
	schedule, err := janitor.ParseSchedule(cmp.Or(s.Schedule, janitor.DefaultSchedule))
	sweeper := janitor.New(s.config(p, b, servers, name))
	return func(ctx context.Context) error { return sweeper.Run(ctx, schedule) }, err
}

// RunJanitor sweeps on the schedule until ctx ends. With no schedule it sweeps once, and gives report
// the actions, and whether every part of the sweep succeeded.
func RunJanitor(ctx context.Context, p *Process, s JanitorSettings, report func(actions []janitor.Action, complete bool) error) (err error) {
	var schedule janitor.Schedule
	if s.Sweep.Schedule != "" {
		if schedule, err = janitor.ParseSchedule(s.Sweep.Schedule); err != nil {
			return err
		}
	}
	ctx, servers, err := s.connect(ctx, p)
	if err != nil {
		return err
	}
	if servers.Store != nil {
		if err := s.migrate(ctx, servers); err != nil {
			return err
		}
		p.Metrics.WatchDeployment(servers.Store)
	}
	b, err := s.Backends.openDeployment(ctx, p, servers)
	if err != nil {
		return err
	}
	config := s.Sweep.config(p, b, servers, worker.NewID())
	config.DryRun = s.DryRun
	if schedule != nil {
		return ignoreShutdown(ctx, s.serve(ctx, p, config, schedule))
	}
	// The report says all that the log would.
	config.Log = nil
	actions, err := janitor.New(config).Sweep(ctx)
	return errors.Join(report(actions, err == nil), err)
}

// connect does not need the servers to be up. With a deployment but no server named, only sandboxes are swept.
func (s JanitorSettings) connect(ctx context.Context, p *Process) (_ context.Context, opened *Servers, err error) {
	if s.Servers.Embedded() && s.Backends.Deployment == "" {
		return s.Servers.Connect(ctx, p, Needs{NATS: true, Database: true})
	}
	opened = &Servers{process: p}
	if s.Servers.DatabaseURL == "" {
		if s.Backends.Deployment == "" {
			return nil, nil, errors.New("set SANDPIT_DATABASE_URL, or SANDPIT_DEPLOYMENT to sweep only sandboxes")
		}
		p.Note("only sandboxes are swept, as SANDPIT_DATABASE_URL is not set")
		return ctx, opened, nil
	}
	if opened.Store, err = store.New(ctx, s.Servers.DatabaseURL); err != nil {
		return nil, nil, fmt.Errorf("SANDPIT_DATABASE_URL: %w", err)
	}
	p.onClose(opened.Store.Close)
	if s.Servers.NATSURL == "" {
		p.Note("queues and stored objects are not swept, as SANDPIT_NATS_URL is not set")
		return ctx, opened, nil
	}
	if opened.Broker, err = s.Servers.openBroker(p); err != nil {
		p.Log.Warn("going on without NATS for now", "error", err)
		opened.Broker, err = s.Servers.openBroker(p, nats.RetryOnFailedConnect(true))
	}
	return ctx, opened, err
}

// migrate brings the database up to date if it can be reached. It may be down only if the deployment is named.
func (s JanitorSettings) migrate(ctx context.Context, servers *Servers) error {
	checkCtx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	switch away := servers.Store.Check(checkCtx); {
	case away != nil && s.Backends.Deployment == "":
		return fmt.Errorf("cannot reach Postgres, which knows the deployment's id: %w; start it, or set SANDPIT_DEPLOYMENT", away)
	case away == nil && !s.DryRun:
		_, err := servers.Store.Migrate(ctx)
		return err
	}
	return nil
}

func (s JanitorSettings) serve(ctx context.Context, p *Process, config janitor.Config, schedule janitor.Schedule) error {
	// A janitor has work to do whichever server is down, so it is ready as long as it runs.
	if err := p.serveProbes(s.Listen, func() error { return nil }); err != nil {
		return err
	}
	p.Log.Info("janitor started", "schedule", s.Sweep.Schedule, "dry_run", s.DryRun)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return janitor.New(config).Run(ctx, schedule) })
	// With no worker up, this answers get requests, and settles cancels without waiting for a sweep.
	if config.Broker != nil && !s.DryRun {
		group.Go(func() error { return config.Ledger.Run(ctx, nil, nil) })
	}
	return group.Wait()
}
