// Package worker runs jobs: it pulls one for each free slot, claims it in Postgres, runs it in a
// sandbox, commits the result, publishes it, and only then acks.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

// Worker is one replica.
type Worker struct {
	config     Config
	host       runtimes.Host
	runtimes   map[string]runtimes.Runtime
	ledger     *ledger.Ledger
	pool       *pool.Pool
	budget     *budget
	health     *health
	dispatcher *dispatcher
	tasks      registry
	fleet      fleet
	canary     canary
	began      time.Time
}

// New checks that every runtime can enforce its limits on this host. It starts nothing.
func New(ctx context.Context, config Config) (*Worker, error) {
	if len(config.Runtimes) == 0 {
		return nil, errors.New("a worker needs a runtime")
	}
	w := &Worker{config: config.withDefaults(), runtimes: map[string]runtimes.Runtime{}}
	if err := w.survey(ctx); err != nil {
		return nil, err
	}
	if w.config.Proxy == nil {
		var err error
		if w.config.Proxy, err = egress.New(egress.Config{}); err != nil {
			return nil, err
		}
	}
	config = w.config
	w.ledger = &ledger.Ledger{
		Broker: config.Broker, Store: config.Store, Name: config.ID, Lease: config.Topology.Lease, Log: config.Log,
		OnSettled: func(result jobs.Result) { w.report(Report{Result: result}) },
	}
	w.pool = pool.New(pool.Config{
		Runtimes: config.Runtimes, Slots: config.Slots, MemoryMB: config.PoolMemoryMB, CPUs: w.host.CPUs,
		Log: config.Log, OnStart: config.Hooks.SandboxStarted,
	})
	if spec, err := config.Offer.WarmSpec("bash"); err == nil {
		w.canary.fallback = &spec
	}
	w.dispatcher = newDispatcher(config.Queues, config.Slots)
	w.health = newHealth(config.Log, w.dispatcher.wake)
	w.budget = newBudget(config.Offer.CapacityMB, w.borrow, w.health.doubt, w.dispatcher.wake)
	return w, nil
}

// survey fills in what depends on the host.
func (w *Worker) survey(ctx context.Context) error {
	offer := &w.config.Offer
	offer.Runtimes = nil
	for i, runtime := range w.config.Runtimes {
		host, err := runtime.Check(ctx)
		if err != nil {
			return fmt.Errorf("runtime %s: %w", runtime.Name(), err)
		}
		if i == 0 {
			w.host, offer.DefaultRuntime = host, runtime.Name()
		}
		w.runtimes[runtime.Name()] = runtime
		offer.Runtimes = append(offer.Runtimes, runtime.Name())
	}
	offer.CPUs = w.host.CPUs
	offer.CapacityMB = cmp.Or(w.config.MemoryMB, w.host.MemoryMB*8/10)
	w.config.Slots = cmp.Or(w.config.Slots, 2*w.host.CPUs)
	return nil
}

// Run migrates the database, creates the queues, and works until ctx ends. Then it drains: it stops
// pulling, gives running jobs the grace period, hands the rest back, and removes the pool.
func (w *Worker) Run(ctx context.Context) (err error) {
	w.began = time.Now()
	if err := w.prepare(ctx); err != nil {
		return err
	}
	// These outlive ctx: a draining job still needs its sandbox, its cancel and its heartbeat.
	services, stopServices := context.WithCancel(context.WithoutCancel(ctx))
	defer stopServices()
	for _, queue := range w.config.Queues {
		stop, err := w.config.Broker.OnCancel(queue.Name, func(id string) { w.tasks.cancel(queue.Name, id) })
		if err != nil {
			return err
		}
		defer stop()
	}
	var group sync.WaitGroup
	var poolErr, ledgerErr error
	answering := make(chan struct{})
	answer := sync.OnceFunc(func() { close(answering) })
	group.Go(func() { poolErr = w.pool.Run(services) })
	group.Go(func() { w.watch(services) })
	group.Go(func() {
		defer answer()
		ledgerErr = w.ledger.Run(ctx, w.config.queueNames(), answer)
	})
	<-answering

	w.config.Log.Info("worker started", "worker", w.config.ID, "queues", w.config.queueNames(), "slots", w.config.Slots,
		"runtime", w.config.Offer.DefaultRuntime, "memory_mb", w.budget.state().limitMB)
	if w.config.Hooks.Started != nil {
		w.config.Hooks.Started()
	}
	w.work(ctx)

	stopServices()
	group.Wait()
	w.signOff()
	return errors.Join(poolErr, ledgerErr)
}

