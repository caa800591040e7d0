package web

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

const (
	// minRate is the slowest that a client may send or read for long, in bytes a second.
	minRate = 16 << 10
	// writeBytes is the most that is written under one deadline.
	writeBytes = 64 << 10
)

// Call is one request, and the http.ResponseWriter of its reply. Its deadlines bound each read and write, never the wait for a job.
type Call struct {
	http.ResponseWriter
	Request *http.Request
	Began   time.Time
	Caller  access.Caller
	Query   url.Values
	// Results keeps the memory that it reserves until the route's handler returns.
	Results *results.Loader

	router  *Router
	control *http.ResponseController
	route   string
	// status is 0 until the reply has begun.
	status int
	// bodyRead is set once none of the request's body is left to read.
	bodyRead atomic.Bool
	// stream is set by StreamBody, and stopGuard by Guard.
	stream    *openBody
	stopGuard func()
	// cutShort is set if the connection must be broken, so that the client does not take a part of the reply for the whole.
	cutShort bool
}

func newCall(router *Router, writer http.ResponseWriter, request *http.Request) *Call {
	c := &Call{
		ResponseWriter: writer, Request: request, Began: time.Now(),
		router: router, control: http.NewResponseController(writer), route: unknownRoute,
	}
	if c.bodyRead.Store(request.ContentLength == 0); request.ContentLength != 0 {
		// The server itself reads a body that the handler leaves.
		c.setReadDeadline(c.Began.Add(router.StallTimeout))
	}
	return c
}

// Context ends when the caller leaves, or when the gateway stops. History gives the caller's token for all that is sent under it.
func (c *Call) Context() context.Context {
	return sender.NewContext(c.Request.Context(), c.Caller.Key())
}

// Queue returns the queue that the request is for, if the caller's token reaches it.
func (c *Call) Queue() (string, error) { return c.Caller.Queue(c.Query.Get("queue")) }

var traceParentForm = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)

// TraceParent returns the request's W3C trace context, or "" if it has none that is valid.
func (c *Call) TraceParent() string {
	return traceParentForm.FindString(c.Request.Header.Get("Traceparent"))
}

// CheckEncoding refuses a body that is compressed.
func (c *Call) CheckEncoding() error {
	if encoding := c.Request.Header.Get("Content-Encoding"); encoding != "" && !strings.EqualFold(encoding, "identity") {
		return Refuse(http.StatusUnsupportedMediaType, "Content-Encoding", "%.32q is not supported; send the body uncompressed", encoding)
	}
	return nil
}

// ReadBody receives the request's JSON body, of at most limit bytes.
func (c *Call) ReadBody(limit int64) (upload.Body, error) {
	if err := c.CheckEncoding(); err != nil {
		return upload.Body{}, err
	}
	return c.router.Bodies.Receive(c.Context(), c.Caller.ID, &timedBody{call: c}, c.Request.ContentLength, limit)
}

// Body is the request's body as a stream, for a caller that bounds its size.
func (c *Call) Body() io.Reader { return streamedBody{&timedBody{call: c}} }

// streamedBody marks its errors as the client's.
type streamedBody struct{ *timedBody }

func (b streamedBody) Read(p []byte) (int, error) {
	n, err := b.timedBody.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = fmt.Errorf("%w: %w", upload.ErrIncomplete, err)
	}
	return n, err
}

// timedBody times out on a client that stalls, or that sends slower than minRate.
type timedBody struct {
	call *Call
	read int64
}

func (b *timedBody) Read(p []byte) (int, error) {
	c := b.call
	if c.bodyRead.Load() {
		return 0, io.EOF
	}
	earned := min(time.Duration(b.read)*time.Second/minRate, time.Since(c.Began))
	c.setReadDeadline(c.Began.Add(earned + c.router.StallTimeout))
	n, err := c.Request.Body.Read(p)
	b.read += int64(n)
	if err == io.EOF {
		c.endBody()
	}
	return n, err
}

func (c *Call) endBody() {
	c.bodyRead.Store(true)
	// The server goes on reading to notice a caller that leaves, and would take a timeout as a sign of that.
	c.setReadDeadline(time.Time{})
}

// drainBody reads on for a moment after a refusal. Many clients look at the reply only when they
// have sent everything, and closing at once would show them a reset in its place.
func (c *Call) drainBody() {
	if c.FlushError() == nil {
		c.setReadDeadline(time.Now().Add(2 * time.Second))
		_, _ = io.Copy(io.Discard, c.Request.Body) // The connection closes either way.
	}
}

// Setting a deadline can fail only on a closed connection, which the next read or write reports.
func (c *Call) setReadDeadline(deadline time.Time) { _ = c.control.SetReadDeadline(deadline) }

func (c *Call) extendWriteDeadline(size int) {
	_ = c.control.SetWriteDeadline(time.Now().Add(c.router.StallTimeout + time.Duration(size)*time.Second/minRate))
}

