// Package worker runs jobs. The dispatcher pulls one for each free slot, and an attempt claims it in
// Postgres, runs it in a sandbox, commits the result, publishes it, and only then acks.
package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/builds"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
	"github.com/sandpit-run/sandpit/worker/internal/health"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live"
	"github.com/sandpit-run/sandpit/worker/queues"
	"github.com/sandpit-run/sandpit/worker/quotas"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// Worker is one replica. It joins the parts, starts and drains them, and keeps its row in Postgres fresh.
type Worker struct {
	config     Config
	host       runtimes.Host
	catalog    *queues.Catalog
	served     *served
	ledger     *ledger.Ledger
	pool       *pool.Pool
	slots      *capacity.Slots
	budget     *capacity.Budget
	health     *health.State
	checker    *health.Checker
	dispatcher *dispatcher
	active     *registry
	control    *sandboxes.Control
	holder     *live.Holder
	places     *quotas.Places
}

// New checks that every runtime can enforce its limits on this host. It starts nothing.
func New(ctx context.Context, config Config) (*Worker, error) {
	fixedSlots := config.Slots > 0
	config, host, err := config.complete(ctx)
	if err != nil {
		return nil, err
	}
	w := &Worker{config: config, host: host, catalog: queues.NewCatalog(config.Store), active: newRegistry()}
	w.slots = w.newSlots(fixedSlots)
	w.served = newServed(config, w.catalog, w.queuesChanged)
	w.dispatcher = newDispatcher(config.Broker, w.served.activeQueues, w.slots)
	w.ledger = &ledger.Ledger{
		Broker: config.Broker, Store: config.Store, Name: config.ID, Lease: config.Topology.Lease, Log: config.Log,
		OnSettled: func(result jobs.Result) { config.Hooks.Finished(Report{Result: result}) },
	}
	w.pool = pool.New(pool.Config{
		Runtimes: config.Runtimes, Slots: config.Slots, MemoryMB: config.PoolMemoryMB, CPUs: host.CPUs,
		Log: config.Log, OnStart: config.Hooks.SandboxStarted,
	})
	w.health = health.NewState(config.Log, w.dispatcher.wake)
	w.checker = &health.Checker{
		State: w.health, Broker: config.Broker, Runtimes: config.Runtimes, Queues: w.served, CheckIn: w.checkIn, Log: config.Log,
	}
	if spec, err := config.Offer.WarmSpec("bash"); err == nil {
		w.checker.Canary.Fallback = &spec
	}
	w.budget = capacity.NewBudget(config.Offer.CapacityMB, capacity.Hooks{Borrow: w.borrow, Repaid: w.health.RequestCheck, Changed: w.dispatcher.wake})
	w.control = &sandboxes.Control{Broker: config.Broker, Store: config.Store, Ledger: w.ledger, Log: config.Log, OnChange: config.Hooks.SandboxChanged}
	w.control.Budgets = &quotas.Budgets{Catalog: w.catalog, Store: config.Store, Broker: config.Broker, OnRefused: config.Hooks.Refused}
	w.places = quotas.NewPlaces(w.catalog, config.Store, w.dispatcher.wake)
	w.holder = live.New(live.Config{
		ID: config.ID, Queues: w.served.Names, Offer: w.served.offer, Broker: config.Broker, Store: config.Store, Control: w.control,
		Budget: w.budget, Log: config.Log, Lease: config.Topology.Lease, PausedLife: config.WorkspaceLifetime, MaxFileBytes: int64(config.WorkspaceMB) << 20,
		MemoryMB: config.SandboxMemoryMB, Overcommit: config.SandboxOvercommit, MaxSandboxes: config.MaxSandboxes,
	})
	w.dispatcher.paused = func(queue string) bool { return !w.health.Accepts(queue) || !w.hasMemory() || w.places.Paused(queue) }
	w.dispatcher.rested = func(queue, id string) {
		if err := config.Broker.PublishResting(queue, id); err != nil {
			config.Log.Debug("cannot tell of a resting job", "error", err)
		}
	}
	w.dispatcher.failed = func(err error) {
		config.Log.Debug("a pull failed", "error", err)
		w.health.RequestCheck()
	}
	return w, nil
}