func (w *Worker) prepare(ctx context.Context) error {
	if _, err := w.config.Store.Migrate(ctx); err != nil {
		return err
	}
	for _, lane := range w.dispatcher.lanes {
		err := w.config.Broker.Ensure(ctx, lane.Name, w.config.Topology)
		if err != nil {
			return err
		}
		if lane.source, err = w.config.Broker.Jobs(ctx, lane.Name); err != nil {
			return err
		}
	}
	if err := w.checkIn(ctx, nil); err != nil {
		return err
	}
	w.health.start()
	return w.keepWarm(ctx)
}

func (w *Worker) keepWarm(ctx context.Context) error {
	offer := w.config.Offer
	for _, language := range w.config.Warm {
		spec, err := offer.WarmSpec(language)
		if err != nil {
			return fmt.Errorf("keep %q warm: %w", language, err)
		}
		w.canary.learn(offer.DefaultRuntime, spec)
		if names := offer.Profiles[language].Caches; len(names) > 0 && w.config.Caches != nil {
			// The pool learns of a cache that is filled later from the jobs that use it.
			if spec.Caches, _, err = w.config.Caches.Resolve(ctx, slices.Sorted(slices.Values(names))); err != nil {
				w.config.Log.Warn("not kept warm", "language", language, "error", err)
				continue
			}
		}
		w.pool.Keep(offer.DefaultRuntime, spec)
	}
	return nil
}

// work returns once every pulled job has been answered or handed back.
func (w *Worker) work(ctx context.Context) {
	// After the grace period programs are stopped; a little later, so is the wait for a server that is away.
	const lastWrites = 10 * time.Second
	running, stopRunning := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stopRunning(nil)
	writing, stopWriting := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWriting()

	var tasks sync.WaitGroup
	w.dispatcher.run(ctx, dispatch{
		paused: func(queue string) bool { return !w.health.accepts(queue) || w.budget.state().waiting },
		failed: func(err error) {
			w.config.Log.Debug("a pull failed", "error", err)
			w.health.doubt()
		},
		start: func(delivery pulled, done func()) {
			tasks.Go(func() {
				w.newTask(delivery).handle(lifetimes{admitting: ctx, running: running, writing: writing}, done)
			})
		},
		stopping: func() {
			w.config.Log.Info("draining", "running", w.tasks.count(), "grace", w.config.Grace.String())
			w.health.drain()
		},
	})
	defer time.AfterFunc(w.config.Grace, func() { stopRunning(errDraining) }).Stop()
	defer time.AfterFunc(w.config.Grace+lastWrites, stopWriting).Stop()
	tasks.Wait()
}

// Ready is nil while a job of any of the worker's queues would run, and otherwise says why it would not.
func (w *Worker) Ready() error {
	if err := w.config.Broker.Check(); err != nil {
		return err
	}
	return cmp.Or(w.health.problem(), w.health.queueProblem())
}

// State is a worker's load at one moment.
type State struct {
	Slots, Busy          int
	BudgetMB, ReservedMB int
	Pools                []pool.Stat
}

// State reports the worker's load.
func (w *Worker) State() State {
	budget := w.budget.state()
	return State{Slots: w.config.Slots, Busy: w.tasks.count(), BudgetMB: budget.limitMB, ReservedMB: budget.usedMB, Pools: w.pool.Stats()}
}

func (w *Worker) report(report Report) {
	if w.config.Hooks.Finished != nil {
		w.config.Hooks.Finished(report)
	}
}
