package plan

import (
	_ "embed"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// Offer is what one worker can run. Workers publish theirs as JSON, so that each can tell
// whether another could run a job that it cannot.
type Offer struct {
	Runtimes       []string `json:"runtimes"`
	DefaultRuntime string   `json:"default_runtime"`
	// CapacityMB is the most memory and disk, together, that one step may take. Zero sets no bound.
	CapacityMB int `json:"capacity_mb"`
	// CPUs is how many the host has. Zero sets no bound.
	CPUs int `json:"cpus"`
	// Egress is the operator's allow list, by queue.
	Egress map[string][]string `json:"egress"`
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
	Chores     []Pattern         `json:"chores"`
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

// LongestJob is the most that the steps of one job may run for, together.
func (o Offer) LongestJob() time.Duration { return time.Duration(o.MaxJobS * float64(time.Second)) }

// WarmSpec describes the sandbox of a small job's run step, under the default limits.
// The profile's caches are left for the caller to resolve.
func (o Offer) WarmSpec(language string) (runtimes.Spec, error) {
	plan, err := Make(jobs.Job{Language: language, Runtime: o.DefaultRuntime, Command: jobs.Command{Argv: []string{"true"}}, Kind: jobs.KindRun}, o)
	if err != nil {
		return runtimes.Spec{}, err
	}
	return plan.Spec(plan.Steps[0], 0), nil
}
