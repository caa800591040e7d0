package ledger

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/queues"
)

const (
	watchInterval = 2 * time.Second
	// searchTime keeps the search for deadlines in a long backlog from slowing the jobs.
	searchTime = watchInterval / 50
)

// Run answers get and release requests until ctx ends. For the active ones of the served queues, or of all if that is nil,
// it also settles cancels and expiry, and keeps the view queue_status fresh.
// It calls ready, if that is set, once requests can reach it. It rides out outages.
func (l *Ledger) Run(ctx context.Context, served *queues.Activity, ready func()) error {
	var group sync.WaitGroup
	defer group.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	return l.Broker.Serve(ctx, l, func() {
		if ready != nil {
			ready()
		}
		if served == nil {
			served = queues.NewActivity(l.Broker)
			group.Go(func() { served.Run(ctx) })
			group.Go(func() { l.listQueues(ctx, served) })
		}
		group.Go(func() { served.Each(ctx, l.watchCancels) })
		group.Go(func() { served.Each(ctx, l.watchBacklog) })
	})
}

func (l *Ledger) listQueues(ctx context.Context, activity *queues.Activity) {
	var known []string
	l.Repeat(ctx, "list the queues", watchInterval, func() error {
		listed, err := l.Broker.Queues(ctx)
		if err == nil && !slices.Equal(listed, known) {
			known = listed
			activity.Set(listed)
		}
		return err
	})
}

func (l *Ledger) watchCancels(ctx context.Context, queue string) {
	l.Repeat(ctx, "settle cancels of "+queue, time.Second, func() error { return l.followCancels(ctx, queue) })
}

func (l *Ledger) watchBacklog(ctx context.Context, queue string) {
	l.Repeat(ctx, "watch the backlog of "+queue, watchInterval, func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		waiting, err := l.Observe(ctx, queue)
		if err == nil && waiting > 0 {
			_, err = l.ExpireOverdue(ctx, queue, searchTime, false)
		}
		return err
	})
}

func (l *Ledger) followCancels(ctx context.Context, queue string) (err error) {
	for err == nil && ctx.Err() == nil {
		cancel, pullErr := l.Broker.PullCancel(queue, time.Second)
		if err = pullErr; cancel != nil {
			applyCtx, done := context.WithTimeout(ctx, l.lease())
			_, err = l.applyCancel(applyCtx, cancel)
			done()
		}
	}
	return err
}

// Observe copies a queue's backlog from NATS to the view queue_status, and returns it.
func (l *Ledger) Observe(ctx context.Context, queue string) (waiting int64, err error) {
	backlog, err := l.Broker.Backlog(ctx, queue)
	if err != nil {
		return 0, err
	}
	if backlog.Retaken > 0 {
		// A job that was handed back is still taken as far as NATS knows.
		running, err := l.Store.Running(ctx, queue)
		if err != nil {
			return 0, err
		}
		backlog.Waiting += min(backlog.Retaken, max(backlog.Taken-running, 0))
	}
	if backlog.Waiting == 0 {
		backlog.Oldest = time.Time{}
	}
	return backlog.Waiting, l.Store.SaveBacklog(ctx, queue, backlog.Waiting, backlog.Oldest)
}

// Repeat calls pass until ctx ends, and logs only the first of a run of failures.
func (l *Ledger) Repeat(ctx context.Context, what string, pause time.Duration, pass func() error) {
	for failing := false; ctx.Err() == nil; {
		err := pass()
		if err != nil && !failing && ctx.Err() == nil {
			l.Log.Warn("cannot "+what, "error", err)
		}
		failing = err != nil
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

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
		err = l.SettleQueued(ctx, submission, Cancelled)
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
		if HasLabels(submission.Job.Labels, labels) && !cancelled[message.ID] && jobs.CheckID(message.ID) == nil {
			if failure = l.Broker.Cancel(ctx, queue, message.ID); failure == nil {
				cancelled[message.ID] = true
			}
		}
		return failure == nil
	})
	return slices.Sorted(maps.Keys(cancelled)), errors.Join(err, failure)
}

// HasLabels reports whether a job's labels include all the wanted ones.
func HasLabels(labels, wanted map[string]string) bool {
	for name, value := range wanted {
		if own, has := labels[name]; !has || own != value {
			return false
		}
	}
	return true
}
