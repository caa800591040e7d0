package ledger

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

// earlyCancelLife is how long a cancel waits for its job: the two travel in different streams, and can swap places.
const earlyCancelLife = time.Minute

// SettleCancels deals once with each cancel that waits in a queue, and returns the ids that it settled.
func (l *Ledger) SettleCancels(ctx context.Context, queue string) (settled []string, err error) {
	for seen := map[uint64]bool{}; ctx.Err() == nil; {
		cancel, err := l.Broker.PullCancel(queue, 0)
		if cancel == nil {
			return settled, err
		}
		ended, err := l.applyCancel(ctx, cancel)
		if ended {
			settled = append(settled, cancel.ID)
		}
		if err != nil || (seen[cancel.Seq] && !cancel.More) {
			return settled, err
		}
		seen[cancel.Seq] = true
	}
	return settled, ctx.Err()
}

// applyCancel ends a queued job. For a running one it keeps the cancel stored, where the job's worker finds it.
func (l *Ledger) applyCancel(ctx context.Context, cancel *broker.Delivery) (ended bool, err error) {
	spent := false
	defer func() {
		if spent {
			cancel.Ack()
		} else {
			cancel.HandBack(time.Duration(min(cancel.Count, 5)) * time.Second)
		}
	}()
	message, err := l.Broker.Queued(ctx, cancel.Queue, cancel.ID)
	if errors.Is(err, broker.ErrNotFound) {
		record, err := l.Store.Summary(ctx, cancel.Queue, cancel.ID)
		if errors.Is(err, store.ErrNotFound) {
			spent = time.Since(cancel.Submitted) > earlyCancelLife
			return false, nil
		}
		spent = record.Result.Status.Finished()
		return false, err
	}
	if err != nil {
		return false, err
	}
	submission, err := l.Read(ctx, message)
	if err == nil {
		err = l.settleQueued(ctx, submission, Cancelled)
	}
	if errors.Is(err, store.ErrHeld) {
		return false, nil
	}
	spent = err == nil
	return spent, err
}

// CancelLabelled cancels every unfinished job of a queue that has all the labels, and returns their ids.
func (l *Ledger) CancelLabelled(ctx context.Context, queue string, labels map[string]string) ([]string, error) {
	if len(labels) == 0 {
		return nil, errors.New("no label was given")
	}
	cancelled := map[string]bool{}
	var failure error
	err := l.Broker.Scan(ctx, queue, 1, func(message broker.Message) bool {
		var submission Submission
		if submission, failure = l.Read(ctx, message); failure != nil {
			return false
		}
		if hasLabels(submission.Job, labels) && !cancelled[message.ID] && jobs.CheckID(message.ID) == nil {
			if failure = l.Broker.Cancel(ctx, queue, message.ID); failure == nil {
				cancelled[message.ID] = true
			}
		}
		return failure == nil
	})
	return slices.Sorted(maps.Keys(cancelled)), errors.Join(err, failure)
}

func hasLabels(job jobs.Job, labels map[string]string) bool {
	for key, wanted := range labels {
		if value, ok := job.Labels[key]; !ok || value != wanted {
			return false
		}
	}
	return true
}
