package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/sandpit-run/sandpit/cmd/internal/metrics"
)

// commandLine is the tree of commands. Each has Run(context.Context, *console) error, and Help() with its examples.
type commandLine struct {
	Log logSettings `embed:"" group:"Logs"`

	Run     runCommand     `cmd:"" group:"Jobs" help:"Run one job, and print its output."`
	Batch   batchCommand   `cmd:"" group:"Jobs" help:"Run a file of jobs, and print a result for each."`
	Submit  submitCommand  `cmd:"" group:"Jobs" help:"Queue a job, and print its id."`
	Get     getCommand     `cmd:"" group:"Jobs" help:"Print a job's state or result."`
	Cancel  cancelCommand  `cmd:"" group:"Jobs" help:"Cancel jobs, by id or by label."`
	Release releaseCommand `cmd:"" group:"Jobs" help:"Give up a kept workspace."`
	Jobs    jobsCommand    `cmd:"" group:"Jobs" help:"List the history."`
	Status  statusCommand  `cmd:"" group:"Jobs" help:"Show the queues and the workers."`

	Dev    devCommand    `cmd:"" group:"Services" help:"Run everything in one process, on loopback."`
	Worker workerCommand `cmd:"" group:"Services" help:"Run one replica."`
	Serve  serveCommand  `cmd:"" group:"Services" help:"Run the HTTP gateway."`
	MCP    mcpCommand    `cmd:"" name:"mcp" group:"Services" help:"Offer sandboxes to a model: the Model Context Protocol on stdio."`

	Verify  verifyCommand  `cmd:"" group:"Operations" help:"Prove each wall and limit on this host."`
	Janitor janitorCommand `cmd:"" group:"Operations" help:"Remove what is overdue, orphaned or expired."`
	Migrate migrateCommand `cmd:"" group:"Operations" help:"Bring the database up to date, and create the queues."`
	Images  imagesCommand  `cmd:"" group:"Operations" help:"Build the languages' images."`
	Token   tokenCommand   `cmd:"" group:"Operations" help:"Create, list and revoke the gateway's tokens."`
	Cache   cacheCommand   `cmd:"" group:"Operations" help:"Fill, list and remove package caches."`
	Bench   benchCommand   `cmd:"" group:"Operations" help:"Measure latency, throughput and memory on this machine."`
	Version versionCommand `cmd:"" group:"Operations" help:"Print the version."`
}

const description = `Sandpit runs untrusted code in sandboxes.

Examples:

	sandpit run hello.py
	sandpit batch jobs.jsonl > results.jsonl
	sandpit dev`

// Exit codes. Those of `run` follow timeout(1) and the shell.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitTimeout     = 124
	exitCouldNotRun = 125
	exitSignalled   = 128
)

// exitStatus is an error that ends the process with this code, and prints nothing.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// errReported is a failure whose cause has been printed already.
var errReported = errors.New("see above")

// Run runs one command line, and returns its exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	var line commandLine
	helped := false
	parser := newParser(&line, kong.Writers(stdout, stderr), kong.Exit(func(int) { helped = true }))
	parsed, err := parser.Parse(usualSpelling(args))
	if helped {
		return 0
	}
	console := &console{stdin: stdin, stdout: stdout, stderr: stderr, log: line.Log.logger(stderr), metrics: metrics.New(buildVersion())}
	if refused := (*kong.ParseError)(nil); errors.As(err, &refused) {
		console.note("%v (see %s --help)", err, strings.TrimSpace("sandpit "+fullName(refused.Context.Selected())))
		return failureCode(refused.Context, exitUsage)
	}
	parsed.BindTo(ctx, (*context.Context)(nil))
	err = parsed.Run(console)

	var status exitStatus
	var interrupted interruption
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	case errors.Is(err, errReported):
		return failureCode(parsed, exitFailure)
	case errors.Is(err, syscall.EPIPE) && errors.As(err, new(outputError)):
		return exitSignalled + int(syscall.SIGPIPE)
	case errors.As(context.Cause(ctx), &interrupted) && (errors.Is(err, interrupted) || errors.Is(err, context.Canceled)):
		return interrupted.exitCode()
	}
	console.note("%s", strings.ReplaceAll(err.Error(), "\n", "; "))
	return failureCode(parsed, exitFailure)
}

func newParser(line *commandLine, options ...kong.Option) *kong.Kong {
	variables := variables{}
	return kong.Must(line, append(options,
		kong.Name("sandpit"), kong.Description(description),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, FlagsLast: true, NoExpandSubcommands: true, WrapUpperBound: 120}),
		kong.PostBuild(variables.adopt), kong.Resolvers(variables), kong.WithBeforeResolve(variables.check),
		kong.WithAfterApply(checkNumbers), durationsInDays(),
	)...)
}

// usualSpelling accepts the ways in which other programs are asked for help and for their version.
func usualSpelling(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return append(args[1:len(args):len(args)], "--help")
	case args[0] == "--version":
		return []string{"version"}
	}
	return args
}

// fullName is a command as it is typed. It is empty for none.
func fullName(command *kong.Node) string {
	if command == nil || command.Parent == nil {
		return ""
	}
	return strings.TrimSpace(fullName(command.Parent) + " " + command.Name)
}

// failureCode keeps a failure of `run` apart from the codes that a program exits with.
func failureCode(parsed *kong.Context, usual int) int {
	if fullName(parsed.Selected()) == "run" {
		return exitCouldNotRun
	}
	return usual
}
