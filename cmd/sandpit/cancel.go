package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/batch"
	"github.com/sandpit-run/sandpit/jobs"
)

type cancelCommand struct {
	IDs []string `arg:"" optional:"" name:"id" help:"The jobs' ids."`
	queueFlag
	Label  labels         `placeholder:"NAME=VALUE" help:"Cancel every unfinished job that has all these labels; without --queue, in every queue."`
	Client clientSettings `embed:"" group:"Servers"`
}

func (*cancelCommand) Help() string {
	return `A cancel holds for a queued or running job, also while no worker is up. A finished job stays as it is. A label also stops the jobs that a running batch has yet to submit.

Examples:

	sandpit cancel my-job another-job
	sandpit cancel --label batch=nightly`
}

// Validate is called by the parser.
func (c *cancelCommand) Validate() error {
	if (len(c.IDs) == 0) == (len(c.Label) == 0) {
		return errors.New("give either ids or --label")
	}
	return nil
}

func (c *cancelCommand) Run(ctx context.Context, console *console) error {
	ctx, servers, err := c.Client.open(ctx, console, needs{nats: true})
	if err != nil {
		return err
	}
	defer servers.Close()
	if len(c.Label) > 0 {
		return c.cancelLabelled(ctx, console, servers)
	}
	var states []jobs.Result
	var failure error
	for _, id := range c.IDs {
		state, err := c.find(ctx, servers, id)
		if err == nil && !state.Status.Finished() {
			err = servers.broker.Cancel(ctx, state.Queue, id)
		}
		if err != nil {
			console.note("%v", err)
			failure = errReported
			continue
		}
		states = append(states, jobs.Result{Queue: state.Queue, ID: id, Status: state.Status})
	}
	// A worker confirms within a moment. If none is up, the cancel waits for one.
	confirming, stop := context.WithTimeout(ctx, 3*time.Second)
	defer stop()
	for _, state := range states {
		if err := console.println(state.ID + " " + outcome(confirming, servers, state)); err != nil {
			return err
		}
	}
	return failure
}

func outcome(ctx context.Context, servers *servers, state jobs.Result) string {
	if !state.Status.Finished() {
		var err error
		if state, err = servers.broker.Wait(ctx, state.Queue, state.ID, servers.get); err != nil {
			return "will be cancelled"
		}
	}
	if state.Status == jobs.StatusCancelled {
		return "cancelled"
	}
	return "had finished already: " + string(state.Status)
}

func (c *cancelCommand) cancelLabelled(ctx context.Context, console *console, servers *servers) (err error) {
	queues := []string{string(c.Queue)}
	if c.Queue == "" {
		if queues, err = servers.broker.Queues(ctx); err != nil {
			return err
		}
	}
	total := 0
	for _, queue := range queues {
		// First, or a batch would fill the queue again behind the search.
		if err := batch.Stop(ctx, servers.broker, queue, c.Label); err != nil {
			return err
		}
		ids, err := servers.ledger("", console).CancelLabelled(ctx, queue, c.Label)
		for _, id := range ids {
			err = errors.Join(err, console.println(id))
		}
		if total += len(ids); err != nil {
			return fmt.Errorf("queue %s: %w", queue, err)
		}
	}
	console.note("jobs cancelled: %d", total)
	return nil
}
