package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/cmd/internal/remote"
	"github.com/sandpit-run/sandpit/jobs"
)

// These commands reach into a live sandbox directly, and not through a job.

func (q sandboxQueue) reach(ctx context.Context, p *app.Process, id sandboxID) (context.Context, remote.Sandbox, error) {
	ctx, servers, err := q.Client.ConnectLive(ctx, p)
	if err != nil {
		return nil, remote.Sandbox{}, err
	}
	return ctx, remote.Sandbox{Broker: servers.Broker, Queue: q.name(), ID: string(id), Console: p.Console}, nil
}

type sandboxShellCommand struct {
	sandboxRef
	Words commandWords `arg:"" optional:"" passthrough:"partial" name:"command" help:"What to run instead of bash or sh: a program and its arguments, or in one word a line for the shell."`
	Env   []string     `short:"e" sep:"none" placeholder:"NAME[=VALUE]" help:"A variable for it. Without a value it has that of this shell."`
	Cwd   string       `placeholder:"FOLDER" help:"Where it starts."`
	User  string       `placeholder:"NAME" help:"A user of the image, or root; by default the sandbox's."`
}

func (*sandboxShellCommand) Help() string {
	return `It works as ssh does, and exits with the shell's code. Typing ~. at the start of a line leaves at once. Unless stdin and stdout are both terminals, the shell gets none. Its output is not recorded, and it has no time limit but the sandbox's. If the sandbox moves to another worker with its memory, it attaches again within 2 minutes. It waits for one that was paused, and a key resumes that.

Examples:

	sandpit sandbox shell dev
	sandpit sandbox shell dev --user root -- python3
	sandpit sandbox shell dev < setup.sh`
}

func (c *sandboxShellCommand) Run(ctx context.Context, p *app.Process) (err error) {
	process := jobs.Process{Command: c.Words.command(), Cwd: c.Cwd, User: c.User}
	if process.Env, err = readEnv(c.Env); err != nil {
		return err
	}
	ctx, sandbox, err := c.reach(ctx, p, c.ID)
	if err != nil {
		return err
	}
	exit, err := sandbox.Shell(ctx, process)
	if err != nil {
		return err
	}
	if exit.Limit != "" && exit.ExitCode != 0 {
		p.Note("it ran into the sandbox's limit on %s", exit.Limit)
	}
	if exit.Signal != "" {
		return exitStatus(signalledCode(exit.Signal))
	}
	return exitStatus(exit.ExitCode)
}

type sandboxCpCommand struct {
	Source place  `arg:"" help:"ID:PATH in a sandbox, a local path, or - for stdin."`
	Target place  `arg:"" help:"A local path, ID:PATH, or - for stdout."`
	User   string `placeholder:"NAME" help:"Whose rights it has in the sandbox; by default the sandbox's user's."`
	Git    bool   `help:"Copy .git folders out of the sandbox too. Git runs what it finds there."`
	MaxMB  int64  `name:"max-mb" min:"1" max:"1000000000" default:"16384" help:"The most that may come out of the sandbox."`
	sandboxQueue
}

func (*sandboxCpCommand) Help() string {
	return `It copies as cp -r does: into a target that is a folder, and with FOLDER/. only the content. A path in the sandbox starts at /workspace. Links that lead out of a folder from the sandbox are left out, with a note, as are special files. It stops at 1,000,000 entries.

Examples:

	sandpit sandbox cp data.csv dev:
	sandpit sandbox cp ./src/. dev:/workspace
	sandpit sandbox cp dev:results ./results
	sandpit sandbox cp dev:server.log -`
}

// place is a path in a sandbox, or without one a local path.
type place struct {
	sandbox sandboxID
	path    string
}

// UnmarshalText reads ID:PATH. A local name with a colon is written as ./NAME.
func (p *place) UnmarshalText(text []byte) error {
	if id, path, found := strings.Cut(string(text), ":"); found && jobs.CheckID(id) == nil {
		*p = place{sandboxID(id), cmp.Or(path, ".")}
		return nil
	}
	if *p = (place{path: string(text)}); p.path == "" {
		return errors.New("is empty")
	}
	return nil
}

// Validate is called by the parser.
func (c *sandboxCpCommand) Validate() error {
	if (c.Source.sandbox == "") == (c.Target.sandbox == "") {
		return errors.New("one of the two paths must be in a sandbox, as ID:PATH, and the other on this machine")
	}
	return nil
}

func (c *sandboxCpCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, sandbox, err := c.reach(ctx, p, cmp.Or(c.Source.sandbox, c.Target.sandbox))
	if err != nil {
		return err
	}
	if c.Target.sandbox != "" {
		return sandbox.Upload(ctx, c.User, c.Source.path, c.Target.path)
	}
	const mostNotes = 20
	skipped := 0
	err = sandbox.Download(ctx, c.User, c.Source.path, c.Target.path, &project.Extractor{MaxBytes: c.MaxMB << 20, Git: c.Git, Skipped: func(path, why string) {
		if skipped++; skipped <= mostNotes {
			p.Note("%.200s is left out: %s", path, why)
		}
	}})
	if skipped > mostNotes {
		p.Note("%d more are left out", skipped-mostNotes)
	}
	if errors.Is(err, project.ErrTooLarge) {
		return fmt.Errorf("%w of %d MB; --max-mb raises it", err, c.MaxMB)
	}
	return err
}

type sandboxForwardCommand struct {
	sandboxRef
	Ports []portPair `arg:"" name:"port" help:"PORT, or LOCAL:PORT to listen on another here. A LOCAL of 0 picks a free one."`
}

func (*sandboxForwardCommand) Help() string {
	return `It listens on 127.0.0.1, prints each address, and carries up to 128 TCP connections at once, until Ctrl-C or the sandbox's end. Every user of this machine can connect meanwhile.

Examples:

	sandpit sandbox forward dev 8000
	sandpit sandbox forward dev 15432:5432 0:6379`
}

type portPair struct{ local, inside uint16 }

// UnmarshalText reads [LOCAL:]PORT.
func (p *portPair) UnmarshalText(text []byte) error {
	first, second, both := strings.Cut(string(text), ":")
	if !both {
		second = first
	}
	local, localErr := strconv.ParseUint(cmp.Or(first, "0"), 10, 16)
	inside, err := strconv.ParseUint(second, 10, 16)
	if localErr != nil || err != nil || inside == 0 {
		return fmt.Errorf("the form is PORT or LOCAL:PORT, with ports from 1 to 65535, not %q", text)
	}
	*p = portPair{uint16(local), uint16(inside)}
	return nil
}

func (c *sandboxForwardCommand) Run(ctx context.Context, p *app.Process) error {
	var forwardings []remote.Forwarding
	var addresses []string
	for _, pair := range c.Ports {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint("127.0.0.1:", pair.local))
		if err != nil {
			return fmt.Errorf("%w; 0:%d picks a free port", err, pair.inside)
		}
		defer listener.Close()
		forwardings, addresses = append(forwardings, remote.Forwarding{Listener: listener, Port: pair.inside}), append(addresses, listener.Addr().String())
	}
	ctx, sandbox, err := c.reach(ctx, p, c.ID)
	if err != nil {
		return err
	}
	return sandbox.Forward(ctx, forwardings, func() error {
		err := p.Println(strings.Join(addresses, "\n"))
		p.Note("forwarding to the sandbox %s until Ctrl-C", c.ID)
		return err
	})
}
