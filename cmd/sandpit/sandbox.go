package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// This file has the commands that lead a live sandbox through its life. Those that work inside one, or copy it, have files of their own.

type sandboxCommand struct {
	Create    sandboxCreateCommand    `cmd:"" help:"Start a live sandbox, and print its id."`
	List      sandboxListCommand      `cmd:"" aliases:"ls" help:"Show a queue's live sandboxes."`
	Get       sandboxGetCommand       `cmd:"" help:"Print a live sandbox's state."`
	Exec      sandboxExecCommand      `cmd:"" help:"Run a command in a live sandbox, as a recorded job."`
	Shell     sandboxShellCommand     `cmd:"" help:"Open a terminal in a live sandbox."`
	Cp        sandboxCpCommand        `cmd:"" help:"Copy a file or a folder into or out of a live sandbox."`
	Forward   sandboxForwardCommand   `cmd:"" help:"Lead ports of this machine to servers in a live sandbox."`
	Extend    sandboxExtendCommand    `cmd:"" help:"Set a live sandbox's life from now."`
	Pause     sandboxPauseCommand     `cmd:"" help:"Stop a live sandbox, and keep it for later."`
	Resume    sandboxResumeCommand    `cmd:"" help:"Let a paused sandbox go on."`
	Snapshot  sandboxSnapshotCommand  `cmd:"" help:"Save a live sandbox as it is now, and print the snapshot's id."`
	Snapshots sandboxSnapshotsCommand `cmd:"" help:"Show snapshots, or remove one."`
	Fork      sandboxForkCommand      `cmd:"" help:"Start copies of a live sandbox, and print their ids."`
	End       sandboxEndCommand       `cmd:"" aliases:"rm" help:"End live sandboxes, by id or by label."`
}

func (*sandboxCommand) Help() string {
	return `Files, variables and servers last in a live sandbox from one command to the next. It needs a deployment that stays up, such as sandpit dev.

Examples:

	id=$(sandpit sandbox create)
	sandpit sandbox exec "$id" -- python3 --version
	sandpit sandbox shell "$id"
	sandpit sandbox end "$id"`
}

// sandboxQueue says where a command finds its sandboxes.
type sandboxQueue struct {
	queueFlag
	Client app.ClientSettings `embed:"" group:"Servers"`
}

// sandboxRef names the one sandbox that a command is about.
type sandboxRef struct {
	ID sandboxID `arg:"" name:"sandbox" help:"The sandbox's id."`
	sandboxQueue
}

type sandboxID string

// UnmarshalText checks the id.
func (id *sandboxID) UnmarshalText(text []byte) error {
	*id = sandboxID(text)
	return jobs.CheckID(string(text))
}

// stateFlag is for the commands that change a sandbox's state.
type stateFlag struct {
	JSON bool `name:"json" help:"Print the sandbox's state as JSON."`
}

// print prints the state, or else a line for people.
func (f stateFlag) print(p *app.Process, state jobs.SandboxState, line string) error {
	if f.JSON {
		return p.PrintJSON(state)
	}
	return p.Println(terminal.Line(line))
}

// lifeFlags are what a new sandbox and a fork both take.
type lifeFlags struct {
	TTL   seconds `name:"ttl" placeholder:"TIME" help:"Its life, as seconds or as 2h."`
	OnTTL string  `name:"on-ttl" placeholder:"ACTION" help:"What follows that: end or pause."`
	Label labels  `placeholder:"NAME=VALUE" help:"A label."`
}

func (f lifeFlags) amend(sandbox *jobs.Sandbox) {
	sandbox.TTLS, sandbox.OnTTL = cmp.Or(float64(f.TTL), sandbox.TTLS), cmp.Or(f.OnTTL, sandbox.OnTTL)
	sandbox.Labels = overlaid(sandbox.Labels, f.Label)
}

