package store

import (
	"context"
	"errors"
)

// ErrNoPlace reports a job that must wait, as its queue runs max_running others.
var ErrNoPlace = errors.New("the queue runs as many jobs as it may")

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

const (
	// holdsPlace is true of a sandbox that runs or is starting. The function sandpit_sandbox_limit_reached says the same.
	holdsPlace = `ended_at IS NULL AND (state = 'running' OR starts > 0) AND lease_until IS NOT NULL`

	fullQueuesSQL = `SELECT queue FROM sandpit_sandboxes JOIN sandpit_queue_settings USING (queue)
		WHERE max_sandboxes > 0 AND ` + holdsPlace + ` GROUP BY queue, max_sandboxes HAVING count(*) >= max_sandboxes`

	// That a sandbox waits for a place is worked out as it is read, so it is never out of date.
	sandboxMessageSQL = `coalesce(CASE WHEN wanted AND NOT (` + holdsPlace + `) THEN
		'It waits for another to end or be paused, as its queue runs max_sandboxes, ' || sandpit_sandbox_limit_reached(queue) || '.' END, message)`
)

// runningSQL counts the jobs that hold a place of the queue named asked.
const runningSQL = `(SELECT count(*) FROM sandpit_jobs
	WHERE queue = asked AND finished_at IS NULL AND status = 'running' AND sandbox IS NULL AND lease_until >= now())`

// QuotaUse gives an entry for each of the queues, in their order.
func (s *Store) QuotaUse(ctx context.Context, queues []string) ([]QuotaUse, error) {
	return allRows[QuotaUse](ctx, s, `
		SELECT asked, `+runningSQL+`,
		       (SELECT count(*) FROM sandpit_sandboxes WHERE queue = asked AND `+holdsPlace+`),
		       coalesce(u.cpu_ms, 0) / 1000, coalesce(u.stored_bytes, 0)
		FROM unnest($1::text[]) WITH ORDINALITY AS q (asked, number)
		LEFT JOIN (SELECT * FROM queue_usage WHERE queue = ANY ($1) AND day = `+today+`) u ON u.queue = asked ORDER BY number`, cleanAll(queues))
}

// RunningJobs counts the jobs of each queue that hold one of its max_running places.
func (s *Store) RunningJobs(ctx context.Context, queues []string) (map[string]int64, error) {
	return s.byQueue(ctx, `SELECT asked, `+runningSQL+` FROM unnest($1::text[]) AS asked`, queues)
}

// TakeSandboxPlace counts a sandbox that lies frozen at its holder as starting, unless max_sandboxes leaves no place. It is safe to repeat.
func (s *Store) TakeSandboxPlace(ctx context.Context, claim SandboxClaim) (bool, error) {
	tag, err := s.pool.Exec(ctx, `
		UPDATE sandpit_sandboxes SET starts = 1
		WHERE queue = $1 AND id = $2 AND epoch = $3 AND ended_at IS NULL AND (starts > 0 OR (SELECT sandpit_take_sandbox_place($1)))`,
		claim.Queue, claim.ID, claim.Epoch)
	return tag.RowsAffected() == 1, err
}
