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

// clientConn is a connection from the sandbox. A multiplexed stream's Close may leave a Read blocked
// until the other end closes too, and that end is hostile, so Close here also expires the deadlines for good.
type clientConn struct {
	net.Conn
	mu     sync.Mutex
	closed chan struct{}
}

func newClientConn(conn net.Conn) *clientConn {
	return &clientConn{Conn: conn, closed: make(chan struct{})}
}

func (c *clientConn) Close() error {
	return c.whileOpen(func() error {
		defer close(c.closed)
		return errors.Join(c.Conn.SetDeadline(time.Unix(1, 0)), c.Conn.Close())
	})
}

func (c *clientConn) abort() { _ = c.Close() }

func (c *clientConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c *clientConn) SetDeadline(t time.Time) error {
	return c.whileOpen(func() error { return c.Conn.SetDeadline(t) })
}

func (c *clientConn) SetReadDeadline(t time.Time) error {
	return c.whileOpen(func() error { return c.Conn.SetReadDeadline(t) })
}

func (c *clientConn) SetWriteDeadline(t time.Time) error {
	return c.whileOpen(func() error { return c.Conn.SetWriteDeadline(t) })
}

func (c *clientConn) whileOpen(do func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-c.closed:
		return net.ErrClosed
	default:
		return do()
	}
}

// reply sends a refusal and closes the connection.
func (c *clientConn) reply(refusal *verdict, linger time.Duration) {
	defer c.abort()
	_ = c.SetWriteDeadline(time.Now().Add(replyTimeout))
	if _, err := io.WriteString(c, refusal.response()); err != nil {
		return
	}
	_ = c.CloseWrite()
	_ = c.SetReadDeadline(time.Now().Add(linger))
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
