package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/printer"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

type getCommand struct {
	ID string `arg:"" help:"The job's id."`
	queueFlag
	Wait   bool   `short:"w" xor:"wait" help:"Wait until the job has finished."`
	Follow bool   `short:"f" xor:"print" help:"Print the job's output as it is written, instead of its result."`
	Job    bool   `xor:"print,wait" help:"Print the job itself, without its id, for running again. It needs the database."`
	Out    string `short:"o" placeholder:"FOLDER" help:"Save the artifacts there."`
	// JSON changes nothing. It is accepted because the other commands have it.
	JSON   bool               `name:"json" hidden:""`
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*getCommand) Help() string {
	return `It prints JSON, for a queued or running job too. It exits with 1 if there is no such job, and with 0 whatever the job's status. Without --queue it looks in the default queue, and then in the others.

Examples:

	sandpit get 019b54a1c0de
	sandpit get --wait --out results my-job
	sandpit get --job my-job | sandpit run --job - --timeout 60`
}

func (c *getCommand) Run(ctx context.Context, p *app.Process) error {
	if err := jobs.CheckID(c.ID); err != nil {
		return err
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true, Database: c.Job, Worker: c.Wait || c.Follow})
	if err != nil {
		return err
	}
	result, err := servers.Find(ctx, string(c.Queue), c.ID)
	if err != nil {
		return err
	}
	if c.Job {
		return printJob(ctx, p, servers, result)
	}
	live := printer.New(p.Console)
	if c.Follow {
		err = servers.Broker.Follow(ctx, result.Queue, result.ID, 0, servers.Get, live.Frame)
	}
	if err == nil && (c.Wait || c.Follow) && !result.Status.Finished() {
		result, err = servers.Broker.Wait(ctx, result.Queue, result.ID, servers.Get)
	}
	if err == nil && c.Follow {
		err = live.Finish(result)
	} else if err == nil {
		err = p.PrintJSON(result)
	}
	if err != nil {
		return err
	}
	return servers.SaveArtifacts(ctx, result, c.Out)
}

func printJob(ctx context.Context, p *app.Process, servers *app.Servers, of jobs.Result) error {
	body, err := servers.Ledger("").Job(ctx, of.Queue, of.ID)
	if errors.Is(err, broker.ErrNotFound) {
		return fmt.Errorf("the input of job %s has passed its retention", of.ID)
	}
	if err != nil {
		return err
	}
	job, err := jobs.Decode(body)
	if err != nil {
		// An invalid job is printed as it came, so that it can be corrected.
		_, err = terminal.Output(terminal.Guard(p.Stdout)).Write(body)
		return err
	}
	// Under its old id it would only get its old result.
	job.ID, job.Queue = "", of.Queue
	return p.PrintJSON(job)
}
