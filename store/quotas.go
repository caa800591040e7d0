package store

import (
	"context"
)

// QuotaUse is what counts against a queue's quotas just now.
type QuotaUse struct {
	Queue string `json:"-"`
	// Running leaves out commands in live sandboxes. Sandboxes counts those that run or are starting.
	Running   int     `json:"running"`
	Sandboxes int     `json:"sandboxes"`
	CPUSToday float64 `json:"cpu_s_today"`
	// StoredBytes is as it was last measured.
	StoredBytes int64 `json:"stored_bytes"`
}

// runningSQL counts the jobs that hold a place of the queue named wanted.
const runningSQL = `(SELECT count(*) FROM sandpit_jobs
	WHERE queue = wanted AND finished_at IS NULL AND status = 'running' AND sandbox IS NULL AND lease_until >= now())`

// QuotaUse gives an entry for each of the queues, in their order.
func (s *Store) QuotaUse(ctx context.Context, queues []string) ([]QuotaUse, error) {
	return allRows[QuotaUse](ctx, s, `
		SELECT wanted, `+runningSQL+`,
		       (SELECT count(*) FROM sandpit_sandboxes
		        WHERE queue = wanted AND ended_at IS NULL AND (state = 'running' OR starts > 0) AND lease_until IS NOT NULL),
		       coalesce(u.cpu_ms, 0) / 1000, coalesce(u.stored_bytes, 0)
		FROM unnest($1::text[]) WITH ORDINALITY AS q (wanted, number)
		LEFT JOIN (SELECT * FROM queue_usage WHERE queue = ANY ($1) AND day = `+today+`) u ON u.queue = wanted ORDER BY number`, cleanAll(queues))
}

// RunningJobs counts the jobs of each queue that hold one of its max_running places.
func (s *Store) RunningJobs(ctx context.Context, queues []string) (map[string]int64, error) {
	return s.byQueue(ctx, `SELECT wanted, `+runningSQL+` FROM unnest($1::text[]) AS wanted`, queues)
}
