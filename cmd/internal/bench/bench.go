// Package bench is the one source of Sandpit's published figures. It starts real processes on a
// private stack, checks every output, and states each target as a ratio within one run.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Config says what to measure.
type Config struct {
	// Program is the path of sandpit, and Env the settings that its processes get.
	Program string
	Env     []string
	// Suites defaults to DefaultSuites; "all" means every one but soak.
	Suites []string
	// Runtime is the one that jobs run on.
	Runtime string
	Docker  Docker
	Images  Images
	// Open gives a runtime to drive directly.
	Open func(ctx context.Context, name string) (runtimes.Runtime, error)
	// Runtimes are compared by the suite of that name.
	Runtimes []Candidate
	// Scale multiplies every count and duration. Targets are judged only at 1 and above.
	Scale float64
	// Samples, if set, is how many programs latency or a soak is taken over, and Loops how often each runtime is started.
	Samples, Loops int
	// Interval, if set, is the time between arrivals. The latency targets are then not judged.
	Interval time.Duration
	// Jobs, if set, replace the built-in workloads.
	Jobs []Program
	// TrustJobs lets those run with no sandbox too, as the baseline.
	TrustJobs bool
	// GoJudge is the URL of a peer to measure too.
	GoJudge  string
	Progress func(line string)
}

// Docker holds those of the workers' settings that the baselines and gauges need too.
type Docker struct {
	Host, Deployment     string
	Runsc, RunscPlatform string
	// RunscOnlyFound lets a runsc that is registered with the daemon take the place of Runsc.
	RunscOnlyFound bool
}

// Candidate is a runtime to compare. Caveat marks its figures, as for an emulated one.
type Candidate struct {
	Runtime runtimes.Runtime
	Caveat  string
}

type suite struct {
	name string
	run  func(context.Context, *stack) error
}

var suites = []suite{
	{"latency", latency},
	{"rate", rate},
	{"timeouts", timeouts},
	// This comes before those that drive a runtime directly, whose spawners would be counted as the worker's.
	{"soak", soak},
	{"idle", idleCells},
	{"verdicts", verdicts},
	{"workloads", workloads},
	{"growth", growth},
	{"printing", printingCost},
	{"runtimes", compareRuntimes},
	{"builds", builds},
	{"compiles", compiles},
	{"tests", judging},
	{"workspaces", workspaces},
	{"caches", packageCaches},
	{"network", network},
	{"templates", templateCosts},
	{"live", liveCosts},
	{"idle-live", idleSandboxes},
	{"http", overHTTP},
	{"e2b", throughE2B},
	{"sleepers", besideSleepers},
	{"fleet", fleet},
	{"queues", manyQueues},
	{"history", history},
	{"memory", memory},
}

// DefaultSuites take about five minutes.
var DefaultSuites = []string{"latency", "rate", "timeouts", "idle"}

// Choose resolves the names of suites.
func Choose(names []string) ([]string, error) {
	var known []string
	for _, suite := range suites {
		known = append(known, suite.name)
	}
	if slices.Contains(names, "all") {
		return slices.DeleteFunc(known, func(name string) bool { return name == "soak" && !slices.Contains(names, name) }), nil
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("there is no suite %q; there are %s, and all", name, strings.Join(known, ", "))
		}
	}
	if len(names) == 0 {
		return DefaultSuites, nil
	}
	return names, nil
}

// Run measures each suite on a stack of its own. A wrong output is an error; a missed target is not.
// The report holds what was measured even after an error.
func Run(ctx context.Context, config Config) (*Report, error) {
	names, err := Choose(config.Suites)
	if err != nil {
		return nil, err
	}
	config.Scale, config.Runtime = cmp.Or(config.Scale, 1), cmp.Or(config.Runtime, runtimes.Docker)
	report := &Report{Machine: describeMachine(), Runtime: config.Runtime, Scale: config.Scale, Figures: []Figure{}}
	var failures []error
	for _, suite := range suites {
		if !slices.Contains(names, suite.name) || ctx.Err() != nil {
			continue
		}
		stack, err := openStack(ctx, config, suite.name, report)
		if err == nil {
			err = errors.Join(suite.run(ctx, stack), stack.close())
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", suite.name, err))
		}
	}
	return report, errors.Join(append(failures, ctx.Err())...)
}
