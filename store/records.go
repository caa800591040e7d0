package store

import (
	"context"
	"encoding/json"
	"math"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
)

// Record is a job's row.
type Record struct {
	// Result is the recorded result, or the state so far.
	Result      jobs.Result
	Fingerprint []byte
	Epoch       int64
	Seq         uint64
	Submitted   time.Time
	// Token names the one that sent the job, or is empty.
	Token string
	// UnderWay is set from a job's first start to its result, also while it waits for a retry.
	UnderWay bool
	// WorkspaceObject names the kept workspace, until the janitor removes it.
	WorkspaceObject string
	// LeftOutBytes is the size of the whole result's JSON, if RecordWithin gave only its summary.
	LeftOutBytes int64
}

// Record reads a job's row with its whole result, or returns ErrNotFound.
func (s *Store) Record(ctx context.Context, queue, id string) (Record, error) {
	return s.RecordWithin(ctx, queue, id, math.MaxInt64)
}

// Summary is Record without output and artifacts.
func (s *Store) Summary(ctx context.Context, queue, id string) (Record, error) {
	return s.RecordWithin(ctx, queue, id, 0)
}

// RecordWithin is Record if the whole result takes at most maxBytes, and Summary otherwise.
func (s *Store) RecordWithin(ctx context.Context, queue, id string, maxBytes int64) (Record, error) {
	record := Record{Result: jobs.Result{
		Queue: queue, ID: id,
		Steps: []jobs.StepResult{}, Artifacts: []jobs.Artifact{}, Egress: []jobs.Egress{}, Caches: map[string]string{},
	}}
	result := &record.Result
	var summary, whole []byte
	var size int64
	var workspaceExpires *time.Time
	err := s.pool.QueryRow(ctx, `
		SELECT finished_at IS NULL AND (status = 'running' OR past_attempts <> '[]'),
		       fingerprint, epoch, message_seq, submitted_at, coalesce(token, ''), coalesce(workspace_object, ''), workspace_expires_at,
		       status, labels, language, runtime, worker, attempts, coalesce(sandbox, ''), summary,
		       CASE WHEN size <= $3::bigint THEN result END, coalesce(size, 0)
		FROM sandpit_jobs LEFT JOIN (
			SELECT result, octet_length(result) AS size FROM sandpit_job_bodies WHERE $3::bigint > 0 AND queue = $1 AND id = $2
		) body ON true
		WHERE queue = $1 AND id = $2`, cleanText(queue), cleanText(id), min(maxBytes, largeBytes),
	).Scan(&record.UnderWay, &record.Fingerprint, &record.Epoch, &record.Seq, &record.Submitted, &record.Token, &record.WorkspaceObject, &workspaceExpires,
		&result.Status, &result.Labels, &result.Language, &result.Runtime, &result.Worker, &result.Attempts, &result.Sandbox, &summary, &whole, &size)
	if err != nil || summary == nil {
		return record, notFound(err)
	}
	*result = jobs.Result{}
	found := whole != nil
	switch {
	case found:
		err = json.Unmarshal(whole, result)
	case size > maxBytes && maxBytes > 0:
		record.LeftOutBytes = size
	case size > 0:
		found, err = s.readLargeResult(ctx, cleanText(queue), cleanText(id), result)
	}
	if err == nil && !found {
		result.OutputExpired = maxBytes > 0 && record.LeftOutBytes == 0
		err = json.Unmarshal(summary, result)
	}
	if err != nil {
		return Record{}, err
	}
	// A release brings the expiry forward.
	if kept := result.Workspace; kept != nil && kept.ExpiresAt != nil && workspaceExpires != nil && workspaceExpires.Before(*kept.ExpiresAt) {
		*kept.ExpiresAt = workspaceExpires.UTC()
	}
	return record, nil
}

// JobBody returns the message of a job that has a row, until its output expires. It holds env values.
func (s *Store) JobBody(ctx context.Context, queue, id string) (body []byte, err error) {
	err = s.pool.QueryRow(ctx, `SELECT job FROM sandpit_job_bodies WHERE queue = $1 AND id = $2`, cleanText(queue), cleanText(id)).Scan(&body)
	return body, notFound(err)
}

// ExpireWorkspace ends a kept workspace's lifetime at the given time, unless it ended before.
func (s *Store) ExpireWorkspace(ctx context.Context, queue, id string, at time.Time) error {
	_, err := s.pool.Exec(ctx, `
		UPDATE sandpit_jobs SET workspace_expires_at = $3
		WHERE queue = $1 AND id = $2 AND workspace_expires_at > $3`, cleanText(queue), cleanText(id), at)
	return err
}

// Abandoned lists the ids of a queue's unfinished rows that nobody holds.
func (s *Store) Abandoned(ctx context.Context, queue string, limit int) ([]string, error) {
	rows, err := s.pool.Query(ctx, `
		SELECT id FROM sandpit_jobs
		WHERE queue = $1 AND finished_at IS NULL AND (lease_until IS NULL OR lease_until < now())
		ORDER BY submitted_at LIMIT $2`, queue, limit)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowTo[string])
}
