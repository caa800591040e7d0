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

// listenForProxy opens a stream to the worker for each connection to the proxy's address, until c.stopProxy.
func (a *agent) listenForProxy(c *command) error {
	address := runtimes.ProxyAddress
	if !a.children.confined {
		address = "127.0.0.1:0" // The host's ports are shared.
	}
	listener, err := net.Listen("tcp4", address)
	if err != nil {
		return fmt.Errorf("listen for the proxy: %w", err)
	}
	c.Env = replaceAll(c.Env, runtimes.ProxyAddress, listener.Addr().String())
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
				a.proxy(c.ID, socket)
				open.Delete(socket)
				<-slots
			}()
		}
	})
	c.stopProxy = sync.OnceFunc(func() {
		close(stopped)
		_ = listener.Close()
		accepting.Wait()
		for socket := range open.Range {
			_ = socket.(wire.Socket).Close()
		}
	})
	return nil
}

// proxy ignores failures: they mean that the worker is gone, and then Serve is ending too.
func (a *agent) proxy(id uint32, socket wire.Socket) {
	stream, err := a.session.Open()
	if err == nil && stream.Send(wire.Message(wire.KindProxy, wire.Control{ID: id})) == nil {
		_ = stream.Splice(socket)
	}
}
