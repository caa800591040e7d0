package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/printer"
	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

type runCommand struct {
	runOutput
	jobSource
	Client app.ClientSettings `embed:"" group:"Servers"`
}

// runOutput holds the flags of a command that watches one job.
type runOutput struct {
	JSON bool   `name:"json" help:"Print the result as JSON, instead of the output."`
	Out  string `short:"o" placeholder:"FOLDER" help:"Where to save artifacts; by default ./artifacts, or with --json nowhere. If it is given, the pictures that a context shows go there too."`
}

func (*runCommand) Help() string {
	return `It prints the output as it is written, and exits with the program's code: 124 after a timeout, 128+n after a signal, 137 when out of memory, and 125 if the job could not run. With tests it prints a table of them instead, and exits as the first that did not pass, or with 1 for a wrong answer. Ctrl-C cancels the job. With no server set, the embedded stack runs for the length of the call.

In a folder, a link to one of its files becomes a copy, other links and special files are left out with a note, and empty folders are not sent. Artifacts replace files of the same name, but none can leave their folder, write through a link or enter .git. The files of tests may be UTF-8 or UTF-16, with any line ends: the program gets LF and no byte order mark, unless the file has a NUL byte. Tests that lie in the project are kept out of the workspace.

Examples:

	sandpit run hello.py
	sandpit run -c 'print(6 * 7)'
	sort words.txt | sandpit run count.cpp --timeout 2 --memory-mb 64
	sandpit run solution.cpp --tests ./tests
	sandpit run plot.py data.csv --artifact '*.png' --out plots
	sandpit run ./project --command 'pytest -q'
	sandpit run --template app --writable-root --user root --command 'make test'
	sandpit run --sandbox dev --context main analysis.py
	sandpit run --job job.json --json`
}

func (c *runCommand) Run(ctx context.Context, p *app.Process) error {
	draft, err := c.read(ctx, p)
	if err != nil {
		return err
	}
	defer draft.Close()
	submission, err := draft.Submission(ctx)
	if err != nil {
		return err
	}
	ctx, servers, err := c.connect(ctx, p, draft, submission)
	if err != nil {
		return err
	}
	return c.watch(ctx, p, servers, submission)
}

// watch runs a job, prints what it does, and gives its exit status.
func (c *runOutput) watch(ctx context.Context, p *app.Process, servers *app.Servers, submission jobfile.Submission) error {
	var live *printer.Printer
	if !c.JSON {
		live = printer.New(p.Console)
	}
	stopWarning := servers.WarnIfUnserved(ctx, submission.Queue)
	result, err := printer.Run(ctx, servers.Broker, submission.Message, live)
	stopWarning()
	if errors.As(err, new(*jobs.InvalidError)) || (submission.Invalid != nil && errors.Is(err, broker.ErrUnknownQueue)) {
		result, err = submission.Refused(err), nil
	}
	if err != nil {
		return err
	}
	noteUnmatched(p, submission.Job.Artifacts, result)
	return c.report(ctx, p, servers, submission.Job, result)
}

func (c *runCommand) connect(ctx context.Context, p *app.Process, draft *jobfile.Draft, submission jobfile.Submission) (context.Context, *app.Servers, error) {
	if submission.Job.Sandbox != "" {
		return c.Client.ConnectLive(ctx, p)
	}
	needs := app.Needs{NATS: true, Worker: true, WorkerEnv: c.WorkerEnv()}
	if language, known := draft.Profiles.Find(submission.Job.Language); known && submission.Invalid == nil {
		needs.WorkerEnv = append(needs.WorkerEnv, "SANDPIT_WARM="+language)
	}
	return c.Client.Connect(ctx, p, needs)
}

// noteUnmatched names the globs that matched no file, unless the result has a reason of its own for that.
func noteUnmatched(p *app.Process, globs []string, result jobs.Result) {
	if len(result.Steps) == 0 || result.Status == jobs.StatusCancelled || result.ArtifactsOmitted != "" || result.OutputExpired {
		return
	}
	for _, glob := range globs {
		if !slices.ContainsFunc(result.Artifacts, func(artifact jobs.Artifact) bool { return tree.Matches([]string{glob}, artifact.Path) }) {
			p.Note("no file in the workspace matches the artifact %q", glob)
		}
	}
}

func (c *runOutput) report(ctx context.Context, p *app.Process, servers *app.Servers, job jobs.Job, result jobs.Result) error {
	if c.JSON {
		if err := p.PrintJSON(result); err != nil {
			return err
		}
	}
	// A plain exit code speaks for itself, as it would in a shell.
	if !result.Status.Finished() || (!c.JSON && result.Message != "" && (result.Reason != jobs.ReasonExit || len(result.Tests) > 0)) {
		p.Note("%s: %s", result.Status, result.Message)
	}
	if !c.JSON {
		printer.New(p.Console).ExplainFailure(job, result)
	}
	if kept := result.Workspace; kept != nil && !c.JSON && kept.Kept {
		p.Note("the workspace is kept: go on with --from %s", result.ID)
	} else if kept != nil && !c.JSON {
		p.Note("the workspace was not kept: %s", kept.Reason)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	folder := c.Out
	if !c.JSON {
		folder = cmp.Or(c.Out, "artifacts")
	}
	if err := errors.Join(servers.SaveArtifacts(ctx, result, folder), c.savePictures(p, result)); err != nil {
		return err
	}
	return exitStatus(exitCodeOf(result))
}

// savePictures saves what a context showed only if --out asks for that, as the job did not.
func (c *runOutput) savePictures(p *app.Process, result jobs.Result) error {
	pictures := printer.Pictures(result)
	if len(pictures) == 0 || c.Out == "" {
		if len(pictures) > 0 && !c.JSON {
			p.Note("--out FOLDER saves pictures")
		}
		return nil
	}
	saved, err := project.WriteArtifacts(c.Out, pictures, func(path string) (io.ReadCloser, error) {
		found := slices.IndexFunc(pictures, func(picture jobs.Artifact) bool { return picture.Path == path })
		return io.NopCloser(bytes.NewReader(pictures[found].Base64)), nil
	})
	if err == nil {
		p.Note("pictures saved in %s: %d", c.Out, saved)
	}
	return err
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
		return signalledCode(*result.Signal)
	case result.ExitCode != nil && *result.ExitCode != 0:
		return *result.ExitCode
	}
	return exitFailure
}

func signalledCode(name string) int {
	const firstRealTime = 34
	var offset int
	if _, err := fmt.Sscanf(name, "SIGRTMIN%d", &offset); err == nil {
		return exitSignalled + firstRealTime + offset
	}
	return exitSignalled + int(unix.SignalNum(name))
}
