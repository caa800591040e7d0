// Package admin creates, changes, lists and removes queues, for the command line and for the gateway.
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

// Broker is what an Admin needs of NATS.
type Broker interface {
	Queues(ctx context.Context) ([]string, error)
	Ensure(ctx context.Context, queue string, topology broker.Topology) error
	Footprint(ctx context.Context, queue string) (broker.Footprint, error)
	DeleteQueue(ctx context.Context, queue string) error
	Cancel(ctx context.Context, queue, id string) error
}

// Store is what an Admin needs of Postgres.
type Store interface {
	QueueSettings(ctx context.Context) ([]store.QueueSettings, error)
	QueueSettingsOf(ctx context.Context, queue string) (store.QueueSettings, error)
	RegisterQueues(ctx context.Context, queues []string) error
	ChangeQueueSettings(ctx context.Context, queue string, change func(*store.QueueSettings) error) error
	QuotaUse(ctx context.Context, queues []string) ([]store.QuotaUse, error)
	Workers(ctx context.Context) ([]store.Worker, error)
	QueueRecords(ctx context.Context, queue string) (store.QueueRecords, error)
	BeginRemoval(ctx context.Context, queue string) error
	QueueWork(ctx context.Context, queue string) ([]store.QueueWork, error)
	DeleteQueue(ctx context.Context, queue string) error
}

// Ledger gives a new queue its row in the view queue_status.
type Ledger interface {
	Observe(ctx context.Context, queue string) (waiting int64, err error)
}

// Sandboxes ends the live sandboxes of a queue that is being removed.
type Sandboxes interface {
	End(ctx context.Context, queue, id string) (jobs.SandboxState, error)
}

// Admin is safe for concurrent use, and any number may work on one deployment.
type Admin struct {
	Broker    Broker
	Store     Store
	Ledger    Ledger
	Sandboxes Sandboxes
}

// ConflictError is a refusal that follows from the state of a queue. It names the next step.
type ConflictError string

func (e ConflictError) Error() string { return string(e) }

func beingRemoved(queue string) error {
	return ConflictError(fmt.Sprintf("the queue %s is being removed; if that was cut short, `sandpit queue remove %[1]s` finishes it", queue))
}

// found is what the two servers have of a name.
type found struct {
	store.QueueSettings
	broker.Footprint
	registered bool
}

// exists is also true of a queue that the first release made, and that no later replica has come across yet.
func (f found) exists() bool { return f.registered || f.TakesJobs }

func (f found) mustExist() error {
	if f.exists() {
		return nil
	}
	return fmt.Errorf("%w: %q; `sandpit queue list` shows those that there are", broker.ErrUnknownQueue, f.Queue)
}

func (a *Admin) find(ctx context.Context, queue string) (f found, err error) {
	if err := jobs.CheckQueue(queue); err != nil {
		return f, err
	}
	f.QueueSettings, err = a.Store.QueueSettingsOf(ctx, queue)
	if f.Queue, f.registered = queue, err == nil; err != nil && !errors.Is(err, store.ErrNotFound) {
		return f, err
	}
	f.Footprint, err = a.Broker.Footprint(ctx, queue)
	return f, err
}

// Create makes a queue's streams, and then lets the workers know of it.
func (a *Admin) Create(ctx context.Context, queue string, change Change) (Queue, error) {
	before, err := a.find(ctx, queue)
	switch err = cmp.Or(change.Check(), err); {
	case err != nil:
		return Queue{}, err
	case before.Removing:
		return Queue{}, beingRemoved(queue)
	case before.exists():
		return Queue{}, ConflictError(fmt.Sprintf("the queue %s exists already; `sandpit queue set %[1]s` changes it", queue))
	}
	replicas, err := a.usualReplicas(ctx)
	if err != nil {
		return Queue{}, err
	}
	if err := a.Broker.Ensure(ctx, queue, broker.Topology{Small: true, ReserveBytes: change.reserveBytes(), Replicas: replicas}); err != nil {
		return Queue{}, errors.Join(err, a.undoCreate(context.WithoutCancel(ctx), before))
	}
	// A worker may have come across the streams, and registered the queue by now.
	if err := a.Store.ChangeQueueSettings(ctx, queue, change.apply); err != nil {
		return Queue{}, fmt.Errorf("the queue %s has been made without its settings, which `sandpit queue set %[1]s` gives it: %w", queue, err)
	}
	if _, err := a.Ledger.Observe(ctx, queue); err != nil {
		return Queue{}, err
	}
	return a.Get(ctx, queue)
}

// Ensure makes or resizes the named queues, and then registers every queue that NATS has.
func (a *Admin) Ensure(ctx context.Context, names []string, topology broker.Topology) error {
	for _, queue := range names {
		settings, err := a.Store.QueueSettingsOf(ctx, queue)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		if settings.Removing {
			return beingRemoved(queue)
		}
		if err := a.Broker.Ensure(ctx, queue, topology); err != nil {
			return err
		}
		if _, err := a.Ledger.Observe(ctx, queue); err != nil {
			return err
		}
	}
	all, err := a.Broker.Queues(ctx)
	if err != nil {
		return err
	}
	return a.Store.RegisterQueues(ctx, all)
}

// usualReplicas is that of another queue, so that on a cluster even a new queue's first job is kept on several nodes.
func (a *Admin) usualReplicas(ctx context.Context) (int, error) {
	others, err := a.Broker.Queues(ctx)
	if err != nil || len(others) == 0 {
		return 0, err
	}
	other, err := a.Broker.Footprint(ctx, others[0])
	return other.Replicas, err
}

// undoCreate frees what a failed Create has reserved. It deletes nothing that was there before, or that has become a queue since.
func (a *Admin) undoCreate(ctx context.Context, before found) error {
	now, err := a.find(ctx, before.Queue)
	if err != nil || before.Streams > 0 || now.registered || now.Unfinished > 0 {
		return err
	}
	return a.Broker.DeleteQueue(ctx, before.Queue)
}

// Set changes only the settings that are given, all at once. Workers follow within seconds.
func (a *Admin) Set(ctx context.Context, queue string, change Change) (Queue, error) {
	before, err := a.find(ctx, queue)
	if err = cmp.Or(change.Check(), err, before.mustExist()); err != nil {
		return Queue{}, err
	}
	// This comes first, as it is what may be refused.
	if size := change.reserveBytes(); size > 0 && !before.Removing {
		if err := a.resize(ctx, before, size); err != nil {
			return Queue{}, err
		}
	}
	if err := a.Store.ChangeQueueSettings(ctx, queue, change.apply); err != nil {
		return Queue{}, err
	}
	return a.Get(ctx, queue)
}

func (a *Admin) resize(ctx context.Context, queue found, size int64) error {
	// NATS drops the oldest messages of a stream that no longer fits, and those would be jobs.
	if size < queue.ReservedBytes && queue.Unfinished > 0 {
		return ConflictError(fmt.Sprintf("the queue %s has unfinished jobs, which a smaller size could lose; shrink it once it is empty", queue.Queue))
	}
	return a.Broker.Ensure(ctx, queue.Queue, broker.Topology{ReserveBytes: size})
}
