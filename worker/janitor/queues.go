package janitor

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// A scheduled sweep searches a long backlog for deadlines a little at a time, so as not to slow the jobs.
const (
	scheduledSearch = 100 * time.Millisecond
	singleSearch    = 5 * time.Minute
)

// queues gives a result to the jobs that no worker will.
func (s *sweep) queues(ctx context.Context) {
	existing, err := s.existingQueues(ctx)
	if err != nil {
		s.failed(err)
		return
	}
	for _, queue := range existing {
		s.settleWaiting(ctx, queue)
	}
	// A queue that NATS has lost may still have rows.
	seen, err := s.config.Store.Queues(ctx)
	s.failed(err)
	for _, status := range seen {
		existing = append(existing, status.Queue)
	}
	slices.Sort(existing)
	for _, queue := range slices.Compact(existing) {
		lost, err := s.config.Ledger.SettleLost(ctx, queue, s.config.DryRun)
		s.settled(queue, lost, err, "lost", "no worker holds it, and its message is gone")
	}
}

func (s *sweep) existingQueues(ctx context.Context) ([]string, error) {
	if err := s.config.Broker.Check(); err != nil {
		return nil, err
	}
	return s.config.Broker.Queues(ctx)
}

func (s *sweep) settleWaiting(ctx context.Context, queue string) {
	ledger := s.config.Ledger
	// Cancels can be read only by taking them, so a dry run leaves them out.
	if !s.config.DryRun {
		cancelled, err := ledger.SettleCancels(ctx, queue)
		s.settled(queue, cancelled, err, "cancelled", "it was cancelled while it waited")
	}
	search := singleSearch
	if s.scheduled {
		search = scheduledSearch
	}
	expired, err := ledger.ExpireOverdue(ctx, queue, search, s.config.DryRun)
	s.settled(queue, expired, err, "expired", "it did not start within start_within_s")
	if !s.config.DryRun {
		_, err := ledger.Observe(ctx, queue)
		s.failed(inQueue(queue, err))
	}
}

func (s *sweep) settled(queue string, ids []string, err error, reason, detail string) {
	for _, id := range ids {
		s.did(Action{Kind: "job", Name: queue + "/" + id, Reason: reason, Detail: detail})
	}
	s.failed(inQueue(queue, err))
}

func inQueue(queue string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("queue %s: %w", queue, err)
}
