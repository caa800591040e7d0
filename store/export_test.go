package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// SetReportTimes replaces how long a report may wait and run.
func (s *Store) SetReportTimes(wait, limit time.Duration) {
	s.reports.wait, s.reports.limit = wait, limit
}

// Prepared reports whether the store's connections prepare statements.
func (s *Store) Prepared(ctx context.Context) (bool, error) {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Release()
	return conn.Conn().Config().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement, nil
}

// RowsRead counts the jobs that the server looks at to find a filter's page.
func (s *Store) RowsRead(ctx context.Context, filter Filter) (read int, err error) {
	searches, err := filter.searches()
	if err != nil {
		return 0, err
	}
	err = s.reports.run(ctx, "", func(ctx context.Context, tx pgx.Tx) error {
		const soFar = `SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'sandpit_jobs'`
		var before int
		if err := tx.QueryRow(ctx, soFar).Scan(&before); err != nil {
			return err
		}
		if _, err := firstFull(ctx, tx, searches, filter.Limit); err != nil {
			return err
		}
		err := tx.QueryRow(ctx, soFar).Scan(&read)
		read -= before
		return err
	})
	return read, err
}
