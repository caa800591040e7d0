package store

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// allRows reads a query whose columns are the fields of Row, in order.
func allRows[Row any](ctx context.Context, s *Store, query string, arguments ...any) ([]Row, error) {
	return collect[Row](s.pool.Query(ctx, query, arguments...))
}

func collect[Row any](rows pgx.Rows, err error) ([]Row, error) {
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
