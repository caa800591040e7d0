package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

type statusCommand struct {
	JSON   bool           `name:"json" help:"Print JSON."`
	Client clientSettings `embed:"" group:"Servers"`
}

func (*statusCommand) Help() string {
	return `The backlog is read from NATS, and the workers from the database. With only one of the two set, it shows what that one knows.

Examples:

	sandpit status
	sandpit status --json`
}

// deploymentStatus has null for what only the database knows, where there is none to ask.
type deploymentStatus struct {
	Queues  []queueStatus  `json:"queues"`
	Workers []store.Worker `json:"workers"`
}

type queueStatus struct {
	Queue       string  `json:"queue"`
	Backlog     int64   `json:"backlog"`
	BacklogAgeS float64 `json:"backlog_age_s"`
	Running     int64   `json:"running"`
	Workers     *int64  `json:"workers"`
	Slots       *int64  `json:"slots"`
}

func (c *statusCommand) Run(ctx context.Context, console *console) error {
	embedded := c.Client.embedded()
	ctx, servers, err := c.Client.open(ctx, console, needs{nats: embedded || c.Client.NATSURL != "", database: embedded || c.Client.DatabaseURL != ""})
	if err != nil {
		return err
	}
	defer servers.Close()
	status := deploymentStatus{Queues: []queueStatus{}}
	if servers.store != nil {
		if err := status.readDatabase(ctx, servers); err != nil {
			return schemaHint(err)
		}
	}
	if servers.broker != nil {
		if err := status.readNATS(ctx, servers); err != nil {
			return err
		}
	}
	if c.JSON {
		return console.printJSON(status)
	}
	return status.print(console)
}

func (s *deploymentStatus) readDatabase(ctx context.Context, servers *servers) error {
	queues, err := servers.store.Queues(ctx)
	if err != nil {
		return err
	}
	for _, queue := range queues {
		s.Queues = append(s.Queues, queueStatus{queue.Queue, queue.Backlog, queue.BacklogAgeS, queue.Running, &queue.Workers, &queue.Slots})
	}
	workers, err := servers.store.Workers(ctx)
	s.Workers = append([]store.Worker{}, slices.DeleteFunc(workers, func(worker store.Worker) bool { return worker.State == store.WorkerStopped })...)
	return err
}

// readNATS comes second: the database's copy of a backlog is only as fresh as the last worker's look.
func (s *deploymentStatus) readNATS(ctx context.Context, servers *servers) error {
	names, err := servers.broker.Queues(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		backlog, err := servers.broker.Backlog(ctx, name)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(s.Queues, func(queue queueStatus) bool { return queue.Queue == name })
		if i < 0 {
			i, s.Queues = len(s.Queues), append(s.Queues, queueStatus{Queue: name, Running: backlog.Taken})
		}
		if s.Queues[i].Backlog, s.Queues[i].BacklogAgeS = backlog.Waiting, 0; !backlog.Oldest.IsZero() {
			s.Queues[i].BacklogAgeS = max(time.Since(backlog.Oldest), 0).Round(time.Millisecond).Seconds()
		}
	}
	return nil
}

func (s *deploymentStatus) print(console *console) error {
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
	if err := console.printTable([]string{"QUEUE", "WAITING", "OLDEST", "RUNNING", "WORKERS", "SLOTS"}, rows); err != nil {
		return err
	}
	if s.Workers == nil {
		console.note("set SANDPIT_DATABASE_URL to see the workers")
		return nil
	}
	if len(s.Workers) == 0 {
		return console.println("\nNo worker is up.")
	}
	rows = nil
	for _, worker := range s.Workers {
		rows = append(rows, []string{
			worker.ID, worker.State, fmt.Sprintf("%d/%d", worker.Busy, worker.Slots), strings.Join(worker.Queues, ","),
			worker.Version, max(time.Since(worker.StartedAt), 0).Round(time.Second).String(), cell(worker.Problem, 200),
		})
	}
	if err := console.println(""); err != nil {
		return err
	}
	return console.printTable([]string{"WORKER", "STATE", "BUSY", "QUEUES", "VERSION", "UP", "PROBLEM"}, rows)
}
