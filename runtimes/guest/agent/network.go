//go:build linux

package agent

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// dialTimeout is for a server whose backlog is full. It is well within the worker's patience.
const dialTimeout = 3 * time.Second

// dial tries both loopback addresses, as a server that listens on localhost may have taken either.
func (a *agent) dial(r *request, request wire.Dial) (wire.Reply, error) {
	a.monitor.wake() // The server may be about to use more.
	var firstErr error
	for _, host := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		conn, err := net.DialTimeout("tcp", netip.AddrPortFrom(host, request.Port).String(), dialTimeout)
		if socket, connected := conn.(wire.Socket); connected {
			r.socket = socket
			return wire.Reply{}, nil
		}
		if firstErr == nil {
			firstErr = err
		}
	}
	return wire.Reply{}, refused(firstErr)
}

// sandboxProxy is a live sandbox's, which belongs to no command.
type sandboxProxy struct {
	mutex   sync.Mutex
	address string
	// stop is nil while it is off.
	stop func()
}

func (a *agent) setProxy(r *request, proxy wire.Switch) (none wire.Reply, err error) {
	p := &a.sandboxProxy
	p.mutex.Lock()
	defer p.mutex.Unlock()
	switch {
	case r.session != a.session.Load():
		err = wire.ErrReplaced
	case proxy.On && p.stop == nil:
		p.address, p.stop, err = a.listenForProxy(r.session, wire.SandboxProxy)
	case !proxy.On && p.stop != nil:
		p.stop()
		p.stop = nil
	}
	return none, refused(err)
}

// addTo changes a command's variables only in an unconfined guest, whose proxy has another address.
func (p *sandboxProxy) addTo(env []string) []string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.stop == nil {
		return env
	}
	return replaceAll(env, runtimes.ProxyAddress, p.address)
}

// listenForProxy opens a stream to the worker for each connection to the proxy's address, until stop.
func (a *agent) listenForProxy(session *wire.Session, id uint32) (address string, stop func(), err error) {
	address = runtimes.ProxyAddress
	if !a.children.confined {
		address = "127.0.0.1:0" // The host's ports are shared.
	}
	listener, err := net.Listen("tcp4", address)
	if err != nil {
		return "", nil, fmt.Errorf("listen for the proxy: %w", err)
	}
	slots, stopped := make(chan struct{}, wire.MaxProxied), make(chan struct{})
	var accepting sync.WaitGroup
	var open sync.Map
	accepting.Go(func() {
		for {
			select {
			case slots <- struct{}{}:
			case <-stopped:
				return
			}
			conn, _ := listener.Accept()
			socket, accepted := conn.(wire.Socket)
			if !accepted {
				return
			}
			open.Store(socket, nil)
			go func() {
				proxy(session, id, socket)
				open.Delete(socket)
				<-slots
			}()
		}
	})
	return listener.Addr().String(), sync.OnceFunc(func() {
		close(stopped)
		_ = listener.Close()
		accepting.Wait()
		for socket := range open.Range {
			_ = socket.(wire.Socket).Close()
		}
	}), nil
}

// proxy ignores failures: they mean that the worker is gone.
func proxy(session *wire.Session, id uint32, socket wire.Socket) {
	defer func() { _ = socket.Close() }()
	stream, err := session.Open()
	if err == nil && stream.Send(wire.Message(wire.KindProxy, wire.Control{ID: id})) == nil {
		_ = stream.Splice(socket)
	}
}
