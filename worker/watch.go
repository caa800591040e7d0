package worker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

const (
	checkInterval = 3 * time.Second
	// checkPause is the least time between two checks, and so their rate during an outage.
	checkPause   = 250 * time.Millisecond
	checkTimeout = 10 * time.Second
)

// watch checks NATS, the runtimes and Postgres, and keeps the worker's row fresh.
func (w *Worker) watch(ctx context.Context) {
	for pause(ctx, checkPause) == nil {
		select {
		case <-ctx.Done():
			return
		case <-w.health.doubted:
		case <-time.After(checkInterval):
		}
		problem := w.checkServices(ctx)
		if err := w.checkIn(ctx, problem); err != nil && problem == nil {
			problem = fmt.Errorf("cannot use Postgres: %w", err)
		}
		if ctx.Err() == nil {
			w.health.set(problem)
		}
	}
}

func (w *Worker) checkServices(ctx context.Context) error {
	checkCtx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if err := w.config.Broker.Check(); err != nil {
		return err
	}
	for _, runtime := range w.config.Runtimes {
		_, err := runtime.Check(checkCtx)
		if err == nil {
			err = w.canary.retry(ctx, runtime)
		}
		if err != nil {
			return fmt.Errorf("runtime %s: %w", runtime.Name(), err)
		}
	}
	return w.checkQueues(ctx)
}

// checkQueues makes again what NATS has lost. One broken queue does not stop the others, so it is an outage only if all are.
func (w *Worker) checkQueues(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	queues := w.config.queueNames()
	problems := make([]error, len(queues))
	var group sync.WaitGroup
	for i, queue := range queues {
		group.Go(func() {
			err := w.config.Broker.CheckQueue(ctx, queue)
			if errors.Is(err, broker.ErrUnknownQueue) {
				w.config.Log.Warn("a part of the queue is gone from NATS; creating it again", "queue", queue, "error", err)
				err = w.config.Broker.Ensure(ctx, queue, w.config.Topology)
			}
			problems[i] = err
		})
	}
	group.Wait()
	if !slices.Contains(problems, nil) {
		return fmt.Errorf("queue %s: %w", queues[0], problems[0])
	}
	for i, queue := range queues {
		w.health.setBroken(queue, problems[i])
	}
	return nil
}

func (w *Worker) checkIn(ctx context.Context, problem error) error {
	switch {
	case errors.Is(w.health.problem(), errDraining):
		return w.saveRow(ctx, store.WorkerDraining, "")
	case problem != nil:
		return w.saveRow(ctx, store.WorkerWaiting, problem.Error())
	}
	if problem := w.health.queueProblem(); problem != nil {
		return w.saveRow(ctx, store.WorkerReady, problem.Error())
	}
	return w.saveRow(ctx, store.WorkerReady, "")
}

func (w *Worker) saveRow(ctx context.Context, state, problem string) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	load := w.State()
	offer, offerErr := json.Marshal(w.config.Offer)
	pools, poolsErr := json.Marshal(load.Pools)
	if err := errors.Join(offerErr, poolsErr); err != nil {
		return err
	}
	if len(load.Pools) == 0 {
		pools = []byte("[]")
	}
	neighbours, err := w.config.Store.CheckIn(ctx, store.Worker{
		ID: w.config.ID, Host: w.host.ID, Version: w.config.Version, Queues: w.config.queueNames(),
		Slots: load.Slots, Busy: load.Busy, State: state, Problem: problem,
		MemoryMB: load.BudgetMB, BorrowedMB: w.budget.state().borrowedMB, Offer: offer, Pools: pools,
	})
	if err == nil && w.config.MemoryMB == 0 {
		w.budget.share(neighbours.Count, neighbours.BorrowedMB)
	}
	return err
}

func (w *Worker) borrow(ctx context.Context, mb int) bool {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	granted, err := w.config.Store.Borrow(ctx, w.config.ID, w.host.ID, mb)
	if err != nil {
		w.health.doubt()
	}
	return granted
}

// signOff is a courtesy: without it, hand-backs wait out their lease and the row goes stale by itself.
func (w *Worker) signOff() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if err := errors.Join(w.saveRow(ctx, store.WorkerStopped, ""), w.config.Broker.Flush(ctx)); err != nil {
		w.config.Log.Warn("cannot sign off", "error", err)
	}
}

func pause(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(duration):
		return nil
	}
}
