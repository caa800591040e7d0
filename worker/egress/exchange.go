package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

var errByteLimit = errors.New("the job's byte limit is reached")

// exchange is one tunnel or one plain request. It is recorded once, when it ends.
type exchange struct {
	session        *Session
	client         *clientConn
	to             target
	sent, received atomic.Int64
	verdict        atomic.Pointer[verdict]
}

// setVerdict keeps only the first verdict, as any later one is a consequence of it.
func (x *exchange) setVerdict(v *verdict) { x.verdict.CompareAndSwap(nil, v) }

func (x *exchange) record() {
	record := jobs.Egress{
		Host: x.to.host, Port: x.to.port, Allowed: true, Reason: ReasonAllowed, Count: 1,
		BytesSent: x.sent.Load(), BytesReceived: x.received.Load(),
	}
	if v := x.verdict.Load(); v != nil {
		record.Allowed, record.Reason = v.allowed, v.reason
	}
	x.session.record(record)
}

// originConn is the outward connection of an exchange, held to the job's byte and idle limits.
type originConn struct {
	net.Conn
	exchange *exchange

	mu      sync.Mutex
	stopped bool
	idle    *time.Timer
}

func (x *exchange) meter(conn net.Conn) *originConn {
	origin := &originConn{Conn: conn, exchange: x}
	origin.mu.Lock()
	defer origin.mu.Unlock()
	origin.idle = time.AfterFunc(x.session.proxy.limits.Idle, func() { origin.closeAtLimit(ReasonIdleTimeout) })
	return origin
}

func (o *originConn) Read(data []byte) (int, error) {
	n, err := o.Conn.Read(data)
	granted := o.takeBytes(n, &o.exchange.received)
	if granted < n {
		o.closeAtLimit(ReasonByteLimit)
		return granted, errByteLimit
	}
	return n, err
}

func (o *originConn) Write(data []byte) (int, error) {
	granted := o.takeBytes(len(data), &o.exchange.sent)
	n, err := o.Conn.Write(data[:granted])
	if granted < len(data) {
		o.closeAtLimit(ReasonByteLimit)
		return n, errByteLimit
	}
	return n, err
}

func (o *originConn) takeBytes(wanted int, counter *atomic.Int64) int {
	granted := o.exchange.session.takeBytes(wanted)
	counter.Add(int64(granted))
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.stopped {
		o.idle.Reset(o.exchange.session.proxy.limits.Idle)
	}
	return granted
}

// closeAtLimit ends an exchange that ran into a limit. The client is closed too, as it may be the side that is stuck.
func (o *originConn) closeAtLimit(reason string) {
	o.exchange.setVerdict(&verdict{reason: reason, allowed: true})
	o.exchange.client.abort()
	o.stop()
}

func (o *originConn) stop() {
	o.mu.Lock()
	o.stopped = true
	o.idle.Stop()
	o.mu.Unlock()
	_ = o.Close()
}

// forward carries one plain request over a connection that is already checked and open.
func (x *exchange) forward(w http.ResponseWriter, request *http.Request, origin *originConn) (failure *verdict) {
	transport := &http.Transport{
		DialContext:            func(context.Context, string, string) (net.Conn, error) { return origin, nil },
		Proxy:                  http.ProxyURL(x.session.proxy.dialer.forwardingProxy()),
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
	w.Header()["Content-Type"] = nil // Or net/http would guess one where the host sent none.
	x.newRelay(transport, func(error) { failure = x.noResponse() }).ServeHTTP(w, request)
	return failure
}

// newRelay passes a request on to the exchange's host. A redirect goes back to the client, whose next request is checked afresh.
func (x *exchange) newRelay(transport *http.Transport, fail func(error)) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // ReverseProxy drops the parameters that it cannot parse.
			r.Out.URL.Host = x.to.String()
		},
		Transport:     transport,
		FlushInterval: -1,
		ErrorLog:      discardLog,
		ErrorHandler: func(_ http.ResponseWriter, request *http.Request, err error) {
			if request.Context().Err() != nil {
				panic(http.ErrAbortHandler) // The client left, which is no failure of the host's.
			}
			fail(err)
		},
	}
}

