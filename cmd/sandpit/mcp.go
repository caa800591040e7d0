package main

import (
	"context"
	"errors"
	"os"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/mcp"
	"github.com/sandpit-run/sandpit/worker/plan"
)

type mcpCommand struct {
	queueFlag
	Servers clientSettings `embed:"" group:"Servers"`
}

func (*mcpCommand) Help() string {
	return `An MCP client starts this command. With no server set, the embedded stack runs for as long as it does. A gateway serves the same tools at /mcp.

Examples:

	sandpit mcp
	sandpit mcp --nats-url nats://localhost:4222 --queue agents`
}

func (c *mcpCommand) Run(ctx context.Context, console *console) error {
	if c.Servers.embedded() && os.Getenv("SANDPIT_URL") != "" {
		return errors.New("SANDPIT_URL is set, but this command needs SANDPIT_NATS_URL; to use the gateway, give the MCP client its URL with /mcp at the end")
	}
	database := c.Servers.embedded() || c.Servers.DatabaseURL != ""
	serving, servers, err := c.Servers.open(ctx, console, needs{nats: true, database: database, worker: true, workerEnv: []string{"SANDPIT_QUEUES=" + c.name()}})
	if err != nil {
		return stoppedCleanly(ctx, err)
	}
	defer servers.Close()
	server := mcp.Server{Broker: servers.broker, Languages: builtInLanguages, Version: buildVersion(), Log: console.log}
	if database {
		server.Languages = (&intake.Offers{Store: servers.store}).Languages
	}
	err = server.ServeStream(serving, mcp.Client{Queue: c.name(), Runtime: runtimeAskedByShell()}, console.stdin, console.stdout)
	return stoppedCleanly(ctx, errors.Join(err, context.Cause(serving)))
}

// builtInLanguages stands in for the workers' offers, which only the database has.
func builtInLanguages(context.Context, string) ([]intake.Language, error) {
	return intake.Languages(plan.Offer{Policy: plan.DefaultPolicy()}), nil
}
