// Package mcp offers sandboxes to models as tools of the Model Context Protocol, over HTTP or standard input and output.
package mcp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// MaxMessageBytes bounds one message from a client.
const MaxMessageBytes = 16 << 20

const instructions = `These tools run code in isolated Linux sandboxes. Files in /workspace are saved after every call, and all languages see them. ` +
	`Variables and background processes last too, for each language apart; an answer says so if they are gone. There is no network unless a call names hosts.`

// Broker is what the tools need of NATS.
type Broker interface {
	Check() error
	Run(ctx context.Context, message broker.Message) (jobs.Result, error)
	Get(ctx context.Context, queue, id string) (jobs.Result, error)
	Wait(ctx context.Context, queue, id string, lookup broker.Lookup) (jobs.Result, error)
	Cancel(ctx context.Context, queue, id string) error
	Release(ctx context.Context, queue, id string) (jobs.Result, error)
	OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error)
	Sandboxes() broker.SandboxControl
	DialSandbox(ctx context.Context, queue, id string) (net.Conn, error)
}

// Server holds no state: a workspace is a chain of jobs, which any process can find, and whose labels name its live sandboxes.
type Server struct {
	Broker    Broker
	Languages func(ctx context.Context, queue string) ([]intake.Language, error)
	// Budgets is nil where there is no database. The workers then reject what a queue cannot afford.
	Budgets *quotas.Budgets
	Version string
	Log     *slog.Logger
}

// Client says on whose behalf tools are called.
type Client struct {
	Queue, Reuse, TraceParent string
	// Runtime is the one that every job asks for, or "" for the worker's default.
	Runtime string
}

// toolCall is what one call of a tool works with. It reaches the tool through the context.
type toolCall struct {
	Server
	Client
	results resultLoader
	// workspace is the session's own, unless the call names another.
	workspace string
	// connected ends when a reply can no longer be delivered. Unlike a cancellation, that leaves a job running.
	connected context.Context
	// message holds the long strings that were cut from a request over HTTP.
	message jsonstream.Outline
}

type toolCallKey struct{}

func (c toolCall) newContext(ctx context.Context) context.Context {
	c.connected = ctx
	return context.WithValue(ctx, toolCallKey{}, c)
}

func workspaceOf(session string) string {
	hash := sha256.Sum256([]byte(session))
	return hex.EncodeToString(hash[:8])
}

func (s Server) newSDKServer(versions []string) *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "sandpit", Title: "Sandpit", Version: cmp.Or(s.Version, "dev")}, &sdk.ServerOptions{
		Instructions: instructions, SupportedProtocolVersions: versions,
		Capabilities: &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}},
	})
	addTools(server)
	return server
}

// ServeStream serves one client, which gets a workspace of its own, until its input or ctx ends.
func (s Server) ServeStream(ctx context.Context, client Client, in io.Reader, out io.Writer) error {
	call := toolCall{Server: s, Client: client, results: streamResults{s.Broker}, workspace: workspaceOf(rand.Text())}
	defer func() { _ = call.endSession(ctx) }() // Its sandboxes are otherwise paused, and expire.
	transport := &sdk.IOTransport{Reader: io.NopCloser(in), Writer: nopWriteCloser{out}, MaxLineLength: MaxMessageBytes}
	err := s.newSDKServer(nil).Run(call.newContext(ctx), transport)
	if errors.Is(err, io.EOF) || ctx.Err() != nil {
		return nil
	}
	return err
}

type nopWriteCloser struct{ io.Writer }

func (nopWriteCloser) Close() error { return nil }

// Routes serves the streamable HTTP transport. Large messages count against the budget until they are answered.
func (s Server) Routes(budget *memory.Budget) []web.Route {
	// A default workspace belongs to a session, so only the versions of the protocol that have sessions are offered.
	const firstWithoutSessions = "2026-07-28"
	server := s.newSDKServer(slices.DeleteFunc(sdk.SupportedProtocolVersions(), func(version string) bool { return version >= firstWithoutSessions }))
	transport := sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, &sdk.StreamableHTTPOptions{
		Stateless: true, MaxRequestBodyBytes: MaxMessageBytes,
		// A page that attacks by DNS rebinding has no token, and the check would refuse a reverse proxy on the same host.
		DisableLocalhostProtection: true,
	})
	return []web.Route{{
		Pattern: "POST /mcp", Name: "mcp", Summary: "The Model Context Protocol, over streamable HTTP",
		Query: []web.Parameter{web.QueueParameter}, Body: map[string]any{}, Replies: map[int]any{200: web.MediaType(web.EventStreamType)},
		Handle: func(c *web.Call) error { return s.serveHTTP(c, budget, transport) },
	}, {
		Pattern: "DELETE /mcp", Name: "endMCPSession", Summary: "End the sandboxes of the session in Mcp-Session-Id",
		Query: []web.Parameter{web.QueueParameter}, Replies: map[int]any{204: nil}, Handle: s.endSession,
	}}
}