// noResponse leaves out the error, which may quote what the host sent.
func (x *exchange) noResponse() *verdict {
	return failed(ReasonConnectFailed, "%s gave no valid HTTP response", x.to)
}

// These are the values of jobs.Egress.Reason.
const (
	ReasonAllowed = "allowed"

	ReasonNotInJobList      = "not_in_job_list"
	ReasonNotInOperatorList = "not_in_operator_list"
	ReasonAddressDenied     = "address_denied"
	ReasonNameMismatch      = "server_name_mismatch"
	ReasonBadRequest        = "bad_request"
	ReasonConnectionLimit   = "connection_limit"
	ReasonByteLimit         = "byte_limit"
	ReasonSecretRefused     = "secret_refused"

	ReasonResolveFailed = "resolve_failed"
	ReasonConnectFailed = "connect_failed"
	ReasonIdleTimeout   = "idle_timeout"

	ReasonHandshakeFailed    = "handshake_failed"
	ReasonCertificateInvalid = "certificate_invalid"
	ReasonSecretUnavailable  = "secret_unavailable"
)

// verdict is why an exchange was refused or cut short.
type verdict struct {
	reason string
	// allowed is set when the policy let the exchange through, and something else ended it.
	allowed bool
	status  int
	// message goes to the sandbox, so it holds no resolved address and nothing about the upstream proxy.
	message string
}

func denied(reason, format string, args ...any) *verdict {
	return &verdict{reason: reason, status: http.StatusForbidden, message: fmt.Sprintf(format, args...)}
}

func failed(reason, format string, args ...any) *verdict {
	return &verdict{reason: reason, allowed: true, status: http.StatusBadGateway, message: fmt.Sprintf(format, args...)}
}

func malformed(message string) *verdict {
	return &verdict{reason: ReasonBadRequest, status: http.StatusBadRequest, message: message}
}

// response repeats the message in the status line: of a refused CONNECT, most clients show nothing else.
func (v *verdict) response() string {
	body := "sandpit: " + v.message + "\n"
	return fmt.Sprintf("HTTP/1.1 %d %s: %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"+
		"X-Sandpit-Reason: %s\r\nConnection: close\r\n\r\n%s",
		v.status, http.StatusText(v.status), v.message, len(body), v.reason, body)
}

const (
	// lingerTime lets a client finish its upload, as most read the refusal only then.
	lingerTime   = 5 * time.Second
	replyTimeout = 5 * time.Second
)

// clientConn is a connection from the sandbox, which tells when it has been closed.
type clientConn struct {
	net.Conn
	once   sync.Once
	closed chan struct{}
}

func newClientConn(conn net.Conn) *clientConn {
	return &clientConn{Conn: conn, closed: make(chan struct{})}
}

func (c *clientConn) Close() error {
	defer c.once.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

func (c *clientConn) abort() { _ = c.Close() }

func (c *clientConn) CloseWrite() error { return closeWrite(c.Conn) }

// reply sends a refusal and closes the connection.
func (c *clientConn) reply(refusal *verdict) {
	defer c.abort()
	_ = c.SetWriteDeadline(time.Now().Add(replyTimeout))
	if _, err := io.WriteString(c, refusal.response()); err != nil {
		return
	}
	_ = c.CloseWrite()
	_ = c.SetReadDeadline(time.Now().Add(lingerTime))
	_, _ = io.Copy(io.Discard, c)
}

// closeWrite passes an end of input on, where the connection can do that and stay readable.
func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// onceListener gives an http.Server one connection, and keeps it serving until that is closed.
type onceListener struct {
	client *clientConn
	given  bool
}

func (l *onceListener) Accept() (net.Conn, error) {
	if !l.given {
		l.given = true
		return l.client, nil
	}
	<-l.client.closed
	return nil, net.ErrClosed
}

func (l *onceListener) Close() error   { return nil }
func (l *onceListener) Addr() net.Addr { return l.client.LocalAddr() }
