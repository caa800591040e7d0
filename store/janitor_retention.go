package store

import (
	"context"
	"time"
)

// Aging is a set of rows that are deleted once they are old.
type Aging struct{ table, column, only string }

// These are the sets that the janitor deletes from.
var (
	// A job's row outlasts its kept workspace, which is found through it.
	AgingHistory   = Aging{"sandpit_jobs", "finished_at", "workspace_object IS NULL"}
	AgingOutput    = Aging{"sandpit_job_bodies", "finished_at", "true"}
	AgingBuilds    = Aging{"sandpit_builds", "used_at", "true"}
	AgingWorkers   = Aging{"sandpit_workers", "seen_at", "true"}
	AgingDeadlines = Aging{"sandpit_deadlines", "start_by", "true"}
	AgingActions   = Aging{"sandpit_janitor_actions", "at", "true"}
	AgingSweeps    = Aging{"sandpit_janitor_sweeps", "swept_at", "true"}
)

func (a Aging) older() string {
	return " FROM " + a.table + " WHERE " + a.column + " < now() - $1::interval AND " + a.only
}

// CountOlder counts the rows that DeleteOlder would delete with no limit.
func (s *Store) CountOlder(ctx context.Context, set Aging, age time.Duration) (count int64, err error) {
	err = s.pool.QueryRow(ctx, "SELECT count(*)"+set.older(), age).Scan(&count)
	return count, err
}

// DeleteOlder deletes up to limit rows, oldest first. It passes over rows that another holds.
func (s *Store) DeleteOlder(ctx context.Context, set Aging, age time.Duration, limit int) (int64, error) {
	tag, err := s.pool.Exec(ctx,
		"DELETE FROM "+set.table+" WHERE ctid = ANY (ARRAY(SELECT ctid"+set.older()+" ORDER BY "+set.column+" LIMIT $2 FOR UPDATE SKIP LOCKED))",
		age, limit)
	if violatesKey(err) {
		return 0, nil // One of the rows has just come into use. The next sweep takes the others.
	}
	return tag.RowsAffected(), err
}

// KeptWorkspace is a job's stored workspace.
type KeptWorkspace struct {
	Queue, ID, Object string
	ExpiresAt         time.Time
}

// ExpiredWorkspaces lists those past their lifetime that are still stored, oldest first.
func (s *Store) ExpiredWorkspaces(ctx context.Context, limit int) ([]KeptWorkspace, error) {
	return allRows[KeptWorkspace](ctx, s, `
		SELECT queue, id, workspace_object, workspace_expires_at FROM sandpit_jobs
		WHERE workspace_object IS NOT NULL AND workspace_expires_at < now() ORDER BY workspace_expires_at LIMIT $1`, limit)
}

// ForgetWorkspace records that a workspace is no longer stored.
func (s *Store) ForgetWorkspace(ctx context.Context, workspace KeptWorkspace) error {
	_, err := s.pool.Exec(ctx, `UPDATE sandpit_jobs SET workspace_object = NULL WHERE queue = $1 AND id = $2 AND workspace_object = $3`,
		workspace.Queue, workspace.ID, workspace.Object)
	return err
}

// ObjectOwner is what decides how long a job's stored objects last.
type ObjectOwner struct {
	// FinishedAt is nil until the job has its result.
	FinishedAt      *time.Time
	WorkspaceObject string
}

// ObjectOwners looks jobs up by id. One with no row is left out.
func (s *Store) ObjectOwners(ctx context.Context, queue string, ids []string) (map[string]ObjectOwner, error) {
	rows, err := s.pool.Query(ctx, `
		SELECT id, finished_at, coalesce(workspace_object, '') FROM sandpit_jobs WHERE queue = $1 AND id = ANY ($2)`, queue, cleanAll(ids))
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	owners := map[string]ObjectOwner{}
	for rows.Next() {
		var id string
		var owner ObjectOwner
		if err := rows.Scan(&id, &owner.FinishedAt, &owner.WorkspaceObject); err != nil {
			return nil, err
		}
		owners[id] = owner
	}
	return owners, rows.Err()
}
