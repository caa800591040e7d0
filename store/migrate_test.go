package store_test

import (
	"database/sql"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/pressly/goose/v3"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/migrations"
	"github.com/sandpit-run/sandpit/store"
)

func TestReplicasMigrateTogether(t *testing.T) {
	url := testenv.Postgres(t)
	var group sync.WaitGroup
	ids := make([]string, 5)
	for i := range ids {
		s := open(t, url)
		group.Go(func() {
			_, err := s.Migrate(t.Context())
			if err == nil {
				ids[i], err = s.Deployment(t.Context())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	for _, id := range ids {
		if id == "" || id != ids[0] {
			t.Fatalf("deployment ids: %q", ids)
		}
	}
}

func TestAnOlderReplicaStartsUntilTheSchemaSaysNo(t *testing.T) {
	url, ctx := testenv.Postgres(t), t.Context()
	s := open(t, url)
	_, err := s.Migrate(ctx)
	must.Succeed(t, err)
	newer, err := pgx.Connect(ctx, url)
	must.Succeed(t, err)
	defer newer.Close(ctx)

	_, err = newer.Exec(ctx, `INSERT INTO sandpit_migrations (version_id, is_applied) VALUES (900, true);
		ALTER TABLE sandpit_jobs ADD COLUMN later text`)
	must.Succeed(t, err)
	if version, err := s.Migrate(ctx); err != nil || version != 900 {
		t.Fatalf("beside a newer schema: version %d, %v", version, err)
	}
	_, err = newer.Exec(ctx, `UPDATE sandpit_compatibility SET oldest_version = 900`)
	must.Succeed(t, err)
	if _, err := s.Migrate(ctx); !errors.Is(err, store.ErrTooOld) || !strings.Contains(err.Error(), "900") {
		t.Fatalf("below the oldest version: %v", err)
	}
}

func TestABadURLKeepsItsPassword(t *testing.T) {
	if _, err := store.Open(t.Context(), "postgres://u:se cret@[bad/db"); err == nil || strings.Contains(err.Error(), "cret") {
		t.Fatalf("got %v", err)
	}
}

func TestAMigrationDoesNotDeadlockWithAReaderOfSeveralViews(t *testing.T) {
	t.Parallel()
	for _, views := range [][2]string{{"job_history", "job_steps"}, {"job_limit_hits", "job_history"}} {
		url, ctx := testenv.Postgres(t), t.Context()
		db, err := sql.Open("pgx", url)
		must.Succeed(t, err)
		defer db.Close()
		provider, err := goose.NewProvider(goose.DialectPostgres, db, migrations.Files, goose.WithTableName("sandpit_migrations"))
		must.Succeed(t, err)
		_, err = provider.UpTo(ctx, 6)
		must.Succeed(t, err)
		reader, err := db.BeginTx(ctx, nil)
		must.Succeed(t, err)
		_, err = reader.ExecContext(ctx, "SELECT FROM "+views[0])
		must.Succeed(t, err)

		done := make(chan error, 1)
		go func() {
			_, err := provider.Up(ctx)
			done <- err
		}()
		testenv.Eventually(t, "the migration waits for the reader", func() (waits bool) {
			return db.QueryRowContext(ctx, `SELECT count(*) > 0 FROM pg_stat_activity
				WHERE datname = current_database() AND wait_event_type = 'Lock'`).Scan(&waits) == nil && waits
		})
		_, err = reader.ExecContext(ctx, "SELECT FROM "+views[1])
		must.Succeed(t, errors.Join(err, reader.Commit(), <-done))
	}
}
