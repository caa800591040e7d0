package testenv

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/devstack"
)

// NATS starts a JetStream server for this test alone, and gives its URL with credentials.
func NATS(t testing.TB) (url string) {
	t.Helper()
	server, err := devstack.StartNATS(t.Context(), devstack.Config{Dir: t.TempDir(), NoSync: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return server.URL
}

// shortLived spares work that only a database with a future needs.
var shortLived = []string{"autovacuum=off", "wal_level=minimal", "max_wal_senders=0"}

var cluster = once(func() (*devstack.Postgres, error) {
	server, err := devstack.StartPostgres(context.Background(), devstack.Config{Dir: shared.dir, NoSync: true, PostgresSettings: shortLived})
	if err == nil {
		atExit(server.Close)
	}
	return server, err
})

var databases atomic.Int64

// Postgres makes an empty database in this test binary's cluster, and gives its URL with a superuser's credentials.
func Postgres(t testing.TB) (url string) {
	t.Helper()
	admin := cluster(t).URL
	conn, err := pgx.Connect(t.Context(), admin)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close(t.Context())
	name := fmt.Sprintf("test_%d", databases.Add(1))
	if _, err := conn.Exec(t.Context(), "CREATE DATABASE "+name); err != nil {
		t.Fatal(err)
	}
	return strings.Replace(admin, "/postgres?", "/"+name+"?", 1)
}
