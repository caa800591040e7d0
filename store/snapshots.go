package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
)

// MaxSnapshots bounds a queue's snapshots.
const MaxSnapshots = 10_000

const snapshotColumns = `id, queue, sandbox, kept, created_at, expires_at`

// Snapshot is a stored snapshot, with all that a sandbox needs to start from it.
type Snapshot struct {
	jobs.Snapshot
	// Request is that of its sandbox, with every default filled in.
	Request jobs.Sandbox
	Saved   SavedSandbox
}

// AddSnapshot records a snapshot, and holds its layers. If the id is taken, it gives that snapshot instead.
func (s *Store) AddSnapshot(ctx context.Context, id string, request jobs.Sandbox, saved SavedSandbox, life time.Duration) (jobs.Snapshot, error) {
	text, err := json.Marshal(request)
	encoded, savedErr := cleanJSON(saved)
	if err = errors.Join(err, savedErr); err != nil {
		return jobs.Snapshot{}, err
	}
	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `DELETE FROM sandpit_snapshots WHERE queue = $1 AND id = $2 AND expires_at <= now()`, request.Queue, id); err != nil {
			return err
		}
		tag, err := tx.Exec(ctx, `
			INSERT INTO sandpit_snapshots (queue, id, sandbox, kept, request, saved, expires_at)
			SELECT $1::text, $2, $3, $4, $5, $6, now() + $7::interval WHERE (SELECT count(*) FROM sandpit_snapshots WHERE queue = $1) < $8
			ON CONFLICT DO NOTHING`, request.Queue, id, request.ID, saved.Kept(), text, encoded, life, MaxSnapshots)
		if err != nil || tag.RowsAffected() == 0 {
			return err
		}
		return holdLayers(ctx, tx, Holder{Queue: request.Queue, Name: "snapshot/" + id}, saved.All())
	})
	if err != nil {
		return jobs.Snapshot{}, err
	}
	snapshot, err := s.Snapshot(ctx, request.Queue, id)
	if errors.Is(err, ErrNotFound) {
		err = ErrTooMany
	}
	return snapshot.Snapshot, err
}

// SnapshotPaused is AddSnapshot of what a paused sandbox has stored. It returns ErrNotFound for any other.
func (s *Store) SnapshotPaused(ctx context.Context, queue, sandbox, id string) (jobs.Snapshot, error) {
	var text []byte
	var request jobs.Sandbox
	var saved SavedSandbox
	var life time.Duration
	err := s.pool.QueryRow(ctx, `SELECT request, saved, paused_life FROM sandpit_sandboxes WHERE queue = $1 AND id = $2 AND state = 'paused'`,
		queue, sandbox).Scan(&text, &saved, &life)
	if err == nil {
		err = json.Unmarshal(text, &request)
	}
	if err != nil {
		return jobs.Snapshot{}, notFound(err)
	}
	return s.AddSnapshot(ctx, id, request, saved, life)
}

// Snapshot reads one that has not expired, or returns ErrNotFound.
func (s *Store) Snapshot(ctx context.Context, queue, id string) (found Snapshot, err error) {
	var request []byte
	err = s.pool.QueryRow(ctx, `SELECT `+snapshotColumns+`, request, saved FROM sandpit_snapshots WHERE queue = $1 AND id = $2 AND expires_at > now()`,
		cleanText(queue), cleanText(id)).Scan(&found.ID, &found.Queue, &found.Sandbox, &found.Kept, &found.CreatedAt, &found.ExpiresAt, &request, &found.Saved)
	if err != nil {
		return found, notFound(err)
	}
	return found, json.Unmarshal(request, &found.Request)
}

// Snapshots lists those of a sandbox, or of all if that is empty, newest first.
func (s *Store) Snapshots(ctx context.Context, queue, sandbox string, limit int) ([]jobs.Snapshot, error) {
	return allRows[jobs.Snapshot](ctx, s, `SELECT `+snapshotColumns+` FROM sandpit_snapshots
		WHERE queue = $1 AND $2 IN ('', sandbox) AND expires_at > now() ORDER BY created_at DESC LIMIT $3`, cleanText(queue), cleanText(sandbox), limit)
}

// RemoveSnapshot returns ErrNotFound if there is none. The sandboxes that were created from it keep what they need.
func (s *Store) RemoveSnapshot(ctx context.Context, queue, id string) error {
	tag, err := s.pool.Exec(ctx, `DELETE FROM sandpit_snapshots WHERE queue = $1 AND id = $2`, cleanText(queue), cleanText(id))
	if err == nil && tag.RowsAffected() == 0 {
		return ErrNotFound
	}
	return err
}
