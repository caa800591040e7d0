package sandboxio

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"unicode"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

// Client reaches one live sandbox. It keeps nothing between calls, and is safe for concurrent use.
// A refusal is an *Error, and an error of Dial is passed on as it is. What a call opens lasts until it is closed or ctx ends.
// A stream that is cut fails with an error other than io.EOF.
type Client struct {
	Dial func(ctx context.Context) (net.Conn, error)
	// Queue and ID are needed only to sign requests, so that history says which token started a process.
	Queue, ID string
}

// RoundTrip sends a request for one of the package's routes, but for a tunnel. The reply is as hostile as the sandbox.
func (c Client) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Close = true
	if signature := sender.Sign(request.Context(), sender.Processes(c.Queue, c.ID)); signature != "" {
		request.Header.Set(sender.Header, signature)
	}
	call, response, err := c.send(request)
	if err != nil {
		return nil, err
	}
	call.body, response.Body = response.Body, call
	return response, nil
}

// Port connects to a TCP port inside. The connection outlives ctx, and has CloseWrite.
func (c Client) Port(ctx context.Context, port uint16) (net.Conn, error) {
	request, err := newRequest(ctx, http.MethodGet, "/tunnels/"+strconv.Itoa(int(port)), nil, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", "tcp")
	call, response, err := c.send(request) //nolint:bodyclose // The call owns the connection.
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		defer func() { _ = call.Close() }()
		return nil, refusal(response)
	}
	if !call.unwatch() {
		return nil, ctx.Err()
	}
	return &tunnel{Conn: call.conn, reader: call.reader}, nil
}

// Samples gives the sandbox's recent use of resources, oldest first.
func (c Client) Samples(ctx context.Context) ([]Sample, error) {
	list, err := ask[SampleList](ctx, c, http.MethodGet, "/samples", nil, nil)
	return list.Samples, err
}

// tunnel first gives the bytes that were read along with the reply's head.
type tunnel struct {
	net.Conn
	reader *bufio.Reader
}

func (t *tunnel) Read(p []byte) (int, error) { return t.reader.Read(p) }

func (t *tunnel) CloseWrite() error {
	if half, ok := t.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// call is one request's connection, and reads as its reply's body.
type call struct {
	ctx     context.Context
	conn    net.Conn
	reader  *bufio.Reader
	body    io.Reader
	unwatch func() bool
}

func (c *call) Read(p []byte) (int, error) {
	n, err := c.body.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // Only the bare error is a clean end.
		err = c.cut(err)
	}
	return n, err
}

func (c *call) Close() error {
	c.unwatch()
	abort(c.conn)
	return nil
}

// abort does not wait to deliver a request that nobody wants any more.
func abort(conn net.Conn) {
	if link, ok := conn.(interface{ Abort() }); ok {
		link.Abort()
	}
	_ = conn.Close()
}

func (c *call) cut(err error) error {
	if c.ctx.Err() != nil {
		return c.ctx.Err()
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("the connection to the sandbox was cut: %w", err)
}

// send reads the reply while it writes the request, as a refusal can come before all of a body has gone.
func (c Client) send(request *http.Request) (*call, *http.Response, error) {
	const maxHeadBytes = 16 << 10
	ctx := request.Context()
	conn, err := c.Dial(ctx)
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, nil, err
	}
	head := &io.LimitedReader{R: conn, N: maxHeadBytes}
	call := &call{ctx: ctx, conn: conn, reader: bufio.NewReader(head), unwatch: context.AfterFunc(ctx, func() { abort(conn) })}
	source := &source{ReadCloser: request.Body, conn: conn}
	if request.Body != nil && request.Body != http.NoBody {
		request.Body = source
	}
	// If the connection fails, the reading says so.
	go func() { _ = request.Write(conn) }()
	response, err := http.ReadResponse(call.reader, request)
	if err != nil {
		_ = call.Close()
		if failure := source.failure.Load(); failure != nil {
			return nil, nil, *failure
		}
		return nil, nil, call.cut(err)
	}
	head.N = math.MaxInt64
	return call, response, nil
}

// source cuts the connection if a request's body cannot be read, so that a part is not taken for the whole.
type source struct {
	io.ReadCloser
	conn    net.Conn
	failure atomic.Pointer[error]
}

func (s *source) Read(p []byte) (int, error) {
	n, err := s.ReadCloser.Read(p)
	if err != nil && err != io.EOF {
		s.failure.Store(&err)
		abort(s.conn)
	}
	return n, err
}

