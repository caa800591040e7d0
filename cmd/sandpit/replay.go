package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/jobs"
)

type replayCommand struct {
	ID string `arg:"" help:"The id of the job to run again."`
	queueFlag
	runOutput
	app.ConfigSettings
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*replayCommand) Help() string {
	return `It prints and exits as run does. The new job has an id of its own and the label replay_of=ID, and neither the original's start deadline nor its reuse key. It needs the database, which keeps a job's input for as long as its output. Without --queue it looks in the default queue, and then in the others.

Examples:

	sandpit replay 019b54a1c0de
	sandpit replay --queue agents --json my-job`
}

func (c *replayCommand) Run(ctx context.Context, p *app.Process) error {
	if err := jobs.CheckID(c.ID); err != nil {
		return err
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true, Database: true, Worker: true, WorkerEnv: c.WorkerEnv()})
	if err != nil {
		return err
	}
	original, err := servers.Find(ctx, string(c.Queue), c.ID)
	if err != nil {
		return err
	}
	job, err := servers.Ledger("").Replay(ctx, original.Queue, original.ID, nil)
	if err != nil {
		return err
	}
	return c.watch(ctx, p, servers, jobfile.New(job))
}
