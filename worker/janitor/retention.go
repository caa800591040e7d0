package janitor

import (
	"context"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

const (
	// batchSize keeps each transaction short, beside the commits of jobs.
	batchSize = 500
	// forgetPeersAfter is how long a silent worker or janitor stays listed.
	forgetPeersAfter = 24 * time.Hour
	// A start deadline that is still there after staleDeadline belongs to a queue that is gone.
	staleDeadline = 7 * 24 * time.Hour
)

// retention removes what has had its time. Objects go first, as their jobs' rows tell their age.
func (s *sweep) retention(ctx context.Context) {
	if s.config.Broker != nil {
		// Whatever holds the objects up, the rows still get their turn.
		objectsCtx, cancel := context.WithTimeout(ctx, 5*time.Minute)
		s.failed(s.objects(objectsCtx))
		cancel()
	}
	for _, rule := range []struct {
		set        store.Aging
		age        time.Duration
		kind, what string
	}{
		{store.AgingOutput, s.config.OutputRetention, "output", "input and output of jobs that finished"},
		{store.AgingHistory, s.config.HistoryRetention, "history", "jobs that finished"},
		{store.AgingWorkers, forgetPeersAfter, "worker", "workers last seen"},
		{store.AgingDeadlines, staleDeadline, "record", "start deadlines that passed"},
		{store.AgingSweeps, forgetPeersAfter, "record", "janitors last seen"},
		{store.AgingActions, DefaultHistoryRetention, "record", "janitors' actions taken"},
	} {
		count, err := s.deleteOlder(ctx, rule.set, rule.age)
		if count > 0 {
			s.did(Action{Kind: rule.kind, Reason: "retention", Detail: fmt.Sprintf("%s over %s ago", rule.what, inWords(rule.age)), Count: count})
		}
		s.failed(err)
	}
}

func (s *sweep) deleteOlder(ctx context.Context, set store.Aging, age time.Duration) (total int64, err error) {
	if s.config.DryRun {
		return s.config.Store.CountOlder(ctx, set, age)
	}
	for {
		began := time.Now()
		deleted, err := s.config.Store.DeleteOlder(ctx, set, age, batchSize)
		if total += deleted; err != nil || deleted < batchSize {
			return total, err
		}
		// Resting as long as it worked leaves the database at least half its time for jobs.
		if err := rest(ctx, time.Since(began)); err != nil {
			return total, err
		}
	}
}

func rest(ctx context.Context, length time.Duration) error {
	select {
	case <-time.After(length):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func inWords(age time.Duration) string {
	if day := 24 * time.Hour; age%day == 0 {
		return fmt.Sprintf("%dd", age/day)
	}
	return age.String()
}
