package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func (d document) check() error {
	const year = 365 * 24 * 60 * 60
	if d.MaxJobS > year {
		return fmt.Errorf("max_job_s: must be at most %d", year)
	}
	for i, rule := range d.BuildRules {
		if err := rule.Command.Check(); err != nil {
			return fmt.Errorf("build_rules[%d].command: %w", i, err)
		}
	}
	for i, chore := range d.Chores {
		if err := chore.Check(); err != nil {
			return fmt.Errorf("chores[%d]: %w", i, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(d.Queues)) {
		if err := jobs.CheckQueue(name); err != nil {
			return fmt.Errorf("queues: %w", err)
		}
		for i, entry := range d.Queues[name].EgressAllow {
			if err := egress.CheckEntry(entry); err != nil {
				return fmt.Errorf("queues.%s.egress_allow[%d]: %w", name, i, err)
			}
		}
	}
	return cmp.Or(
		checkAsInJob("max_limits", "limits", jobs.Job{Limits: d.MaxLimits}),
		checkAsInJob("max_build_limits", "limits", jobs.Job{Limits: d.MaxBuildLimits}),
		checkDefaults("limits", d.Limits, d.MaxLimits),
		checkDefaults("build_limits", d.BuildLimits, d.MaxBuildLimits),
		checkAsInJob("env", "env", jobs.Job{Env: d.Env}),
	)
}

// checkJobTime refuses a max_job_s under which a compiled job with no limits of its own would be refused.
func checkJobTime(policy plan.Policy) error {
	build, run := min(policy.BuildLimits.TimeoutS, policy.MaxBuildLimits.TimeoutS), min(policy.Limits.TimeoutS, policy.MaxLimits.TimeoutS)
	if build+run > policy.MaxJobS {
		return fmt.Errorf("max_job_s: %v leaves no room for the default timeouts of a build (%v) and a run (%v)", policy.MaxJobS, build, run)
	}
	return nil
}

func checkDefaults(field string, limits, ceilings jobs.Limits) error {
	return cmp.Or(checkAsInJob(field, "limits", jobs.Job{Limits: limits}), plan.CheckCeilings(field, limits, ceilings))
}

// checkAsInJob holds a setting to the rules of the job's field that it is put in.
func checkAsInJob(field, jobField string, job jobs.Job) error {
	job.Language, job.Code = "any", "any"
	var invalid *jobs.InvalidError
	if errors.As(job.Validate(), &invalid) {
		return fmt.Errorf("%s%s: %s", field, strings.TrimPrefix(invalid.Field, jobField), invalid.Problem)
	}
	return nil
}
