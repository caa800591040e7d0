// Package plan turns a job into the steps that a sandbox runs.
package plan

import (
	_ "embed"
	"path"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// Plan is a job with every default filled in and every choice made.
type Plan struct {
	// Language is the profile's own name.
	Language string
	Queue    string
	Runtime  string
	Image    string
	// Environment is what a job that continues from this one inherits.
	Environment Environment
	// Storage and User are the same for all of the job's sandboxes.
	Storage runtimes.Storage
	User    string
	// Files are the job's files and its main file.
	Files []runtimes.File
	// Caches are the names of the caches to mount.
	Caches []string
	Mounts []runtimes.Mount
	Steps  []Step
	// Tests, if there are any, run in place of the last step.
	Tests         []Test
	Check         jobs.Check
	StopOnFailure bool
	// CarriedEntries is how many files, folders and links earlier work brings along. The worker sets it once it has counted them.
	CarriedEntries int

	testBase *testBase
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
	// Dir is the working folder, or empty for the workspace.
	Dir    string
	Env    []string
	Stdin  []byte
	Limits jobs.Limits
	// Allow lists the hosts that the step may reach.
	Allow []string
	// ReachesSecrets adds the hosts of the job's secrets. A step with a network of its own reaches only what that lists.
	ReachesSecrets    bool
	ContinueOnFailure bool
	// Ahead is the interpreter to start early, which serves the step if that is its command. It holds nothing of the job.
	Ahead *runtimes.Ahead
	// Imports are the profile's preloadable modules that may be loaded before the step begins, in name order.
	Imports []string
}

// Online reports whether the step has the proxy.
func (s Step) Online() bool { return len(s.Allow) > 0 || s.ReachesSecrets }

// Spec describes the sandbox for a step, with room for carryBytes of files and earlier work.
func (p Plan) Spec(step Step, carryBytes int64) runtimes.Spec {
	carryMB := runtimes.CarryClass(carryBytes)
	return runtimes.Spec{
		Image:   p.Image,
		Mounts:  p.Mounts,
		Storage: p.Storage,
		User:    p.User,
		Ahead:   step.Ahead,
		Queue:   p.Queue,
		Imports: step.Imports,

		ChosenImage: p.Environment.Named != "",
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

// Offer is what one worker can run. Workers publish theirs as JSON, so that each can tell
// whether another could run a job that it cannot.
type Offer struct {
	Runtimes       []string `json:"runtimes"`
	DefaultRuntime string   `json:"default_runtime"`
	// CapacityMB is the most memory that one step may take, with its disk unless that is on the host's. Zero sets no bound.
	CapacityMB int `json:"capacity_mb"`
	// SandboxMB is the most memory that one live sandbox may take. Zero sets no bound.
	SandboxMB int `json:"sandbox_mb,omitempty"`
	// CPUs is how many the host has. Zero sets no bound.
	CPUs int `json:"cpus"`
	// Slots is how many busy jobs it runs at once. Plans do not depend on it.
	Slots int `json:"slots,omitempty"`
	// QueueList has the names and patterns of SANDPIT_QUEUES. Plans do not depend on it.
	QueueList []string `json:"queue_list,omitempty"`
	// Egress is the operator's allow list, by queue.
	Egress map[string][]string `json:"egress"`
	// Storage is by runtime. One that is not listed has neither layers nor a disk.
	Storage map[string]StorageOffer `json:"storage,omitempty"`
	// ImageAllow holds the patterns of the images that jobs may ask for.
	ImageAllow         []string `json:"image_allow,omitempty"`
	ForbidUser         bool     `json:"forbid_user,omitempty"`
	ForbidWritableRoot bool     `json:"forbid_writable_root,omitempty"`
	// Secrets is set if the worker has a key for them.
	Secrets bool `json:"secrets,omitempty"`
	// JobFormat says which of a job's fields the worker knows. Those of the first release give none, and so 0.
	JobFormat int `json:"job_format"`
	Policy
}

// Policy is the part of an Offer that the config file sets.
type Policy struct {
	Profiles languages.Profiles `json:"languages"`
	// Limits and BuildLimits are defaults; MaxLimits and MaxBuildLimits are ceilings.
	Limits         jobs.Limits `json:"limits"`
	BuildLimits    jobs.Limits `json:"build_limits"`
	MaxLimits      jobs.Limits `json:"max_limits"`
	MaxBuildLimits jobs.Limits `json:"max_build_limits"`
	// MaxJobS bounds the sum of a job's timeouts.
	MaxJobS float64 `json:"max_job_s"`
	// Env and Mounts are for every language.
	Env        map[string]string `json:"env"`
	Mounts     []runtimes.Mount  `json:"mounts"`
	BuildRules []Rule            `json:"build_rules"`
	// Chores are commands such as cd and mkdir, which do not count as running a program.
	Chores []Pattern `json:"chores"`
}

//go:embed defaults.yaml
var defaults []byte

// DefaultPolicy returns a new copy of the policy of a worker with no config file.
func DefaultPolicy() Policy {
	policy := languages.FromYAML[Policy](defaults)
	policy.Profiles = languages.BuiltIn()
	return policy
}

// NotOfferedError says why this offer cannot run a valid job. Another worker's might.
type NotOfferedError struct {
	Field   string
	Problem string
}

func (e *NotOfferedError) Error() string { return e.Field + ": " + e.Problem }

// Languages lists the profiles' own names, in order.
func (o Offer) Languages() []string { return o.Profiles.Names() }

// LongestJob is the most that the steps of one job may run for, together, with the time that each may be starved.
func (o Offer) LongestJob() time.Duration {
	const mostSteps = 64
	timeouts := time.Duration(o.MaxJobS * float64(time.Second))
	return timeouts + mostSteps*runtimes.MostStarved(timeouts)
}

// WarmSpec describes the sandbox of a small job's run step, under the default limits.
// The profile's caches are left for the caller to resolve.
func (o Offer) WarmSpec(language string) (runtimes.Spec, error) {
	plan, err := Make(jobs.Job{Language: language, Runtime: o.DefaultRuntime, Command: jobs.Command{Argv: []string{"true"}}, Kind: jobs.KindRun}, o)
	if err != nil {
		return runtimes.Spec{}, err
	}
	return plan.Spec(plan.Steps[0], 0), nil
}

// OutputMB is what the step's two streams can take in the worker: as they were read, as text, and as live frames.
// Up to the default of 1 MiB each, they fit in the part of the host's memory that no job may reserve.
func (s Step) OutputMB() int {
	const streams, copies = 2, 3
	if s.Limits.OutputBytes <= 1<<20 {
		return 0
	}
	return streams * copies * s.Limits.OutputBytes >> 20
}
