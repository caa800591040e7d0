package gateway_test

import (
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func TestEveryDoorRefusesWorkOverABudget(t *testing.T) {
	t.Parallel()
	client, ctx := startGateway(t, gateway.Config{}), t.Context()
	client.SetQuotas(t, store.QueueSettings{Queue: jobs.DefaultQueue, CPUSPerDay: 2, StorageMB: 1})
	refuses := func(line, body, quota string, parts ...string) {
		t.Helper()
		answer := client.send(t, line, body)
		problem := answer.problem(t, http.StatusTooManyRequests, "")
		equal(t, line+": quota", problem.Quota, quota)
		contains(t, problem.Detail, parts...)
		if seconds, _ := strconv.Atoi(answer.header.Get("Retry-After")); seconds < 1 || seconds > 86400 {
			t.Errorf("%s: Retry-After is %q", line, answer.header.Get("Retry-After"))
		}
	}
	const early, earlySandbox = `{"id": "early", "language": "bash", "code": ":"}`, `{"id": "early", "language": "bash"}`

	must.Succeed(t, client.Broker.PutObject(ctx, jobs.DefaultQueue, "artifact/a/1", strings.NewReader(strings.Repeat("x", 2<<20))))
	refuses("POST /v1/jobs", `{"language": "bash", "code": ":", "keep_workspace": true}`, "storage_mb", "stores 2.0 MB", "storage_mb is 1", "release")
	refuses("POST /v1/jobs", `{"language": "bash", "code": ":", "stdin": "`+strings.Repeat("x", 9<<20)+`"}`, "storage_mb")
	refuses("POST /v1/sandboxes", `{"language": "bash", "on_ttl": "pause"}`, "storage_mb")
	refuses("POST /v1/templates/mine", folder(t, "Dockerfile", "FROM sandpit/bash"), "storage_mb")
	client.send(t, "POST /v1/jobs", early).want(t, http.StatusAccepted)
	client.send(t, "POST /v1/sandboxes?wait_s=0", earlySandbox).want(t, http.StatusAccepted)

	// Tomorrow's is spent too, in case the test runs past midnight.
	_, err := client.Store.Answer(ctx, store.Recipe{SQL: `
		INSERT INTO sandpit_usage (queue, day, cpu_ms) SELECT 'default', (now() AT TIME ZONE 'UTC')::date + d, 2500 FROM generate_series(0, 1) d`})
	must.Succeed(t, err)
	for line, body := range map[string]string{
		"POST /v1/jobs": `{"language": "bash", "code": ":"}`, "POST /v1/jobs?wait=true": `{"sandbox": "early", "code": ":"}`,
		"POST /v1/sandboxes": `{"language": "bash"}`, "POST /run_code": `{"language": "bash", "code": ":"}`,
	} {
		refuses(line, body, "cpu_s_per_day", "used 2.5 s", "cpu_s_per_day is 2", "T00:00:00Z")
	}
	client.send(t, "POST /v1/jobs", early).want(t, http.StatusAccepted)
	client.send(t, "POST /v1/sandboxes?wait_s=0", earlySandbox).want(t, http.StatusAccepted)
	model := client.model(t)
	contains(t, model.call(ctx, "run_code", arguments{"language": "bash", "code": ":"}), "<error>", "cpu_s_per_day is 2")
	contains(t, model.call(ctx, "write_file", arguments{"path": "a", "content": "b"}), "<error>", "cpu_s_per_day is 2")

	operator := client.withToken(t, store.Token{Operator: true})
	must.Succeed(t, client.Store.BeginRemoval(ctx, jobs.DefaultQueue), client.Budgets.Catalog.Refresh(ctx))
	for line, body := range map[string]string{"POST /v1/jobs": `{"language": "bash", "code": ":"}`, "POST /v1/sandboxes": `{"language": "bash"}`} {
		operator.send(t, line, body).want(t, http.StatusNotFound)
	}
	client.awaitBacklog(t, 1)
}
