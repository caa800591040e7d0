// Package e2b serves E2B's API, so that E2B's SDKs work against Sandpit. It stores nothing of its own.
//
// The control plane takes an API key, which is one of our tokens, and leads live sandboxes and templates.
// The data plane takes a sandbox's own tokens, and reaches its processes, files, interpreters and ports.
package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/store"
)

// Sandboxes is what the door needs of live sandboxes.
type Sandboxes interface {
	broker.SandboxControl
	Dial(ctx context.Context, queue, id string) (net.Conn, error)
	Secret(ctx context.Context, queue, id string) ([]byte, error)
}

// Broker is what the door needs of NATS.
type Broker interface {
	Run(ctx context.Context, message broker.Message) (jobs.Result, error)
	Cancel(ctx context.Context, queue, id string) error
	Follow(ctx context.Context, queue, id string, after uint64, lookup broker.Lookup, each func(jobs.Frame) error) error
	PutObject(ctx context.Context, queue, name string, content io.Reader) error
	OpenObject(ctx context.Context, queue, name string) (content io.ReadCloser, size int64, err error)
	DeleteObject(ctx context.Context, queue, name string) error
}

// Store is what the door needs of Postgres.
type Store interface {
	SandboxKeys(ctx context.Context, id string) ([]store.SandboxKey, error)
	SandboxSecrets(ctx context.Context, label string) ([]store.SandboxSecret, error)
	Snapshot(ctx context.Context, queue, id string) (store.Snapshot, error)
	Snapshots(ctx context.Context, queue, sandbox string, limit int) ([]jobs.Snapshot, error)
	Template(ctx context.Context, queue, name string, version int) (store.Template, error)
	Templates(ctx context.Context, queue string) ([]store.TemplateSummary, error)
	RemoveTemplate(ctx context.Context, queue, name string, version int) ([]int, error)
}

// Settings are the operator's.
type Settings struct {
	// Domain, if set, is a name below which PORT-ID leads to the gateway.
	Domain string
	// PublicPorts lets a sandbox's ports be reached with no token, unless its creator says otherwise.
	PublicPorts bool
	// Patience bounds the wait for a sandbox or a template. It defaults to 55 s, as the SDKs give up after 60, and would not learn why.
	Patience time.Duration
}

func (s Settings) patience() time.Duration { return cmp.Or(s.Patience, 55*time.Second) }

// API is safe for concurrent use. All its fields are required.
type API struct {
	Settings
	Sandboxes Sandboxes
	Broker    Broker
	Store     Store
	Submitter intake.Submitter
	Tokens    *access.Authenticator
	Log       *slog.Logger

	defaultBuilds singleflight.Group
	signers       signers
}

const keyHeader = "X-Api-Key"

// Routes must come before any others that claim requests, as a sandbox's own server can have any path.
func (a *API) Routes() []web.Route {
	control, data := a.controlPlane(), newDataPlane()
	routes := []web.Route{
		{Pattern: "e2b sandbox", Claims: a.isForSandbox, Handle: func(c *web.Call) error { return a.visit(c, data) }},
		{Pattern: "e2b upload", Claims: isUpload, Handle: func(c *web.Call) error { return a.answer(c, a.receiveUpload(c)) }},
		{Pattern: "e2b", Claims: isForControl, Handle: func(c *web.Call) error { return a.answer(c, a.control(c, control)) }},
	}
	for i := range routes {
		routes[i].Audience, routes[i].Unlisted, routes[i].Streams = web.Everyone, true, true
	}
	return routes
}

// isForControl goes by the key where the dashboard has, or may come to have, pages of the same name.
func isForControl(request *http.Request) bool {
	switch first, _, _ := strings.Cut(strings.TrimPrefix(request.URL.Path, "/"), "/"); first {
	case "v2", "v3", "volumes", "volumecontent":
		return true
	case "sandboxes", "snapshots", "templates", "health":
		return request.Header[keyHeader] != nil || request.Method == http.MethodPost && request.URL.Path == "/sandboxes"
	}
	return false
}

var errVolumes = invalid("volumes are not supported: use a snapshot or a template to carry files from one sandbox to the next")

