package main

import (
	"context"
	"errors"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/jobs"
)

type sandboxExecCommand struct {
	sandboxRef
	Words commandWords `arg:"" optional:"" passthrough:"partial" name:"command" help:"A program and its arguments, or in one word a line for the shell. With --context it is code."`

	Context     string   `placeholder:"NAME" help:"Run code in the lasting interpreter of this name, whose variables stay."`
	Language    string   `short:"l" placeholder:"NAME" help:"The language of code; by default the sandbox's."`
	Code        string   `short:"c" placeholder:"TEXT" help:"A program to run, instead of a command."`
	Env         []string `short:"e" sep:"none" placeholder:"NAME[=VALUE]" help:"A variable for the job. Without a value it has that of this shell."`
	Cwd         string   `placeholder:"FOLDER" help:"Where the command runs."`
	User        string   `placeholder:"NAME" help:"A user of the image, or root; by default the sandbox's."`
	Timeout     seconds  `placeholder:"TIME" help:"Wall time, as seconds or as 1m30s, also of a build; by default a job's."`
	OutputBytes int      `min:"1" placeholder:"N" help:"What is kept of stdout and of stderr, each."`
	NoStdin     bool     `short:"n" help:"Do not pass on piped input."`
	JobID       string   `name:"id" placeholder:"ID" help:"The job's id. The same job under it runs only once."`
	Label       labels   `placeholder:"NAME=VALUE" help:"A label for the job."`
	Artifact    []string `short:"a" sep:"none" placeholder:"GLOB" help:"Workspace files or folders to return."`
	Out         string   `short:"o" placeholder:"FOLDER" help:"Where to save artifacts, by default ./artifacts, and the pictures that a context shows."`
	JSON        bool     `name:"json" help:"Print the result as JSON, instead of the output."`
}

func (*sandboxExecCommand) Help() string {
	return `It prints the output as it is written, and exits as run does. Ctrl-C cancels the job, and leaves the sandbox running. What the command starts in the background goes on.

Examples:

	sandpit sandbox exec dev -- ls -l
	sandpit sandbox exec dev 'python3 -m http.server 8000 >server.log 2>&1 &'
	sandpit sandbox exec dev --timeout 5m -- pytest -q
	sandpit sandbox exec dev --context main 'x = 6'
	sandpit sandbox exec dev --context main 'x * 7'
	sandpit sandbox exec dev --context sh --language bash 'cd /tmp && export A=1'`
}

// commandWords are the arguments that are passed on as they are.
type commandWords []string

// argv leaves out the -- that the parser keeps.
func (w commandWords) argv() []string {
	if len(w) > 0 && w[0] == "--" {
		return w[1:]
	}
	return w
}

// command takes one word as a line for the shell, and several as they are.
func (w commandWords) command() jobs.Command {
	switch words := w.argv(); len(words) {
	case 0:
		return jobs.Command{}
	case 1:
		return jobs.Command{Shell: words[0]}
	default:
		return jobs.Command{Argv: words}
	}
}

// Validate is called by the parser.
func (c *sandboxExecCommand) Validate() error {
	if (strings.Join(c.Words.argv(), "") == "") == (c.Code == "") {
		return errors.New("give either a command or --code")
	}
	return nil
}

func (c *sandboxExecCommand) Run(ctx context.Context, p *app.Process) error {
	limits := limitFlags{Timeout: c.Timeout, OutputBytes: c.OutputBytes}
	run := runCommand{runOutput: runOutput{JSON: c.JSON, Out: c.Out}, Client: c.Client, jobSource: jobSource{
		Sandbox: string(c.ID), Context: c.Context, Code: c.Code, ID: c.JobID, Artifact: c.Artifact, NoStdin: c.NoStdin,
		Flags: jobFlags{
			queueFlag: c.queueFlag, Language: c.Language, Env: c.Env, Label: c.Label,
			Environment: environmentFlags{Cwd: c.Cwd, User: c.User}, Limits: limits, BuildLimits: limits,
		},
	}}
	if command := c.Words.command(); c.Context == "" {
		run.Command, run.argv = command.Shell, command.Argv
	} else if c.Code == "" {
		run.Code = strings.Join(c.Words.argv(), " ")
	}
	return run.Run(ctx, p)
}
