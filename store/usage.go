package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Usage is a row of the view queue_usage.
type Usage struct {
	Queue string `json:"queue"`
	// Day is the midnight at which it begins, in UTC.
	Day         time.Time `json:"day"`
	Jobs        int64     `json:"jobs"`
	CPUMS       float64   `json:"cpu_ms"`
	SandboxS    float64   `json:"sandbox_s"`
	StoredBytes int64     `json:"stored_bytes"`
}

const (
	usageColumns = `queue, day, jobs, cpu_ms, sandbox_s, stored_bytes`
	today        = `(now() AT TIME ZONE 'UTC')::date`
)

// Usage reads the days, in UTC, from that of first to that of last, by day and queue. An empty queue stands for all.
// A day on which a queue used and held nothing has no row.
func (s *Store) Usage(ctx context.Context, queue string, first, last time.Time) ([]Usage, error) {
	return summary[Usage](ctx, s, `SELECT `+usageColumns+` FROM queue_usage
		WHERE $1 IN ('', queue) AND day BETWEEN $2 AND $3 ORDER BY day, queue COLLATE "C"`, cleanText(queue), first.UTC(), last.UTC())
}

// UsageToday reads one queue's use so far, by the database's clock. It is all zero if there is none.
func (s *Store) UsageToday(ctx context.Context, queue string) (Usage, error) {
	return oneRow[Usage](ctx, s, `
		SELECT $1::text, `+today+`, coalesce(sum(jobs), 0)::bigint, coalesce(sum(cpu_ms), 0), coalesce(sum(sandbox_s), 0), coalesce(max(stored_bytes), 0)
		FROM queue_usage WHERE queue = $1 AND day = `+today, cleanText(queue))
}

// ChargeCPU adds a job's CPU time that no result shows, such as that of a try which gave none. A repeat counts again.
func (s *Store) ChargeCPU(ctx context.Context, queue, id string, cpuMS float64) error {
	_, err := s.pool.Exec(ctx, `
		INSERT INTO sandpit_usage_entries (queue, token, day, cpu_ms)
		VALUES ($1, coalesce((SELECT token FROM sandpit_jobs WHERE queue = $1 AND id = $2), ''), `+today+`, $3)`, queue, cleanText(id), cpuMS)
	return err
}

// RollUpUsage adds the entries to their days, which changes nothing in the view. It gives the queues that had any.
func (s *Store) RollUpUsage(ctx context.Context) (queues []string, err error) {
	rows, err := s.pool.Query(ctx, `
		WITH taken AS (
		    DELETE FROM sandpit_usage_entries
		    WHERE ctid = ANY (ARRAY(SELECT ctid FROM sandpit_usage_entries LIMIT 200000 FOR UPDATE SKIP LOCKED)) RETURNING *
		), added AS (
		    INSERT INTO sandpit_usage AS u (queue, day, token, jobs, cpu_ms, sandbox_s)
		    SELECT queue, day, token, sum(jobs), sum(cpu_ms), sum(sandbox_s) FROM taken GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
		    ON CONFLICT (queue, day, token) DO UPDATE
		    SET jobs = u.jobs + excluded.jobs, cpu_ms = u.cpu_ms + excluded.cpu_ms, sandbox_s = u.sandbox_s + excluded.sandbox_s
		    RETURNING queue
		)
		SELECT DISTINCT queue FROM added`)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// heldBytesSQL sums the layers that are still wanted, so what has been released counts no more, also before a janitor removes it.
// Cached steps of builds are left out: they have a bound of their own, and their queue has no way to release them.
const heldBytesSQL = `
SELECT queue, sum(stored_bytes)::bigint FROM sandpit_layers WHERE queue = ANY ($1) AND (queue, id) IN (
    SELECT queue, layer FROM sandpit_layer_holds WHERE queue = ANY ($1) AND (queue, holder) IN (
        SELECT queue, 'job/' || id FROM sandpit_jobs WHERE queue = ANY ($1) AND finished_at IS NULL
        UNION ALL SELECT queue, workspace_object FROM sandpit_jobs
                  WHERE queue = ANY ($1) AND workspace_object IS NOT NULL AND workspace_expires_at > now()
        UNION ALL SELECT queue, holder FROM sandpit_templates WHERE queue = ANY ($1)
        UNION ALL SELECT queue, holder FROM sandpit_snapshots WHERE queue = ANY ($1) AND expires_at > now()
        UNION ALL SELECT h.queue, h.name FROM sandpit_layer_holders h
                  JOIN sandpit_sandboxes s ON (s.queue, s.id) = (h.queue, split_part(h.name, '/', 2))
                  WHERE h.queue = ANY ($1) AND h.name LIKE 'sandbox/%' AND s.ended_at IS NULL))
GROUP BY queue`

// HeldBytes gives the stored size of each queue's kept workspaces, templates, snapshots and paused sandboxes. A shared layer counts once.
func (s *Store) HeldBytes(ctx context.Context, queues []string) (map[string]int64, error) {
	return s.byQueue(ctx, heldBytesSQL, queues)
}

// byQueue reads a query that gives a number for each of some queues.
func (s *Store) byQueue(ctx context.Context, query string, arguments ...any) (map[string]int64, error) {
	rows, err := allRows[struct {
		Queue  string
		Number int64
	}](ctx, s, query, arguments...)
	numbers := make(map[string]int64, len(rows))
	for _, row := range rows {
		numbers[row.Queue] = row.Number
	}
	return numbers, err
}

// SaveStoredBytes records what each of the queues holds now, as today's figure.
func (s *Store) SaveStoredBytes(ctx context.Context, stored map[string]int64) error {
	_, err := s.pool.Exec(ctx, `
		INSERT INTO sandpit_usage (queue, day, stored_bytes)
		SELECT key, `+today+`, value::bigint FROM jsonb_each_text($1)
		WHERE value::bigint <> coalesce((SELECT stored_bytes FROM sandpit_usage WHERE queue = key AND token = '' AND day = `+today+`), 0) ORDER BY key
		ON CONFLICT (queue, day, token) DO UPDATE SET stored_bytes = excluded.stored_bytes`, stored)
	return err
}
