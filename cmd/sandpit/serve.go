package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type serveCommand struct{ app.ServeSettings }

func (*serveCommand) Help() string {
	return `It needs NATS and Postgres, but not Docker. It keeps no state, so any number can run behind a load balancer. Callers need a token: see sandpit token.

Examples:

	export SANDPIT_NATS_URL=nats://localhost:4222 SANDPIT_DATABASE_URL=postgres://localhost/sandpit
	sandpit serve
	sandpit serve --listen :8443 --tls-cert chain.pem --tls-key key.pem`
}

func (c *serveCommand) Run(ctx context.Context, p *app.Process) error {
	return app.RunGateway(ctx, p, c.ServeSettings)
}