// queuesChanged has the worker's row follow at once, as gateways read the allowlists there, and a removal waits for it.
func (w *Worker) queuesChanged(added, removed []string) {
	for _, queue := range removed {
		w.config.Log.Info("a queue has been removed, and is no longer served", "queue", queue)
		w.active.cancelQueue(queue)
	}
	w.config.Hooks.QueuesChanged(added, removed)
	w.health.RequestCheck()
}

// followCancels stops a queue's running jobs as their cancels are published. Their heartbeats find those that it misses.
func (w *Worker) followCancels(ctx context.Context, queue string) {
	stop, err := w.config.Broker.OnCancel(queue, func(id string) { w.active.cancel(queue, id) })
	if err != nil {
		w.config.Log.Warn("cannot listen for cancels", "queue", queue, "error", err)
		return
	}
	defer stop()
	<-ctx.Done()
}

func (w *Worker) newSlots(fixed bool) *capacity.Slots {
	config := capacity.SlotsConfig{Count: w.config.Slots, CPUs: w.host.CPUs, Freed: func() { w.dispatcher.wake() }}
	if fixed {
		return capacity.NewSlots(config)
	}
	if _, err := w.config.readCPU(); err == nil && w.host.Local {
		config.ReadCPU = w.config.readCPU
	} else {
		w.config.Log.Info("the sandboxes' host does not show its use of CPU here, so jobs that only wait keep their slots", "slots", config.Count)
	}
	return capacity.NewSlots(config)
}

// hasMemory reports whether a job may be pulled. One that must wait for memory is out of other replicas' reach,
// so beyond a job for each slot there must be room for another: of the default size, or of the average if that is less.
func (w *Worker) hasMemory() bool {
	usage := w.budget.Usage()
	_, inHand := w.slots.Load()
	defaultMB := w.config.Offer.Limits.MemoryMB + w.config.Offer.Limits.DiskMB
	return !usage.Waiting && (inHand < w.config.Slots || usage.UsedMB+min(defaultMB, usage.UsedMB/inHand) <= usage.LimitMB-usage.AsideMB)
}

// Run migrates the database, creates the queues, and works until ctx ends. Then it drains: it stops
// pulling, gives running jobs the grace period, hands the rest back, and removes the pool.
func (w *Worker) Run(ctx context.Context) error {
	if err := w.prepare(ctx); err != nil {
		return err
	}
	// These outlive ctx, as a draining job still needs its sandbox, its cancel and its heartbeat.
	background, stopBackground := context.WithCancel(context.WithoutCancel(ctx))
	defer stopBackground()
	var group sync.WaitGroup
	var poolErr, ledgerErr, controlErr error
	var listening sync.WaitGroup
	listening.Add(2)
	ledgerReady, controlReady := sync.OnceFunc(listening.Done), sync.OnceFunc(listening.Done)
	group.Go(func() { poolErr = w.pool.Run(background) })
	group.Go(func() { w.checker.Run(background) })
	group.Go(func() { w.served.run(background) })
	group.Go(func() { w.served.activity.Each(background, w.followCancels) })
	group.Go(func() { w.slots.Run(ctx) })
	group.Go(func() { w.places.Run(ctx) })
	group.Go(func() {
		tally := quotas.Tally{Store: w.config.Store, Broker: w.config.Broker}
		w.ledger.Repeat(ctx, "add up the queues' usage", quotas.TallyInterval, func() error { return tally.InTurn(ctx) })
	})
	group.Go(func() {
		defer ledgerReady()
		ledgerErr = w.ledger.Run(ctx, w.served.activity, ledgerReady)
	})
	group.Go(func() {
		defer controlReady()
		controlErr = w.control.Run(ctx, w.served.activity, controlReady)
	})
	listening.Wait()

	w.config.Log.Info("worker started", "worker", w.config.ID, "queues", w.config.Offer.QueueList, "slots", w.config.Slots,
		"runtime", w.config.Offer.DefaultRuntime, "memory_mb", w.budget.Usage().LimitMB)
	w.config.Hooks.Started()
	workErr := w.work(ctx)

	stopBackground()
	group.Wait()
	w.checkOut()
	return errors.Join(workErr, poolErr, ledgerErr, controlErr)
}

