package client

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// Resize is part of runtimes.Life. Only a cell can change.
func (c *Client) Resize(ctx context.Context, size runtimes.Size) error {
	// The room that the guest has set aside for a larger input counts as use, if it would not fit.
	used := c.hasRun() || c.size.CarryMB > size.DiskMB+size.CarryMB
	unchanged := size == c.size && !used
	switch {
	case c.limit == nil && unchanged:
		return nil
	case c.limit == nil:
		return runtimes.ErrFixedSize
	case used:
		// The limits can only be lowered once the use fits.
		if err := c.tell(ctx, longPatience*c.patience, wire.Frame{Kind: wire.KindClear}); err != nil {
			return err
		}
	}
	if err := c.limit(ctx, size, used); err != nil || unchanged {
		return err
	}
	c.size = size
	return c.tell(ctx, c.patience, wire.Message(wire.KindSetSize, wire.SetSize{Size: size, MemoryCap: c.memoryCap()}))
}

// tell makes a request of a job's that has nothing but a reply.
func (c *Client) tell(ctx context.Context, budget time.Duration, request wire.Frame) error {
	return c.stepRequest(ctx, budget, func(call *call) error {
		_, err := call.exchange(request)
		return err
	})
}

// hasRun reports whether there has been a step or a copy since the start or the last scrub.
func (c *Client) hasRun() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.lastStep != nil || c.hadCopy
}
