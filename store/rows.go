package store

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// allRows reads a query whose columns are the fields of Row, in order.
func allRows[Row any](ctx context.Context, s *Store, query string, arguments ...any) ([]Row, error) {
	rows, err := s.pool.Query(ctx, query, arguments...)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Row])
}

// oneRow is allRows for a query that finds one row, or else ErrNotFound.
func oneRow[Row any](ctx context.Context, s *Store, query string, arguments ...any) (row Row, err error) {
	found, err := allRows[Row](ctx, s, query, arguments...)
	if err != nil {
		return row, err
	}
	if len(found) == 0 {
		return row, ErrNotFound
	}
	return found[0], nil
}

// report is allRows, planned for its values each time, as a generic plan is ruinous for a rare status or a short span.
func report[Row any](ctx context.Context, s *Store, query string, arguments ...any) ([]Row, error) {
	return allRows[Row](ctx, s, query, append([]any{pgx.QueryExecModeCacheDescribe}, arguments...)...)
}