type sandboxCreateCommand struct {
	Spec string `arg:"" optional:"" name:"file" help:"The sandbox as JSON, or - for stdin. The flags override its fields."`

	ID           string   `placeholder:"ID" help:"Its id. The same request under it gives the same sandbox."`
	Language     string   `short:"l" placeholder:"NAME" help:"The language, whose image it has; by default python."`
	Template     string   `xor:"start" placeholder:"NAME[:VERSION]" help:"Start from this template of the queue."`
	Image        string   `xor:"start" placeholder:"IMAGE" help:"Start from this OCI image. The worker must allow it."`
	From         string   `xor:"start" placeholder:"ID" help:"Start from this snapshot, or from the workspace that this job kept."`
	Runtime      string   `placeholder:"NAME" help:"gvisor, docker or microvm; by default the worker's."`
	User         string   `placeholder:"NAME" help:"A user of the image, or root."`
	WritableRoot *bool    `negatable:"" help:"Let it change any file of its image, as is the default where that is allowed; --no-writable-root forbids it."`
	Project      string   `short:"p" placeholder:"FOLDER" help:"A folder to start the workspace with, less what Git ignores."`
	File         []string `short:"f" sep:"none" placeholder:"[NAME=]PATH" help:"A file or folder to add to the workspace."`
	Git          bool     `help:"Send a folder's .git too, with all its history and settings."`
	Env          []string `short:"e" sep:"none" placeholder:"NAME[=VALUE]" help:"A variable for all that runs in it. Without a value it has that of this shell."`
	Allow        app.List `placeholder:"HOSTS" help:"Hosts that it may reach. The worker must allow them too."`
	Secret       app.List `placeholder:"NAMES" help:"Secrets of the queue that the proxy adds to its requests. It may reach their hosts."`
	lifeFlags
	NoWait bool `help:"Return once the request is recorded, though the sandbox may still be queued."`
	stateFlag
	Limits struct {
		MemoryMB int   `name:"memory-mb" min:"1" placeholder:"MB" help:"Memory."`
		CPUs     cores `name:"cpus" placeholder:"N" help:"CPUs; fractions are allowed."`
		Pids     int   `min:"1" placeholder:"N" help:"Processes and threads."`
		DiskMB   int   `name:"disk-mb" min:"1" placeholder:"MB" help:"Disk."`
	} `embed:"" group:"Limits of all that runs in it"`
	sandboxQueue
}

func (*sandboxCreateCommand) Help() string {
	return `It waits until the sandbox runs. Unless --ttl says otherwise, that ends after 15 minutes. The request, with its files, must fit one NATS message, which is 1 MiB by default; cp sends any size. If the command fails or is interrupted, it ends the sandbox, unless you gave that its id.

Examples:

	id=$(sandpit sandbox create)
	sandpit sandbox create --id dev --project . --ttl 2h --on-ttl pause --memory-mb 2048
	sandpit sandbox create --template shop --label agent=7
	sandpit sandbox create sandbox.json`
}

func (c *sandboxCreateCommand) Run(ctx context.Context, p *app.Process) error {
	env, err := readEnv(c.Env)
	if err != nil {
		return err
	}
	draft := jobfile.Draft{Console: p.Console, Project: c.Project, Files: c.File, Git: c.Git}
	sandbox, err := draft.Sandbox(ctx, c.Spec, func(sandbox *jobs.Sandbox) {
		c.amend(sandbox)
		sandbox.Env = overlaid(sandbox.Env, env)
	})
	if err != nil {
		return err
	}
	ctx, servers, err := c.Client.ConnectLive(ctx, p)
	if err != nil {
		return err
	}
	states, err := servers.CreateSandboxes(ctx, sandbox, 1, !c.NoWait)
	if err != nil {
		return err
	}
	return c.print(p, states[0], states[0].ID)
}

