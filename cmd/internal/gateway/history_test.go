package gateway_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

func TestOneQueuesSearchesTakeOneConnection(t *testing.T) {
	client, ctx := startGateway(t, gateway.Config{}), t.Context()
	second, other := client.withToken(t, store.Token{Queues: []string{"default"}}), client.withToken(t, store.Token{Queues: []string{"other"}})
	admin, err := pgx.Connect(ctx, client.DatabaseURL)
	must.Succeed(t, err)
	defer admin.Close(ctx)
	// Every search waits for this lock.
	_, err = admin.Exec(ctx, `BEGIN; LOCK sandpit_jobs`)
	must.Succeed(t, err)

	const flood = 40
	answers := make(chan answer, flood)
	for i := range flood {
		go func() { answers <- []apiClient{client, second}[i%2].send(t, "GET /v1/jobs?language=rust", "") }()
	}
	if problem := (<-answers).problem(t, http.StatusTooManyRequests, ""); !strings.Contains(problem.Detail, "fewer at once") {
		t.Errorf("got %q", problem.Detail)
	}
	// Another queue's token is checked, and its search reaches the server.
	searched := other.sendAsync(t, "GET /v1/jobs", "")
	other.send(t, "GET /v1/languages", "").want(t, http.StatusOK)
	var waiting int
	testenv.Eventually(t, "the other queue's search waits for the lock", func() bool {
		must.Succeed(t, admin.QueryRow(ctx, `SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'sandpit_jobs'::regclass
			AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`).Scan(&waiting))
		return waiting > 1 || len(answers) == flood-1
	})
	if waiting > 2 {
		t.Errorf("two queues hold %d connections", waiting)
	}
	_, err = admin.Exec(ctx, `COMMIT`)
	must.Succeed(t, err)
	(<-searched).want(t, http.StatusOK)
	for range flood - 1 {
		<-answers
	}
}
