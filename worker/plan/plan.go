// Package plan turns a job into the steps that a sandbox runs.
package plan

import (
	"path"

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
	// CarriedEntries is how many files, folders and links earlier work brings along. The worker sets it once it has counted them.
	CarriedEntries int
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
	carryMB := runtimes.CarryClass(carryBytes)
	return runtimes.Spec{
		Image:  p.Image,
		Mounts: p.Mounts,
		Ahead:  step.Ahead,
		Size: runtimes.Size{
			MemoryMB:     step.Limits.MemoryMB,
			CPUs:         step.Limits.CPUs,
			Pids:         step.Limits.Pids,
			DiskMB:       step.Limits.DiskMB,
			CarryMB:      carryMB,
			CarryEntries: runtimes.EntriesClass(p.CarriedEntries+p.fileEntries(), carryMB),
			StdinMB:      p.stdinMB(),
		},
	}
}

// fileEntries counts the job's files and the folders above them.
func (p Plan) fileEntries() int {
	folders := map[string]bool{".": true}
	for _, file := range p.Files {
		for folder := path.Dir(file.Path); !folders[folder]; folder = path.Dir(folder) {
			folders[folder] = true
		}
	}
	return len(p.Files) + len(folders) - 1
}

// stdinMB goes by the largest input, as later steps may share the sandbox.
func (p Plan) stdinMB() (room int) {
	for _, step := range p.Steps {
		if len(step.Stdin) > runtimes.SmallStdinMB<<20 {
			room = max(room, runtimes.CarryClass(int64(len(step.Stdin))))
		}
	}
	return room
}
