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
	// databaseTimeout is all that a silent Postgres can add to a sweep of sandboxes.
	databaseTimeout = 5 * time.Second
	// maxUnrecorded bounds the actions held through an outage. The log has them all.
	maxUnrecorded = 10_000
)

// sweep is one pass over one part.
type sweep struct {
	config    Config
	scheduled bool

	mu      sync.Mutex
	actions []Action
	errs    []error
}

func (j *Janitor) sweep(ctx context.Context, p part, scheduled bool) ([]Action, error) {
	ctx, cancel := context.WithTimeout(ctx, partTimeout)
	defer cancel()
	s := &sweep{config: j.config, scheduled: scheduled}
	if p.turn > 0 {
		if ours, err := s.takeTurn(ctx, p); !ours {
			return nil, err
		}
	}
	p.sweep(s, ctx)
	if j.config.Ledger != nil && !j.config.DryRun {
		s.failed(j.record(ctx, p, s))
	}
	return s.actions, joinDistinct(s.errs)
}

// takeTurn also finds out quickly whether Postgres is there. A sweep that was asked for waits for no turn.
func (s *sweep) takeTurn(ctx context.Context, p part) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, databaseTimeout)
	defer cancel()
	if err := reach(ctx, s.config.Store); err != nil {
		return false, err
	}
	if !s.scheduled || s.config.DryRun {
		return true, nil
	}
	return s.config.Store.TakeTurn(ctx, p.name, p.turn)
}

func reach(ctx context.Context, database Store) error {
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
	err := reach(ctx, j.config.Store)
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

func (s *sweep) did(action Action) {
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

// do takes an action, or in a dry run only reports it.
func (s *sweep) do(action Action, change func() error) error {
	if !s.config.DryRun {
		if err := change(); err != nil {
			return err
		}
	}
	s.did(action)
	return nil
}

func (s *sweep) failed(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.errs = append(s.errs, err)
}
