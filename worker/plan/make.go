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
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/egress"
)

// planner holds what every step of one job is worked out from.
type planner struct {
	job     jobs.Job
	offer   Offer
	name    string
	runtime string
	profile languages.Profile
	env     Environment
	// foreign is set if the image is neither the profile's nor a default one.
	foreign bool
	// onDisk is set if disk_mb takes no memory.
	onDisk bool
	// sandbox holds the limits of the live sandbox that the job runs in, or is nil.
	sandbox *jobs.Limits
}

// Make plans a job within what an offer allows. An error is a *jobs.InvalidError, or a *NotOfferedError
// if another worker's offer might take the job.
// It takes a template or an image by its name alone, so such a plan only shows that the offer would do.
func Make(job jobs.Job, offer Offer) (Plan, error) {
	return MakeIn(job, offer, Environment{Template: job.Template, Image: job.Image, Named: job.Image})
}

// MakeIn is Make for a job whose environment has been looked up.
func MakeIn(job jobs.Job, offer Offer, env Environment) (Plan, error) {
	return makeIn(job, offer, env, nil)
}

func makeIn(job jobs.Job, offer Offer, env Environment, sandbox *jobs.Limits) (Plan, error) {
	if err := job.Validate(); err != nil {
		return Plan{}, err
	}
	job.Code = languages.CleanSource(job.Code)
	name, ok := offer.Profiles.Find(job.Language)
	if !ok {
		return Plan{}, notOffered("language", "%q is not offered; the languages are %s", job.Language, strings.Join(offer.Languages(), ", "))
	}
	p := planner{job: job, offer: offer, name: name, profile: offer.Profiles[name], env: env, sandbox: sandbox}
	p.env.Image = cmp.Or(env.Image, p.profile.Image)
	p.foreign = p.env.Image != p.profile.Image && !IsDefaultImage(p.env.Image)
	p.profile.Image = p.env.Image
	var err error
	if p.runtime, err = p.chooseRuntime(); err != nil {
		return Plan{}, err
	}
	if err := p.checkEnvironment(); err != nil {
		return Plan{}, err
	}
	// All steps have the same storage, so one large disk puts them all on disk.
	p.onDisk = offer.Storage[p.runtime].Disk && p.mayWantDisk()
	plan, err := p.plan()
	if err == nil && p.onDisk && !plan.wantsDisk() {
		p.onDisk = false
		return p.plan()
	}
	return plan, err
}

func (p planner) plan() (plan Plan, err error) {
	job := p.job
	plan = Plan{
		Language:    p.name,
		Queue:       cmp.Or(job.Queue, jobs.DefaultQueue),
		Runtime:     p.runtime,
		Image:       p.env.Image,
		Environment: p.env,
		Storage:     runtimes.Storage{Root: p.env.Root, WritableRoot: job.WritableRoot, OnDisk: p.onDisk},
		User:        p.user(),
		Caches:      p.caches(),
		Mounts:      slices.Concat(p.offer.Mounts, p.profile.Mounts),
	}
	plan.Environment.KeptRoot = p.env.KeptRoot || job.WritableRoot
	if plan.Files, err = p.files(); err != nil {
		return Plan{}, err
	}
	if err := p.checkNetwork("network", job.Network); err != nil {
		return Plan{}, err
	}
	if len(job.Secrets) > 0 && !p.offer.Secrets {
		return Plan{}, notOffered("secrets", "are not offered, as the worker has no SANDPIT_SECRETS_KEY")
	}
	if plan.Steps, err = p.steps(); err != nil {
		return Plan{}, err
	}
	// An earlier step could rewrite the main file, so only the first is known.
	plan.Steps[0].Imports = p.imports(plan.Steps[0], plan.Files)
	if plan.Tests, plan.testBase, err = p.tests(plan.Steps); err != nil {
		return Plan{}, err
	}
	plan.Check, plan.StopOnFailure = job.Check, job.StopOnFailure
	return plan, nil
}

// chooseRuntime gives exactly the one that the job names, as any other could be weaker in some way.
func (p planner) chooseRuntime() (string, error) {
	known := []string{runtimes.GVisor, runtimes.Docker, runtimes.MicroVM, runtimes.Native}
	name := cmp.Or(strings.ToLower(p.job.Runtime), p.offer.DefaultRuntime)
	if name == runtimes.Native && p.job.Runtime == "" {
		return p.offer.sandboxedRuntime()
	}
	switch {
	case slices.Contains(p.offer.Runtimes, name):
		return name, nil
	case p.job.Runtime != "" && !slices.Contains(known, name):
		return "", invalid("runtime", "%q is unknown; the runtimes are %s", p.job.Runtime, strings.Join(known, ", "))
	}
	return "", notOffered("runtime", "%q is not offered, only %s", name, cmp.Or(strings.Join(p.offer.Runtimes, ", "), "none"))
}