func (w *Worker) prepare(ctx context.Context) error {
	if _, err := w.config.Store.Migrate(ctx); err != nil {
		return err
	}
	if err := w.served.start(ctx); err != nil {
		return err
	}
	if err := w.checkIn(ctx, nil); err != nil {
		return err
	}
	w.health.Start()
	return w.keepWarm(ctx)
}

// maxWarmQueues bounds the queues that have sandboxes before their first job, as each may need a fork server.
const maxWarmQueues = 8

func (w *Worker) keepWarm(ctx context.Context) error {
	offer, names := w.config.Offer, w.served.Names()
	// The queues that are only matched may be many, and most idle, so they are warmed by their jobs.
	names = names[:min(len(names), max(len(w.served.named), 1), maxWarmQueues)]
	for _, language := range w.config.Warm {
		spec, err := offer.WarmSpec(language)
		if err != nil {
			return fmt.Errorf("keep %q warm: %w", language, err)
		}
		w.checker.SandboxStarted(offer.DefaultRuntime, spec)
		if names := offer.Profiles[language].Caches; len(names) > 0 && w.config.Caches != nil {
			// The pool learns of a cache that is filled later from the jobs that use it.
			if spec.Caches, _, err = w.config.Caches.Resolve(ctx, slices.Sorted(slices.Values(names))); err != nil {
				w.config.Log.Warn("not kept warm", "language", language, "error", err)
				continue
			}
		}
		// Only a runtime with a fork server for each queue tells these apart.
		for _, spec.Queue = range names {
			w.pool.Keep(offer.DefaultRuntime, spec)
		}
	}
	return nil
}

// work returns once ctx has ended, every pulled job has been answered or handed back, and every live sandbox is paused.
func (w *Worker) work(ctx context.Context) (err error) {
	running, stopRunning := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stopRunning(nil)
	writing, stopWriting := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWriting()
	drain := sync.OnceFunc(func() {
		w.config.Log.Info("draining", "running", w.active.count(), "grace", w.config.Grace.String())
		w.health.Drain()
	})
	context.AfterFunc(ctx, drain)

	shared := w.newServices()
	defer shared.runner.Layers.Close()
	defer shared.runner.Close()
	phases := shutdown{admitting: ctx, running: running, writing: writing}
	var attempts sync.WaitGroup
	attempts.Go(func() { err = w.holder.Run(ctx, liveWorker{shared, w.catalog, w.config.Log, phases}) })
	w.dispatcher.run(ctx, func(delivery *broker.Delivery, slot *capacity.Slot, done func()) {
		attempt := newAttempt(shared, w.config.Log, delivery, slot)
		attempt.ticket = w.places.Pulled(delivery.Queue)
		attempts.Go(func() {
			defer done()
			attempt.handle(phases)
		})
	})
	drain()
	// After the grace period programs are stopped; a little later, so is the wait for a server that is away.
	const lastWrites = 10 * time.Second
	defer time.AfterFunc(w.config.Grace, func() { stopRunning(health.ErrDraining) }).Stop()
	defer time.AfterFunc(w.config.Grace+lastWrites, stopWriting).Stop()
	attempts.Wait()
	return err
}

