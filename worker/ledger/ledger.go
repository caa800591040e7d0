// Package ledger keeps the queue and the record in step. It does all that can be done for a job
// without running it, so workers, gateways and janitors each hold one.
package ledger

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"math"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/queues"
)

// Broker is what a ledger needs of NATS.
type Broker interface {
	publisher
	queues.Broker
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	Scan(ctx context.Context, queue string, from uint64, each func(broker.Message) bool) error
	ReadJob(ctx context.Context, queue string, body []byte, read func(text io.Reader, size int64) error) error
	Remove(ctx context.Context, message broker.Message) error
	Cancel(ctx context.Context, queue, id string) error
	PullCancel(queue string, wait time.Duration) (*broker.Delivery, error)
	Serve(ctx context.Context, records broker.Records, subscribed func()) error
	Queues(ctx context.Context) ([]string, error)
	Created(ctx context.Context, queue string) (time.Time, error)
	Backlog(ctx context.Context, queue string) (broker.Backlog, error)
}

// Store is what a ledger needs of Postgres.
type Store interface {
	claimStore
	deadlineStore
	Summary(ctx context.Context, queue, id string) (store.Record, error)
	RecordWithin(ctx context.Context, queue, id string, maxBytes int64) (store.Record, error)
	JobBody(ctx context.Context, queue, id string) ([]byte, error)
	ExpireWorkspace(ctx context.Context, queue, id string, at time.Time) error
	Running(ctx context.Context, queue string) (int64, error)
	SaveBacklog(ctx context.Context, queue string, backlog int64, oldest time.Time) error
}

// Ledger is safe for concurrent use.
type Ledger struct {
	Broker Broker
	Store  Store
	// Name is recorded as the worker of the jobs that this ledger settles.
	Name string
	// Lease defaults to broker.DefaultLease.
	Lease time.Duration
	Log   *slog.Logger
	// OnSettled, if set, is given each result that this ledger records for a job that it did not run.
	OnSettled func(jobs.Result)
}

// Get returns a job's recorded result, or its state. An unknown job gives broker.ErrNotFound.
func (l *Ledger) Get(ctx context.Context, queue, id string) (jobs.Result, error) {
	result, _, err := l.GetWithin(ctx, queue, id, math.MaxInt64)
	return result, err
}

// State is Get without the output and artifacts.
func (l *Ledger) State(ctx context.Context, queue, id string) (jobs.Result, error) {
	result, _, err := l.GetWithin(ctx, queue, id, 0)
	return result, err
}

// GetWithin is Get, but of a result above maxBytes it leaves out the output and artifacts, and gives
// the whole one's size. A maxBytes of 0 asks for the state alone.
func (l *Ledger) GetWithin(ctx context.Context, queue, id string, maxBytes int64) (result jobs.Result, leftOutBytes int64, err error) {
	record, err := l.Store.RecordWithin(ctx, queue, id, maxBytes)
	if !errors.Is(err, store.ErrNotFound) {
		return record.Result, record.LeftOutBytes, err
	}
	message, err := l.Broker.Queued(ctx, queue, id)
	if err == nil {
		return broker.NewResult(queue, id, jobs.StatusQueued, Glance(message.Body).Labels), 0, nil
	}
	if !errors.Is(err, broker.ErrNotFound) {
		return jobs.Result{}, 0, err
	}
	// It may have finished between the two looks.
	record, err = l.Store.RecordWithin(ctx, queue, id, maxBytes)
	if errors.Is(err, store.ErrNotFound) {
		return jobs.Result{}, 0, broker.JobNotFound(queue, id)
	}
	return record.Result, record.LeftOutBytes, err
}

// Job returns a job's JSON as it was submitted, valid or not, with its env values.
// It gives broker.ErrNotFound once that has expired.
func (l *Ledger) Job(ctx context.Context, queue, id string) (text []byte, err error) {
	err = l.ReadJob(ctx, queue, id, func(content io.Reader) (err error) {
		text, err = io.ReadAll(content)
		return err
	})
	return text, err
}

// ReadJob is Job for a caller that must not hold the whole text. An error of read's must not be a *jobs.InvalidError.
func (l *Ledger) ReadJob(ctx context.Context, queue, id string, read func(io.Reader) error) error {
	return l.readSizedJob(ctx, queue, id, func(content io.Reader, _ int64) error { return read(content) })
}

func (l *Ledger) readSizedJob(ctx context.Context, queue, id string, read func(content io.Reader, size int64) error) error {
	body, err := l.Store.JobBody(ctx, queue, id)
	if errors.Is(err, store.ErrNotFound) {
		var message broker.Message
		message, err = l.Broker.Queued(ctx, queue, id)
		body = message.Body
	}
	if err == nil {
		err = l.Broker.ReadJob(ctx, queue, body, read)
	}
	if errors.Is(err, broker.ErrNotFound) || isInvalid(err) {
		return broker.JobNotFound(queue, id)
	}
	return err
}

// ReleaseWorkspace is part of broker.Records.
func (l *Ledger) ReleaseWorkspace(ctx context.Context, queue, id string) error {
	return l.Store.ExpireWorkspace(ctx, queue, id, time.Now())
}

// Conflicts reports whether another job already has the message's id. Two that race can both pass,
// and the later one is then answered with an id conflict.
func (l *Ledger) Conflicts(ctx context.Context, message broker.Message) (bool, error) {
	owner, err := l.fingerprintOf(ctx, message.Queue, message.ID)
	if owner == nil || err != nil {
		return false, err
	}
	submission, err := l.Read(ctx, message)
	return err == nil && string(submission.Fingerprint) != string(owner), err
}

// fingerprintOf is nil for an id that is free.
func (l *Ledger) fingerprintOf(ctx context.Context, queue, id string) ([]byte, error) {
	// The queue first: a job leaves it only after it has a row.
	message, queuedErr := l.Broker.Queued(ctx, queue, id)
	if queuedErr != nil && !errors.Is(queuedErr, broker.ErrNotFound) {
		return nil, queuedErr
	}
	record, err := l.Store.Summary(ctx, queue, id)
	if !errors.Is(err, store.ErrNotFound) {
		return record.Fingerprint, err
	}
	if queuedErr != nil {
		return nil, nil
	}
	submission, err := l.Read(ctx, message)
	return submission.Fingerprint, err
}

func (l *Ledger) lease() time.Duration { return cmp.Or(l.Lease, broker.DefaultLease) }
