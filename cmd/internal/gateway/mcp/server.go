// Package mcp offers sandboxes to models as tools of the Model Context Protocol, over HTTP or standard input and output.
package mcp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"log/slog"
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
)

// MaxMessageBytes bounds one message from a client.
const MaxMessageBytes = 16 << 20

const instructions = `These tools run code in isolated Linux sandboxes. Files in /workspace carry over between calls of ` +
	`write_file and run_command; processes, variables and everything outside /workspace do not. There is no network unless a call names hosts.`

// Broker is what the tools need of NATS.
type Broker interface {
	Check() error
	Run(ctx context.Context, message broker.Message) (jobs.Result, error)
	Get(ctx context.Context, queue, id string) (jobs.Result, error)
	Wait(ctx context.Context, queue, id string, lookup broker.Lookup) (jobs.Result, error)
	Cancel(ctx context.Context, queue, id string) error
	Release(ctx context.Context, queue, id string) (jobs.Result, error)
	OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error)
}

// Server holds no state: a workspace is a chain of jobs, which any process can find.
type Server struct {
	Broker    Broker
	Languages func(ctx context.Context, queue string) ([]intake.Language, error)
	Version   string
	Log       *slog.Logger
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

func (c toolCall) newContext(ctx context.Context, session string) context.Context {
	hash := sha256.Sum256([]byte(session))
	c.workspace, c.connected = hex.EncodeToString(hash[:8]), ctx
	return context.WithValue(ctx, toolCallKey{}, c)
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
	call := toolCall{Server: s, Client: client, results: streamResults{s.Broker}}
	transport := &sdk.IOTransport{Reader: io.NopCloser(in), Writer: nopWriteCloser{out}, MaxLineLength: MaxMessageBytes}
	err := s.newSDKServer(nil).Run(call.newContext(ctx, rand.Text()), transport)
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
	}}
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

	// The session's id only names a workspace, so no gateway has to remember it.
	const sessionHeader = "Mcp-Session-Id"
	session := c.Request.Header.Get(sessionHeader)
	if session == "" {
		session = rand.Text()
		c.Header().Set(sessionHeader, session)
	}
	client := Client{Queue: queue, Reuse: c.Caller.ReuseKey(), TraceParent: c.TraceParent()}
	call := toolCall{Server: s, Client: client, results: httpResults{c.Results, c}, message: *message}
	request := c.Request.WithContext(call.newContext(c.Context(), session))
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
