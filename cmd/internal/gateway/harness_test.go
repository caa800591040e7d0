package gateway_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// apiClient calls a running gateway with one token.
type apiClient struct {
	*rig.Rig
	address, token string
	stop           func()
}

// startGateway starts a gateway with no worker, on the queues default and other. Its token reaches default.
func startGateway(t *testing.T, config gateway.Config) apiClient {
	t.Helper()
	return apiClient{Rig: rig.New(t, "other")}.anotherGateway(t, config).withToken(t, store.Token{Queues: []string{jobs.DefaultQueue}})
}

// anotherGateway starts one more gateway of the same deployment.
func (client apiClient) anotherGateway(t *testing.T, config gateway.Config) apiClient {
	t.Helper()
	config.Ledger, config.Broker, config.Store, config.Log = client.Ledger, client.Broker, client.Store, cmp.Or(config.Log, client.Log)
	config.Sandboxes = &sandboxes.Control{Broker: client.Broker, Store: client.Store, Ledger: client.Ledger, Budgets: client.Budgets, Log: config.Log}
	config.Budgets = client.Budgets
	config.Queues = &admin.Admin{Broker: client.Broker, Store: client.Store, Ledger: client.Ledger, Sandboxes: config.Sandboxes}
	if config.Patience == 0 {
		config.Patience = testenv.Patience
	}
	served, err := gateway.New(config)
	must.Succeed(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must.Succeed(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() { ended <- served.Run(ctx, listener, func() { close(ready) }) }()
	<-ready
	client.address, client.stop = listener.Addr().String(), sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Errorf("gateway: %v", err)
		}
	})
	t.Cleanup(client.stop)
	return client
}

func (client apiClient) withToken(t *testing.T, token store.Token) apiClient {
	t.Helper()
	var err error
	_, client.token, err = access.Create(t.Context(), client.Store, token)
	must.Succeed(t, err)
	return client
}

func (client apiClient) withSecret(secret string) apiClient {
	client.token = secret
	return client
}

func (client apiClient) url() string { return "http://" + client.address }

// RoundTrip adds the token.
func (client apiClient) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Close = true
	if client.token != "" {
		request.Header.Set("Authorization", "Bearer "+client.token)
	}
	return http.DefaultTransport.RoundTrip(request)
}

// open sends "METHOD /path", with headers as pairs.
func (client apiClient) open(ctx context.Context, line, body string, headers ...string) (*http.Response, error) {
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(ctx, method, client.url()+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	return (&http.Client{Transport: client, Timeout: testenv.Patience}).Do(request)
}

type answer struct {
	status int
	header http.Header
	body   string
}

// send may be called from any goroutine. A failure shows as the status 0.
func (client apiClient) send(t *testing.T, line, body string, headers ...string) answer {
	response, err := client.open(t.Context(), line, body, headers...)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return answer{body: err.Error()}
	}
	return answer{response.StatusCode, response.Header, string(text)}
}

func (client apiClient) sendAsync(t *testing.T, line, body string) <-chan answer {
	answered := make(chan answer, 1)
	go func() { answered <- client.send(t, line, body) }()
	return answered
}

func (a answer) want(t *testing.T, status int) answer {
	t.Helper()
	if a.status != status {
		t.Fatalf("status %d, want %d: %.600s", a.status, status, a.body)
	}
	return a
}

func read[T any](t *testing.T, a answer, status int) (value T) {
	t.Helper()
	must.Succeed(t, json.Unmarshal([]byte(a.want(t, status).body), &value))
	return value
}

func (a answer) problem(t *testing.T, status int, field string) web.Problem {
	t.Helper()
	problem := read[web.Problem](t, a, status)
	if a.header.Get("Content-Type") != "application/problem+json" || problem.Status != status || problem.Field != field || problem.Detail == "" {
		t.Fatalf("got %s %s, want a problem with the field %q", a.header.Get("Content-Type"), a.body, field)
	}
	return problem
}

func (client apiClient) run(t *testing.T, job jobs.Job) jobs.Result {
	t.Helper()
	return read[jobs.Result](t, client.send(t, "POST /v1/jobs?wait=true", asJSON(t, job)), http.StatusOK)
}

// awaitBacklog waits until the default queue holds that many jobs.
func (client apiClient) awaitBacklog(t *testing.T, count int64) {
	t.Helper()
	testenv.Eventually(t, "the queue holds the jobs", func() bool {
		backlog, err := client.Broker.Backlog(t.Context(), jobs.DefaultQueue)
		return err == nil && backlog.Waiting == count
	})
}

func shell(id, code string) jobs.Job {
	return jobs.Job{ID: id, Language: "bash", Code: code, Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()}}
}

func asJSON(t *testing.T, value any) string {
	t.Helper()
	data, err := json.Marshal(value)
	must.Succeed(t, err)
	return string(data)
}

// example gives the first block of a language in a page of the docs.
func example(t *testing.T, page, language string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(testenv.Root(t), "docs", page))
	must.Succeed(t, err)
	_, rest, _ := strings.Cut(string(text), "```"+language+"\n")
	block, _, found := strings.Cut(rest, "```")
	if !found {
		t.Fatalf("%s has no %s block", page, language)
	}
	return block
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.400s, want %.400s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from %.1500q", part, text)
		}
	}
}
