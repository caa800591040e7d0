// Command sandpit runs untrusted code in sandboxes. It is the worker, the gateway and their client.
//
// This package holds each subcommand's flags, help and printed output, in a file named after it.
// Package app turns the settings into running parts.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
)

func main() {
	// With SIGPIPE caught, a write to a closed pipe returns an error, so that a command can still clean up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	os.Exit(Run(interruptible(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// commandLine is the tree of commands. Each has Run(context.Context, *app.Process) error, and Help() with its examples.
type commandLine struct {
	Log app.LogSettings `embed:"" group:"Logs"`

	Run     runCommand     `cmd:"" group:"Jobs" help:"Run one job, and print its output."`
	Batch   batchCommand   `cmd:"" group:"Jobs" help:"Run a file of jobs, and print a result for each."`
	Submit  submitCommand  `cmd:"" group:"Jobs" help:"Queue a job, and print its id."`
	Get     getCommand     `cmd:"" group:"Jobs" help:"Print a job's state or result."`
	Replay  replayCommand  `cmd:"" group:"Jobs" help:"Run a recorded job again, and print its output."`
	Cancel  cancelCommand  `cmd:"" group:"Jobs" help:"Cancel jobs, by id or by label."`
	Release releaseCommand `cmd:"" group:"Jobs" help:"Give up a kept workspace."`
	Jobs    jobsCommand    `cmd:"" group:"Jobs" help:"List the history."`
	Status  statusCommand  `cmd:"" group:"Jobs" help:"Show the queues and the workers."`

	Sandbox  sandboxCommand  `cmd:"" group:"Jobs" help:"Create and use live sandboxes, which last from one command to the next."`
	Template templateCommand `cmd:"" group:"Jobs" help:"Build, list and remove templates, which are environments for jobs."`

	Dev    devCommand    `cmd:"" group:"Services" help:"Run everything in one process, on loopback."`
	Worker workerCommand `cmd:"" group:"Services" help:"Run one replica."`
	Serve  serveCommand  `cmd:"" group:"Services" help:"Run the HTTP gateway."`
	MCP    mcpCommand    `cmd:"" name:"mcp" group:"Services" help:"Offer sandboxes to a model: the Model Context Protocol on stdio."`

	Verify  verifyCommand  `cmd:"" group:"Operations" help:"Check the sandboxes' isolation and limits on this host."`
	Janitor janitorCommand `cmd:"" group:"Operations" help:"Remove what is overdue, orphaned or expired."`
	Migrate migrateCommand `cmd:"" group:"Operations" help:"Bring the database up to date, and create the queues."`
	Images  imagesCommand  `cmd:"" group:"Operations" help:"Build the languages' images."`
	Queue   queueCommand   `cmd:"" group:"Operations" help:"Create, change, list and remove queues, with their quotas."`
	Token   tokenCommand   `cmd:"" group:"Operations" help:"Create, list and revoke the gateway's tokens."`
	Secret  secretCommand  `cmd:"" group:"Operations" help:"Set, list and remove the secrets that the proxy adds to jobs' requests."`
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

// Run runs one command line, and returns its exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	var line commandLine
	helped := false
	parser := newParser(&line, kong.Writers(stdout, stderr), kong.Exit(func(int) { helped = true }))
	parsed, err := parser.Parse(usualSpelling(args))
	if helped {
		return 0
	}
	p := app.NewProcess(terminal.Console{Stdin: stdin, Stdout: stdout, Stderr: stderr}, line.Log, buildVersion())
	if refused := (*kong.ParseError)(nil); errors.As(err, &refused) {
		p.Note("%v (see %s --help)", err, strings.TrimSpace("sandpit "+fullName(refused.Context.Selected())))
		return failureCode(refused.Context, exitUsage)
	}
	parsed.BindTo(ctx, (*context.Context)(nil))
	err = parsed.Run(p)
	p.Close()

	var status exitStatus
	var interrupted interruption
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	case errors.Is(err, terminal.ErrReported):
		return failureCode(parsed, exitFailure)
	case terminal.IsBrokenPipe(err):
		return exitSignalled + int(syscall.SIGPIPE)
	case errors.As(context.Cause(ctx), &interrupted) && (errors.Is(err, interrupted) || errors.Is(err, context.Canceled)):
		return interrupted.exitCode()
	}
	p.Note("%s", strings.ReplaceAll(err.Error(), "\n", "; "))
	return failureCode(parsed, exitFailure)
}

// failureCode keeps a failure of a command that runs a program apart from the codes that a program exits with.
func failureCode(parsed *kong.Context, usual int) int {
	if slices.Contains([]string{"run", "replay", "sandbox exec", "sandbox shell"}, fullName(parsed.Selected())) {
		return exitCouldNotRun
	}
	return usual
}

// interruption is the cause of a context that a signal has ended.
type interruption struct{ signal syscall.Signal }

func (i interruption) Error() string { return "stopped by a signal: " + i.signal.String() }
func (i interruption) exitCode() int { return exitSignalled + int(i.signal) }

// interruptible returns a context that ends at the first signal. A second signal ends the process.
func interruptible() context.Context {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(signals, syscall.SIGHUP)
	}
	ctx, stop := context.WithCancelCause(context.Background())
	go func() {
		stop(interruption{(<-signals).(syscall.Signal)})
		os.Exit(interruption{(<-signals).(syscall.Signal)}.exitCode())
	}()
	return ctx
}
