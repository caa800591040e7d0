// Package store holds all of Sandpit's SQL.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ErrNotFound reports a missing row.
var ErrNotFound = errors.New("not found")

// ErrRefused reports a value that the database will never take.
var ErrRefused = errors.New("the database refused a value")

// Store is safe for concurrent use.
type Store struct{ pool *pgxpool.Pool }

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
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	if err != nil {
		return nil, err
	}
	return &Store{pool: pool}, nil
}

// oneLine folds pgx's report, which has a line for each address tried.
type oneLine struct{ error }

func (e oneLine) Error() string { return strings.Join(strings.Fields(e.error.Error()), " ") }
func (e oneLine) Unwrap() error { return e.error }

// Close closes the connections.
func (s *Store) Close() { s.pool.Close() }

// Check fails while Postgres is away.
func (s *Store) Check(ctx context.Context) error {
	if err := s.pool.Ping(ctx); err != nil {
		return oneLine{err}
	}
	return nil
}

// Deployment is the id that was made with this database.
func (s *Store) Deployment(ctx context.Context) (id string, err error) {
	err = s.pool.QueryRow(ctx, `SELECT id FROM sandpit_deployment`).Scan(&id)
	return id, err
}

// refused marks the errors that no retry can mend: data exceptions and program limits.
func refused(err error) error {
	var server *pgconn.PgError
	if errors.As(err, &server) && (strings.HasPrefix(server.Code, "22") || strings.HasPrefix(server.Code, "54")) {
		return fmt.Errorf("%w: %w", ErrRefused, err)
	}
	return err
}

func notFound(err error) error {
	if errors.Is(err, pgx.ErrNoRows) {
		return ErrNotFound
	}
	return err
}
