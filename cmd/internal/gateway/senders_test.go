package gateway_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
)

// tokenID is the name in history of a token that has none of its own.
func (client apiClient) tokenID() string { return strings.Split(client.token, "_")[1] }

// wantOnlyOwnJobs checks that history gives the client's token for every job.
func (client apiClient) wantOnlyOwnJobs(t *testing.T) {
	t.Helper()
	all := read[api.Page](t, client.send(t, "GET /v1/jobs", ""), http.StatusOK).Jobs
	own := read[api.Page](t, client.send(t, "GET /v1/jobs?token="+client.tokenID(), ""), http.StatusOK).Jobs
	if len(own) == 0 || len(own) != len(all) {
		t.Errorf("the token has %d of the jobs %s", len(own), asJSON(t, all))
	}
}

func testEveryDoorNamesItsToken(t *testing.T, client apiClient) {
	client = client.withToken(t, store.Token{Name: "doors", Queues: []string{jobs.DefaultQueue}})
	if seen := client.run(t, shell("", "env; grep -r '' .")).Stdout; seen == "" || strings.Contains(seen, "doors") || strings.Contains(seen, client.tokenID()) {
		t.Errorf("the sandbox sees %q", seen)
	}
	client.send(t, "POST /run_code", `{"language": "bash", "code": "true"}`).want(t, http.StatusOK)
	contains(t, client.model(t).call(t.Context(), "run_command", arguments{"command": "echo hello"}), "hello")
	equal(t, "the token's jobs", len(read[api.Page](t, client.send(t, "GET /v1/jobs?token=doors", ""), http.StatusOK).Jobs), 3)
	client.send(t, "POST /v1/sandboxes?wait_s=0", `{"id": "door", "language": "bash", "writable_root": false}`)
	client.send(t, "DELETE /v1/sandboxes/door", "").want(t, http.StatusOK)
	// The other is the one that the MCP call made.
	both, err := client.Store.Answer(t.Context(), store.Recipe{SQL: `SELECT count(*) > 1 FROM sandbox_history WHERE token = 'doors'`})
	must.Succeed(t, err)
	equal(t, "the token has both sandboxes", fmt.Sprint(both), "[t]")
}

// No worker is up, so each job is cancelled without running.
func TestOnlyAGatewayCanNameAToken(t *testing.T) {
	t.Parallel()
	client, ctx := startGateway(t, gateway.Config{}), t.Context()
	named := client.withToken(t, store.Token{Name: "ci @ night", Queues: []string{jobs.DefaultQueue}})
	named.send(t, "POST /v1/jobs", asJSON(t, shell("named", ":"))).want(t, http.StatusAccepted)
	// It is the same job whoever sends it, and stays the first sender's.
	client.send(t, "POST /v1/jobs", asJSON(t, shell("named", ":"))).want(t, http.StatusAccepted)
	client.send(t, "POST /v1/jobs", asJSON(t, shell("large", strings.Repeat("#", 2<<20)))).want(t, http.StatusAccepted)
	genuine, err := client.Broker.Queued(ctx, jobs.DefaultQueue, "named")
	must.Succeed(t, err)

	want := map[string]string{"named": "ci @ night", "large": client.tokenID()}
	for i, header := range []string{"", "ci @ night", named.tokenID(), named.tokenID() + ".00", genuine.Signature, "\xff\x00." + strings.Repeat("0", 64)} {
		id := fmt.Sprint("published-", i)
		_, err := client.Broker.JetStream().PublishMsg(ctx, &nats.Msg{
			Subject: "sandpit.jobs.default." + id, Data: []byte(asJSON(t, shell(id, ":"))), Header: nats.Header{sender.Header: {header}},
		})
		must.Succeed(t, err)
		want[id] = ""
	}
	for id, token := range want {
		client.send(t, "POST /v1/jobs/"+id+"/cancel?wait=true", "").want(t, http.StatusOK)
		record, err := client.Store.Summary(ctx, jobs.DefaultQueue, id)
		must.Succeed(t, err)
		equal(t, id, record.Token, token)
	}
}