func (a *API) controlPlane() *table[call] {
	return newTable(map[string]func(call) error{
		"GET /health":                     func(c call) error { return c.done(nil) },
		"POST /sandboxes":                 a.create(shortLifeS),
		"POST /v2/sandboxes":              a.create(longLifeS),
		"GET /sandboxes":                  a.list(false),
		"GET /v2/sandboxes":               a.list(true),
		"GET /sandboxes/{id}":             a.get,
		"DELETE /sandboxes/{id}":          a.kill,
		"POST /sandboxes/{id}/connect":    a.connect(longLifeS, false),
		"POST /v2/sandboxes/{id}/connect": a.connect(longLifeS, false),
		"POST /sandboxes/{id}/resume":     a.connect(shortLifeS, true),
		"POST /sandboxes/{id}/timeout":    a.setTimeout,
		"POST /sandboxes/{id}/pause":      a.pause,
		"GET /sandboxes/{id}/metrics":     a.metrics,
		"PUT /sandboxes/{id}/network":     a.updateNetwork,
		"POST /sandboxes/{id}/fork":       a.fork,
		"POST /sandboxes/{id}/snapshots":  a.snapshot,
		"GET /snapshots":                  a.listSnapshots,

		"POST /v3/templates":                        a.requestBuild,
		"GET /templates/{id}/files/{hash}":          a.offerUpload,
		"POST /v2/templates/{id}/builds/{build}":    a.startBuild,
		"GET /templates/{id}/builds/{build}/status": a.buildStatus,
		"GET /templates/{id}/{part}":                a.describeTemplate,
		"DELETE /templates/{id...}":                 a.removeTemplate,
		"POST /templates/tags":                      a.assignTags,
		"DELETE /templates/tags":                    a.removeTags,

		"/volumes":  func(call) error { return errVolumes },
		"/volumes/": func(call) error { return errVolumes },
	})
}

// table finds a request's handler, and sets the values in its path.
type table[Call any] struct {
	mux      http.ServeMux
	handlers map[string]func(Call) error
}

func newTable[Call any](handlers map[string]func(Call) error) *table[Call] {
	t := &table[Call]{handlers: handlers}
	for pattern := range handlers {
		t.mux.HandleFunc(pattern, func(writer http.ResponseWriter, _ *http.Request) { writer.(*match).pattern = pattern })
	}
	return t
}

func (t *table[Call]) serve(c Call, request *http.Request) error {
	var found match
	if t.mux.ServeHTTP(&found, request); found.pattern == "" {
		return refuse(http.StatusNotImplemented, "%.16s %.200q is not among the parts of E2B's API that Sandpit serves", request.Method, request.URL.Path)
	}
	return t.handlers[found.pattern](c)
}

// match drops the mux's own refusals, which are not in E2B's form.
type match struct{ pattern string }

func (*match) Header() http.Header            { return http.Header{} }
func (*match) Write(data []byte) (int, error) { return len(data), nil }
func (*match) WriteHeader(int)                {}

// call is a request whose caller may use a queue.
type call struct {
	*web.Call
	queue string
}

func (a *API) control(c *web.Call, routes *table[call]) (err error) {
	// These have no key, but a token that we never give out.
	if strings.HasPrefix(c.Request.URL.Path, "/volumecontent") {
		return errVolumes
	}
	c.Caller, err = a.Tokens.Authenticate(c.Context(), c.Request.Header.Get(keyHeader))
	if errors.Is(err, access.ErrNoToken) {
		return refuse(http.StatusUnauthorized, "a key is needed in the header X-API-Key; `sandpit token create --e2b` makes one")
	} else if err != nil {
		return err
	}
	queue, err := c.Caller.Queue("")
	if err != nil {
		return err
	}
	c.Query = c.Request.URL.Query()
	return routes.serve(call{c, queue}, c.Request)
}

// answer replies with the error, if there is one. The router breaks off a reply that has begun.
func (a *API) answer(c *web.Call, err error) error {
	if err == nil || hasBegun(c) {
		return err
	}
	c.AdviseRetry(err)
	refusal := a.explain(c.Context(), err)
	return c.Reply(refusal.Code, refusal)
}

func hasBegun(c *web.Call) bool {
	_, typed := c.Header()["Content-Type"]
	return typed
}

// decode refuses a field that it does not know, which may ask for something that would then not be done. The body may be empty.
func (c call) decode(request any) error { return c.read(request, true) }

// decodeLoosely skips such fields, as protobuf's readers do.
func (c call) decodeLoosely(request any) error { return c.read(request, false) }

func (c call) read(request any, strict bool) error {
	body, err := c.ReadBody(maxMessageBytes)
	if err != nil {
		return err
	}
	defer body.Close()
	decoder := json.NewDecoder(body)
	if strict {
		decoder.DisallowUnknownFields()
	}
	if err := decoder.Decode(request); err != nil && !errors.Is(err, io.EOF) {
		return invalid("the request cannot be read: %.200v", err)
	}
	return nil
}

// done answers a request that has nothing to say if it succeeds.
func (c call) done(err error) error {
	if err == nil {
		c.WriteHeader(http.StatusNoContent)
	}
	return err
}

func (a *API) inside(queue, id string) sandboxio.Client {
	return sandboxio.Client{Queue: queue, ID: id, Dial: func(ctx context.Context) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, a.patience())
		defer cancel()
		return a.Sandboxes.Dial(ctx, queue, id)
	}}
}
