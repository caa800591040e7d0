package e2b_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/e2b"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// client sends its headers, which are in pairs, with each request to one gateway.
type client struct {
	url     string
	headers []string
}

func startGateway(t *testing.T, r *rig.Rig, settings e2b.Settings) client {
	t.Helper()
	settings.Patience = 2 * testenv.Patience
	served, err := gateway.New(gateway.Config{
		Ledger: r.Ledger, Broker: r.Broker, Store: r.Store, Log: r.Log, Patience: testenv.Patience, E2B: settings, Budgets: r.Budgets,
		Sandboxes: &sandboxes.Control{Broker: r.Broker, Store: r.Store, Ledger: r.Ledger, Budgets: r.Budgets, Log: r.Log},
	})
	must.Succeed(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must.Succeed(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() { ended <- served.Run(ctx, listener, func() { close(ready) }) }()
	<-ready
	t.Cleanup(func() {
		cancel()
		must.Succeed(t, <-ended)
	})
	return client{url: "http://" + listener.Addr().String()}
}

func (c client) with(headers ...string) client {
	c.headers = slices.Concat(c.headers, headers)
	return c
}

func (c client) withKey(t *testing.T, r *rig.Rig, queue string) client {
	t.Helper()
	_, secret, err := access.Create(t.Context(), r.Store, store.Token{Queues: []string{queue}})
	must.Succeed(t, err)
	return c.with("X-API-Key", access.E2BKey(secret))
}

func (c client) header() http.Header {
	header := http.Header{"Content-Type": {"application/json"}}
	for pair := range slices.Chunk(c.headers, 2) {
		header.Set(pair[0], pair[1])
	}
	return header
}

// open sends "METHOD /path". The reply's body is closed at the test's end.
func (c client) open(t *testing.T, line, body string) *http.Response {
	t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(t.Context(), method, c.url+path, strings.NewReader(body))
	must.Succeed(t, err)
	request.Close, request.Header = true, c.header()
	request.Host = request.Header.Get("Host")
	response, err := (&http.Client{Timeout: 2 * testenv.Patience}).Do(request)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

type answer struct {
	status int
	header http.Header
	body   string
}

func (c client) send(t *testing.T, line, body string) answer {
	t.Helper()
	response := c.open(t, line, body) //nolint:bodyclose // The test's end does.
	text, err := io.ReadAll(response.Body)
	must.Succeed(t, err)
	return answer{response.StatusCode, response.Header, string(text)}
}

// want sends a request whose reply must have a status, and hold each of the parts.
func (c client) want(t *testing.T, status int, line, body string, parts ...string) answer {
	t.Helper()
	got := c.send(t, line, body)
	if got.status != status {
		t.Fatalf("%s: status %d, want %d: %.600s", line, got.status, status, got.body)
	}
	contains(t, got.body, parts...)
	return got
}

// refuses also checks that the error is in E2B's form.
func (c client) refuses(t *testing.T, status int, line, body, reason string) {
	t.Helper()
	c.want(t, status, line, body, fmt.Sprintf(`{"code":%d,"message":"`, status), reason)
}

var pictures = regexp.MustCompile(`iVBOR[\w+/=]*`)

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from %.3000s", part, pictures.ReplaceAllString(text, "iVBOR"))
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.400s, want %.400s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	must.Succeed(t, json.Unmarshal([]byte(text), &value))
	return value
}

func asJSON(value any) string {
	text, _ := json.Marshal(value) // Tests give only plain values.
	return string(text)
}

type connection struct{ SandboxID, EnvdAccessToken, TrafficAccessToken string }

// sandbox sends to its daemon's port, and has no API key.
type sandbox struct {
	client
	connection
	// route is its path in the control plane.
	route string
}

func (c client) reach(to connection) sandbox {
	headers := []string{"E2b-Sandbox-Id", to.SandboxID, "E2b-Sandbox-Port", "49983", "X-Access-Token", to.EnvdAccessToken}
	return sandbox{client{c.url, headers}, to, "/sandboxes/" + to.SandboxID}
}

// create takes the fields of a request beside its template.
func (c client) create(t *testing.T, template, fields string) sandbox {
	t.Helper()
	body := fmt.Sprintf(`{"templateID": %q, "timeout": 3600 %s}`, template, fields)
	return c.reach(decode[connection](t, c.want(t, 201, "POST /v2/sandboxes", body, `"envdVersion":"0.6.4"`).body))
}

// port sends only the traffic token, as the SDKs do for contexts.
func (s sandbox) port(port string) client {
	return client{s.url, []string{"E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", port, "E2B-Traffic-Access-Token", s.TrafficAccessToken}}
}

// stream reads a Connect stream.
type stream struct{ body io.ReadCloser }

func (c client) stream(t *testing.T, procedure, request string) stream {
	t.Helper()
	envelope := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(request))), request...)
	response := c.with("Content-Type", "application/connect+json").open(t, "POST /"+procedure, string(envelope)) //nolint:bodyclose // The test's end does.
	equal(t, "status", response.StatusCode, 200)
	return stream{response.Body}
}

func (s stream) read() (message string, last bool, err error) {
	var head [5]byte
	if _, err := io.ReadFull(s.body, head[:]); err != nil {
		return "", false, err
	}
	var body bytes.Buffer
	_, err = io.CopyN(&body, s.body, int64(binary.BigEndian.Uint32(head[1:])))
	return body.String(), head[0] == 2, err
}

func (s stream) next(t *testing.T) string {
	t.Helper()
	message, _, err := s.read()
	must.Succeed(t, err)
	return message
}

type processEvent struct {
	Event struct {
		Start struct{ PID int }
		Data  struct{ Stdout, Stderr, PTY []byte }
		End   json.RawMessage
	}
}

func (s stream) pid(t *testing.T) int {
	t.Helper()
	message := s.next(t)
	pid := decode[processEvent](t, message).Event.Start.PID
	if pid == 0 {
		t.Fatalf("got %s, want a start", message)
	}
	return pid
}

type outcome struct{ stdout, stderr, pty, end, trailer string }

func (s stream) rest(t *testing.T) (o outcome) {
	t.Helper()
	for {
		message, last, err := s.read()
		if must.Succeed(t, err); last {
			o.trailer = message
			return o
		}
		event := decode[processEvent](t, message).Event
		o.stdout, o.stderr, o.pty = o.stdout+string(event.Data.Stdout), o.stderr+string(event.Data.Stderr), o.pty+string(event.Data.PTY)
		o.end += string(event.End)
	}
}

// start takes the further fields of the process, and then those of the request.
func (c client) start(t *testing.T, script, process, request string) stream {
	t.Helper()
	return c.stream(t, "process.Process/Start", fmt.Sprintf(`{"process": {"cmd": "/bin/bash", "args": ["-l", "-c", %s] %s} %s}`, asJSON(script), process, request))
}

// run gives the stdout of a command that must succeed.
func (c client) run(t *testing.T, script string) string {
	t.Helper()
	got := c.start(t, script, "", `, "stdin": false`).rest(t)
	if !strings.Contains(got.end, `"exitCode":0`) {
		t.Fatalf("%s: %+v", script, got)
	}
	return got.stdout
}