// sandboxedRuntime stands in for a default of native. Whoever sent a job cannot know which worker
// will take it, so only the job itself can consent to having no sandbox.
func (o Offer) sandboxedRuntime() (string, error) {
	for _, name := range []string{runtimes.GVisor, runtimes.MicroVM, runtimes.Docker} {
		if slices.Contains(o.Runtimes, name) {
			return name, nil
		}
	}
	return "", notOffered("runtime", `only %q is offered, which is no sandbox, and so runs only the jobs that name it`, runtimes.Native)
}

// caches are sorted, so that jobs which list the same ones share warm sandboxes.
func (p planner) caches() []string {
	names := p.job.Caches
	if names == nil {
		names = p.profile.Caches
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

func (p planner) files() ([]runtimes.File, error) {
	main := p.profile.Main
	var files []runtimes.File
	if p.job.Code != "" {
		if main == "" {
			return nil, notOffered("code", "%s has no main file; use files with command or steps", p.name)
		}
		files = append(files, runtimes.File{Path: main, Content: []byte(p.job.Code), Executable: strings.HasPrefix(p.job.Code, "#!")})
	}
	for i, file := range p.job.Files {
		name := path.Clean(file.Path)
		if p.job.Code != "" && (strings.HasPrefix(name+"/", main+"/") || strings.HasPrefix(main, name+"/")) {
			return nil, invalid(fmt.Sprintf("files[%d].path", i), "%.200q collides with code, which is saved as %s", file.Path, main)
		}
		content := file.Base64
		if file.Content != "" {
			content = []byte(file.Content)
		}
		files = append(files, runtimes.File{Path: name, Content: content, Executable: file.Executable})
	}
	return files, nil
}

func (p planner) checkNetwork(field string, network *jobs.Network) error {
	if network == nil {
		return nil
	}
	queue := cmp.Or(p.job.Queue, jobs.DefaultQueue)
	for i, entry := range network.Allow {
		entryField := fmt.Sprintf("%s.allow[%d]", field, i)
		if err := egress.CheckEntry(entry); err != nil {
			return invalid(entryField, "%v", err)
		}
		if !egress.Covers(p.offer.Egress[queue], entry) {
			return notOffered(entryField, "%q is not among the hosts that the operator allows for the queue %s (SANDPIT_EGRESS_ALLOW)", entry, queue)
		}
	}
	return nil
}

func invalid(field, format string, args ...any) error {
	return &jobs.InvalidError{Field: field, Problem: fmt.Sprintf(format, args...)}
}

func notOffered(field, format string, args ...any) error {
	return &NotOfferedError{Field: field, Problem: fmt.Sprintf(format, args...)}
}

// draft is a step before its kind and limits are known.
type draft struct {
	jobs.Step
	// field is where the job wrote the step, if it did.
	field string
	// searched is what build detection reads when Kind is empty.
	searched jobs.Command
	// fromProfile is set if the command is the language's own.
	fromProfile bool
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
		if steps[i], err = p.resolveStep(d, &budget); err != nil {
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
	build := draft{Step: jobs.Step{Command: profile.Build, Kind: jobs.KindBuild}, fromProfile: true}
	if !compiled {
		build.Command = profile.Check
	}
	run := draft{Step: jobs.Step{Command: profile.RunOn(p.runtime), Kind: cmp.Or(job.Kind, jobs.KindRun)}, fromProfile: true}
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

func (p planner) resolveStep(d draft, budget *searchBudget) (Step, error) {
	step := Step{Kind: d.Kind, Argv: p.argv(d), Dir: p.dir(), ContinueOnFailure: d.ContinueOnFailure}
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
	step.ReachesSecrets = len(p.job.Secrets) > 0 && d.Network == nil
	limits, err := p.limits(step, d)
	if err != nil {
		return Step{}, err
	}
	if p.sandbox != nil {
		limits = inSandbox(step.Kind, limits, *p.sandbox)
	}
	return p.withLimits(step, limits, d.Env), nil
}

// withLimits gives a step its limits, and all that depends on them.
func (p planner) withLimits(step Step, limits jobs.Limits, env map[string]string) Step {
	placeholders := map[string]string{}
	for _, name := range p.job.Secrets {
		placeholders[name] = egress.Placeholder(name)
	}
	step.Limits, step.Env = limits, p.environment(limits, !step.Online(), p.job.Env, placeholders, env)

	// Every run step asks for the same interpreter, even one that it will not use, so that all
	// jobs of a language and size share their warm sandboxes.
	if p.startsAhead(step) {
		step.Ahead = &runtimes.Ahead{
			Interpreter: p.profile.Ahead,
			Preload:     p.profile.Preload,
			Argv:        p.profile.Argv(p.profile.Run),
			Env:         p.environment(step.Limits, false), // Variables can be added later, but not taken away.
		}
	}
	return step
}

// environment lays the job's variables over its image's, and those over the operator's. It sorts them.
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
	maps.Copy(values, p.imageEnv())
	for _, layer := range own {
		maps.Copy(values, layer)
	}
	env := make([]string, 0, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		env = append(env, name+"="+values[name])
	}
	return env
}
