package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
)

// These errors say why TakeBuild gives neither a build nor the turn to make it.
var (
	ErrBuilding = errors.New("another job is making the build")
	// ErrUnshared reports that the last try gave nothing to share, so waiting for the next is likely to be in vain.
	ErrUnshared = errors.New("the build could not be shared")
)

// unsharedFor is how long ErrUnshared lasts.
const unsharedFor = time.Minute

// Build is what a compile step left, and what it printed.
type Build struct {
	// Workspace is a compressed archive, and WorkspaceBytes the room that its files take.
	Workspace                    []byte
	WorkspaceBytes               int64
	Stdout, Stderr               []byte
	StdoutDropped, StderrDropped int64
}

// BuildBounds limits the builds of one queue.
type BuildBounds struct {
	Count int
	Bytes int64
}

const findBuildSQL = `
WITH used AS (UPDATE sandpit_builds SET used_at = now() WHERE queue = $1 AND key = $2 AND workspace IS NOT NULL)
SELECT workspace, workspace_bytes, stdout, stderr, stdout_dropped, stderr_dropped, builder, epoch,
       EXISTS (SELECT FROM sandpit_jobs j WHERE j.queue = b.queue AND j.id = b.builder AND j.epoch = b.epoch AND j.lease_until > now()),
       builder IS NULL AND used_at > now() - $3::interval
FROM sandpit_builds b WHERE queue = $1 AND key = $2`

// Of the jobs that saw the same builder gone, only one replaces it.
const takeBuildSQL = `
INSERT INTO sandpit_builds AS b (queue, key, builder, epoch) VALUES ($1, $2, $3, $4)
ON CONFLICT (queue, key) DO UPDATE SET builder = $3, epoch = $4, used_at = now()
WHERE b.workspace IS NULL AND (b.builder, b.epoch) IS NOT DISTINCT FROM ($5::text, $6::bigint)`

// TakeBuild gives the stored build of the claim's queue that has this key. If it gives neither a build
// nor an error, the claim's job is now the builder, until it says otherwise or its claim ends.
func (s *Store) TakeBuild(ctx context.Context, claim Claim, key []byte) (*Build, error) {
	var (
		build              Build
		builder            *string
		epoch              *int64
		building, unshared bool
	)
	err := s.pool.QueryRow(ctx, findBuildSQL, claim.Queue, key, unsharedFor).Scan(&build.Workspace, &build.WorkspaceBytes,
		&build.Stdout, &build.Stderr, &build.StdoutDropped, &build.StderrDropped, &builder, &epoch, &building, &unshared)
	switch {
	case err != nil && !errors.Is(err, pgx.ErrNoRows):
		return nil, err
	case build.Workspace != nil:
		return &build, nil
	case building:
		return nil, ErrBuilding
	case unshared:
		return nil, ErrUnshared
	}
	tag, err := s.pool.Exec(ctx, takeBuildSQL, claim.Queue, key, claim.ID, claim.Epoch, builder, epoch)
	if err == nil && tag.RowsAffected() == 0 {
		err = ErrBuilding
	}
	return nil, err
}

const saveBuildSQL = `
INSERT INTO sandpit_builds AS b (queue, key, workspace, workspace_bytes, stdout, stderr, stdout_dropped, stderr_dropped, stored_bytes)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
ON CONFLICT (queue, key) DO UPDATE SET builder = NULL, epoch = NULL, used_at = now(), workspace = $3, workspace_bytes = $4,
    stdout = $5, stderr = $6, stdout_dropped = $7, stderr_dropped = $8, stored_bytes = $9
WHERE b.workspace IS NULL`

const trimBuildsSQL = `
WITH ranked AS (
    SELECT key, count(*) OVER newer AS count, sum(stored_bytes) OVER newer AS bytes FROM sandpit_builds
    WHERE queue = $1 AND workspace IS NOT NULL WINDOW newer AS (ORDER BY used_at DESC ROWS UNBOUNDED PRECEDING)
)
DELETE FROM sandpit_builds WHERE queue = $1 AND key = ANY (ARRAY(
    SELECT key FROM sandpit_builds
    WHERE queue = $1 AND key = ANY (ARRAY(SELECT key FROM ranked WHERE count > $2 OR bytes > $3::bigint)) FOR UPDATE SKIP LOCKED))`

// SaveBuild stores a build, unless the key has one. Past the bounds, the builds that were used longest ago go.
func (s *Store) SaveBuild(ctx context.Context, queue string, key []byte, build Build, bounds BuildBounds) error {
	var batch pgx.Batch // One transaction.
	batch.Queue(saveBuildSQL, queue, key, build.Workspace, build.WorkspaceBytes, build.Stdout, build.Stderr,
		build.StdoutDropped, build.StderrDropped, len(build.Workspace)+len(build.Stdout)+len(build.Stderr))
	batch.Queue(trimBuildsSQL, queue, bounds.Count, bounds.Bytes)
	return s.pool.SendBatch(ctx, &batch).Close()
}

const ownBuild = ` WHERE queue = $1 AND key = $2 AND builder = $3 AND epoch = $4`

const dropStaleMarksSQL = `
DELETE FROM sandpit_builds WHERE queue = $1 AND key = ANY (ARRAY(
    SELECT key FROM sandpit_builds
    WHERE queue = $1 AND workspace IS NULL AND builder IS NULL AND used_at <= now() - $2::interval FOR UPDATE SKIP LOCKED))`

// MarkBuildUnshared ends the claim's turn as the builder, and has the jobs that wait each build for themselves.
// The queue's marks that no longer count go, so it never has more than it made within unsharedFor.
func (s *Store) MarkBuildUnshared(ctx context.Context, claim Claim, key []byte) error {
	var batch pgx.Batch
	batch.Queue(`UPDATE sandpit_builds SET builder = NULL, epoch = NULL, used_at = now()`+ownBuild, claim.Queue, key, claim.ID, claim.Epoch)
	batch.Queue(dropStaleMarksSQL, claim.Queue, unsharedFor)
	return s.pool.SendBatch(ctx, &batch).Close()
}

// AbandonBuild ends the claim's turn as the builder, and has one of the jobs that wait take over.
func (s *Store) AbandonBuild(ctx context.Context, claim Claim, key []byte) error {
	_, err := s.pool.Exec(ctx, `DELETE FROM sandpit_builds`+ownBuild, claim.Queue, key, claim.ID, claim.Epoch)
	return err
}