func (c *sandboxCreateCommand) amend(s *jobs.Sandbox) {
	s.ID, s.Queue, s.Language = cmp.Or(c.ID, s.ID), cmp.Or(string(c.Queue), s.Queue, jobs.DefaultQueue), cmp.Or(c.Language, s.Language)
	// A sandbox starts from only one of the three, so any of their flags replaces them all.
	if c.Template+c.Image+c.From != "" {
		s.Template, s.Image, s.From = c.Template, c.Image, c.From
	}
	if c.Spec == "" && s.Template+s.Image+s.From == "" {
		s.Language = cmp.Or(s.Language, "python")
	}
	s.Runtime, s.User, s.WritableRoot = cmp.Or(c.Runtime, s.Runtime, app.RuntimeFromEnv()), cmp.Or(c.User, s.User), cmp.Or(c.WritableRoot, s.WritableRoot)
	s.Network, s.Secrets = allowing(s.Network, c.Allow), append(s.Secrets, c.Secret...)
	limitFlags{MemoryMB: c.Limits.MemoryMB, CPUs: c.Limits.CPUs, Pids: c.Limits.Pids, DiskMB: c.Limits.DiskMB}.amend(&s.Limits)
	c.lifeFlags.amend(s)
}

type sandboxListCommand struct {
	State app.List `short:"s" xor:"state" placeholder:"STATES" help:"Only those in one of these: queued, running, paused, ended."`
	All   bool     `short:"a" xor:"state" help:"Also those that have ended."`
	Label labels   `placeholder:"NAME=VALUE" help:"Only those with all these labels."`
	Limit int      `short:"n" min:"1" max:"100000" default:"200" help:"The most sandboxes to list."`
	JSON  bool     `name:"json" help:"Print a JSON array."`
	sandboxQueue
}

func (*sandboxListCommand) Help() string {
	return `The newest come first.

Examples:

	sandpit sandbox list
	sandpit sandbox list --all --label agent=7 --json`
}

var unended = []string{jobs.SandboxQueued, jobs.SandboxRunning, jobs.SandboxPaused}

