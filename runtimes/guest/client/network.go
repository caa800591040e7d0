package client

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// Dial is part of runtimes.Dialer. It gives one end of a socket pair: a real connection, with deadlines and half-closing.
func (c *Client) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	ours, theirs, err := guest.SocketPair()
	if err != nil {
		return nil, fmt.Errorf("make a connection: %w", err)
	}
	closeBoth := func() { _, _ = ours.Close(), theirs.Close() }
	if !c.dialled.tryTake() {
		closeBoth()
		return nil, tooMany(c.dialled, "connections")
	}
	dial := &call{client: c, ctx: ctx, budget: c.patience}
	err = dial.run(func(call *call) error {
		reply, err := call.exchange(wire.Message(wire.KindDial, wire.Dial{Port: port}))
		if err != nil {
			return err
		}
		return refusal(reply)
	})
	if err == nil {
		err = ctx.Err() // The stream may have been interrupted just after the reply.
		dial.replied = false
	}
	if err != nil {
		closeBoth()
		go dial.close(c.dialled)
		return nil, err
	}
	go func() {
		defer c.dialled.release()
		c.splice(dial.stream, ours)
	}()
	return dialledConn{theirs, dial.stream}, nil
}

// dialledConn tells Close from CloseWrite, which look alike at the socket's other end.
type dialledConn struct {
	*net.UnixConn
	stream *wire.Stream
}

// Close still delivers what has been written, but waits for no answer.
func (d dialledConn) Close() error {
	d.stream.StopReading()
	return d.UnixConn.Close()
}

// splice also ends with the sandbox, though the socket's other end may have stopped reading.
func (c *Client) splice(stream *wire.Stream, socket wire.Socket) {
	spliced := make(chan struct{})
	defer close(spliced)
	go func() {
		select {
		case <-c.done:
			_ = socket.Close()
		case <-spliced:
		}
	}()
	if err := stream.Splice(socket); err != nil {
		_ = c.fail(err)
	}
}

// proxy is a command's, or a live sandbox's. The client's mutex guards it.
type proxy struct {
	serve func(net.Conn)
	open  map[net.Conn]bool
}

func (p *proxy) closeAll() {
	for conn := range p.open {
		_ = conn.Close()
	}
}

// acceptProxied serves the streams that the guest opens, and returns why the connection ended.
func (c *Client) acceptProxied() error {
	for {
		stream, err := c.session.Accept()
		if err != nil {
			return err
		}
		c.mutex.Lock()
		allowed := c.hadProxy
		c.mutex.Unlock()
		if !allowed || !c.proxied.tryTake() {
			return fmt.Errorf("%w: a connection to the proxy that is not allowed", wire.ErrProtocol)
		}
		go func() {
			defer c.proxied.release()
			if err := c.serveProxied(stream); err != nil {
				_ = c.fail(err)
			}
		}()
	}
}

func (c *Client) serveProxied(stream *wire.Stream) error {
	var request wire.Control
	frame, err := stream.Next()
	switch {
	case errors.Is(err, ErrLost):
		return err
	case err != nil || frame.Kind != wire.KindProxy || frame.Decode(&request) != nil:
		return frame.Unexpected()
	}
	ours, theirs, err := guest.SocketPair()
	if err != nil {
		return fmt.Errorf("open a connection to the proxy: %w", err)
	}
	c.mutex.Lock()
	var owner *proxy
	if request.ID == wire.SandboxProxy {
		owner = &c.sandboxProxy
	} else if p := c.running[request.ID]; p != nil {
		owner = &p.proxy
	}
	if owner != nil && owner.serve != nil {
		serve := owner.serve
		owner.open[ours] = true
		defer func() {
			c.mutex.Lock()
			defer c.mutex.Unlock()
			delete(owner.open, ours)
		}()
		go func() {
			defer func() { _ = theirs.Close() }()
			serve(theirs)
		}()
	} else { // The proxy ended while its connection was on the way.
		_, _ = ours.Close(), theirs.Close()
	}
	c.mutex.Unlock()
	c.splice(stream, ours)
	return nil
}
