package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/bench"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

type benchCommand struct {
	Suites []string `arg:"" optional:"" name:"suite" help:"latency, rate, workloads, growth, printing, runtimes, builds, caches, network, http, fleet, history, memory, or all; by default the first two."`

	JSON     bool            `help:"Print the figures as JSON."`
	Quick    bool            `help:"Measure a tenth as much, and judge no target."`
	Samples  int             `min:"1" max:"1000000" placeholder:"N" help:"How many programs latency is taken over; 500."`
	Interval time.Duration   `min:"1ms" placeholder:"TIME" help:"The time between arrivals for latency; 250ms on docker, and 500ms elsewhere."`
	Loops    int             `min:"1" max:"1000000" placeholder:"N" help:"How often the suite runtimes starts each one; 20."`
	Jobs     string          `placeholder:"FILE" help:"JSON Lines of up to 10000 jobs that succeed, to take latency and rate on instead of Python's print."`
	GoJudge  string          `placeholder:"URL" help:"A go-judge server to measure too."`
	Runtime  runtimeSettings `embed:"" group:"Runtimes"`
	Backends backendSettings `embed:"" group:"Runtimes"`
}

func (*benchCommand) Help() string {
	return `It starts a private stack with real workers, checks every output, and gives each target as a ratio within the run. Jobs run on docker unless --runtime says otherwise. Use a quiet machine: the default suites take about five minutes.

Examples:

	sandpit bench --quick
	sandpit bench latency --runtime gvisor --json
	sandpit bench runtimes --loops 5000
	sandpit bench rate --jobs jobs.jsonl --go-judge http://127.0.0.1:5050`
}

func (c *benchCommand) Run(ctx context.Context, console *console) error {
	config, err := c.config(console)
	if err != nil {
		return err
	}
	backends, err := c.Backends.openScratch("bench", console)
	if err != nil {
		return err
	}
	defer backends.Close()
	if _, _, err := backends.engine.Image(ctx, backends.config.Offer().Profiles["python"].Image); err != nil {
		return err
	}
	defer removeLeftovers(ctx, console, backends)
	config.Env = c.passedOn(backends)
	if slices.Contains(config.Suites, "runtimes") {
		config.Runtimes = candidates(ctx, console, backends)
	}
	report, err := bench.Run(ctx, config)
	if report == nil || len(report.Figures) == 0 {
		return err
	}
	if c.JSON {
		return errors.Join(err, console.printJSON(report))
	}
	return errors.Join(err, console.println(report.Machine+"; jobs on "+report.Runtime+"\n"), console.printTable(report.Table()))
}

func (c *benchCommand) config(console *console) (config bench.Config, err error) {
	config = bench.Config{
		Runtime: string(c.Runtime.Runtime), Samples: c.Samples, Loops: c.Loops, Interval: c.Interval, GoJudge: c.GoJudge,
		TrustJobs: c.Runtime.UnsafeNative, Progress: func(line string) { console.note("%s", line) },
	}
	if c.Quick {
		config.Scale = 0.1
	}
	if config.Suites, err = bench.Choose(c.Suites); err != nil {
		return config, err
	}
	if c.Jobs != "" {
		if config.Jobs, err = readPrograms(console, c.Jobs); err != nil {
			return config, fmt.Errorf("%s: %w", c.Jobs, err)
		}
	}
	config.Program, err = os.Executable()
	return config, err
}

// passedOn is what the benchmark's own workers must know of this host.
func (c *benchCommand) passedOn(backends *backends) []string {
	s := c.Backends
	return []string{
		"SANDPIT_DEPLOYMENT=" + backends.deployment, "SANDPIT_GUEST=" + backends.guestPath, "SANDPIT_CONFIG=" + s.Config,
		"SANDPIT_DOCKER_HOST=" + s.DockerHost, "SANDPIT_DEBIAN_MIRROR=" + s.DebianMirror,
		"SANDPIT_MICROVM_MONITOR=" + s.MicroVMMonitor, "SANDPIT_MICROVM_DIR=" + s.MicroVMDir,
		"SANDPIT_MICROVM_KERNEL=" + s.MicroVMKernel, "SANDPIT_MICROVM_KERNEL_MODULES=" + s.MicroVMKernelModules,
		fmt.Sprint("SANDPIT_UNSAFE_NATIVE=", c.Runtime.UnsafeNative),
	}
}

func readPrograms(console *console, name string) (programs []bench.Program, err error) {
	file, err := console.open(name)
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

// candidates are the runtimes that work here. Native comes first, as the baseline; it runs only the benchmark's own programs.
func candidates(ctx context.Context, console *console, backends *backends) (found []bench.Candidate) {
	for _, name := range []string{runtimes.Native, runtimes.Docker, runtimes.GVisor, runtimes.MicroVM} {
		runtime, err := runtimeSettings{UnsafeNative: true}.open(ctx, backends, name)
		if err == nil {
			_, err = runtime.Check(ctx)
		}
		if err != nil {
			console.note("%s is left out: %v", name, err)
			continue
		}
		candidate := bench.Candidate{Runtime: runtime}
		if name == runtimes.MicroVM {
			if description, err := backends.vms.Describe(ctx); err != nil || description.Emulated {
				candidate.Caveat = "emulated"
			}
		}
		found = append(found, candidate)
	}
	return found
}
