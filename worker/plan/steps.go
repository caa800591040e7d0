package plan

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// draft is a step before its kind and limits are settled.
type draft struct {
	jobs.Step
	// field is where the job wrote the step, if it did.
	field string
	// searched is what build detection reads when Kind is empty.
	searched jobs.Command
}

func (p planner) steps() ([]Step, error) {
	drafts, err := p.drafts()
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(
		CheckCeilings("limits", p.job.Limits, p.offer.MaxLimits),
		CheckCeilings("build_limits", p.job.BuildLimits, p.offer.MaxBuildLimits),
	); err != nil {
		return nil, err
	}
	steps := make([]Step, len(drafts))
	budget := searchBudget(maxSearchedBytes)
	for i, d := range drafts {
		if steps[i], err = p.settle(d, &budget); err != nil {
			return nil, err
		}
	}
	last := &steps[len(steps)-1]
	if p.job.Stdin != "" {
		last.Stdin = []byte(p.job.Stdin)
	} else if len(p.job.StdinBase64) > 0 {
		last.Stdin = p.job.StdinBase64
	}
	return steps, p.checkTotals(steps)
}

func (p planner) drafts() ([]draft, error) {
	if !p.job.Command.IsZero() {
		return []draft{{Step: jobs.Step{Command: p.job.Command, Kind: p.job.Kind}, searched: p.job.Command}}, nil
	}
	if len(p.job.Steps) == 0 {
		return p.profileDrafts()
	}
	drafts := make([]draft, len(p.job.Steps))
	for i, step := range p.job.Steps {
		step.Name = cmp.Or(step.Name, fmt.Sprintf("step-%d", i+1))
		drafts[i] = draft{Step: step, field: fmt.Sprintf("steps[%d]", i), searched: step.Command}
	}
	return drafts, nil
}

// profileDrafts gives the language's own steps.
func (p planner) profileDrafts() ([]draft, error) {
	job, profile := p.job, p.profile
	hasMain := job.Code != "" || slices.ContainsFunc(job.Files, func(file jobs.File) bool { return path.Clean(file.Path) == profile.Main })
	compiled := !profile.Build.IsZero()
	build := draft{Step: jobs.Step{Command: profile.Build, Kind: jobs.KindBuild}}
	if !compiled {
		build.Command = profile.Check
	}
	runtime, _ := p.runtime() // Make has checked it.
	run := draft{Step: jobs.Step{Command: profile.RunOn(runtime), Kind: cmp.Or(job.Kind, jobs.KindRun)}}
	if profile.CodeIsShell {
		run.Kind, run.searched = job.Kind, jobs.Command{Shell: job.Code}
	}

	switch {
	case !hasMain && job.From == "":
		return nil, invalid("code", "is missing or empty, and the job has no command, steps, from or file named %s", cmp.Or(profile.Main, "as its main file"))
	case job.BuildOnly && build.Command.IsZero():
		return nil, notOffered("build_only", "%s has no build step", p.name)
	case job.BuildOnly:
		return []draft{build}, nil
	case run.Command.IsZero():
		return nil, notOffered("command", "is required, as %s has no run step", p.name)
	case compiled && job.Kind == jobs.KindBuild:
		return nil, invalid("kind", "is for command or shell code; %s has a build step of its own, and build_only stops after it", p.name)
	case compiled && (job.Code != "" || job.From == ""):
		return []draft{build, run}, nil
	}
	return []draft{run}, nil
}

func (p planner) settle(d draft, budget *searchBudget) (Step, error) {
	step := Step{Kind: d.Kind, Argv: p.profile.Argv(d.Command), ContinueOnFailure: d.ContinueOnFailure}
	if step.Kind == "" {
		step.Kind = jobs.KindRun
		if step.Rule, step.AlsoRuns = p.offer.detect(d.searched, budget); step.Rule != "" {
			step.Kind = jobs.KindBuild
		}
	}
	step.Name = cmp.Or(d.Name, string(step.Kind))
	if d.Stdin != "" {
		step.Stdin = []byte(d.Stdin)
	}
	if err := p.checkNetwork(d.field+".network", d.Network); err != nil {
		return Step{}, err
	}
	if network := cmp.Or(d.Network, p.job.Network); network != nil && len(network.Allow) > 0 {
		step.Allow = network.Allow
	}
	var err error
	if step.Limits, err = p.limits(step, d); err != nil {
		return Step{}, err
	}
	step.Env = p.environment(step.Limits, step.Allow == nil, p.job.Env, d.Env)

	// Every run step asks for the same interpreter, even one that it will not use, so that all
	// jobs of a language and size share their warm sandboxes.
	if p.profile.Ahead != "" && step.Kind == jobs.KindRun {
		step.Ahead = &runtimes.Ahead{
			Interpreter: p.profile.Ahead,
			Preload:     p.profile.Preload,
			Argv:        p.profile.Argv(p.profile.Run),
			Env:         p.environment(step.Limits, false), // Variables can be added later, but not taken away.
		}
	}
	return step, nil
}

// environment lays the job's variables over the operator's, and sorts them.
func (p planner) environment(limits jobs.Limits, offline bool, own ...map[string]string) []string {
	values := map[string]string{}
	maps.Copy(values, p.offer.Env)
	maps.Copy(values, p.profile.Env)
	if offline {
		maps.Copy(values, p.profile.OfflineEnv)
	}
	for name, value := range values {
		value = strings.ReplaceAll(value, "{cpus}", strconv.Itoa(int(math.Ceil(limits.CPUs))))
		values[name] = strings.ReplaceAll(value, "{memory_mb}", strconv.Itoa(limits.MemoryMB))
	}
	for _, layer := range own {
		maps.Copy(values, layer)
	}
	env := make([]string, 0, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		env = append(env, name+"="+values[name])
	}
	return env
}
