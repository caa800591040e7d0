// Package tools offers sandboxes to models, through the Model Context Protocol.
package tools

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

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// MaxMessageBytes bounds one message from a client.
const MaxMessageBytes = 16 << 20

const instructions = `These tools run code in isolated Linux sandboxes. Files in /workspace carry over between calls of ` +
	`write_file and run_command; processes, variables and everything outside /workspace do not. There is no network unless a call names hosts.`

// Toolbox holds no state: a workspace is a chain of jobs, which any process can find.
type Toolbox struct {
	Broker    *broker.Broker
	Languages func(ctx context.Context, queue string) ([]intake.Language, error)
	Version   string
	Log       *slog.Logger
}

// Client says on whose behalf tools are called.
type Client struct {
	Queue, Reuse, TraceParent string
	// Runtime is the one that every job asks for, or "" for the worker's.
	Runtime string
	// Results is required by Endpoint.Serve. ServeStream sets its own.
	Results Results

	// workspace is the one for calls that name none.
	workspace string
	// present ends when an answer can no longer be delivered. Unlike a cancellation, that leaves a job running.
	present context.Context
	// message has the long strings of a request over HTTP.
	message jsonstream.Outline
}

type clientKey struct{}

func clientOf(ctx context.Context) Client { return ctx.Value(clientKey{}).(Client) }

func (c Client) inSession(ctx context.Context, session string) context.Context {
	hash := sha256.Sum256([]byte(session))
	c.workspace, c.present = hex.EncodeToString(hash[:8]), ctx
	return context.WithValue(ctx, clientKey{}, c)
}

func (t *Toolbox) newServer(versions []string) *mcp.Server {
	server := mcp.NewServer(&mcp.Implementation{Name: "sandpit", Title: "Sandpit", Version: cmp.Or(t.Version, "dev")}, &mcp.ServerOptions{
		Instructions: instructions, SupportedProtocolVersions: versions,
		Capabilities: &mcp.ServerCapabilities{Tools: &mcp.ToolCapabilities{}},
	})
	t.addTools(server)
	return server
}

// ServeStream serves one client, which gets a workspace of its own, until its input or ctx ends.
func (t *Toolbox) ServeStream(ctx context.Context, client Client, in io.Reader, out io.Writer) error {
	client.Results = unshared{t.Broker}
	transport := &mcp.IOTransport{Reader: io.NopCloser(in), Writer: unclosed{out}, MaxLineLength: MaxMessageBytes}
	err := t.newServer(nil).Run(client.inSession(ctx, rand.Text()), transport)
	if errors.Is(err, io.EOF) || ctx.Err() != nil {
		return nil
	}
	return err
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

// Endpoint serves the streamable HTTP transport.
type Endpoint struct{ handler http.Handler }

// Endpoint speaks the versions of the protocol that have sessions, as a session is what a default workspace belongs to.
func (t *Toolbox) Endpoint() Endpoint {
	const firstWithoutSessions = "2026-07-28"
	server := t.newServer(slices.DeleteFunc(mcp.SupportedProtocolVersions(), func(version string) bool { return version >= firstWithoutSessions }))
	return Endpoint{mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{
		Stateless: true, MaxRequestBodyBytes: MaxMessageBytes,
		// A rebound page has no token, and the check would refuse a reverse proxy on the same host.
		DisableLocalhostProtection: true,
	})}
}

// Serve answers one request of a client whom the caller has authenticated. The SDK copies and escapes
// a message several times over, so it is given only the outline, and a tool's long arguments are restored afterwards.
func (e Endpoint) Serve(writer http.ResponseWriter, request *http.Request, message *jsonstream.Outline, client Client) {
	// The id only names a workspace, so no gateway has to remember it.
	const sessionHeader = "Mcp-Session-Id"
	session := request.Header.Get(sessionHeader)
	if session == "" {
		session = rand.Text()
		writer.Header().Set(sessionHeader, session)
	}
	client.message = *message
	request = request.WithContext(client.inSession(request.Context(), session))
	request.Body = io.NopCloser(bytes.NewReader(message.Text))
	e.handler.ServeHTTP(writer, request)
}
