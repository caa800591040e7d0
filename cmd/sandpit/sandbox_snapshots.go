package main

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

// This file has the commands that save a live sandbox, and start copies of it.

type sandboxSnapshotCommand struct {
	sandboxRef
	Name string `arg:"" optional:"" help:"The snapshot's id; by default a new one."`
	JSON bool   `name:"json" help:"Print the snapshot as JSON."`
}

func (*sandboxSnapshotCommand) Help() string {
	return `The sandbox runs on. Any number of others can start from the snapshot.

Examples:

	sandpit sandbox snapshot dev before-upgrade
	sandpit sandbox create --from before-upgrade`
}

func (c *sandboxSnapshotCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.ConnectLive(ctx, p)
	if err != nil {
		return err
	}
	snapshot, err := servers.Broker.Sandboxes().Snapshot(ctx, c.name(), string(c.ID), c.Name)
	if err != nil {
		return err
	}
	if c.JSON {
		return p.PrintJSON(snapshot)
	}
	p.Note("the snapshot has the sandbox's %s, and lasts until %s", snapshot.Kept, snapshot.ExpiresAt.Local().Format(time.DateTime))
	return p.Println(terminal.Line(snapshot.ID))
}

type sandboxSnapshotsCommand struct {
	ID     sandboxID `arg:"" optional:"" name:"sandbox" help:"Only those of this sandbox."`
	Remove string    `xor:"remove" placeholder:"SNAPSHOT" help:"Remove this one instead. Sandboxes that have started from it are not harmed."`
	JSON   bool      `name:"json" xor:"remove" help:"Print a JSON array."`
	sandboxQueue
}

func (*sandboxSnapshotsCommand) Help() string {
	return `It lists the newest 200. A snapshot outlasts its sandbox.

Examples:

	sandpit sandbox snapshots dev
	sandpit sandbox snapshots --remove before-upgrade`
}

func (c *sandboxSnapshotsCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	if c.Remove != "" {
		if err := servers.Broker.Sandboxes().RemoveSnapshot(ctx, c.name(), c.Remove); err != nil {
			return err
		}
		return p.Println(c.Remove + " removed")
	}
	listed, err := servers.Broker.Sandboxes().Snapshots(ctx, c.name(), string(c.ID))
	if err != nil {
		return err
	}
	if c.JSON {
		return p.PrintJSON(append([]jobs.Snapshot{}, listed...))
	}
	rows := make([][]string, len(listed))
	for i, s := range listed {
		rows[i] = []string{s.CreatedAt.Local().Format(time.DateTime), s.ID, s.Sandbox, s.Kept, timeLeft(s.ExpiresAt)}
	}
	return p.PrintTable([]string{"TAKEN", "ID", "SANDBOX", "KEPT", "TIME LEFT"}, rows)
}

type sandboxForkCommand struct {
	sandboxRef
	Count int `short:"n" min:"1" max:"100" default:"1" help:"How many copies."`
	lifeFlags
	JSON bool `name:"json" help:"Print their states as JSON Lines."`
}

func (*sandboxForkCommand) Help() string {
	return `It takes a snapshot, and waits until every copy of that runs. If one cannot start, it ends the others. A copy has a life and labels of its own. The sandbox itself runs on.

Examples:

	sandpit sandbox fork dev -n 3 --label try=fix`
}

func (c *sandboxForkCommand) Run(ctx context.Context, p *app.Process) error {
	fork := jobs.Sandbox{Queue: c.name(), From: jobs.NewID()}
	c.amend(&fork)
	if err := fork.Validate(); err != nil {
		return err
	}
	ctx, servers, err := c.Client.ConnectLive(ctx, p)
	if err != nil {
		return err
	}
	states, kept, err := servers.ForkSandbox(ctx, string(c.ID), fork, c.Count)
	if err != nil {
		return err
	}
	if kept == jobs.KeptFiles && !c.JSON {
		p.Note("a copy has the sandbox's files, but not its processes or variables, as this runtime does not save memory")
	}
	for _, state := range states {
		if err := (stateFlag{c.JSON}).print(p, state, state.ID); err != nil {
			return err
		}
	}
	return nil
}
