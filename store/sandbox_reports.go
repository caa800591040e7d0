package store

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
)

// These are the operators' questions about live sandboxes, across queues.

// SandboxStates lists every state.
var SandboxStates = []string{jobs.SandboxQueued, jobs.SandboxRunning, jobs.SandboxPaused, jobs.SandboxEnded}

// SandboxCounts sums up a queue's live sandboxes.
type SandboxCounts struct {
	Queue                   string
	Queued, Running, Paused int64
	// QueuedAgeS is how long the oldest queued one has waited.
	QueuedAgeS float64
	// Lost counts those that a fault of ours has ended in the last 15 minutes.
	Lost int64
}

// SandboxCounts has a row for every queue.
func (s *Store) SandboxCounts(ctx context.Context) ([]SandboxCounts, error) {
	return allRows[SandboxCounts](ctx, s, `
		SELECT queue, count(*) FILTER (WHERE state = 'queued'), count(*) FILTER (WHERE state = 'running'), count(*) FILTER (WHERE state = 'paused'),
		       coalesce(extract(epoch FROM now() - min(created_at) FILTER (WHERE state = 'queued')), 0)::double precision,
		       count(*) FILTER (WHERE state = 'ended')
		FROM (
		    SELECT queue, state, created_at FROM sandpit_sandboxes WHERE ended_at IS NULL
		    UNION ALL SELECT queue, state, created_at FROM sandpit_sandboxes
		    WHERE ended_at > now() - interval '15 minutes' AND reason IN ('worker_lost', 'sandbox_lost')
		    UNION ALL SELECT queue, NULL, NULL FROM sandpit_queues
		) counted GROUP BY queue ORDER BY queue`)
}

// Position is the last row of the page before. The zero value is the start.
type Position struct {
	At        time.Time
	Queue, ID string
}

// SandboxSearch selects live sandboxes. A zero field selects everything.
type SandboxSearch struct {
	Queues, States []string
	ID             string
	Labels         map[string]string
	After          Position
	Limit          int
}

// SearchSandboxes returns one page, newest first. It is a report: see ErrReportsBusy and ErrReportTooSlow.
func (s *Store) SearchSandboxes(ctx context.Context, filter SandboxSearch) (found []Sandbox, err error) {
	labels, err := cleanLabels(filter.Labels)
	if err != nil {
		return nil, err
	}
	where := `labels @> @labels`
	for _, condition := range []struct {
		used bool
		sql  string
	}{
		{len(filter.Queues) > 0, `queue = ANY (@queues::text[])`},
		{len(filter.States) > 0, `state = ANY (@states::text[])`},
		// Most rows have ended, and this lets the index of the others serve.
		{len(filter.States) > 0 && !slices.Contains(filter.States, jobs.SandboxEnded), `ended_at IS NULL`},
		{filter.ID != "", `id = @id::text`},
		{!filter.After.At.IsZero(), `created_at <= @at::timestamptz AND (created_at, queue, id) < (@at, @after_queue::text, @after_id::text)`},
	} {
		if condition.used {
			where += " AND " + condition.sql
		}
	}
	// The page is among the newest of each queue, which the index gives in order.
	query := fmt.Sprintf(`
		WITH RECURSIVE seen (name) AS (
		    SELECT min(queue) FROM sandpit_sandboxes
		    UNION ALL SELECT (SELECT min(queue) FROM sandpit_sandboxes WHERE queue > name) FROM seen WHERE name IS NOT NULL
		)
		SELECT %s FROM seen, LATERAL (
		    SELECT * FROM sandpit_sandboxes WHERE queue = seen.name AND %s ORDER BY created_at DESC FETCH FIRST %d ROWS WITH TIES
		) found ORDER BY created_at DESC, queue DESC, id DESC LIMIT %[3]d`, sandboxColumns, where, filter.Limit)
	err = s.reports.run(ctx, "", func(ctx context.Context, tx pgx.Tx) error {
		rows, err := tx.Query(ctx, query, pgx.NamedArgs{
			"queues": distinct(filter.Queues), "states": distinct(filter.States), "id": cleanText(filter.ID), "labels": labels,
			"at": filter.After.At, "after_queue": cleanText(filter.After.Queue), "after_id": cleanText(filter.After.ID),
		})
		if err == nil {
			found, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (Sandbox, error) { return scanSandbox(row) })
		}
		return err
	})
	return found, err
}

// Command is a job in a live sandbox.
type Command struct {
	Entry
	// Job is its JSON, or nil if that is over 64 KiB or has passed its retention.
	Job []byte
}

// Commands returns one page of a live sandbox's jobs, oldest first. It is a report.
func (s *Store) Commands(ctx context.Context, queue, sandbox string, after Position, limit int) (commands []Command, err error) {
	err = s.reports.run(ctx, "", func(ctx context.Context, tx pgx.Tx) error {
		commands, err = collect[Command](tx.Query(ctx, `
			SELECT `+entryColumns+`, (SELECT job FROM sandpit_job_bodies b WHERE (b.queue, b.id) = (j.queue, j.id) AND octet_length(job) <= 65536)
			FROM sandpit_jobs j WHERE queue = $1 AND sandbox = $2 AND submitted_at >= $3::timestamptz AND (submitted_at, id) > ($3, $4::text)
			ORDER BY submitted_at, id LIMIT $5`, cleanText(queue), cleanText(sandbox), after.At, cleanText(after.ID), limit))
		return err
	})
	return commands, err
}
