package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/cmd/internal/printer"
	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

type runCommand struct {
	JSON bool   `name:"json" help:"Print the result as JSON, instead of the output."`
	Out  string `short:"o" placeholder:"FOLDER" help:"Where to save artifacts; by default ./artifacts, or with --json nowhere."`
	jobSource
	Client clientSettings `embed:"" group:"Servers"`
}

func (*runCommand) Help() string {
	return `It prints the output as it is written, and exits with the program's code: 124 after a timeout, 128+n after a signal, 137 when out of memory, and 125 if the job could not run. Ctrl-C cancels the job. With no server set, the embedded stack runs for the length of the call.

Examples:

	sandpit run hello.py
	sandpit run -c 'print(6 * 7)'
	sort words.txt | sandpit run count.cpp --timeout 2 --memory-mb 64
	sandpit run plot.py data.csv --artifact '*.png' --out plots
	sandpit run ./project --command 'pytest -q'
	sandpit run --job job.json --json`
}

func (c *runCommand) Run(ctx context.Context, console *console) error {
	draft, err := c.read(ctx, console)
	if err != nil {
		return err
	}
	defer draft.Close()
	submission, err := draft.submission(ctx, console)
	if err != nil {
		return err
	}
	need := needs{nats: true, worker: true, workerEnv: c.workerEnv()}
	if language, known := draft.profiles.Find(submission.Job.Language); known && submission.Invalid == nil {
		need.workerEnv = append(need.workerEnv, "SANDPIT_WARM="+language)
	}
	ctx, servers, err := c.Client.open(ctx, console, need)
	if err != nil {
		return err
	}
	defer servers.Close()

	var live *printer.Printer
	if !c.JSON {
		live, c.Out = console.printer(), cmp.Or(c.Out, "artifacts")
	}
	stopHint := hintIfUnserved(ctx, console, servers.broker, submission.Queue)
	result, err := printer.Run(ctx, servers.broker, submission.Message, live)
	stopHint()
	if errors.As(err, new(*jobs.InvalidError)) || (submission.Invalid != nil && errors.Is(err, broker.ErrUnknownQueue)) {
		result, err = submission.Refused(err), nil
	}
	if err != nil {
		return err
	}
	noteUnmatched(console, submission.Job.Artifacts, result)
	return c.report(ctx, console, servers.broker, result)
}

// noteUnmatched names the globs that gave nothing, unless the result has a reason of its own for that.
func noteUnmatched(console *console, globs []string, result jobs.Result) {
	if len(result.Steps) == 0 || result.Status == jobs.StatusCancelled || result.ArtifactsOmitted != "" || result.OutputExpired {
		return
	}
	for _, glob := range globs {
		if !slices.ContainsFunc(result.Artifacts, func(artifact jobs.Artifact) bool { return tree.Matches([]string{glob}, artifact.Path) }) {
			console.note("no file in the workspace matches the artifact %q", glob)
		}
	}
}

func (c *runCommand) report(ctx context.Context, console *console, broker *broker.Broker, result jobs.Result) error {
	if c.JSON {
		if err := console.printJSON(result); err != nil {
			return err
		}
	}
	// A plain exit code speaks for itself, as it would in a shell.
	if !result.Status.Finished() || (!c.JSON && result.Message != "" && result.Reason != jobs.ReasonExit) {
		console.note("%s: %s", result.Status, result.Message)
	}
	if kept := result.Workspace; kept != nil && !c.JSON && kept.Kept {
		console.note("the workspace is kept: go on with --from %s", result.ID)
	} else if kept != nil && !c.JSON {
		console.note("the workspace was not kept: %s", kept.Reason)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := saveArtifacts(ctx, console, broker, result, c.Out); err != nil {
		return err
	}
	return exitStatus(exitCodeOf(result))
}

func exitCodeOf(result jobs.Result) int {
	switch {
	case result.Status == jobs.StatusSucceeded:
		return 0
	case result.Status == jobs.StatusTimeout:
		return exitTimeout
	case result.Status == jobs.StatusOutOfMemory:
		return exitSignalled + int(syscall.SIGKILL)
	case result.Status != jobs.StatusFailed:
		return exitCouldNotRun
	case result.Signal != nil:
		const firstRealTime = 34
		var offset int
		if _, err := fmt.Sscanf(*result.Signal, "SIGRTMIN%d", &offset); err == nil {
			return exitSignalled + firstRealTime + offset
		}
		return exitSignalled + int(unix.SignalNum(*result.Signal))
	case result.ExitCode != nil && *result.ExitCode != 0:
		return *result.ExitCode
	}
	return exitFailure
}

// printer passes a job's output on exactly, except to a terminal, which must not obey it.
func (c *console) printer() *printer.Printer {
	return &printer.Printer{Stdout: output{terminal.Guard(c.stdout)}, Stderr: output{terminal.Guard(c.stderr)}, Note: c.note}
}

// saveArtifacts does nothing without a folder.
func saveArtifacts(ctx context.Context, console *console, broker *broker.Broker, result jobs.Result, folder string) error {
	if folder != "" && result.ArtifactsOmitted != "" {
		console.note("artifacts are missing: %s", result.ArtifactsOmitted)
	}
	if folder == "" || len(result.Artifacts) == 0 {
		return nil
	}
	saved, err := project.WriteArtifacts(folder, result.Artifacts, func(path string) (io.ReadCloser, error) {
		content, _, err := broker.OpenArtifact(ctx, result, path)
		return content, err
	})
	if err != nil {
		return fmt.Errorf("%w; `sandpit get %s --queue %s --out FOLDER` tries again", err, result.ID, result.Queue)
	}
	console.note("artifacts saved in %s: %d", folder, saved)
	return nil
}

// hintIfUnserved speaks up once if, after a while, jobs wait in a queue of which none is being run.
func hintIfUnserved(ctx context.Context, console *console, broker *broker.Broker, queue string) (stop func() bool) {
	return time.AfterFunc(10*time.Second, func() {
		if backlog, err := broker.Backlog(ctx, queue); err == nil && backlog.Waiting > 0 && backlog.Taken == 0 {
			console.note("still waiting: no worker is taking jobs from the queue %q; see `sandpit status`", queue)
		}
	}).Stop
}
