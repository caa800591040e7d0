package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
)

// QueueStatus is a row of the view queue_status.
type QueueStatus struct {
	Queue       string    `json:"queue"`
	Backlog     int64     `json:"backlog"`
	BacklogAgeS float64   `json:"backlog_age_s"`
	Running     int64     `json:"running"`
	Workers     int64     `json:"workers"`
	Slots       int64     `json:"slots"`
	ObservedAt  time.Time `json:"observed_at"`
}

// Queues reads the state of every queue.
func (s *Store) Queues(ctx context.Context) ([]QueueStatus, error) {
	return allRows[QueueStatus](ctx, s, `SELECT queue, backlog, backlog_age_s, running, workers, slots, observed_at FROM queue_status ORDER BY queue`)
}

// Running counts a queue's running jobs.
func (s *Store) Running(ctx context.Context, queue string) (count int64, err error) {
	err = s.pool.QueryRow(ctx, `
		SELECT count(*) FROM sandpit_jobs WHERE queue = $1 AND finished_at IS NULL AND status = 'running'`, queue).Scan(&count)
	return count, err
}

// SaveBacklog records what was seen of a queue in NATS. Oldest is zero if nothing waits.
func (s *Store) SaveBacklog(ctx context.Context, queue string, backlog int64, oldest time.Time) error {
	var since *time.Time
	if !oldest.IsZero() {
		since = &oldest
	}
	_, err := s.pool.Exec(ctx, `
		INSERT INTO sandpit_queues (queue, backlog, oldest_submitted_at) VALUES ($1, $2, $3)
		ON CONFLICT (queue) DO UPDATE SET backlog = $2, oldest_submitted_at = $3, observed_at = now()`, queue, backlog, since)
	return err
}

// Deadline is when a queued job expires unless it has started.
type Deadline struct {
	ID      string
	StartBy time.Time
}

// Scanned is the last sequence searched for deadlines in the queue's stream that was created at stream.
func (s *Store) Scanned(ctx context.Context, queue string, stream time.Time) (seq uint64, err error) {
	err = s.pool.QueryRow(ctx, `SELECT scanned_seq FROM sandpit_queues WHERE queue = $1 AND scanned_stream = $2`, queue, stream).Scan(&seq)
	if errors.Is(err, pgx.ErrNoRows) {
		return 0, nil
	}
	return seq, err
}

// SaveDeadlines records the deadlines found up to seq, together with that position.
func (s *Store) SaveDeadlines(ctx context.Context, queue string, stream time.Time, seq uint64, deadlines []Deadline) error {
	ids, times := make([]string, len(deadlines)), make([]time.Time, len(deadlines))
	for i, deadline := range deadlines {
		ids[i], times[i] = deadline.ID, deadline.StartBy
	}
	_, err := s.pool.Exec(ctx, `
		WITH saved AS (
		    INSERT INTO sandpit_deadlines (queue, id, start_by)
		    SELECT $1, * FROM unnest($4::text[], $5::timestamptz[]) ON CONFLICT DO NOTHING
		)
		INSERT INTO sandpit_queues AS q (queue, scanned_stream, scanned_seq) VALUES ($1, $2, $3)
		ON CONFLICT (queue) DO UPDATE SET scanned_stream = $2,
		    scanned_seq = CASE WHEN q.scanned_stream = $2 THEN greatest(q.scanned_seq, $3) ELSE $3 END`,
		queue, stream, int64(seq), ids, times)
	return err
}

// DueDeadlines lists deadlines that have passed, oldest first.
func (s *Store) DueDeadlines(ctx context.Context, queue string, limit int) ([]Deadline, error) {
	return allRows[Deadline](ctx, s, `
		SELECT id, start_by FROM sandpit_deadlines WHERE queue = $1 AND start_by < now() ORDER BY start_by LIMIT $2`, queue, limit)
}

// ForgetDeadline removes a deadline that has been dealt with.
func (s *Store) ForgetDeadline(ctx context.Context, queue string, deadline Deadline) error {
	_, err := s.pool.Exec(ctx, `DELETE FROM sandpit_deadlines WHERE queue = $1 AND start_by = $2 AND id = $3`, queue, deadline.StartBy, deadline.ID)
	return err
}
