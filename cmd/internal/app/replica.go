package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/cmd/internal/tracing"
	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
	"github.com/sandpit-run/sandpit/deploy/test/inject"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/runtimes/verify"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// RunWorker runs one replica until ctx ends, and then drains it.
func RunWorker(ctx context.Context, p *Process, s WorkerSettings) error {
	collectEarly()
	// The probes answer from the start, which may take minutes if an image must be built, to the end of the drain.
	var running atomic.Pointer[worker.Worker]
	err := p.serveProbes(s.Listen, func() error {
		if w := running.Load(); w != nil {
			return w.Ready()
		}
		return errors.New("the worker is starting")
	})
	if err != nil {
		return err
	}
	return ignoreShutdown(ctx, s.run(ctx, p, &running))
}

func (s WorkerSettings) run(ctx context.Context, p *Process, running *atomic.Pointer[worker.Worker]) error {
	started, dir := func() {}, dataDir(s.ForCallers)
	if dir != "" {
		instance, err := dir.worker().Register(ondemand.WhileUsed)
		if err != nil {
			return err
		}
		ctx, started = instance.Context(ctx), instance.Ready
	}
	servers, err := s.Servers.connect(ctx, p, NeedsBoth)
	if err != nil {
		return err
	}
	p.Metrics.WatchDeployment(servers.Store)
	replica, err := s.newReplica(ctx, p, servers, dir, started)
	if err != nil {
		return err
	}
	running.Store(replica.worker)
	return replica.run(ctx)
}

// replica is a worker with its janitor.
type replica struct {
	worker     *worker.Worker
	runJanitor func(context.Context) error
}

// newReplica checks the settings, the host and the sandboxes' isolation. It takes no job yet. dir is
// empty unless the worker belongs to the embedded stack. started is called once the worker pulls jobs.
func (s ReplicaSettings) newReplica(ctx context.Context, p *Process, servers *Servers, dir dataDir, started func()) (r replica, err error) {
	b, err := s.Backends.openDeployment(ctx, p, servers)
	if err != nil {
		return r, err
	}
	p.onClose(func() { b.leave(ctx) })
	config, err := s.workerConfig(ctx, p, b, servers)
	if err != nil {
		return r, err
	}
	if config.Vault, err = s.Secrets.workerVault(ctx, servers, dir); err != nil {
		return r, err
	}
	if r.runJanitor, err = s.Janitor.scheduled(p, b, servers, config.ID); err != nil {
		return r, err
	}
	if config.Hooks, err = s.Tracing.hooks(ctx, p); err != nil {
		return r, err
	}
	config.Hooks.Started = started
	inject.Fault(&config)
	if r.worker, err = worker.New(ctx, config); err != nil {
		return r, err
	}
	if err := checkIsolation(ctx, b, config); err != nil {
		return r, err
	}
	p.Metrics.WatchWorker(r.worker)
	if dir != "" {
		err = os.WriteFile(dir.path(runtimeFile), []byte(config.Runtimes[0].Name()), 0o600)
	}
	return r, err
}

// run works until ctx ends, and then drains.
func (r replica) run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return r.runJanitor(ctx) })
	group.Go(func() error {
		returnIdleMemory(ctx, time.Second, func() bool { return r.worker.State().Busy == 0 })
		return nil
	})
	group.Go(func() error { return r.worker.Run(ctx) })
	return group.Wait()
}

