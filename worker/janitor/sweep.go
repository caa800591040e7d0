package janitor

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

const (
	// partTimeout ends a part that is stuck. What it had done stays done.
	partTimeout = 10 * time.Minute
	// databaseTimeout is the most that a Postgres which does not answer can delay a sweep of sandboxes.
	databaseTimeout = 5 * time.Second
	// maxUnrecorded bounds the actions held through an outage. The log has them all.
	maxUnrecorded = 10_000
)

// sweep is one pass over one part.
type sweep struct {
	config    Config
	scheduled bool
	round     *round

	mu      sync.Mutex
	actions []Action
	errs    []error
}

func (j *Janitor) sweep(ctx context.Context, p part, scheduled bool) ([]Action, error) {
	ctx, cancel := context.WithTimeout(ctx, partTimeout)
	defer cancel()
	s := &sweep{config: j.config, scheduled: scheduled, round: p.round}
	if p.turn > 0 {
		if ours, err := s.takeTurn(ctx, p); !ours {
			return nil, err
		}
	}
	p.sweep(s, ctx)
	if j.config.Ledger != nil && !j.config.DryRun {
		s.addError(j.record(ctx, p, s))
	}
	return s.actions, joinDistinct(s.errs)
}

// takeTurn reports false if another janitor has just swept the part, and fails quickly if Postgres is away.
// A sweep that is not scheduled always runs.
func (s *sweep) takeTurn(ctx context.Context, p part) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, databaseTimeout)
	defer cancel()
	if err := checkDatabase(ctx, s.config.Store); err != nil {
		return false, err
	}
	if !s.scheduled || s.config.DryRun {
		return true, nil
	}
	return s.config.Store.TakeTurn(ctx, p.name, p.turn)
}

func checkDatabase(ctx context.Context, database Store) error {
	if err := database.Check(ctx); err != nil {
		return fmt.Errorf("cannot reach Postgres: %w", err)
	}
	return nil
}

// record saves the sweep, with all actions that are still unrecorded.
func (j *Janitor) record(ctx context.Context, p part, s *sweep) error {
	if ctx.Err() != nil && len(s.actions) == 0 {
		return nil
	}
	j.mu.Lock()
	actions := slices.Concat(j.unrecorded, s.actions)
	j.unrecorded = nil
	j.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), databaseTimeout)
	defer cancel()
	swept := store.JanitorSweep{Janitor: j.config.Ledger.Name, Part: p.name}
	if err := joinDistinct(s.errs); err != nil {
		swept.Problem = err.Error()
	}
	err := checkDatabase(ctx, j.config.Store)
	for err == nil {
		batch := actions[:min(len(actions), batchSize)]
		if err = j.config.Store.SaveSweep(ctx, swept, batch); err != nil {
			break
		}
		if actions = actions[len(batch):]; len(actions) == 0 {
			return nil
		}
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	j.unrecorded = append(actions, j.unrecorded...)
	j.unrecorded = j.unrecorded[max(len(j.unrecorded)-maxUnrecorded, 0):]
	return err
}

func (s *sweep) report(action Action) {
	action.At, action.Count = time.Now(), max(action.Count, 1)
	if s.config.Ledger != nil {
		action.Janitor = s.config.Ledger.Name
	}
	message := "the janitor cleaned up"
	if s.config.DryRun {
		message = "the janitor would clean up"
	}
	s.config.Log.Info(message, "kind", action.Kind, "name", action.Name, "reason", action.Reason, "detail", action.Detail, "count", action.Count)
	if s.config.OnAction != nil {
		s.config.OnAction(action)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.actions = append(s.actions, action)
}

// apply takes an action, or in a dry run only reports it.
func (s *sweep) apply(action Action, change func() error) error {
	if !s.config.DryRun {
		if err := change(); err != nil {
			return err
		}
	}
	s.report(action)
	return nil
}

func (s *sweep) addError(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.errs = append(s.errs, err)
}

// A scheduled sweep searches a long backlog for deadlines a little at a time, so as not to slow the jobs.
const (
	scheduledSearch = 100 * time.Millisecond
	singleSearch    = 5 * time.Minute
)

// queues gives a result to the jobs that no worker will.
func (s *sweep) queues(ctx context.Context) {
	existing, err := s.existingQueues(ctx)
	if err != nil {
		s.addError(err)
		return
	}
	// A queue that NATS has lost may still have rows.
	seen, err := s.config.Store.Queues(ctx)
	s.addError(err)
	all := slices.Clone(existing)
	var busy []string
	for _, status := range seen {
		if all = append(all, status.Queue); status.Backlog > 0 || status.Running > 0 {
			busy = append(busy, status.Queue)
		}
	}
	for _, queue := range distinct(slices.Concat(busy, s.due(distinct(all)))) {
		if _, exists := slices.BinarySearch(existing, queue); exists {
			s.settleWaiting(ctx, queue)
		}
		lost, err := s.config.Ledger.SettleLost(ctx, queue, s.config.DryRun)
		s.reportSettled(ctx, queue, lost, err, "lost", "no worker holds it, and its message is gone")
	}
}

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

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
		s.reportSettled(ctx, queue, cancelled, err, "cancelled", "it was cancelled while it waited")
	}
	search := singleSearch
	if s.scheduled {
		search = scheduledSearch
	}
	expired, err := ledger.ExpireOverdue(ctx, queue, search, s.config.DryRun)
	s.reportSettled(ctx, queue, expired, err, "expired", "it did not start within start_within_s")
	if !s.config.DryRun {
		_, err := ledger.Observe(ctx, queue)
		s.addQueueError(ctx, queue, err)
	}
}

func (s *sweep) reportSettled(ctx context.Context, queue string, ids []string, err error, reason, detail string) {
	for _, id := range ids {
		s.report(Action{Kind: "job", Name: queue + "/" + id, Reason: reason, Detail: detail})
	}
	s.addQueueError(ctx, queue, err)
}

// addQueueError drops the error of a queue that is being removed or is gone, as that may have happened during the sweep.
func (s *sweep) addQueueError(ctx context.Context, queue string, err error) {
	if err == nil {
		return
	}
	if gone, _ := s.config.Store.UnknownQueues(ctx, []string{queue}); len(gone) == 0 {
		s.addError(fmt.Errorf("queue %s: %w", queue, err))
	}
}
