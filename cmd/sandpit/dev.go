package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/dashboard"
	"github.com/sandpit-run/sandpit/deploy/devstack"
	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
	"github.com/sandpit-run/sandpit/runtimes/pool"
)

type devCommand struct {
	dirSettings
	Listen        string `env:"SANDPIT_LISTEN" default:"127.0.0.1:8080" help:"The HTTP gateway's address. Port 0 picks a free one."`
	NoWorker      bool   `env:"SANDPIT_NO_WORKER" help:"Run no worker: jobs wait for one that is started apart."`
	PostgresImage string `env:"SANDPIT_POSTGRES_IMAGE" placeholder:"IMAGE" help:"Run Postgres in a container of this image; by default the system's binaries are used where there are any."`
	replicaSettings
	Gateway gatewaySettings `embed:"" group:"HTTP"`
	// ForCallers is set where another command starts this one for the length of a call.
	ForCallers bool `hidden:""`
}

func (*devCommand) Help() string {
	return `That is NATS, a private Postgres, a worker and the HTTP gateway. The data outlives a restart. Once all is ready, the file env in the data directory holds the addresses and credentials.

Examples:

	sandpit dev
	sandpit dev --dir ./data --listen 127.0.0.1:0 --queues default,batch
	set -a; . ./data/env; set +a   # in another shell`
}

func (c *devCommand) Run(ctx context.Context, console *console) (err error) {
	dir, err := c.dataDir()
	if err != nil {
		return err
	}
	stay := ondemand.UntilStopped
	if c.ForCallers {
		stay = ondemand.WhileUsed
	}
	post, err := dir.servers().Occupy(stay)
	if errors.Is(err, ondemand.ErrOccupied) {
		return fmt.Errorf("data directory %s: %w; stop that one, or choose another with --dir", dir, devstack.ErrInUse)
	}
	if err != nil {
		return err
	}
	ctx = post.Context(ctx)
	defer func() { err = stoppedCleanly(ctx, errors.Join(err, dir.removeEnv())) }()
	if err := dir.removeEnv(); err != nil {
		return err
	}
	listener, err := listen(onLoopback(c.Listen))
	if err != nil {
		return err
	}
	defer listener.Close()
	stack, err := devstack.Start(ctx, devstack.Config{Dir: string(dir), PostgresImage: c.PostgresImage, Log: console.log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stack.Close()) }()
	servers, err := serverSettings{NATSURL: stack.NATS.URL, DatabaseURL: stack.Postgres.URL}.connect(ctx, console.log)
	if err != nil {
		return err
	}
	defer servers.Close()
	dev := &dev{devCommand: c, console: console, dir: dir, stack: stack, servers: servers, listener: listener}
	return dev.run(ctx, post.Ready)
}

// onLoopback reads an address with no host as loopback, where a server would usually take it as every interface.
func onLoopback(address string) string {
	if host, port, err := net.SplitHostPort(address); err == nil && host == "" {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return address
}

// dev is the command once its servers are up.
type dev struct {
	*devCommand
	console  *console
	dir      dataDir
	stack    *devstack.Stack
	servers  *servers
	listener net.Listener
	// workerReady is nil without a worker.
	workerReady func() error
}

func (d *dev) run(ctx context.Context, ready func()) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return d.stack.Run(ctx) })
	group.Go(func() error {
		if err := d.start(ctx, group); err != nil {
			return err
		}
		ready()
		d.console.log.Info("ready", "url", d.url(), "env", d.dir.path("env"))
		return nil
	})
	return group.Wait()
}

// start starts the services in group, and writes the file env once they are ready.
func (d *dev) start(ctx context.Context, group *errgroup.Group) error {
	deployment, err := d.Backends.deployment(ctx, d.servers.store)
	if err != nil {
		return err
	}
	if err := d.Queues.create(ctx, d.servers); err != nil {
		return err
	}
	if !d.NoWorker {
		err = d.startWorker(ctx, group)
	} else if !d.ForCallers {
		err = d.startJanitor(ctx, group, deployment)
	}
	if err != nil {
		return err
	}
	// The gateway runs it, and so answers for every queue, with or without a worker.
	ledger := d.servers.ledger("dev", d.console)
	ledger.Lease = d.Queues.Lease
	door, err := d.Gateway.build(d.console, d.servers, ledger, d.workerReady)
	if err != nil {
		return err
	}
	if err := launch(ctx, group, func(ready func()) error { return door.Run(ctx, d.listener, ready) }); err != nil {
		return err
	}
	token, err := d.dir.operatorToken(ctx, d.servers.store)
	if err != nil {
		return err
	}
	if err := d.printLink(ctx, token); err != nil {
		return err
	}
	return d.dir.writeEnv([]string{
		"SANDPIT_NATS_URL=" + d.stack.NATS.URL,
		"SANDPIT_DATABASE_URL=" + d.stack.Postgres.URL,
		"SANDPIT_URL=" + d.url(),
		"SANDPIT_TOKEN=" + token,
		"SANDPIT_DEPLOYMENT=" + deployment,
	})
}

// printLink writes to stdout, apart from the log, as the link is a credential.
func (d *dev) printLink(ctx context.Context, token string) error {
	if d.ForCallers {
		return nil
	}
	path, err := dashboard.LoginPath(ctx, d.servers.store, token)
	if err != nil {
		return err
	}
	return d.console.println("Dashboard: " + d.url() + path)
}

func (d *dev) url() string { return "http://" + d.listener.Addr().String() }

func (d *dev) startWorker(ctx context.Context, group *errgroup.Group) error {
	post, err := d.dir.worker().Occupy(ondemand.UntilStopped)
	if err != nil {
		return fmt.Errorf("the worker of %s: %w", d.dir, err)
	}
	replica, err := d.build(ctx, d.console, d.servers)
	if err != nil {
		return err
	}
	d.workerReady = replica.worker.Ready
	if err := launch(ctx, group, func(ready func()) error { return replica.Run(ctx, ready) }); err != nil {
		return err
	}
	if err := d.dir.noteWorkerRuntime(replica.runtime); err != nil {
		return err
	}
	// The first job should find a warm sandbox. If none comes it starts its own.
	cold := func(stat pool.Stat) bool { return stat.Target > 0 && stat.Idle == 0 }
	for end := time.Now().Add(10 * time.Second); ctx.Err() == nil && time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		if !slices.ContainsFunc(replica.worker.State().Pools, cold) {
			break
		}
	}
	post.Ready()
	return ctx.Err()
}

// startJanitor stands in for the one that a worker brings.
func (d *dev) startJanitor(ctx context.Context, group *errgroup.Group, deployment string) error {
	backends, err := d.Backends.open(deployment, d.console)
	if err != nil {
		return err
	}
	run, err := d.Janitor.service(d.console, backends, d.servers, "dev")
	if err != nil {
		backends.Close()
		return err
	}
	group.Go(func() error {
		defer backends.Close()
		return run(ctx)
	})
	return nil
}

// launch runs a service in group, and waits until it is ready or the group has failed.
func launch(ctx context.Context, group *errgroup.Group, run func(ready func()) error) error {
	ready := make(chan struct{})
	group.Go(func() error { return run(func() { close(ready) }) })
	select {
	case <-ready:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