// WriteHeader records the status, for logs and metrics.
func (c *Call) WriteHeader(status int) {
	c.status = cmp.Or(c.status, status)
	if c.stream != nil && !c.bodyRead.Load() {
		// What is left of the body must not be taken for the next request.
		c.Header().Set("Connection", "close")
	}
	c.ResponseWriter.WriteHeader(status)
}

// Write times out on a client that stalls, or that reads slower than minRate.
func (c *Call) Write(data []byte) (written int, err error) {
	if c.status == 0 {
		c.WriteHeader(http.StatusOK)
	}
	for n := 0; written < len(data) && err == nil; written += n {
		size := min(writeBytes, len(data)-written)
		c.extendWriteDeadline(size)
		n, err = c.ResponseWriter.Write(data[written : written+size])
	}
	return written, err
}

// FlushError is what http.ResponseController calls.
func (c *Call) FlushError() error {
	c.extendWriteDeadline(0)
	return c.control.Flush()
}

// Flush is for handlers that look for an http.Flusher. Their next write reports a failure.
func (c *Call) Flush() { _ = c.FlushError() }

// Reply answers with a small value, as JSON.
func (c *Call) Reply(status int, value any) error {
	return c.writeJSON(status, "application/json", value)
}

func (c *Call) writeJSON(status int, contentType string, value any) error {
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	beginReply(c, status, contentType, int64(body.Len()))
	_, err := c.Write(body.Bytes())
	return err
}

func beginReply(writer http.ResponseWriter, status int, contentType string, size int64) {
	writer.Header().Set("Content-Type", contentType)
	if size >= 0 {
		writer.Header().Set("Content-Length", strconv.FormatInt(size, 10))
	}
	writer.WriteHeader(status)
}

// ReplyLarge answers with a value that holds a job's output. Long JSON is never held in memory: it is encoded once for its length, and again to send it.
func (c *Call) ReplyLarge(value any) error {
	text, size, err := jsonstream.Measure(value, results.SmallBytes)
	if err != nil {
		return err
	}
	beginReply(c, http.StatusOK, "application/json", size+1)
	if text == nil {
		if err := jsonstream.Encode(bufio.NewWriterSize(c, writeBytes), value, false); err != nil {
			return err
		}
	}
	_, err = c.Write(append(text, '\n'))
	return err
}

// EventStreamType is the media type of server-sent events.
const EventStreamType = "text/event-stream"

// StreamEvents answers with the server-sent events that produce sends. Its ctx ends when the caller leaves, or the caller's token is revoked.
func (c *Call) StreamEvents(produce func(ctx context.Context, send func(event []byte) error) error) error {
	c.Header().Set("Content-Type", EventStreamType)
	c.Header().Set("X-Accel-Buffering", "no")
	c.WriteHeader(http.StatusOK)
	if err := c.FlushError(); err != nil {
		return err
	}
	var mutex sync.Mutex
	send := func(event []byte) error {
		mutex.Lock()
		defer mutex.Unlock()
		if _, err := c.Write(event); err != nil {
			return err
		}
		return c.FlushError()
	}
	var group sync.WaitGroup
	defer group.Wait()
	ctx, stop := context.WithCancel(c.Context())
	defer stop()
	group.Go(func() {
		defer stop()
		for ticks := time.Tick(c.router.StallTimeout / 2); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			// An empty comment stops proxies from closing a quiet stream.
			_, err := c.router.Tokens.Authenticate(ctx, access.Bearer(c.Request))
			if errors.Is(err, access.ErrBadToken) || send([]byte(":\n\n")) != nil {
				return
			}
		}
	})
	return produce(ctx, send)
}

// BeginDownload begins the reply that holds a sandbox's file. Nothing in it lets a browser render that. An unknown size is negative.
func BeginDownload(writer http.ResponseWriter, name string, size int64) {
	writer.Header().Set("Content-Disposition", attachment(path.Base(name)))
	writer.Header().Set("Content-Security-Policy", "default-src 'none'; sandbox")
	beginReply(writer, http.StatusOK, "application/octet-stream", size)
}

// Download serves a sandbox's file.
func Download(writer http.ResponseWriter, request *http.Request, name string, size int64, content io.Reader) error {
	BeginDownload(writer, name, size)
	if request.Method == http.MethodHead {
		return nil
	}
	// A damaged file arrives short of its stated length, which clients report.
	_, err := io.Copy(writer, content)
	return err
}

// attachment names a download twice, as RFC 6266 advises: in harmless letters, and exactly.
func attachment(name string) string {
	var plain, exact strings.Builder
	for _, c := range []byte(strings.ToValidUTF8(name, "_")) {
		if c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || c == '.' || c == '-' || c == '_' {
			plain.WriteByte(c)
			exact.WriteByte(c)
		} else {
			plain.WriteByte('_')
			fmt.Fprintf(&exact, "%%%02X", c)
		}
	}
	return `attachment; filename="` + plain.String() + `"; filename*=UTF-8''` + exact.String()
}
