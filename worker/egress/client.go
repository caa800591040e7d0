package egress

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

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
