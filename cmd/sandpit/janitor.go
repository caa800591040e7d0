package main

import (
	"context"
	"strconv"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/worker/janitor"
)

type janitorCommand struct {
	JSON bool `help:"Print one sweep's actions as a JSON array."`
	app.JanitorSettings
}

func (*janitorCommand) Help() string {
	return `It sweeps once, or until it is stopped when given a schedule. Every worker runs one too. With SANDPIT_DEPLOYMENT set, it sweeps sandboxes even while NATS and Postgres are away.

Examples:

	sandpit janitor --dry-run
	sandpit janitor --history-retention 90d --output-retention 12h
	sandpit janitor --schedule "@every 30s"`
}

func (c *janitorCommand) Run(ctx context.Context, p *app.Process) error {
	return app.RunJanitor(ctx, p, c.JanitorSettings, func(actions []janitor.Action, complete bool) error { return c.print(p, actions, complete) })
}

func (c *janitorCommand) print(p *app.Process, actions []janitor.Action, complete bool) error {
	if c.JSON {
		return p.PrintJSON(append([]janitor.Action{}, actions...))
	}
	if len(actions) == 0 {
		if !complete {
			return nil
		}
		return p.Println("nothing to clean up")
	}
	rows := make([][]string, len(actions))
	for i, action := range actions {
		rows[i] = []string{action.Kind, action.Name, strconv.FormatInt(action.Count, 10), action.Reason, action.Detail}
	}
	if c.DryRun {
		defer p.Note("this was a dry run: nothing has changed")
	}
	return p.PrintTable([]string{"KIND", "NAME", "COUNT", "REASON", "DETAIL"}, rows)
}
