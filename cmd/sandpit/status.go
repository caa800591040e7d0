package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type statusCommand struct {
	JSON   bool               `name:"json" help:"Print JSON."`
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*statusCommand) Help() string {
	return `The backlog is read from NATS, and the workers from the database. With only one of the two set, it shows what that one knows.

Examples:

	sandpit status
	sandpit status --json`
}

func (c *statusCommand) Run(ctx context.Context, p *app.Process) error {
	embedded := c.Client.Embedded()
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: embedded || c.Client.NATSURL != "", Database: embedded || c.Client.DatabaseURL != ""})
	if err != nil {
		return err
	}
	status, err := servers.Status(ctx)
	if err != nil {
		return err
	}
	if c.JSON {
		return p.PrintJSON(status)
	}
	return printStatus(p, status)
}

func printStatus(p *app.Process, s app.Status) error {
	known := func(count *int64) string {
		if count == nil {
			return "?"
		}
		return fmt.Sprint(*count)
	}
	var rows [][]string
	for _, queue := range s.Queues {
		age := "-"
		if queue.Backlog > 0 {
			age = (time.Duration(queue.BacklogAgeS) * time.Second).String()
		}
		rows = append(rows, []string{queue.Queue, fmt.Sprint(queue.Backlog), age, fmt.Sprint(queue.Running), known(queue.Workers), known(queue.Slots)})
	}
	if err := p.PrintTable([]string{"QUEUE", "WAITING", "OLDEST", "RUNNING", "WORKERS", "SLOTS"}, rows); err != nil {
		return err
	}
	if s.Workers == nil {
		p.Note("set SANDPIT_DATABASE_URL to see the workers")
		return nil
	}
	if len(s.Workers) == 0 {
		return p.Println("\nNo worker is up.")
	}
	rows = nil
	for _, worker := range s.Workers {
		rows = append(rows, []string{
			worker.ID, worker.State, fmt.Sprintf("%d/%d", worker.Busy, worker.Slots), strings.Join(worker.Queues, ","),
			worker.Version, max(time.Since(worker.StartedAt), 0).Round(time.Second).String(), cell(worker.Problem, 200),
		})
	}
	if err := p.Println(""); err != nil {
		return err
	}
	return p.PrintTable([]string{"WORKER", "STATE", "BUSY", "QUEUES", "VERSION", "UP", "PROBLEM"}, rows)
}
