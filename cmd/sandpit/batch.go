package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/batch"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

type batchCommand struct {
	File     string   `arg:"" optional:"" default:"-" help:"JSON Lines of jobs, gzipped or not; by default stdin."`
	InFlight int      `env:"SANDPIT_BATCH_IN_FLIGHT" min:"1" max:"100000" default:"512" help:"How many of a batch's jobs are queued or running at once."`
	Check    bool     `help:"Exit with 1 unless every job succeeds."`
	Reuse    bool     `group:"Job" help:"Let this file's jobs follow each other in one scrubbed sandbox, which is faster."`
	ReuseKey string   `group:"Job" placeholder:"KEY" help:"The same, shared with all jobs of the queue that have this key."`
	Flags    jobFlags `embed:"" group:"Job"`
	app.ConfigSettings
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*batchCommand) Help() string {
	return `It prints a result a line, in the order of the file, with progress and a summary on stderr. A bad line gets a rejected result, and the rest go on. The flags override each job's fields. Ctrl-C cancels the jobs in flight. With no server set, the embedded stack runs for the length of the call.

The file may also be a JSON array, or indented jobs one after another, but there a syntax error ends it. A full queue is waited out. A job that starts from an earlier line is submitted once that one has finished. If the file is run again, jobs that have an id and have ended give their first result, even if that is cancelled. The key of --reuse is made from the host, the user and the file's path.

Examples:

	sandpit batch jobs.jsonl > results.jsonl
	sandpit batch jobs.jsonl.gz --reuse --label batch=nightly --timeout 5
	generate-jobs | sandpit batch --queue training`
}

func (c *batchCommand) Run(ctx context.Context, p *app.Process) error {
	amend, err := c.amender()
	if err != nil {
		return err
	}
	if c.File == "-" && terminal.Is(p.Stdin) {
		return errors.New("there are no jobs: give a file, or pipe one in")
	}
	file, err := p.Open(c.File)
	if err != nil {
		return err
	}
	defer file.Close()
	var input io.Reader = file
	if c.File == "-" {
		input = p.Stdin // Jobs can be counted if stdin is a file.
	}
	total, err := jobfile.Count(ctx, input)
	if err != nil {
		return fmt.Errorf("%s: %w", c.File, err)
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true, Worker: true, WorkerEnv: c.WorkerEnv()})
	if err != nil {
		return err
	}

	progress := batch.NewProgress(p.Console, total)
	defer servers.WarnIfUnserved(ctx, c.Flags.name())()
	err = batch.Batch{Broker: servers.Broker, InFlight: c.InFlight, Amend: amend, Progress: progress}.Run(ctx, jobfile.NewReader(file))
	if allSucceeded := progress.Finish(); err == nil && c.Check && !allSucceeded {
		return terminal.ErrReported
	}
	return err
}

func (c *batchCommand) amender() (func(*jobs.Job), error) {
	amend, err := c.Flags.amender()
	if c.Reuse && c.ReuseKey == "" {
		// The key is not random: a file that is run again must hold the same jobs, or their ids would conflict.
		host, _ := os.Hostname()
		path, _ := filepath.Abs(c.File)
		c.ReuseKey = fmt.Sprintf("batch-%.8x", sha256.Sum256(fmt.Append(nil, host, os.Getuid(), path)))
	}
	return func(job *jobs.Job) {
		if amend(job); c.ReuseKey != "" && (job.Reuse == "" || !c.Reuse) {
			job.Reuse = c.ReuseKey
		}
	}, err
}
