package main

import (
	"cmp"
	"context"
	"time"

	"github.com/sandpit-run/sandpit/worker/janitor"
)

// janitorSettings are those of a janitor, alone or in a worker.
type janitorSettings struct {
	Schedule         string        `name:"janitor-schedule" aliases:"schedule" env:"SANDPIT_JANITOR_SCHEDULE" placeholder:"CRON" help:"When to sweep: a cron line, @every 30s or just 30s. In a worker, every 10s by default. Also --schedule."`
	HistoryRetention time.Duration `env:"SANDPIT_HISTORY_RETENTION" min:"1s" default:"30d" help:"How long a finished job keeps its row, and so its id."`
	OutputRetention  time.Duration `env:"SANDPIT_OUTPUT_RETENTION" min:"1s" default:"7d" help:"How long it keeps its input, output and artifacts."`
}

func (s janitorSettings) config(console *console, backends *backends) janitor.Config {
	return janitor.Config{
		Inventories: backends.inventories(), Log: backends.log, OnAction: console.metrics.JanitorAction,
		HistoryRetention: s.HistoryRetention, OutputRetention: s.OutputRetention,
	}
}

// service is the janitor of a worker.
func (s janitorSettings) service(console *console, backends *backends, servers *servers, name string) (run func(context.Context) error, err error) {
	schedule, err := janitor.ParseSchedule(cmp.Or(s.Schedule, janitor.DefaultSchedule))
	if err != nil {
		return nil, err
	}
	config := s.config(console, backends)
	config.Ledger, config.Broker, config.Store = servers.ledger(name, console), servers.broker, servers.store
	sweeper := janitor.New(config)
	return func(ctx context.Context) error { return sweeper.Run(ctx, schedule) }, nil
}
