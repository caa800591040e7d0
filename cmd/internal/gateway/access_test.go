package gateway_test

import (
	"bytes"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

type description struct {
	Paths map[string]map[string]struct {
		Parameters []struct{ Name string }
	}
	Components struct {
		Schemas map[string]struct {
			Properties           map[string]map[string]any
			Required             []string
			AdditionalProperties bool
		}
	}
}

// The routes come from the description, so a new one is tested without being named here.
func TestEveryRouteWithNoTokenAndWithAnotherQueues(t *testing.T) {
	t.Parallel()
	owner := startGateway(t, gateway.Config{Metrics: http.NotFoundHandler()})
	stranger := owner.withToken(t, store.Token{Queues: []string{"other"}})
	owner.send(t, "POST /v1/jobs", asJSON(t, shell("theirs", "true"))).want(t, http.StatusAccepted)
	owner.send(t, "POST /v1/sandboxes?wait_s=0", `{"id":"theirs","language":"bash"}`).want(t, http.StatusAccepted)
	body, checked := asJSON(t, map[string]string{"language": "bash", "code": "true"}), 0
	for path, operations := range read[description](t, owner.send(t, "GET /openapi.json", ""), http.StatusOK).Paths {
		for method, operation := range operations {
			line := strings.ToUpper(method) + " " + strings.NewReplacer("{id}", "theirs", "{path}", "a.txt", "{port}", "8000", "{process}", "1", "{queue}", "default").Replace(path)
			checked++
			t.Run(line, func(t *testing.T) {
				if path == "/healthz" || path == "/readyz" {
					owner.withSecret("").send(t, line, "").want(t, http.StatusOK)
					return
				}
				for _, secret := range []string{"", "guess", owner.token + "a"} {
					refusal := owner.withSecret(secret).send(t, line, body)
					refusal.problem(t, http.StatusUnauthorized, "")
					contains(t, refusal.header.Get("WWW-Authenticate"), "Bearer")
				}
				if path == "/v1/ping" || path == "/openapi.json" {
					equal(t, "parameters of a route that has no queue", len(operation.Parameters), 0)
					return
				}
				if line == "GET /v1/queues" {
					equal(t, "names another's queue", strings.Contains(stranger.send(t, line, "").want(t, http.StatusOK).body, "default"), false)
					return
				}
				stranger.send(t, line+"?queue=default", body).problem(t, http.StatusForbidden, "")
				if strings.Contains(path, "{id}") {
					stranger.send(t, line, "").problem(t, http.StatusNotFound, "")
				}
			})
		}
	}
	if checked < 50 {
		t.Errorf("only %d routes are described", checked)
	}
	for _, line := range []string{"GET /", "GET /v1/nothing", "PUT /v1/jobs", "POST /guess/run_code", "GET /guess/v1/ping"} {
		owner.withSecret("").send(t, line, "").problem(t, http.StatusUnauthorized, "")
	}
	stranger.send(t, "POST /v1/jobs", `{"language":"bash","code":"true","queue":"default"}`).problem(t, http.StatusForbidden, "")
	stranger.send(t, "GET /v1/jobs?queue=other,default", "").problem(t, http.StatusForbidden, "")
	owner.withSecret("").send(t, "POST /"+stranger.token+"/run_code?queue=default", body).problem(t, http.StatusForbidden, "")

	stranger.send(t, "POST /v1/sandboxes", `{"language":"bash","queue":"default"}`).problem(t, http.StatusForbidden, "")
	equal(t, "the stranger's sandboxes", len(read[api.SandboxPage](t, stranger.send(t, "GET /v1/sandboxes", ""), http.StatusOK).Sandboxes), 0)
	equal(t, "state", read[jobs.SandboxState](t, owner.send(t, "GET /v1/sandboxes/theirs", ""), http.StatusOK).State, jobs.SandboxQueued)
	equal(t, "status", read[jobs.Result](t, owner.send(t, "GET /v1/jobs/theirs", ""), http.StatusOK).Status, jobs.StatusQueued)
	owner.send(t, "POST /v1/jobs/theirs/cancel?wait=true", "").want(t, http.StatusOK)
	equal(t, "the owner's history", len(read[api.Page](t, owner.send(t, "GET /v1/jobs", ""), http.StatusOK).Jobs), 1)
	equal(t, "the stranger's history", len(read[api.Page](t, stranger.send(t, "GET /v1/jobs", ""), http.StatusOK).Jobs), 0)
}

func TestTheQueueOfARequest(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	both, other := store.Token{Queues: []string{"other", "default"}}, store.Token{Queues: []string{"other"}}
	for _, c := range []struct {
		token             store.Token
		query, body, want string
	}{
		{other, "", "", "other"},
		{both, "", "", "default"},
		{both, "?queue=other", "", "other"},
		{both, "", "other", "other"},
		{store.Token{Operator: true}, "", "", "default"},
		{store.Token{Operator: true}, "?queue=other", "other", "other"},
	} {
		sent := client.withToken(t, c.token).send(t, "POST /v1/jobs"+c.query, asJSON(t, jobs.Job{Queue: c.body, Language: "bash", Code: "true"}))
		equal(t, "queue", read[api.Receipt](t, sent, http.StatusAccepted).Queue, c.want)
	}
	operator := client.withToken(t, store.Token{Operator: true})
	operator.send(t, "POST /v1/jobs?queue=other", `{"language":"bash","code":"true","queue":"default"}`).problem(t, http.StatusBadRequest, "queue")
	operator.send(t, "POST /v1/jobs?queue=nowhere", `{"language":"bash","code":"true"}`).problem(t, http.StatusNotFound, "queue")
	operator.send(t, "GET /v1/jobs/a?queue=*", "").problem(t, http.StatusBadRequest, "queue")
}

func TestRevocationHoldsAtOnceAndEndsStreams(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	client.send(t, "POST /v1/jobs", asJSON(t, shell("a", "true"))).want(t, http.StatusAccepted)
	stream, err := client.anotherGateway(t, gateway.Config{Patience: 4 * time.Second}).open(t.Context(), "GET /v1/jobs/a/output", "")
	must.Succeed(t, err)
	defer stream.Body.Close()
	equal(t, "status", stream.StatusCode, http.StatusOK)
	client.send(t, "GET /v1/ping", "").want(t, http.StatusOK)
	_, err = access.Revoke(t.Context(), client.Store, client.token)
	must.Succeed(t, err)
	client.send(t, "GET /v1/ping", "").problem(t, http.StatusUnauthorized, "")
	_, err = io.ReadAll(stream.Body)
	must.Succeed(t, err)
}

func TestAnExpiredTokenIsToldSoAndItsStreamsEnd(t *testing.T) {
	t.Parallel()
	lasting := startGateway(t, gateway.Config{Patience: 2 * time.Second})
	lasting.send(t, "POST /v1/jobs", asJSON(t, shell("a", "true"))).want(t, http.StatusAccepted)
	lasting.send(t, "POST /v1/sandboxes?wait_s=0", `{"id":"box","language":"bash"}`).want(t, http.StatusAccepted)
	end := time.Now().Add(time.Hour).Truncate(time.Second)
	client := lasting.withToken(t, store.Token{Queues: []string{"default"}, ExpiresAt: &end})
	link := read[api.PortLink](t, client.send(t, "POST /v1/sandboxes/box/links", `{"port":80,"ttl_s":7200}`), http.StatusCreated)
	equal(t, "the link's end", link.ExpiresAt.Unix(), end.Unix())
	stream, err := client.open(t.Context(), "GET /v1/jobs/a/output", "")
	must.Succeed(t, err)
	defer stream.Body.Close()
	equal(t, "status", stream.StatusCode, http.StatusOK)

	conn, err := pgx.Connect(t.Context(), client.DatabaseURL)
	must.Succeed(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), `UPDATE sandpit_tokens SET expires_at = '2001-02-03 04:05:06Z' WHERE expires_at IS NOT NULL`)
	must.Succeed(t, err)
	_, err = io.ReadAll(stream.Body)
	must.Succeed(t, err)
	const says = "the token expired at 2001-02-03T04:05:06Z"
	equal(t, "refusal", client.send(t, "GET /v1/ping", "").problem(t, http.StatusUnauthorized, "").Detail, says)
	anyone := client.withSecret("")
	contains(t, anyone.send(t, "GET /v2/sandboxes", "", "X-API-Key", access.E2BKey(client.token)).want(t, http.StatusUnauthorized).body, says)
	anyone.send(t, "GET "+link.Path, "").problem(t, http.StatusForbidden, "")
	lasting.send(t, "GET /v1/ping", "").want(t, http.StatusOK)
}