func (c *sandboxListCommand) Run(ctx context.Context, p *app.Process) error {
	states, err := search.SandboxStates(c.State)
	if err != nil {
		return fmt.Errorf("--state: %w", err)
	}
	if len(states) == 0 && !c.All {
		states = unended
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	// One more than the limit shows whether there are more.
	listed, err := servers.ListSandboxes(ctx, c.name(), broker.SandboxFilter{States: states, Labels: c.Label}, c.Limit+1)
	if err != nil {
		return err
	}
	if len(listed) > c.Limit {
		listed = listed[:c.Limit]
		defer p.Note("there are more than these %d; --limit lists them", c.Limit)
	}
	if c.JSON {
		return p.PrintJSON(listed)
	}
	rows := make([][]string, len(listed))
	for i, s := range listed {
		left, memory := "-", "-"
		if s.State != jobs.SandboxEnded {
			left = timeLeft(s.ExpiresAt)
		}
		if s.State == jobs.SandboxRunning {
			memory = fmt.Sprintf("%.0f/%d", s.MemoryMB, s.Limits.MemoryMB)
		}
		rows[i] = []string{
			s.CreatedAt.Local().Format(time.DateTime), s.ID, s.State, cell(s.Reason, 24), cell(cmp.Or(s.Template, s.Image, s.Language), 32),
			cell(s.Runtime, 16), memory, left, labelsCell(s.Labels),
		}
	}
	return p.PrintTable([]string{"CREATED", "ID", "STATE", "REASON", "ENVIRONMENT", "RUNTIME", "MEMORY MB", "TIME LEFT", "LABELS"}, rows)
}

func timeLeft(until time.Time) string { return max(time.Until(until), 0).Round(time.Second).String() }

type sandboxGetCommand struct {
	sandboxRef
	// JSON changes nothing. It is accepted because the other commands have it.
	JSON bool `name:"json" hidden:""`
}

func (*sandboxGetCommand) Help() string {
	return `It prints JSON, and leaves a paused sandbox paused.

Examples:

	sandpit sandbox get dev`
}

func (c *sandboxGetCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	state, err := servers.Broker.Sandboxes().Get(ctx, c.name(), string(c.ID))
	if err != nil {
		return err
	}
	return p.PrintJSON(state)
}

type sandboxExtendCommand struct {
	sandboxRef
	TTL seconds `arg:"" name:"ttl" help:"Its life from now, as seconds or as 2h."`
	stateFlag
}

func (*sandboxExtendCommand) Help() string {
	return `That may also shorten it.

Examples:

	sandpit sandbox extend dev 2h`
}

func (c *sandboxExtendCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.ConnectLive(ctx, p)
	if err != nil {
		return err
	}
	state, err := servers.Broker.Sandboxes().Extend(ctx, c.name(), string(c.ID), float64(c.TTL))
	if err != nil {
		return err
	}
	return c.print(p, state, fmt.Sprintf("%s is %s, and has %s left", state.ID, state.State, timeLeft(state.ExpiresAt)))
}

type sandboxPauseCommand struct {
	sandboxRef
	FilesOnly bool `help:"Keep only its files, and end its processes."`
	stateFlag
}

func (*sandboxPauseCommand) Help() string {
	return `It says what would survive a move to another worker: memory, or only files. Any command in the sandbox resumes it.

Examples:

	sandpit sandbox pause dev`
}

func (c *sandboxPauseCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.ConnectLive(ctx, p)
	if err != nil {
		return err
	}
	state, err := servers.Broker.Sandboxes().Pause(ctx, c.name(), string(c.ID), c.FilesOnly)
	if err != nil {
		return err
	}
	return c.print(p, state, fmt.Sprintf("%s is %s, and has kept its %s", state.ID, state.State, state.Kept))
}

type sandboxResumeCommand struct {
	sandboxRef
	stateFlag
}

func (*sandboxResumeCommand) Help() string {
	return `It waits until the sandbox runs, also one that is still queued.

Examples:

	sandpit sandbox resume dev`
}

func (c *sandboxResumeCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.ConnectLive(ctx, p)
	if err != nil {
		return err
	}
	state, err := servers.AwaitSandbox(ctx, c.name(), string(c.ID))
	if err != nil {
		return err
	}
	if state.Message != "" && !c.JSON {
		p.Note("%s", state.Message)
	}
	return c.print(p, state, fmt.Sprintf("%s is %s, and has %s left", state.ID, state.State, timeLeft(state.ExpiresAt)))
}

type sandboxEndCommand struct {
	IDs   []sandboxID `arg:"" optional:"" name:"sandbox" help:"The sandboxes' ids."`
	Label labels      `placeholder:"NAME=VALUE" help:"End every sandbox of the queue that has all these labels."`
	stateFlag
	sandboxQueue
}

func (*sandboxEndCommand) Help() string {
	return `Its processes and files go. Its snapshots and the record of its commands stay.

Examples:

	sandpit sandbox end dev
	sandpit sandbox end --label try=fix`
}

// Validate is called by the parser.
func (c *sandboxEndCommand) Validate() error {
	if (len(c.IDs) == 0) == (len(c.Label) == 0) {
		return errors.New("give either ids or --label")
	}
	return nil
}

func (c *sandboxEndCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true})
	if err != nil {
		return err
	}
	ids := c.IDs
	if len(c.Label) > 0 {
		const most = 100_000
		listed, err := servers.ListSandboxes(ctx, c.name(), broker.SandboxFilter{States: unended, Labels: c.Label}, most)
		if err != nil {
			return err
		}
		for _, state := range listed {
			ids = append(ids, sandboxID(state.ID))
		}
		if len(ids) == 0 {
			p.Note("no sandbox of the queue %s has those labels", c.name())
		}
	}
	var failure error
	for _, id := range ids {
		state, err := servers.Broker.Sandboxes().End(ctx, c.name(), string(id))
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			p.Note("%v", err)
			failure = terminal.ErrReported
		default:
			if err := c.print(p, state, state.ID+" ended"); err != nil {
				return err
			}
		}
	}
	return failure
}
