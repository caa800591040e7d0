package fleet

import (
	"errors"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Link is a proxy between one client and one server, which can fail as a network does. Unlike the usual tools for
// that, it carries Unix sockets and half-closed connections, both of which Docker uses.
type Link struct {
	listener net.Listener
	dial     func() (net.Conn, error)

	mu      sync.Mutex
	changed *sync.Cond
	state   linkState
	conns   map[net.Conn]bool
}

type linkState int

const (
	linkUp linkState = iota
	linkCut
	linkStalled
)

func newLink(t testing.TB, network, address string, upstream func() string) *Link {
	listener, err := net.Listen(network, address)
	must.Succeed(t, err)
	l := &Link{listener: listener, conns: map[net.Conn]bool{}}
	l.changed = sync.NewCond(&l.mu)
	l.dial = func() (net.Conn, error) { return net.Dial(network, upstream()) }
	var group sync.WaitGroup
	group.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			group.Go(func() { l.carry(client) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		l.Cut()
		group.Wait()
	})
	return l
}

// Cut closes every connection, and each new one at once, as a server that has gone does.
func (l *Link) Cut() { l.set(linkCut) }

// Stall holds back all bytes and closes nothing, as a broken route does. They arrive late, after Restore.
func (l *Link) Stall() { l.set(linkStalled) }

// Restore ends a Cut or a Stall.
func (l *Link) Restore() { l.set(linkUp) }

func (l *Link) address() string { return l.listener.Addr().String() }

func (l *Link) set(state linkState) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = state
	l.changed.Broadcast()
	if state == linkCut {
		for conn := range l.conns {
			_ = conn.Close()
		}
	}
}

// passable waits out a stall.
func (l *Link) passable() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.state == linkStalled {
		l.changed.Wait()
	}
	return l.state == linkUp
}

// track has Cut close conn. The caller defers the function that it returns.
func (l *Link) track(conn net.Conn) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[conn] = true
	if l.state == linkCut {
		_ = conn.Close()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.conns, conn)
		_ = conn.Close()
	}
}

func (l *Link) carry(client net.Conn) {
	defer l.track(client)()
	if !l.passable() {
		return
	}
	server, err := l.dial()
	if err != nil {
		return
	}
	defer l.track(server)()
	var directions sync.WaitGroup
	directions.Go(func() { l.forward(server, client) })
	l.forward(client, server)
	directions.Wait()
}

func (l *Link) forward(to, from net.Conn) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if !l.passable() {
			err = net.ErrClosed
		} else if n > 0 {
			_, err = to.Write(buffer[:n])
		}
		if errors.Is(err, io.EOF) {
			_ = to.(interface{ CloseWrite() error }).CloseWrite()
			return
		}
		if err != nil {
			_, _ = to.Close(), from.Close()
			return
		}
	}
}
