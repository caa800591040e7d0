package app

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/deploy/devstack"
	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
	"github.com/sandpit-run/sandpit/runtimes/poll"
	"github.com/sandpit-run/sandpit/runtimes/pool"
)

// RunDev runs NATS, Postgres, a worker and the gateway until ctx ends.
func RunDev(ctx context.Context, p *Process, s DevSettings) (err error) {
	dir, err := s.dataDir()
	if err != nil {
		return err
	}
	lifetime := ondemand.UntilStopped
	if s.ForCallers {
		lifetime = ondemand.WhileUsed
	}
	instance, err := dir.servers().Register(lifetime)
	if errors.Is(err, ondemand.ErrAlreadyRunning) {
		return fmt.Errorf("data directory %s: %w; stop that one, or choose another with --dir", dir, devstack.ErrInUse)
	}
	if err != nil {
		return err
	}
	ctx = instance.Context(ctx)
	// The file env tells other programs that the stack is ready, so none may be left from an earlier run.
	defer func() { err = ignoreShutdown(ctx, errors.Join(err, os.RemoveAll(dir.path("env")))) }()
	if err := os.RemoveAll(dir.path("env")); err != nil {
		return err
	}
	listener, err := listen(onLoopback(s.Listen))
	if err != nil {
		return err
	}
	defer listener.Close()
	stack, err := devstack.Start(ctx, devstack.Config{Dir: string(dir), PostgresImage: s.PostgresImage, Log: p.Log})
	if err != nil {
		return err
	}
	defer func() {
		p.Close() // The connections are closed before their servers stop.
		err = errors.Join(err, stack.Close())
	}()
	servers, err := ServerSettings{NATSURL: stack.NATS.URL, DatabaseURL: stack.Postgres.URL}.connect(ctx, p, NeedsBoth)
	if err != nil {
		return err
	}
	group, running := errgroup.WithContext(ctx)
	d := &dev{DevSettings: s, process: p, dir: dir, stack: stack, servers: servers, listener: listener, group: group}
	group.Go(func() error { return stack.Run(running) })
	group.Go(func() error { return d.start(running, instance.Ready) })
	return group.Wait()
}

// onLoopback reads an address with no host as loopback, where a server would usually take it as every interface.
func onLoopback(address string) string {
	if host, port, err := net.SplitHostPort(address); err == nil && host == "" {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return address
}

// dev starts the services of `sandpit dev` once NATS and Postgres are up.
type dev struct {
	DevSettings
	process  *Process
	dir      dataDir
	stack    *devstack.Stack
	servers  *Servers
	listener net.Listener
	// group runs the services. If one fails, all stop.
	group *errgroup.Group
	// workerReady is nil without a worker.
	workerReady func() error
}

// start starts the services. Once they are up, it writes the file env and calls ready.
func (d *dev) start(ctx context.Context, ready func()) error {
	deployment, err := d.Backends.deployment(ctx, d.servers)
	if err != nil {
		return err
	}
	if err := d.Queues.create(ctx, d.servers); err != nil {
		return err
	}
	if err := d.dir.makeKey(); err != nil {
		return err
	}
	if !d.NoWorker {
		err = d.startWorker(ctx)
	} else if !d.ForCallers {
		err = d.startJanitor(ctx, deployment)
	}
	if err == nil {
		err = d.startGateway(ctx)
	}
	if err != nil {
		return err
	}
	url := "http://" + d.listener.Addr().String()
	token, err := d.dir.operatorToken(ctx, d.servers.Store)
	if err == nil && !d.ForCallers {
		err = printLoginLink(ctx, d.process, d.servers, url, token)
	}
	if err != nil {
		return err
	}
	err = d.dir.writeEnv("SANDPIT_NATS_URL="+d.stack.NATS.URL, "SANDPIT_DATABASE_URL="+d.stack.Postgres.URL, "SANDPIT_SECRETS_KEY_FILE="+d.dir.path(keyFile),
		"SANDPIT_URL="+url, "SANDPIT_TOKEN="+token, "SANDPIT_DEPLOYMENT="+deployment,
		"E2B_API_URL="+url, "E2B_SANDBOX_URL="+url, "E2B_API_KEY="+access.E2BKey(token))
	if err != nil {
		return err
	}
	ready()
	d.process.Log.Info("ready", "url", url, "env", d.dir.path("env"))
	return nil
}

func (d *dev) startWorker(ctx context.Context) error {
	instance, err := d.dir.worker().Register(ondemand.UntilStopped)
	if err != nil {
		return fmt.Errorf("the worker of %s: %w", d.dir, err)
	}
	started, markStarted := context.WithCancel(ctx)
	defer markStarted()
	replica, err := d.newReplica(ctx, d.process, d.servers, d.dir, markStarted)
	if err != nil {
		return err
	}
	d.workerReady = replica.worker.Ready
	d.group.Go(func() error { return replica.run(ctx) })
	<-started.Done()
	// The first job should find a warm sandbox. If none comes in time, the job starts its own.
	warming, stop := context.WithTimeout(ctx, 10*time.Second)
	defer stop()
	_ = poll.Until(warming, func() (bool, error) {
		return !slices.ContainsFunc(replica.worker.State().Pools, func(stat pool.Stat) bool { return stat.Target > 0 && stat.Idle == 0 }), nil
	})
	if ctx.Err() == nil {
		instance.Ready()
	}
	return ctx.Err()
}

// startJanitor is for a stack without a worker, which would bring its own janitor.
func (d *dev) startJanitor(ctx context.Context, deployment string) error {
	b, err := d.Backends.open(d.process, deployment)
	if err != nil {
		return err
	}
	run, err := d.Janitor.scheduled(d.process, b, d.servers, "dev")
	if err == nil {
		d.group.Go(func() error { return run(ctx) })
	}
	return err
}

func (d *dev) startGateway(ctx context.Context) error {
	// The gateway runs this ledger, and so answers lookups and cancels for every queue, with or without a worker.
	records := d.servers.Ledger("dev")
	records.Lease = d.Queues.Lease
	server, err := d.Gateway.newGateway(d.process, d.servers, records, d.workerReady)
	if err != nil {
		return err
	}
	started, markStarted := context.WithCancel(ctx)
	d.group.Go(func() error { return server.Run(ctx, d.listener, markStarted) })
	<-started.Done()
	return ctx.Err()
}
