package gateway

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

const (
	unknownRoute = "unknown"
	// leastRate is the slowest that a client may send or read for long, in bytes a second.
	leastRate = 16 << 10
	// writeBytes is the most that is written under one deadline.
	writeBytes = 64 << 10
)

// call is one request, and the http.ResponseWriter of its answer. Its deadlines bound each
// read and write, never the wait for a job.
type call struct {
	http.ResponseWriter
	request  *http.Request
	control  *http.ResponseController
	body     *pacedBody
	patience time.Duration
	began    time.Time

	route  string
	secret string
	caller access.Caller
	query  url.Values
	status int
	answer hold
}

func newCall(writer http.ResponseWriter, request *http.Request, patience time.Duration) *call {
	c := &call{
		ResponseWriter: writer, request: request, control: http.NewResponseController(writer),
		patience: patience, began: time.Now(), route: unknownRoute,
	}
	c.body = &pacedBody{call: c, whole: request.ContentLength == 0}
	if !c.body.whole {
		// The server itself reads a body that the handler leaves.
		c.readUntil(c.began.Add(patience))
	}
	return c
}

// A deadline can fail to be set only on a closed connection, which the next read or write reports.
func (c *call) readUntil(deadline time.Time) { _ = c.control.SetReadDeadline(deadline) }

func (c *call) allowWrite(size int) {
	_ = c.control.SetWriteDeadline(time.Now().Add(c.patience + time.Duration(size)*time.Second/leastRate))
}

func (c *call) WriteHeader(status int) {
	if c.status == 0 {
		c.status = status
	}
	c.ResponseWriter.WriteHeader(status)
}

func (c *call) Write(data []byte) (written int, err error) {
	if c.status == 0 {
		c.status = http.StatusOK
	}
	for n := 0; written < len(data) && err == nil; written += n {
		size := min(writeBytes, len(data)-written)
		c.allowWrite(size)
		n, err = c.ResponseWriter.Write(data[written : written+size])
	}
	return written, err
}

// FlushError is what http.ResponseController calls.
func (c *call) FlushError() error {
	c.allowWrite(0)
	return c.control.Flush()
}

// Flush is for handlers that look for an http.Flusher. Their next write reports a failure.
func (c *call) Flush() { _ = c.FlushError() }

// finish bounds the server's own last write.
func (c *call) finish() {
	if c.status == 0 {
		c.status = http.StatusOK
	}
	c.allowWrite(0)
}

func (c *call) reply(status int, value any) error { return c.send(status, "application/json", value) }

func (c *call) send(status int, contentType string, value any) error {
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	c.Header().Set("Content-Type", contentType)
	c.Header().Set("Content-Length", strconv.Itoa(body.Len()))
	c.WriteHeader(status)
	_, err := c.Write(body.Bytes())
	return err
}

// replyLarge answers with a value that holds a job's output. If its JSON is long, that is encoded twice and never held.
func (c *call) replyLarge(value any) error {
	text, size, err := jsonstream.Measure(value, smallAnswerBytes)
	if err != nil {
		return err
	}
	c.Header().Set("Content-Type", "application/json")
	c.Header().Set("Content-Length", strconv.FormatInt(size+1, 10))
	c.WriteHeader(http.StatusOK)
	if text == nil {
		out := bufio.NewWriterSize(c, writeBytes)
		if err := jsonstream.Encode(out, value, false); err != nil {
			return err
		}
	}
	_, err = c.Write(append(text, '\n'))
	return err
}

// linger reads on for a moment after a refusal. Many clients look at the answer only when they
// have sent everything, and closing at once would show them a reset in its place.
func (c *call) linger() {
	if c.FlushError() == nil {
		c.readUntil(time.Now().Add(2 * time.Second))
		_, _ = io.Copy(io.Discard, c.request.Body) // The connection closes either way.
	}
}

// pacedBody times out on a client that stalls, or that trickles.
type pacedBody struct {
	call  *call
	read  int64
	whole bool
}

func (b *pacedBody) Read(p []byte) (int, error) {
	if b.whole {
		return 0, io.EOF
	}
	earned := min(time.Duration(b.read)*time.Second/leastRate, time.Since(b.call.began))
	b.call.readUntil(b.call.began.Add(earned + b.call.patience))
	n, err := b.call.request.Body.Read(p)
	b.read += int64(n)
	if b.whole = err == io.EOF; b.whole {
		// The server goes on reading, to notice a caller that leaves, and would take a deadline for that.
		b.call.readUntil(time.Time{})
	}
	return n, err
}
