package gateway

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/tools"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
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
	release, err := g.toolCalls.Reserve(c.request.Context(), c.caller.ID, body.Content.Size())
	if err != nil {
		body.Close()
		return err
	}
	defer release()
	message, err := jsonstream.ReadCoarseOutline(body.Content)
	body.Close()
	if err != nil {
		return err
	}
	g.tools.Serve(c, c.request, message, tools.Client{Queue: queue, Reuse: c.caller.ReuseKey(), TraceParent: c.traceParent(), Results: toolResults{g, c}})
	return nil
}

// toolResults counts what tools load against the memory for answers. One request can hold several calls, which run at once.
type toolResults struct {
	gateway *Gateway
	call    *call
}

func (r toolResults) State(ctx context.Context, queue, id string) (jobs.Result, error) {
	return r.gateway.state(ctx, queue, id)
}

func (r toolResults) Use(ctx context.Context, queue, id string, use func(jobs.Result)) error {
	held := hold{gateway: r.gateway, token: r.call.caller.ID}
	defer held.release()
	result, err := held.load(ctx, queue, id)
	if err == nil {
		use(result)
	}
	return err
}

func (r toolResults) Reserve(ctx context.Context, size int64) error {
	held := &hold{gateway: r.gateway, token: r.call.caller.ID}
	err := held.reserve(ctx, size)
	context.AfterFunc(r.call.request.Context(), held.release)
	return err
}
