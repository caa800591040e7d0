package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/bench"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/jobs"
)

type benchCommand struct {
	Suites []string `arg:"" optional:"" name:"suite" help:"latency, rate, timeouts, idle, verdicts, workloads, growth, printing, runtimes, builds, compiles, tests, workspaces, caches, network, templates, live, idle-live, http, e2b, sleepers, fleet, queues, history, memory, all of those, or soak; by default the first four."`

	JSON     bool                `help:"Print the figures as JSON."`
	Quick    bool                `help:"Measure a tenth as much, and judge no target."`
	Samples  int                 `min:"1" max:"1000000" placeholder:"N" help:"How many programs latency is taken over, or verdicts or soak runs; 500, 500 and 100000."`
	Interval time.Duration       `min:"1ms" placeholder:"TIME" help:"The time between arrivals for latency; 50ms on docker, and 500ms elsewhere."`
	Loops    int                 `min:"1" max:"1000000" placeholder:"N" help:"How often the suite runtimes starts each one; 20."`
	Jobs     string              `placeholder:"FILE" help:"JSON Lines of up to 10000 jobs that succeed, to take latency and rate on instead of Python's print."`
	GoJudge  string              `placeholder:"URL" help:"A go-judge server to measure too."`
	Runtime  app.RuntimeSettings `embed:"" group:"Runtimes"`
	Backends app.BackendSettings `embed:"" group:"Runtimes"`
}

func (*benchCommand) Help() string {
	return `It starts a private stack with real workers, checks every output, and gives each target as a ratio within the run. Jobs run on docker unless --runtime says otherwise. Use a quiet machine: the default suites take about five minutes.

Examples:

	sandpit bench --quick
	sandpit bench latency --runtime gvisor --json
	sandpit bench soak --samples 20000
	sandpit bench runtimes --loops 5000
	sandpit bench rate --jobs jobs.jsonl --go-judge http://127.0.0.1:5050`
}

func (c *benchCommand) Run(ctx context.Context, p *app.Process) error {
	config, err := c.config(p)
	if err != nil {
		return err
	}
	report, err := app.Bench(ctx, p, c.Backends, config)
	if report == nil || len(report.Figures) == 0 {
		return err
	}
	if c.JSON {
		return errors.Join(err, p.PrintJSON(report))
	}
	return errors.Join(err, p.Println(report.Machine+"; jobs on "+report.Runtime+"\n"), p.PrintTable(report.Table()))
}

func (c *benchCommand) config(p *app.Process) (config bench.Config, err error) {
	config = bench.Config{
		Runtime: string(c.Runtime.Runtime), Samples: c.Samples, Loops: c.Loops, Interval: c.Interval, GoJudge: c.GoJudge,
		TrustJobs: c.Runtime.UnsafeNative, Progress: func(line string) { p.Note("%s", line) },
	}
	if c.Quick {
		config.Scale = 0.1
	}
	if config.Suites, err = bench.Choose(c.Suites); err != nil {
		return config, err
	}
	if c.Jobs != "" {
		if config.Jobs, err = readPrograms(p, c.Jobs); err != nil {
			return config, fmt.Errorf("%s: %w", c.Jobs, err)
		}
	}
	config.Program, err = os.Executable()
	return config, err
}

func readPrograms(p *app.Process, name string) (programs []bench.Program, err error) {
	file, err := p.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	const most = 10000
	for reader := jobfile.NewReader(file); len(programs) <= most; {
		entry, err := reader.Next()
		if errors.Is(err, io.EOF) && len(programs) == 0 {
			return nil, errors.New("it holds no job")
		}
		if errors.Is(err, io.EOF) {
			return programs, nil
		}
		if err != nil {
			return nil, err
		}
		job, err := jobs.Decode(entry.Text)
		if err != nil {
			return nil, fmt.Errorf("job %d: %w", entry.Number, err)
		}
		programs = append(programs, bench.Program{Job: job})
	}
	return nil, fmt.Errorf("it holds more than %d jobs", most)
}