func (s ReplicaSettings) workerConfig(ctx context.Context, p *Process, b *backends, servers *Servers) (config worker.Config, err error) {
	config = worker.Config{
		Broker: servers.Broker, Store: servers.Store, Offer: b.config.Offer(), Log: b.log,
		ID: cmp.Or(s.Work.WorkerID, worker.NewID()), Version: p.Version, Queues: s.Queues.Queues, Topology: s.Queues.topology(),
		Caches: servers.Caches(), Images: b.engine, EgressAllow: s.Egress.Allow,
		Slots: s.Work.Slots, MemoryMB: s.Work.MemoryMB, PoolMemoryMB: s.Work.PoolMemoryMB,
		// To the worker, zero means its default.
		Grace:             max(s.Work.Drain, time.Nanosecond),
		WorkspaceLifetime: s.Work.WorkspaceLifetime, WorkspaceMB: s.Work.WorkspaceMB, ArtifactsMB: s.Work.ArtifactsMB,
		LayerDir: s.Work.LayerDir, LayerCacheMB: s.Work.LayerCacheMB,
		SandboxMemoryMB: s.Work.SandboxMemoryMB, SandboxOvercommit: float64(s.Work.SandboxOvercommit), MaxSandboxes: s.Work.MaxSandboxes,
	}
	if config.Proxy, err = s.Egress.proxy(p.Metrics.Egress); err != nil {
		return config, err
	}
	if config.Offer.Egress, err = b.config.Egress(s.Queues.Queues.Has, s.Egress.Allow); err != nil {
		return config, err
	}
	if config.Warm, err = warmLanguages(s.Work.Warm, config.Offer.Profiles); err != nil {
		return config, err
	}
	if err := s.Allowed.amend(&config.Offer); err != nil {
		return config, err
	}
	if config.Runtimes, err = s.Offered.openOffered(ctx, b); err != nil {
		return config, err
	}
	config.ProbeImage, err = b.probeImage(ctx, config.Warm)
	return config, err
}

func (s environmentSettings) amend(offer *plan.Offer) error {
	for _, pattern := range s.ImageAllow {
		if err := plan.CheckImagePattern(pattern); err != nil {
			return fmt.Errorf("SANDPIT_IMAGE_ALLOW: %w", err)
		}
	}
	offer.ImageAllow, offer.ForbidWritableRoot, offer.ForbidUser = s.ImageAllow, s.ForbidWritableRoot, s.ForbidUser
	return nil
}

func warmLanguages(asked []string, profiles languages.Profiles) (names []string, err error) {
	if _, offered := profiles["python"]; len(asked) == 0 && offered {
		return []string{"python"}, nil
	}
	if slices.Equal(asked, []string{"none"}) {
		return nil, nil
	}
	for _, language := range asked {
		name, err := findLanguage(profiles, language)
		if err != nil {
			return nil, fmt.Errorf("SANDPIT_WARM: %w, or none", err)
		}
		names = append(names, name)
	}
	return names, nil
}

// checkIsolation runs the short form of verify on each runtime but native, which claims no isolation.
func checkIsolation(ctx context.Context, b *backends, config worker.Config) error {
	group, ctx := errgroup.WithContext(ctx)
	for i, runtime := range config.Runtimes {
		if runtime.Name() == runtimes.Native {
			continue
		}
		group.Go(func() error {
			err := verifyWithRetries(ctx, verify.Config{Runtime: runtime, Image: config.ProbeImage, GuestPath: b.guestPath, Mounts: config.Offer.Mounts})
			if err != nil && i > 0 {
				return fmt.Errorf("%w (SANDPIT_RUNTIMES can leave %s out)", err, runtime.Name())
			}
			return err
		})
	}
	return group.Wait()
}

// verifyWithRetries tries again if the probes could not be run, as one lost sandbox says nothing about
// isolation. A probe that ran and failed is final.
func verifyWithRetries(ctx context.Context, config verify.Config) error {
	const tries = 3
	for try := 1; ; try++ {
		report, err := verify.Short(ctx, config)
		if err == nil {
			return report.Err()
		}
		if try == tries || ctx.Err() != nil {
			return err
		}
	}
}

// hooks passes a worker's events on to the metrics and, if a collector is set, to the tracer.
func (s tracingSettings) hooks(ctx context.Context, p *Process) (hooks worker.Hooks, err error) {
	hooks = worker.Hooks{
		Finished: p.Metrics.JobFinished, Retried: p.Metrics.JobRetried, SandboxStarted: p.Metrics.SandboxStarted, SandboxChanged: p.Metrics.SandboxChanged,
		Refused:       p.Metrics.Refused,
		QueuesChanged: p.Metrics.QueuesChanged,
	}
	endpoint := cmp.Or(s.OTLPEndpoint, os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT"))
	if endpoint == "" {
		return hooks, nil
	}
	tracer, err := tracing.Start(ctx, endpoint, p.Version, p.Log)
	if err != nil {
		return hooks, fmt.Errorf("SANDPIT_OTLP_ENDPOINT: %w", err)
	}
	hooks.Finished = func(report worker.Report) {
		p.Metrics.JobFinished(report)
		tracer.JobFinished(report)
	}
	p.onClose(tracer.Stop)
	return hooks, nil
}
