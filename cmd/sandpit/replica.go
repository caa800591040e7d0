package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/cmd/internal/faults"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/runtimes/verify"
	"github.com/sandpit-run/sandpit/worker"
)

// replica is a worker with its janitor.
type replica struct {
	worker   *worker.Worker
	janitor  func(context.Context) error
	backends *backends
	// runtime is the default one.
	runtime string
	// started is called once the worker pulls jobs.
	started     func()
	stopTracing func()
}

// build checks the settings, the host and the sandboxes' walls. It takes no job yet.
func (s *replicaSettings) build(ctx context.Context, console *console, servers *servers) (_ *replica, err error) {
	r := &replica{stopTracing: func() {}}
	if r.backends, err = s.Backends.openDeployment(ctx, servers.store, console); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	config, err := s.workerConfig(ctx, console, r.backends, servers)
	if err != nil {
		return nil, err
	}
	r.runtime = config.Runtimes[0].Name()
	if r.janitor, err = s.Janitor.service(console, r.backends, servers, config.ID); err != nil {
		return nil, err
	}
	if config.Hooks, r.stopTracing, err = s.Tracing.hooks(ctx, console); err != nil {
		return nil, err
	}
	config.Hooks.Started = func() { r.started() }
	faults.Inject(&config)
	if r.worker, err = worker.New(ctx, config); err != nil {
		return nil, err
	}
	if err := checkWalls(ctx, r.backends, config); err != nil {
		return nil, err
	}
	console.metrics.WatchWorker(r.worker, s.Queues.Queues.names())
	return r, nil
}

func (s *replicaSettings) workerConfig(ctx context.Context, console *console, backends *backends, servers *servers) (config worker.Config, err error) {
	config = worker.Config{
		Broker: servers.broker, Store: servers.store, Offer: backends.config.Offer(), Log: backends.log,
		ID: cmp.Or(s.Work.WorkerID, worker.NewID()), Version: buildVersion(), Queues: s.Queues.Queues, Topology: s.Queues.topology(),
		Caches: servers.caches(),
		Slots:  s.Work.Slots, MemoryMB: s.Work.MemoryMB, PoolMemoryMB: s.Work.PoolMemoryMB,
		// To the worker, zero means its default.
		Grace:             max(s.Work.Drain, time.Nanosecond),
		WorkspaceLifetime: s.Work.WorkspaceLifetime, WorkspaceMB: s.Work.WorkspaceMB, ArtifactsMB: s.Work.ArtifactsMB,
	}
	if config.Proxy, err = s.Egress.proxy(console.metrics.Egress); err != nil {
		return config, err
	}
	if config.Offer.Egress, err = backends.config.Egress(s.Queues.Queues.names(), s.Egress.Allow); err != nil {
		return config, err
	}
	if config.Warm, err = warmLanguages(s.Work.Warm, config.Offer.Profiles); err != nil {
		return config, err
	}
	config.Runtimes, err = s.Offered.choose(ctx, backends)
	return config, err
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

// checkWalls runs the short form of verify on each runtime that claims to have walls.
func checkWalls(ctx context.Context, backends *backends, config worker.Config) error {
	image, err := probeImage(ctx, backends, config.Warm)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for i, runtime := range config.Runtimes {
		if runtime.Name() == runtimes.Native {
			continue
		}
		group.Go(func() error {
			err := checkWallsOf(ctx, verify.Config{Runtime: runtime, Image: image, GuestPath: backends.guestPath, Mounts: config.Offer.Mounts})
			if err != nil && i > 0 {
				return fmt.Errorf("%w (SANDPIT_RUNTIMES can leave %s out)", err, runtime.Name())
			}
			return err
		})
	}
	return group.Wait()
}

// checkWallsOf tries again if the probes could not be run, as one lost sandbox says nothing of the walls.
// A wall that gave way is final.
func checkWallsOf(ctx context.Context, config verify.Config) error {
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

// probeImage is one that the worker needs anyway, or one that is there, or else the smallest.
func probeImage(ctx context.Context, backends *backends, warm []string) (string, error) {
	profiles := backends.config.Offer().Profiles
	if len(warm) > 0 {
		return profiles[warm[0]].Image, nil
	}
	for _, name := range profiles.Names() {
		if present, err := backends.engine.HasImage(ctx, profiles[name].Image); present || err != nil {
			return profiles[name].Image, err
		}
	}
	return languages.BuiltIn()["bash"].Image, nil
}

func (r *replica) close() {
	r.stopTracing()
	r.backends.Close()
}

// Run works until ctx ends, and then drains. It calls started once jobs are pulled.
func (r *replica) Run(ctx context.Context, started func()) error {
	defer r.close()
	r.started = started
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return r.janitor(ctx) })
	group.Go(func() error {
		returnIdleMemory(ctx, time.Second, func() bool { return r.worker.State().Busy == 0 })
		return nil
	})
	group.Go(func() error { return r.worker.Run(ctx) })
	return group.Wait()
}
