package main

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
)

type workerCommand struct {
	Listen  string         `env:"SANDPIT_LISTEN" placeholder:"HOST:PORT" help:"Where to serve /healthz, /readyz and /metrics; by default nowhere."`
	Servers serverSettings `embed:"" group:"Servers"`
	replicaSettings
	// ForCallers is the data directory, where another command starts this one for the length of a call.
	ForCallers string `hidden:""`
}

func (*workerCommand) Help() string {
	return `It needs NATS, Postgres and Docker, and any number can share a host. SIGTERM or Ctrl-C drains it; a second signal stops it at once.

Examples:

	export SANDPIT_NATS_URL=nats://localhost:4222 SANDPIT_DATABASE_URL=postgres://localhost/sandpit
	sandpit worker
	sandpit worker --queues interactive:4,batch --slots 16 --listen 127.0.0.1:9090
	sandpit worker --egress-allow example.org,*.example.com`
}

func (c *workerCommand) Run(ctx context.Context, console *console) error {
	collectEarly()
	var running atomic.Pointer[replica]
	if c.Listen != "" {
		// The probes answer from the start, which may take minutes if an image must be built, to the end of the drain.
		stop, err := serveInBackground(c.Listen, probes(console, func() error {
			if replica := running.Load(); replica != nil {
				return replica.worker.Ready()
			}
			return errors.New("the worker is starting")
		}), console.log)
		if err != nil {
			return err
		}
		defer stop()
	}
	return stoppedCleanly(ctx, c.work(ctx, console, running.Store))
}

func (c *workerCommand) work(ctx context.Context, console *console, built func(*replica)) error {
	ready := func() {}
	if c.ForCallers != "" {
		post, err := dataDir(c.ForCallers).worker().Occupy(ondemand.WhileUsed)
		if err != nil {
			return err
		}
		ctx, ready = post.Context(ctx), post.Ready
	}
	servers, err := c.Servers.connect(ctx, console.log)
	if err != nil {
		return err
	}
	defer servers.Close()
	console.metrics.WatchDeployment(servers.store)
	replica, err := c.build(ctx, console, servers)
	if err != nil {
		return err
	}
	if c.ForCallers != "" {
		if err := dataDir(c.ForCallers).noteWorkerRuntime(replica.runtime); err != nil {
			replica.close()
			return err
		}
	}
	built(replica)
	return replica.Run(ctx, ready)
}

// stoppedCleanly lets a service that is told to stop while it starts exit as it would later.
func stoppedCleanly(ctx context.Context, err error) error {
	if ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx))) {
		return nil
	}
	return err
}
