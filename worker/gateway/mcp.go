package gateway

import (
	"bytes"
	"io"

	"github.com/sandpit-run/sandpit/worker/gateway/tools"
)

// mcp serves the Model Context Protocol, for the caller's queue.
func (g *Gateway) mcp(c *call) error {
	queue, err := c.caller.Queue(c.query.Get("queue"))
	if err != nil {
		return err
	}
	body, err := g.receive(c, tools.MaxMessageBytes)
	if err != nil {
		return err
	}
	release, err := g.toolCalls.Reserve(c.request.Context(), c.caller.ID, int64(len(body.Data)))
	body.Close()
	if err != nil {
		return err
	}
	defer release()
	request := c.request.Clone(c.request.Context())
	request.Body = io.NopCloser(bytes.NewReader(body.Data))
	g.tools.Serve(c, request, tools.Client{Queue: queue, Reuse: c.caller.ReuseKey(), TraceParent: c.traceParent()})
	return nil
}
