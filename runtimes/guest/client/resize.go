package client

import (
	"context"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Resize is that of a sandbox whose limits are fixed.
func (c *Client) Resize(_ context.Context, size runtimes.Size) error {
	if size != c.size || c.hasRun() {
		return runtimes.ErrFixedSize
	}
	return nil
}

// hasRun reports whether there has been a step since the start or the last scrub.
func (c *Client) hasRun() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.lastStep != nil
}
