package ledger

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

const batchSize = 500

type deadlineStore interface {
	Scanned(ctx context.Context, queue string, stream time.Time) (seq uint64, err error)
	SaveDeadlines(ctx context.Context, queue string, stream time.Time, seq uint64, deadlines []store.Deadline) error
	DueDeadlines(ctx context.Context, queue string, limit int) ([]store.Deadline, error)
	ForgetDeadline(ctx context.Context, queue string, deadline store.Deadline) error
	Abandoned(ctx context.Context, queue string, limit int) ([]string, error)
}

// ExpireOverdue ends the queued jobs that are past start_within_s, and returns their ids.
// It searches new messages for deadlines for up to searchTime; all ledgers share that search's progress.
func (l *Ledger) ExpireOverdue(ctx context.Context, queue string, searchTime time.Duration, dryRun bool) (expired []string, err error) {
	if dryRun {
		return l.listOverdue(ctx, queue)
	}
	if err := l.findDeadlines(ctx, queue, searchTime); err != nil {
		return nil, err
	}
	for {
		due, err := l.Store.DueDeadlines(ctx, queue, batchSize)
		if err != nil || len(due) == 0 {
			return expired, err
		}
		for _, deadline := range due {
			ended, err := l.expire(ctx, queue, deadline)
			if err == nil {
				err = l.Store.ForgetDeadline(ctx, queue, deadline)
			}
			if err != nil {
				return expired, err
			}
			if ended {
				expired = append(expired, deadline.ID)
			}
		}
	}
}

func (l *Ledger) findDeadlines(ctx context.Context, queue string, searchTime time.Duration) error {
	stream, err := l.Broker.Created(ctx, queue)
	if err != nil {
		return err
	}
	from, err := l.Store.Scanned(ctx, queue, stream)
	if err != nil {
		return err
	}
	var deadlines []store.Deadline
	var failure error
	scanned, began := from, time.Now()
	err = l.Broker.Scan(ctx, queue, from+1, func(message broker.Message) bool {
		var submission Submission
		if submission, failure = l.readIfDeadline(ctx, message); failure != nil {
			return false
		}
		if startBy := submission.StartBy(); !startBy.IsZero() {
			deadlines = append(deadlines, store.Deadline{ID: message.ID, StartBy: startBy})
		}
		scanned = message.Seq
		return time.Since(began) < searchTime
	})
	if scanned == from {
		return errors.Join(err, failure)
	}
	return errors.Join(err, failure, l.Store.SaveDeadlines(ctx, queue, stream, scanned, deadlines))
}

// readIfDeadline spares most jobs their decoding. One that hides the field in escapes expires when it is pulled.
func (l *Ledger) readIfDeadline(ctx context.Context, message broker.Message) (Submission, error) {
	if !bytes.Contains(message.Body, []byte("start_within_s")) && broker.PointedObject(message.Body) == "" {
		return Submission{}, nil
	}
	return l.Read(ctx, message)
}

func (l *Ledger) expire(ctx context.Context, queue string, deadline store.Deadline) (ended bool, err error) {
	message, err := l.Broker.Queued(ctx, queue, deadline.ID)
	if errors.Is(err, broker.ErrNotFound) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	submission, err := l.Read(ctx, message)
	// The deadline may be that of a later message under the same id, which has no say.
	if err != nil || submission.StartBy().Sub(deadline.StartBy).Abs() > time.Millisecond {
		return false, err
	}
	err = l.SettleQueued(ctx, submission, submission.Expired())
	if errors.Is(err, store.ErrHeld) || errors.Is(err, ErrTried) {
		return false, nil
	}
	return err == nil, err
}

func (l *Ledger) listOverdue(ctx context.Context, queue string) (overdue []string, err error) {
	var failure error
	err = l.Broker.Scan(ctx, queue, 1, func(message broker.Message) bool {
		var submission Submission
		if submission, failure = l.readIfDeadline(ctx, message); failure != nil || !submission.Overdue() {
			return failure == nil
		}
		if _, failure = l.Store.Summary(ctx, queue, message.ID); errors.Is(failure, store.ErrNotFound) {
			overdue, failure = append(overdue, message.ID), nil
		}
		return failure == nil
	})
	return overdue, errors.Join(err, failure)
}

// SettleLost ends the unfinished rows whose message is gone from the queue, and returns their ids.
func (l *Ledger) SettleLost(ctx context.Context, queue string, dryRun bool) (lost []string, err error) {
	ids, err := l.Store.Abandoned(ctx, queue, 10*batchSize)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		submission, gone, err := l.lostSubmission(ctx, queue, id)
		if err == nil && gone && !dryRun {
			err = l.Settle(ctx, submission, Verdict{
				jobs.StatusError, jobs.ReasonWorkerLost, "The job's worker was lost, and its message is gone from the queue.",
			})
		}
		if err != nil && !errors.Is(err, store.ErrHeld) {
			return lost, err
		}
		if gone && err == nil {
			lost = append(lost, id)
		}
	}
	return lost, nil
}

// lostSubmission rebuilds from its row as much of a job as settling it needs.
func (l *Ledger) lostSubmission(ctx context.Context, queue, id string) (submission Submission, gone bool, err error) {
	var queued Submission
	message, err := l.Broker.Queued(ctx, queue, id)
	if err == nil {
		queued, err = l.Read(ctx, message)
	}
	if err != nil && !errors.Is(err, broker.ErrNotFound) && !errors.Is(err, broker.ErrUnknownQueue) {
		return Submission{}, false, err
	}
	record, err := l.Store.Summary(ctx, queue, id)
	if err != nil {
		return Submission{}, false, err
	}
	if record.Result.Status.Finished() || queued.Seq == record.Seq || bytes.Equal(queued.Fingerprint, record.Fingerprint) {
		return Submission{}, false, nil
	}
	return Submission{
		Message:     broker.Message{Queue: queue, ID: id, Seq: record.Seq, Submitted: record.Submitted},
		Job:         jobs.Job{Labels: record.Result.Labels, Language: record.Result.Language, Runtime: record.Result.Runtime, Sandbox: record.Result.Sandbox},
		Fingerprint: record.Fingerprint,
	}, true, nil
}
