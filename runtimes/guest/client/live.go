package client

import (
	"context"
	"net"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// SetLimits is the guest's part of runtimes.Live's. The caller raises the limits around the guest before, and lowers them after.
func (c *Client) SetLimits(ctx context.Context, size runtimes.Size) error {
	if size.MemoryMB <= 0 || size.CPUs <= 0 || size.Pids <= 0 {
		return refuse("a sandbox's memory, CPUs and processes must be above 0")
	}
	return c.settle(ctx, func(ctx context.Context) error {
		_, err := c.ask(ctx, wire.KindSetLimits, size)
		return err
	})
}

// SetProxy is part of runtimes.Live. Nil also closes the connections that are open.
func (c *Client) SetProxy(ctx context.Context, serve func(net.Conn)) error {
	return c.settle(ctx, func(ctx context.Context) error {
		c.mutex.Lock()
		c.sandboxProxy.serve, c.hadProxy = serve, c.hadProxy || serve != nil
		if serve == nil {
			c.sandboxProxy.closeAll()
		}
		c.mutex.Unlock()
		_, err := c.ask(ctx, wire.KindSetProxy, wire.Switch{On: serve != nil})
		return err
	})
}

// Freeze is part of runtimes.Live. Start and Launch then wait for Thaw.
func (c *Client) Freeze(ctx context.Context) error { return c.setFrozen(ctx, true) }

// Thaw is part of runtimes.Live.
func (c *Client) Thaw(ctx context.Context) error { return c.setFrozen(ctx, false) }

func (c *Client) setFrozen(ctx context.Context, frozen bool) error {
	return c.settle(ctx, func(ctx context.Context) error {
		c.starting.Lock()
		defer c.starting.Unlock()
		_, err := c.ask(ctx, wire.KindFreeze, wire.Switch{On: frozen})
		if err == nil {
			c.noteFrozen(frozen)
		}
		return err
	})
}

func (c *Client) noteFrozen(frozen bool) {
	switch {
	case frozen && c.thawed == nil:
		c.thawed = make(chan struct{})
	case !frozen && c.thawed != nil:
		close(c.thawed)
		c.thawed = nil
	}
}

// holdThawed waits while the sandbox is frozen, and keeps it from being frozen until release.
func (c *Client) holdThawed(ctx context.Context) (release func(), err error) {
	for {
		c.starting.RLock()
		thawed := c.thawed
		if thawed == nil {
			return c.starting.RUnlock, nil
		}
		c.starting.RUnlock()
		select {
		case <-thawed:
		case <-c.done:
			return nil, c.failure
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// settle makes changes to the guest's state in turn. One that has begun goes on if ctx ends, so it never overtakes the next.
func (c *Client) settle(ctx context.Context, change func(context.Context) error) error {
	if err := c.changes.take(ctx); err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() {
		defer c.changes.release()
		result <- change(context.WithoutCancel(ctx))
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Usage is part of runtimes.Live.
func (c *Client) Usage(ctx context.Context) (usage runtimes.Usage, err error) {
	reply, err := c.ask(ctx, wire.KindUsage, struct{}{})
	if err != nil {
		return usage, err
	}
	if u := reply.Usage; u == nil || u.CPU < 0 || min(u.MemoryBytes, u.DiskBytes) < 0 || max(u.MemoryBytes, u.DiskBytes) >= petabyte {
		return usage, c.fail(impossible("usage"))
	}
	if usage = runtimes.Usage(*reply.Usage); c.cpuUsed != nil {
		usage.CPU, err = c.cpuUsed(ctx)
	}
	return usage, err
}
