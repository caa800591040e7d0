package store_test

import (
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/devstack"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

// Roles belong to a cluster, so this test has one of its own, in which sandpit_reader does not exist yet.
func TestTheReadOnlyRole(t *testing.T) {
	ctx := t.Context()
	cluster, err := devstack.StartPostgres(ctx, devstack.Config{Dir: t.TempDir(), NoSync: true})
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, cluster.Close()) })
	connect := func(database, user string) *store.Store {
		address, err := url.Parse(cluster.URL)
		must.Succeed(t, err)
		if address.Path = database; user != "" {
			address.User = url.UserPassword(user, "change me")
		}
		return open(t, address.String())
	}
	admin := connect("postgres", "")
	examples := regexp.MustCompile("(?s)```sql\n(CREATE USER.*?)```").FindAllStringSubmatch(manual(t), 2)

	// An owner who may not create roles migrates, and an administrator grants the views later.
	ask(t, admin, `CREATE USER modest PASSWORD 'change me'`)
	other, err := pgx.Connect(ctx, cluster.URL)
	must.Succeed(t, err)
	defer other.Close(ctx)
	execute(t, other, `CREATE DATABASE modest OWNER modest`)
	_, err = connect("modest", "modest").Migrate(ctx)
	must.Succeed(t, err)
	ask(t, connect("modest", ""), examples[1][1])
	checkReader(t, connect("modest", "grafana"))

	// Another database's migration is making the role, and commits while this one waits for it.
	_, err = other.Exec(ctx, `BEGIN; CREATE ROLE sandpit_reader`)
	must.Succeed(t, err)
	migrated, racing := make(chan error, 1), connect("postgres", "")
	go func() {
		_, err := racing.Migrate(ctx)
		migrated <- err
	}()
	testenv.Eventually(t, "the migration waits for the role", func() bool {
		return ask(t, admin, `SELECT count(*) FROM pg_locks WHERE NOT granted`) != "0"
	})
	_, err = other.Exec(ctx, `COMMIT`)
	must.Succeed(t, err)
	must.Succeed(t, <-migrated)
	ask(t, admin, examples[0][1])
	checkReader(t, connect("postgres", "analyst"))
}

// checkReader wants every view readable, no table readable, and nothing writable.
func checkReader(t *testing.T, reader *store.Store) {
	t.Helper()
	relations := ask(t, reader, `SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'v')`)
	for name := range strings.SplitSeq(relations, " | ") {
		_, err := reader.Answer(t.Context(), store.Recipe{SQL: "TABLE " + name})
		if denied := err != nil && strings.Contains(err.Error(), "permission denied"); denied != strings.HasPrefix(name, "sandpit_") || !denied && err != nil {
			t.Errorf("reading %s: %v", name, err)
		}
		if ask(t, reader, `SELECT has_table_privilege('`+name+`', 'INSERT, UPDATE, DELETE, TRUNCATE')`) != "f" {
			t.Errorf("%s can be written", name)
		}
	}
}
