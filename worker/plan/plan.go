// Package plan turns a job into the steps that a sandbox runs.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package plan

import (
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// Plan is a job with every default and choice settled.
type Plan struct {
	// Language is the profile's own name.
	Language string
	Runtime  string
	Image    string
	// Files are the job's files and its main file.
	Files []runtimes.File
	// Caches are the names of the caches to mount.
	Caches []string
	Mounts []runtimes.Mount
	Steps  []Step
}

// Step is one command with its limits, all of them set.
type Step struct {
	Name string
	Kind jobs.Kind
	// Rule is the build detection rule that matched, if one did.
	Rule string
	// AlsoRuns is set on a detected build that runs something else too, so its failure need not be the build's.
	AlsoRuns bool
	Argv     []string
	Env      []string
	Stdin    []byte
	Limits   jobs.Limits
	// Allow lists the hosts that the step may reach.
	Allow             []string
	ContinueOnFailure bool
	// Ahead is the interpreter to start early, which serves the step if that is its command. It holds nothing of the job.
	Ahead *runtimes.Ahead
}

// Spec describes the sandbox for a step, with room for carryBytes of files and earlier work.
func (p Plan) Spec(step Step, carryBytes int64) runtimes.Spec {
	return runtimes.Spec{
		Image:  p.Image,
		Mounts: p.Mounts,
		Ahead:  step.Ahead,
		Size: runtimes.Size{
			MemoryMB: step.Limits.MemoryMB,
			CPUs:     step.Limits.CPUs,
			Pids:     step.Limits.Pids,
			DiskMB:   step.Limits.DiskMB,
			CarryMB:  runtimes.CarryClass(carryBytes),
		},
	}
}
