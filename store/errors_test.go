package store_test

import (
	"context"
	"math"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

// administered gives a migrated database, and a superuser's connection to it.
func administered(t *testing.T) (address string, admin *pgx.Conn) {
	t.Helper()
	address = testenv.Postgres(t)
	_, err := open(t, address).Migrate(t.Context())
	must.Succeed(t, err)
	admin, err = pgx.Connect(t.Context(), address)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = admin.Close(context.Background()) })
	return address, admin
}

func execute(t *testing.T, conn *pgx.Conn, sql string) {
	t.Helper()
	_, err := conn.Exec(t.Context(), sql)
	must.Succeed(t, err)
}

func TestCheckInFailsWheneverAJobCouldNotBeRecorded(t *testing.T) {
	address, admin := administered(t)
	role := "limited_" + admin.Config().Database
	execute(t, admin, "CREATE ROLE "+role+" LOGIN PASSWORD 'secret'; GRANT ALL ON ALL TABLES IN SCHEMA public TO "+role)
	limited, err := url.Parse(address)
	must.Succeed(t, err)
	limited.User = url.UserPassword(role, "secret")

	worker := store.Worker{ID: "w", State: store.WorkerReady, Queues: []string{"q"}, Offer: []byte("{}"), Pools: []byte("[]")}
	type fault struct {
		cause, cure, says string
		permanent         bool
	}
	faults := []fault{{"ALTER ROLE " + role + " SET default_transaction_read_only = on", "ALTER ROLE " + role + " RESET ALL", "read-only", false}}
	for _, table := range []string{"sandpit_jobs", "sandpit_job_bodies"} {
		faults = append(faults, fault{"ALTER TABLE " + table + " RENAME TO gone", "ALTER TABLE gone RENAME TO " + table, table, true})
		for _, right := range []string{"SELECT", "INSERT", "UPDATE"} {
			faults = append(faults, fault{"REVOKE " + right + " ON " + table + " FROM " + role, "GRANT ALL ON " + table + " TO " + role, table, true})
		}
	}
	for _, fault := range faults {
		execute(t, admin, fault.cause)
		s := open(t, limited.String())
		if _, err := s.CheckIn(t.Context(), worker); err == nil || !strings.Contains(err.Error(), fault.says) {
			t.Errorf("after %s, the check gave %v", fault.cause, err)
		}
		claim, err := s.Claim(t.Context(), request(fault.cause, time.Hour))
		if err == nil {
			err = s.Commit(t.Context(), claim, finished(claim.ID, ""), "")
		}
		if err == nil || store.Permanent(err) != fault.permanent {
			t.Errorf("after %s, a job gave %v, which is permanent: %t", fault.cause, err, store.Permanent(err))
		}
		// The same store must recover, though a session keeps the settings that it began with.
		execute(t, admin, fault.cure)
		testenv.Eventually(t, "the check passes after "+fault.cure, func() bool { return s.Ready(t.Context()) == nil })
		s.Close()
	}
	if rows, err := open(t, address).Workers(t.Context()); err != nil || len(rows) != 1 || !strings.Contains(rows[0].Problem, "permission denied") {
		t.Errorf("the worker's row does not say why it waits: %+v, %v", rows, err)
	}
}

func TestOnlyWhatCannotPassIsPermanent(t *testing.T) {
	address, admin := administered(t)
	s, ctx := open(t, address), t.Context()
	_, unencodable := s.CheckIn(ctx, store.Worker{Slots: math.MaxInt64})
	_, constraint := s.CreateToken(ctx, store.Token{ID: "no queues"}, []byte("hash"))
	for _, err := range []error{unencodable, constraint, s.SaveBacklog(ctx, "\x00", 0, time.Time{})} {
		if !store.Permanent(err) {
			t.Errorf("not permanent: %v", err)
		}
	}

	execute(t, admin, `SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()`)
	cutOff := s.Check(ctx)
	_, absent := store.Open(ctx, strings.Replace(address, "/test_", "/absent_", 1))
	for _, err := range []error{nil, cutOff, absent, context.DeadlineExceeded, store.ErrHeld} {
		if store.Permanent(err) {
			t.Errorf("permanent: %v", err)
		}
	}
}