func TestTokensStayOutOfLogs(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	var log bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	logged := client.anotherGateway(t, gateway.Config{Log: logger}).withSecret("")
	equal(t, "ping", logged.send(t, "GET /"+client.token+"/v1/ping", "").want(t, http.StatusOK).body, "\"pong\"\n")
	logged.send(t, "POST /any/prefix/"+client.token+"/run_code", "{}").problem(t, http.StatusBadRequest, "code")
	logged.send(t, "GET /"+client.token+"/run_code", "").problem(t, http.StatusMethodNotAllowed, "")
	logged.send(t, "POST /"+client.token+"/mistyped", "{}").problem(t, http.StatusUnauthorized, "")
	logged.stop()
	contains(t, log.String(), "POST /run_code")
	if strings.Contains(log.String(), client.token[strings.LastIndex(client.token, "_"):]) {
		t.Errorf("the log holds the token: %s", &log)
	}
}

func TestMetricsAndDashboardAreHandedOn(t *testing.T) {
	t.Parallel()
	says := func(text string) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) })
	}
	observed := make(chan string, 8)
	client := startGateway(t, gateway.Config{Metrics: says("metrics"), Dashboard: says("dashboard"), Observe: func(route string, status int, _ time.Duration) {
		observed <- route + " " + http.StatusText(status)
	}})
	equal(t, "/metrics", client.withToken(t, store.Token{Operator: true}).send(t, "GET /metrics", "").body, "metrics")
	equal(t, "observed", <-observed, "GET /metrics OK")
	equal(t, "a page", client.withSecret("").send(t, "GET /login", "").body, "dashboard")
	equal(t, "observed", <-observed, "dashboard OK")
	client.send(t, "GET /v1/nothing", "").problem(t, http.StatusNotFound, "")
	equal(t, "observed", <-observed, "unknown Not Found")
}

func TestDescriptionFollowsTheTypes(t *testing.T) {
	t.Parallel()
	schemas := read[description](t, startGateway(t, gateway.Config{}).send(t, "GET /openapi.json", ""), http.StatusOK).Components.Schemas
	job, result := schemas["Job"], schemas["Result"]
	equal(t, "required of a job", strings.Join(job.Required, ","), "language")
	equal(t, "a job takes unknown fields", job.AdditionalProperties, false)
	equal(t, "a result may gain fields", result.AdditionalProperties, true)
	contains(t, asJSON(t, job.Properties["command"]), "oneOf", "string", "array")
	contains(t, asJSON(t, result.Properties["status"]), "out_of_memory")
	contains(t, asJSON(t, result.Properties["exit_code"]), "null")
	contains(t, asJSON(t, result.Properties["stdout"]), "string")
}