// sessionHeader holds an id that only names a workspace, so no gateway has to remember it.
const sessionHeader = "Mcp-Session-Id"

func (s Server) endSession(c *web.Call) error {
	queue, err := c.Queue()
	if err != nil {
		return err
	}
	session := c.Request.Header.Get(sessionHeader)
	if session == "" {
		return web.Refuse(http.StatusBadRequest, "", "the header %s is missing", sessionHeader)
	}
	call := toolCall{Server: s, Client: Client{Queue: queue}, results: httpResults{c.Results, c}, workspace: workspaceOf(session)}
	if err := call.endSession(c.Context()); err != nil {
		return err
	}
	c.WriteHeader(http.StatusNoContent)
	return nil
}

func (s Server) serveHTTP(c *web.Call, budget *memory.Budget, transport http.Handler) error {
	queue, err := c.Queue()
	if err != nil {
		return err
	}
	body, err := c.ReadBody(MaxMessageBytes)
	if err != nil {
		return err
	}
	defer body.Close()
	release, err := budget.Reserve(c.Context(), c.Caller.ID, body.Size())
	if err != nil {
		return err
	}
	defer release()
	// The SDK copies and escapes a message several times over, so it is given only an outline, and long arguments are restored afterwards.
	message, err := jsonstream.ReadCoarseOutline(body.SectionReader)
	if err != nil {
		return err
	}
	body.Close() // The body must not stay open while the tools run.

	// The SDK would refuse this probe with an error that only servers without sessions have. Some clients then never try initialize.
	var probe struct{ Method string }
	if json.Unmarshal(message.Text, &probe) == nil && probe.Method == "server/discover" {
		return web.Refuse(http.StatusBadRequest, "", "this server speaks only the versions of MCP that have sessions; begin with initialize")
	}
	session := c.Request.Header.Get(sessionHeader)
	if session == "" {
		session = rand.Text()
		c.Header().Set(sessionHeader, session)
	}
	client := Client{Queue: queue, Reuse: c.Caller.ReuseKey(), TraceParent: c.TraceParent()}
	call := toolCall{Server: s, Client: client, results: httpResults{c.Results, c}, workspace: workspaceOf(session), message: *message}
	request := c.Request.WithContext(call.newContext(c.Context()))
	request.Body = io.NopCloser(bytes.NewReader(message.Text))
	transport.ServeHTTP(c, request)
	return nil
}

// resultLoader reads the results of a client's jobs, within the memory that the client may use.
type resultLoader interface {
	// State may leave out a job's output and artifacts.
	State(ctx context.Context, queue, id string) (jobs.Result, error)
	// load returns a whole result, and a function that frees its memory. That must be called even after an error.
	load(ctx context.Context, queue, id string) (result jobs.Result, release func(), err error)
	// reserve takes memory for a reply, until that has been sent.
	reserve(ctx context.Context, size int64) error
}

// httpResults makes a new loader for each reservation, as one request can hold several tool calls, which run at once.
type httpResults struct {
	*results.Loader
	call *web.Call
}

func (r httpResults) load(ctx context.Context, queue, id string) (jobs.Result, func(), error) {
	loader := r.For(r.call.Caller.ID)
	result, err := loader.Load(ctx, queue, id)
	return result, loader.Release, err
}

func (r httpResults) reserve(ctx context.Context, size int64) error {
	loader := r.For(r.call.Caller.ID)
	err := loader.Reserve(ctx, size)
	context.AfterFunc(r.call.Context(), loader.Release)
	return err
}

// streamResults serves a client that has the process to itself, and may have no database.
type streamResults struct{ broker Broker }

func (r streamResults) State(ctx context.Context, queue, id string) (jobs.Result, error) {
	return r.broker.Get(ctx, queue, id)
}

func (r streamResults) load(ctx context.Context, queue, id string) (jobs.Result, func(), error) {
	result, err := r.broker.Get(ctx, queue, id)
	return result, func() {}, err
}

func (streamResults) reserve(context.Context, int64) error { return nil }
