package web

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
)

// guardInterval is how often a lasting request looks whether its token has been revoked.
const guardInterval = time.Second

// Guard ends the call's context once the token with this id is revoked or expires. An outage of the database ends nothing.
// The router calls it for a route that Streams, unless that is for Everyone.
func (c *Call) Guard(tokenID string) {
	ctx, cancel := context.WithCancelCause(c.Context())
	c.Request, c.stopGuard = c.Request.WithContext(ctx), func() { cancel(nil) }
	go func() {
		for ticks := time.Tick(guardInterval); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			if _, err := c.router.Tokens.Recheck(ctx, tokenID); errors.Is(err, access.ErrBadToken) {
				cancel(err)
			}
		}
	}()
}

// ActFor makes the holder of a token the caller, and guards the call. It is for one who has shown something that the token made.
func (c *Call) ActFor(tokenID string) (err error) {
	if c.Caller, err = c.router.Tokens.Recheck(c.Context(), tokenID); err == nil {
		c.Guard(tokenID)
	}
	return err
}

// StreamBody is the request's body, of any length and at its reader's pace. The client may be quiet for that long, or with 0 for as long as it may stall.
// Another goroutine may read it, also while the reply is written. It fails once the route's handler has returned.
func (c *Call) StreamBody(quiet time.Duration) io.Reader {
	_ = c.control.EnableFullDuplex() // Only HTTP/1 needs it, and has it.
	c.stream = &openBody{call: c, ctx: c.Context(), body: c.Request.Body, quiet: max(quiet, c.router.StallTimeout)}
	return c.stream
}

type openBody struct {
	call  *Call
	ctx   context.Context
	body  io.Reader
	quiet time.Duration

	// reading is held during a Read.
	reading sync.Mutex
	closed  bool
	// failure is set if the client broke the body off, or stalled.
	failure error
}

func (b *openBody) Read(p []byte) (int, error) {
	b.reading.Lock()
	defer b.reading.Unlock()
	switch {
	case b.call.bodyRead.Load():
		return 0, io.EOF
	case b.closed:
		return 0, http.ErrBodyReadAfterClose
	case b.ctx.Err() != nil:
		return 0, context.Cause(b.ctx)
	}
	deadline := time.Now().Add(b.quiet)
	b.call.setReadDeadline(deadline)
	defer context.AfterFunc(b.ctx, b.interrupt)()
	n, err := b.body.Read(p)
	switch {
	case err == nil:
	case err == io.EOF:
		b.call.endBody()
	case !errors.Is(err, os.ErrDeadlineExceeded):
		b.failure = fmt.Errorf("%w: %w", upload.ErrIncomplete, err)
	case time.Now().Before(deadline):
		// This is our own interruption.
		err = http.ErrBodyReadAfterClose
	default:
		b.failure = Refuse(http.StatusRequestTimeout, "", "the body stalled for %s", b.quiet)
	}
	return n, cmp.Or(b.failure, err)
}

func (b *openBody) interrupt() {
	if !b.call.bodyRead.Load() {
		b.call.setReadDeadline(time.Now())
	}
}

// close returns once no Read is under way, as the server must have the connection to itself again.
func (b *openBody) close() {
	for !b.reading.TryLock() {
		b.interrupt()
		time.Sleep(time.Millisecond)
	}
	defer b.reading.Unlock()
	if !b.closed && !b.call.bodyRead.Load() {
		b.call.setReadDeadline(time.Now().Add(b.call.router.StallTimeout))
	}
	b.closed = true
}

// endStreams returns the failure of a streamed body, if the client caused one.
func (c *Call) endStreams() error {
	if c.stopGuard != nil {
		c.stopGuard()
	}
	if c.stream == nil {
		return nil
	}
	c.stream.close()
	return c.stream.failure
}

// breakOff ends the connection so that the client sees a failure. It does not return.
func (c *Call) breakOff() {
	// HTTP/1.0 has no chunks, so a plain close is how a whole reply ends. Only a reset differs.
	if !c.Request.ProtoAtLeast(1, 1) {
		if conn, _, err := c.control.Hijack(); err == nil {
			if secure, ok := conn.(*tls.Conn); ok {
				conn = secure.NetConn()
			}
			if tcp, ok := conn.(*net.TCPConn); ok {
				_ = tcp.SetLinger(0) // It fails only on a closed connection.
			}
			_ = conn.Close()
		}
	}
	panic(http.ErrAbortHandler)
}

// Hijack gives the connection to a route that switches protocols. It is closed when the call's context ends.
func (c *Call) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := c.control.Hijack()
	if err != nil {
		return nil, nil, err
	}
	c.status = http.StatusSwitchingProtocols
	context.AfterFunc(c.Context(), func() { _ = conn.Close() })
	return hijacked{conn, buffered.Reader}, buffered, nil
}

// hijacked also gives what the client had sent before the switch.
type hijacked struct {
	net.Conn
	buffered *bufio.Reader
}

func (h hijacked) Read(p []byte) (int, error) {
	if h.buffered.Buffered() > 0 {
		return h.buffered.Read(p)
	}
	return h.Conn.Read(p)
}
