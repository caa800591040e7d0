package testenv_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestServersShareNothing(t *testing.T) {
	for _, round := range []string{"first", "second"} {
		db, err := pgx.Connect(t.Context(), testenv.Postgres(t))
		if err != nil {
			t.Fatal(err)
		}
		defer db.Close(t.Context())
		if _, err := db.Exec(t.Context(), "CREATE TABLE same_name ()"); err != nil {
			t.Errorf("%s database: %v", round, err)
		}
		conn, err := nats.Connect(testenv.NATS(t))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		js, err := jetstream.New(conn)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: round, Subjects: []string{"same"}}); err != nil {
			t.Errorf("%s server: %v", round, err)
		}
	}
}
