package store

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"

	"github.com/sandpit-run/sandpit/migrations"
)

// migrationLock is "sandpit" in ASCII.
const migrationLock = 0x73616e64706974

// ErrTooOld reports a schema that this version of Sandpit must not touch.
var ErrTooOld = errors.New("this sandpit is too old for the database")

// Migrate brings the schema up to date, and returns its version. Replicas may call it together.
// A newer schema is left as it is, and accepted unless it says that this version cannot work with it.
func (s *Store) Migrate(ctx context.Context) (version int64, err error) {
	// The migration gets connections of its own, so that a pool of one is enough.
	config := s.pool.Config().ConnConfig
	config.DefaultQueryExecMode = unprepared
	db := stdlib.OpenDB(*config)
	defer func() { err = errors.Join(err, db.Close()) }()
	lock, err := lockSchema(ctx, db)
	if err != nil {
		return 0, err
	}
	defer func() { _ = lock.Rollback() }()

	provider, err := goose.NewProvider(goose.DialectPostgres, db, migrations.Files,
		goose.WithTableName("sandpit_migrations"), goose.WithAllowOutofOrder(true))
	if err != nil {
		return 0, err
	}
	if _, err := provider.Up(ctx); err != nil {
		return 0, fmt.Errorf("migrate the database: %w", err)
	}
	sources := provider.ListSources()
	known := sources[len(sources)-1].Version
	var oldest int64
	if err := lock.QueryRowContext(ctx, `SELECT oldest_version FROM sandpit_compatibility`).Scan(&oldest); err != nil {
		return 0, err
	}
	if known < oldest {
		return 0, fmt.Errorf("%w: it knows schema %d, and the database needs at least %d; upgrade this replica", ErrTooOld, known, oldest)
	}
	return provider.GetDBVersion(ctx)
}

// lockSchema takes a transaction's lock, which works through a pooler too. It polls, as replicas
// that waited in the server could hold all of a pooler's sessions, and leave none to migrate with.
func lockSchema(ctx context.Context, db *sql.DB) (*sql.Tx, error) {
	errHeld := errors.New("another replica holds the lock")
	lock, err := backoff.Retry(ctx, func() (*sql.Tx, error) {
		lock, err := db.BeginTx(ctx, nil)
		if err != nil {
			return nil, backoff.Permanent(err)
		}
		var taken bool
		if err = lock.QueryRowContext(ctx, `SELECT pg_try_advisory_xact_lock($1)`, int64(migrationLock)).Scan(&taken); taken {
			return lock, nil
		}
		return nil, cmp.Or(backoff.Permanent(cmp.Or(err, lock.Rollback())), errHeld)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)), backoff.WithMaxElapsedTime(0))
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), backoff.AsRetryError(err).LastErr)
	}
	return lock, nil
}