func (w *Worker) newServices() *services {
	config, lease := w.config, w.config.Topology.Lease
	stored := &layers.Store{Records: config.Store, Buckets: config.Broker, Dir: config.LayerDir, CacheBytes: int64(config.LayerCacheMB) << 20}
	return &services{
		workerID: config.ID, lease: lease, workspaceLifetime: config.WorkspaceLifetime, hooks: config.Hooks,
		store: config.Store, broker: config.Broker, ledger: w.ledger, budget: w.budget, health: w.health, active: w.active,
		admitter: &admitter{
			broker: config.Broker, store: config.Store, ledger: w.ledger, offer: w.served.offer, caches: config.Caches, images: config.Images, layers: stored,
			control: w.control, holder: w.holder, vault: config.Vault, budgets: w.control.Budgets,
			fleet: &fleet{store: config.Store, self: config.ID, began: time.Now(), recovering: func() bool { return w.health.Recovering(lease) }},
		},
		builds: &builds.Shared{Store: config.Store, Log: config.Log},
		runner: &runner.Runner{
			Pool: w.pool, Runtimes: config.Runtimes, Layers: stored, Proxy: config.Proxy, Health: w.checker,
			Slots: config.Slots, CapacityMB: config.Offer.CapacityMB, WorkspaceMB: config.WorkspaceMB, ArtifactsMB: config.ArtifactsMB,
			ArchiveMB: config.archiveMB(), Room: w.budget, CPUs: config.Offer.CPUs,
		},
	}
}

// Ready is nil while a job of any of the worker's queues would run, and otherwise says why it would not.
func (w *Worker) Ready() error {
	return cmp.Or(w.config.Broker.Check(), w.health.Problem(), w.health.QueueProblem())
}

// State is a worker's load at one moment.
type State struct {
	// Busy counts the jobs in hand, and Slots adds the slots that are free.
	Slots, Busy          int
	BudgetMB, ReservedMB int
	Pools                []pool.Stat
	Sandboxes            live.Load
}

// State reports the worker's load.
func (w *Worker) State() State {
	usage := w.budget.Usage()
	free, inHand := w.slots.Load()
	return State{Slots: inHand + free, Busy: inHand, BudgetMB: usage.LimitMB, ReservedMB: usage.UsedMB, Pools: w.pool.Stats(), Sandboxes: w.holder.Load()}
}

// checkIn shows operators the worker's state, given the outage that a check has found, if any.
func (w *Worker) checkIn(ctx context.Context, outage error) error {
	switch {
	case errors.Is(w.health.Problem(), health.ErrDraining):
		return w.saveRow(ctx, store.WorkerDraining, nil)
	case outage != nil:
		return w.saveRow(ctx, store.WorkerWaiting, outage)
	}
	return w.saveRow(ctx, store.WorkerReady, w.health.QueueProblem())
}

// checkOut is a courtesy: without it, hand-backs wait out their lease and the row goes stale by itself.
func (w *Worker) checkOut() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if err := errors.Join(w.saveRow(ctx, store.WorkerStopped, nil), w.config.Broker.Flush(ctx)); err != nil {
		w.config.Log.Warn("cannot sign off", "error", err)
	}
}

// saveRow also learns how many replicas share the host's memory.
func (w *Worker) saveRow(ctx context.Context, state string, problem error) error {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	load := w.State()
	serving := w.served.current.Load()
	offer, offerErr := serving.offerJSON()
	pools, poolsErr := json.Marshal(append([]pool.Stat{}, load.Pools...))
	if err := errors.Join(offerErr, poolsErr); err != nil {
		return err
	}
	row := store.Worker{
		ID: w.config.ID, Host: w.host.ID, Version: w.config.Version, Queues: serving.names, State: state,
		Slots: load.Slots, Busy: load.Busy, MemoryMB: load.BudgetMB, BorrowedMB: w.budget.Usage().BorrowedMB, Offer: offer, Pools: pools,
	}
	if problem != nil {
		row.Problem = problem.Error()
	}
	neighbours, err := w.config.Store.CheckIn(ctx, row)
	if err == nil && w.config.MemoryMB == 0 {
		w.budget.Share(neighbours.Count, neighbours.BorrowedMB)
	}
	return err
}

func (w *Worker) borrow(ctx context.Context, mb int) bool {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	granted, err := w.config.Store.Borrow(ctx, w.config.ID, w.host.ID, mb)
	if err != nil {
		w.health.RequestCheck()
	}
	return granted
}
