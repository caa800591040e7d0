package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type mcpCommand struct {
	queueFlag
	Servers app.ClientSettings `embed:"" group:"Servers"`
}

func (*mcpCommand) Help() string {
	return `An MCP client starts this command. With no server set, the embedded stack runs for as long as it does. A gateway serves the same tools at /mcp.

Examples:

	sandpit mcp
	sandpit mcp --nats-url nats://localhost:4222 --queue agents`
}

func (c *mcpCommand) Run(ctx context.Context, p *app.Process) error {
	return app.RunMCP(ctx, p, c.Servers, c.name())
}
