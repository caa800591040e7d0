package client

import (
	"context"
	"sync"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// Suspend brings the connection to rest, so that a copy of the guest can take a new one. Until resume, which is
// idempotent, all other calls wait, and no time counts against the guest. The client may be closed without resume.
func (c *Client) Suspend(ctx context.Context) (resume func() error, err error) {
	if err := c.suspensions.take(ctx); err != nil {
		return nil, err
	}
	// A rest cannot be given up halfway, but it is quick.
	stop := c.silentAfter(longPatience * c.patience)
	wake, err := c.session.Rest()
	if stop(); err != nil {
		c.suspensions.release()
		return nil, c.fail(err)
	}
	goOn, resumed := c.clock.stand(), make(chan struct{})
	resume = sync.OnceValue(func() error {
		defer c.suspensions.release()
		close(resumed)
		goOn()
		if err := wake(); err != nil {
			return c.fail(err)
		}
		return nil
	})
	go func() {
		select {
		case <-c.done:
			_ = resume()
		case <-resumed:
		}
	}()
	return resume, nil
}

// adopt is the first request to a copy of a guest that was suspended.
func (c *Client) adopt(call *call) error {
	reply, err := call.exchange(wire.Message(wire.KindAdopt, wire.Adopt{Version: wire.Version}))
	if err != nil {
		return err
	}
	if reply.Adopted == nil {
		return impossible("state")
	}
	c.HasRoot, c.lastID = reply.Root, reply.Adopted.LastID
	c.noteFrozen(reply.Adopted.Frozen)
	return nil
}
