// Package store holds all of Sandpit's SQL.
package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"
)

// Store is safe for concurrent use.
type Store struct {
	pool       *pgxpool.Pool
	reports    *reports
	largeReads *semaphore.Weighted
}

// Open connects, and fails at once if Postgres cannot be reached. It does not migrate.
func Open(ctx context.Context, url string) (*Store, error) {
	s, err := New(ctx, url)
	if err != nil {
		return nil, err
	}
	if err := s.Check(ctx); err != nil {
		s.Close()
		return nil, fmt.Errorf("cannot reach Postgres: %w", err)
	}
	return s, nil
}

// New connects only on first use, for a caller that has work to do while Postgres is away.
func New(ctx context.Context, url string) (*Store, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		// The parser's own message can quote the password.
		return nil, errors.New("the database URL cannot be read: its form is postgres://user:password@host:5432/database, and files that it names must exist")
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = 8
	}
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = 5 * time.Second
	}
	if _, named := config.ConnConfig.RuntimeParams["application_name"]; !named {
		config.ConnConfig.RuntimeParams["application_name"] = "sandpit"
	}
	// Queries fail without the cache that this sizes.
	config.ConnConfig.DescriptionCacheCapacity = max(config.ConnConfig.DescriptionCacheCapacity, 512)
	ctx = context.WithoutCancel(ctx)
	reports, err := newReports(ctx, config.Copy())
	if err != nil {
		return nil, err
	}
	prepareIfDirect(config)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		reports.pool.Close()
		return nil, err
	}
	return &Store{pool: pool, reports: reports, largeReads: semaphore.NewWeighted(largeReaders)}, nil
}

// Close closes the connections.
func (s *Store) Close() {
	s.pool.Close()
	s.reports.pool.Close()
}

// Check fails while Postgres is away.
func (s *Store) Check(ctx context.Context) error {
	if err := s.pool.Ping(ctx); err != nil {
		return oneLine{err}
	}
	return nil
}

// readySQL needs the tables, rights and locks of a claim and a commit, and changes no row.
const readySQL = `
WITH claimed AS (INSERT INTO sandpit_jobs SELECT j.* FROM sandpit_jobs j, sandpit_tokens WHERE false),
     kept AS (INSERT INTO sandpit_job_bodies SELECT * FROM sandpit_job_bodies WHERE false),
     counted AS (INSERT INTO sandpit_usage_entries SELECT * FROM sandpit_usage_entries WHERE false),
     replaced AS (DELETE FROM sandpit_job_bodies WHERE false),
     committed AS (UPDATE sandpit_jobs SET status = status WHERE false)
UPDATE sandpit_job_bodies SET result = result WHERE false`

// Ready fails unless a job could be claimed and committed: while Postgres is away or read-only, or lacks a table or a right.
func (s *Store) Ready(ctx context.Context) error {
	if _, err := s.pool.Exec(ctx, readySQL); err != nil {
		// After a failover, open connections can lead to what is now a standby, and new ones to the primary.
		if server, ok := errors.AsType[*pgconn.PgError](err); ok && server.Code == readOnlyTransaction {
			s.pool.Reset()
		}
		return oneLine{err}
	}
	return nil
}

// Deployment is the id that was made with this database.
func (s *Store) Deployment(ctx context.Context) (id string, err error) {
	err = s.pool.QueryRow(ctx, `SELECT id FROM sandpit_deployment`).Scan(&id)
	return id, err
}