// newRequest sends a body that is not a reader as JSON.
func newRequest(ctx context.Context, method, path string, query url.Values, body any) (*http.Request, error) {
	var content io.Reader
	switch body := body.(type) {
	case nil:
	case io.Reader:
		// The reader stays the caller's to close.
		content = io.NopCloser(body)
	default:
		data, err := json.Marshal(body)
		if err != nil {
			return nil, err
		}
		content = bytes.NewReader(data)
	}
	return http.NewRequestWithContext(ctx, method, "http://sandbox"+path+"?"+query.Encode(), content)
}

// open gives the body of a reply that is no refusal.
func (c Client) open(ctx context.Context, method, path string, query url.Values, body any) (io.ReadCloser, error) {
	request, err := newRequest(ctx, method, path, query, body)
	if err != nil {
		return nil, err
	}
	response, err := c.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 != 2 {
		defer func() { _ = response.Body.Close() }()
		return nil, refusal(response)
	}
	return response.Body, nil
}

// tell is for a request whose reply has no content.
func (c Client) tell(ctx context.Context, method, path string, query url.Values, body any) error {
	reply, err := c.open(ctx, method, path, query, body)
	if err == nil {
		_ = reply.Close()
	}
	return err
}

func ask[T any](ctx context.Context, c Client, method, path string, query url.Values, body any) (answer T, err error) {
	reply, err := c.open(ctx, method, path, query, body)
	if err != nil {
		return answer, err
	}
	defer func() { _ = reply.Close() }()
	data, err := io.ReadAll(io.LimitReader(reply, MaxReplyBytes+1))
	if err != nil {
		return answer, err
	}
	// An empty entry takes far more room as a struct than as text.
	if len(data) > MaxReplyBytes || bytes.Count(data, []byte(",")) > 12*MaxEntries {
		return answer, &Error{KindTooLarge, "the sandbox's reply is too large"}
	}
	if err := json.Unmarshal(data, &answer); err != nil {
		return answer, fmt.Errorf("read the sandbox's reply: %w", err)
	}
	return answer, nil
}

func refusal(response *http.Response) error {
	const maxRefusalBytes = 64 << 10
	var refused Error
	if json.NewDecoder(io.LimitReader(response.Body, maxRefusalBytes)).Decode(&refused) != nil || refused.Message == "" {
		refused = Error{Message: fmt.Sprintf("the sandbox's worker answered with status %d", response.StatusCode)}
	}
	return refused.tamed()
}

// tamed has a known kind, and a message that is short and safe to print.
func (e Error) tamed() *Error {
	if _, ok := kinds[e.Kind]; !ok {
		e.Kind = KindUnavailable
	}
	e.Message = strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, fmt.Sprintf("%.1000s", e.Message))
	return &e
}

// frames reads a stream of Frames.
type frames struct {
	body  io.Closer
	lines *bufio.Scanner
}

// openFrames also reads the first.
func (c Client) openFrames(ctx context.Context, method, path string, query url.Values, body any, isFirst func(Frame) bool) (frames, Frame, error) {
	reply, err := c.open(ctx, method, path, query, body)
	if err != nil {
		return frames{}, Frame{}, err
	}
	stream := frames{body: reply, lines: bufio.NewScanner(reply)}
	stream.lines.Buffer(nil, MaxFrameBytes)
	first, err := stream.next(isFirst)
	if err != nil {
		_ = reply.Close()
	}
	return stream, first, err
}

// next skips the frames that are not wanted, as a later version may add some. It never gives io.EOF.
func (f frames) next(wanted func(Frame) bool) (Frame, error) {
	for f.lines.Scan() {
		var frame Frame
		switch err := json.Unmarshal(f.lines.Bytes(), &frame); {
		case err != nil && f.lines.Err() != nil:
			return Frame{}, f.lines.Err()
		case err != nil:
			return Frame{}, fmt.Errorf("read the sandbox's stream: %w", err)
		case frame.Failure != nil:
			return Frame{}, frame.Failure.tamed()
		case wanted(frame):
			return frame, nil
		}
	}
	if err := f.lines.Err(); err != nil {
		return Frame{}, err
	}
	return Frame{}, fmt.Errorf("the sandbox's stream stopped short: %w", io.ErrUnexpectedEOF)
}
