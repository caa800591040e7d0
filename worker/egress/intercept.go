package egress

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
)

// interception is a tunnel to a host that has a secret. The proxy reads each request in it, and sends it on over the tunnel's
// one connection to the host. Both connections end together, as in any tunnel.
type interception struct {
	*exchange
	step    *step
	origin  *originConn
	overTLS bool

	server    *http.Server
	transport *http.Transport
	// dialled is set once the transport has the origin, and answered once a response has come over that.
	dialled, answered atomic.Bool
}

// intercept answers a CONNECT, and serves the requests in the tunnel until it is closed.
func (s *step) intercept(ctx context.Context, current *exchange, w http.ResponseWriter, origin *originConn) {
	defer current.client.abort()
	buffered, err := current.establish(w)
	if err != nil {
		return
	}
	start, err := buffered.Peek(1)
	if err != nil {
		return
	}
	x := &interception{exchange: current, step: s, origin: origin, overTLS: startsTLS(start[0])}
	start, _ = buffered.Peek(buffered.Buffered())
	var conn net.Conn = resumedConn{current.client, io.MultiReader(bytes.NewReader(start), current.client)}
	if x.overTLS {
		secured := tls.Server(conn, &tls.Config{GetCertificate: x.certificate, NextProtos: []string{"http/1.1"}, SessionTicketsDisabled: true})
		if err := secured.HandshakeContext(ctx); err != nil {
			x.setVerdict(&verdict{reason: ReasonHandshakeFailed, allowed: true})
			return
		}
		conn = secured
	}
	x.transport = &http.Transport{DialContext: x.dial, DialTLSContext: x.dial, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes}
	defer x.transport.CloseIdleConnections()
	client := newClientConn(conn)
	x.server = s.newServer(client, func(w http.ResponseWriter, request *http.Request) {
		if refusal := x.handle(ctx, w, request); refusal != nil {
			x.setVerdict(refusal)
			w.Header().Set("Connection", "close")
			w.Header().Set("X-Sandpit-Reason", refusal.reason)
			http.Error(w, "sandpit: "+refusal.message, refusal.status)
		}
	})
	_ = x.server.Serve(&onceListener{client: client}) // It fails when the connection closes.
}

// resumedConn is a connection whose first bytes have been read already.
type resumedConn struct {
	*clientConn
	from io.Reader
}

func (c resumedConn) Read(data []byte) (int, error) { return c.from.Read(data) }

func (x *interception) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if !x.isServerName(hello.ServerName) {
		x.setVerdict(&verdict{reason: ReasonNameMismatch})
		return nil, errRefused
	}
	return x.step.secrets.Authority().issue(x.to.host)
}

// handle returns a verdict only if nothing was answered yet.
func (x *interception) handle(ctx context.Context, w http.ResponseWriter, request *http.Request) (failure *verdict) {
	// An opaque target would be sent as it is, and could name another host than Host does.
	if request.Method == http.MethodConnect || request.URL.Opaque != "" {
		return malformed("a request to a host that has a secret must name a path")
	}
	if named, err := parseTarget(request.Host, x.to.port); err != nil || named != x.to {
		return x.wrongHost()
	}
	bound, refusal := x.step.check(ctx, x.to)
	if refusal == nil {
		refusal = addSecrets(request, bound, x.overTLS)
	}
	if refusal != nil {
		return refusal
	}
	if request.URL.Scheme = "http"; x.overTLS {
		request.URL.Scheme = "https"
	}
	// Otherwise the server would swallow the rest of an upload once the host begins to answer.
	_ = http.NewResponseController(w).EnableFullDuplex()
	relay := x.newRelay(x.transport, func(err error) {
		if x.answered.Load() {
			panic(http.ErrAbortHandler) // The host has closed a connection that was kept alive. Clients know what to do about that.
		}
		if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
			failure = failed(ReasonCertificateInvalid, "%s has no valid certificate from the worker's roots or the operator's SANDPIT_EGRESS_CA", x.to)
		} else {
			failure = x.noResponse()
		}
	})
	relay.ModifyResponse = func(response *http.Response) error {
		if x.answered.Store(true); response.Close {
			x.server.SetKeepAlivesEnabled(false)
		}
		return nil
	}
	w.Header()["Content-Type"] = nil // Or net/http would guess one where the host sent none.
	relay.ServeHTTP(w, request)
	return failure
}

// dial gives the transport the connection that was checked, once.
func (x *interception) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	if x.dialled.Swap(true) {
		return nil, net.ErrClosed
	}
	conn := watchedConn{x.origin, func() { x.server.SetKeepAlivesEnabled(false) }}
	if !x.overTLS {
		return conn, nil
	}
	secured := tls.Client(conn, &tls.Config{ServerName: x.to.host, RootCAs: x.session.proxy.roots, NextProtos: []string{"http/1.1"}})
	if err := secured.HandshakeContext(ctx); err != nil {
		return nil, err
	}
	return secured, nil
}

// watchedConn tells when it is closed.
type watchedConn struct {
	net.Conn
	onClose func()
}

func (c watchedConn) Close() error {
	defer c.onClose()
	return c.Conn.Close()
}

// hideUnsolicited keeps what a host sends after a response out of the log. http.Transport quotes
// it there, and has no setting for that, and it may repeat the request.
var hideUnsolicited = sync.OnceFunc(func() { log.SetOutput(withoutUnsolicited{log.Writer()}) })

type withoutUnsolicited struct{ log io.Writer }

func (w withoutUnsolicited) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("Unsolicited response")) {
		return len(line), nil
	}
	return w.log.Write(line)
}
