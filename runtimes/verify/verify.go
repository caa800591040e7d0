// Package verify proves on this host that a runtime's isolation and limits hold, by trying them from
// inside real sandboxes.
//
// claims.go says what each probe proves. Where nothing stops them, probes take at most 256 MB of memory, 24 MB of disk, 64 processes,
// 10,000 inotify instances, 64 message queues and a few seconds. On a host too busy to give the cpu probe a quarter of a core,
// it passes whatever the cap. The probe for Docker's socket looks in /run, /var/run and at the top of each mount.
package verify

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Config says what to verify.
type Config struct {
	Runtime runtimes.Runtime
	// Image may be any image: the probes bring their own program.
	Image string
	// GuestPath is the sandpit-guest binary, which is that program.
	GuestPath string
	// Mounts are the operator's, as one of them may be what breaks the isolation.
	Mounts []runtimes.Mount
}

// Result is one probe's outcome.
type Result struct {
	Probe  string `json:"probe"`
	Claim  string `json:"claim"`
	Passed bool   `json:"passed"`
	Seen   string `json:"seen"`
	// Mend says how to fix a failure.
	Mend string `json:"mend,omitempty"`
}

// Report holds a runtime's results, in a fixed order.
type Report struct {
	Runtime string   `json:"runtime"`
	Passed  bool     `json:"passed"`
	Results []Result `json:"probes"`
}

// Err is nil if every probe passed. Otherwise it names the failed ones, and how to fix the first.
func (r Report) Err() error {
	failed := slices.DeleteFunc(slices.Clone(r.Results), func(result Result) bool { return result.Passed })
	if len(failed) == 0 {
		return nil
	}
	var names []string
	for _, result := range failed {
		names = append(names, result.Probe)
	}
	return fmt.Errorf("the %s runtime fails its isolation check (%s): %s. %s", r.Runtime, strings.Join(names, ", "), failed[0].Seen, failed[0].Mend)
}

// Full runs every probe, in three sandboxes, and in three more as root if the runtime gives a writable root. An error means that
// they could not be run; a probe that failed is in the report. The runtime keeps a copy of one tiny cache, for a janitor to remove.
func Full(ctx context.Context, config Config) (Report, error) {
	return run(ctx, config, func(v *verifier) error {
		inImage, err := v.tryAsRoot(ctx)
		if err != nil {
			return fmt.Errorf("as root: %w", err)
		}
		return v.tryAll(ctx, moreTrials{after: inImage})
	})
}

// moreTrials run in the first sandbox, in one beside it, and in one after it has gone.
type moreTrials struct{ first, beside, after []trial }

func (v *verifier) tryAll(ctx context.Context, more moreTrials) error {
	traces := newTraces()
	cached, small, slow := v.spec(), v.spec(), v.spec()
	cached.Caches, small.Size.MemoryMB, slow.Size.CPUs = []runtimes.Cache{ownCache()}, memoryLimitMB, cpuLimit
	// The fresh sandbox looks while the used one is still there, and before a scrub can hide a leak.
	// Running out of memory may end a sandbox, so that comes last.
	inSecondSandbox := func(ctx context.Context, first session) error {
		next := neighbour{first}
		return v.inSandbox(ctx, small, append(more.beside, traces.seekInFresh, next.tryReach, next.tryQuotas, tryMemory)...)
	}
	err := v.inSandbox(ctx, cached, slices.Concat([]trial{tryIsolation}, more.first,
		[]trial{tryCache, tryDisk, tryOutput, tryProcesses, tryTime, traces.plant, inSecondSandbox, traces.seekAfterScrub})...)
	if err != nil {
		return err
	}
	// A disk has another kind of quota than memory has, so one of root's sandboxes is on a disk if it can be.
	if layering, has := v.Runtime.(runtimes.Layering); has && v.prefix == asRoot {
		slow.Storage.OnDisk = true
		slow.Storage.OnDisk = layering.CheckStorage(ctx, slow) == nil
	}
	return v.inSandbox(ctx, slow, append(more.after, tryCPU, trySharedDisk)...)
}

// Short runs the probes that take no time, in one sandbox. It suits a worker's start.
func Short(ctx context.Context, config Config) (Report, error) {
	return run(ctx, config, func(v *verifier) error {
		return v.inSandbox(ctx, v.spec(), tryIsolation, tryDisk, tryOutput)
	})
}

// verifier is one run.
type verifier struct {
	Config
	program []byte
	results map[string]Result
	// prefix is asRoot for the part of a run whose programs are root.
	prefix string
}

func run(ctx context.Context, config Config, probes func(*verifier) error) (Report, error) {
	name := config.Runtime.Name()
	if _, err := config.Runtime.Check(ctx); err != nil {
		return Report{}, err
	}
	program, err := os.ReadFile(config.GuestPath)
	if err != nil {
		return Report{}, fmt.Errorf("read the guest: %w", err)
	}
	// It is set before any sandbox starts, and stays: another run may be under way.
	if err := os.Setenv(canary, "1"); err != nil {
		return Report{}, err
	}
	v := &verifier{Config: config, program: program, results: map[string]Result{}}
	if err := probes(v); err != nil {
		return Report{}, fmt.Errorf("verify the %s runtime: %w", name, err)
	}
	report := Report{Runtime: name}
	for _, c := range claims {
		result, tried := v.results[c.probe]
		if !tried {
			continue
		}
		result.Probe, result.Claim = c.probe, c.claim
		if !result.Passed {
			result.Mend = c.fixFor(name)
		}
		report.Results = append(report.Results, result)
	}
	report.Passed = report.Err() == nil
	return report, nil
}
