package plan

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// SandboxLimits are a live sandbox's defaults.
var SandboxLimits = jobs.Limits{MemoryMB: 1024, CPUs: 1, Pids: 512, DiskMB: 4096}

// SettleSandbox fills in a request's defaults, lowered to what the offer allows. What the request sets is left for planning to grant or refuse.
func SettleSandbox(sandbox jobs.Sandbox, offer Offer) (_ jobs.Sandbox, err error) {
	sandbox.Language = cmp.Or(sandbox.Language, "bash")
	if name, known := offer.Profiles.Find(sandbox.Language); known {
		sandbox.Language = name
	}
	if sandbox.Runtime, err = (planner{job: jobs.Job{Runtime: sandbox.Runtime}, offer: offer}).chooseRuntime(); err != nil {
		return sandbox, err
	}
	if sandbox.Runtime == runtimes.Native {
		return sandbox, invalid("runtime", "native is no sandbox, and cannot be a live one")
	}
	storage := offer.Storage[sandbox.Runtime]
	sandbox.WritableRoot = cmp.Or(sandbox.WritableRoot, new(storage.Layers && !offer.ForbidWritableRoot))
	defaults := lower(SandboxLimits, offer.MaxLimits)
	defaults.CPUS, defaults.CPUs = 0, min(defaults.CPUs, float64(cmp.Or(offer.CPUs, 1)))
	if !storage.Disk {
		defaults.DiskMB = min(defaults.DiskMB, MostDiskInMemoryMB)
	}
	if room := offer.SandboxMB; room > 0 && sandboxMB(defaults, storage) > room {
		if defaults.MemoryMB = room; sandboxMB(defaults, storage) > room {
			defaults.MemoryMB, defaults.DiskMB = min(SandboxLimits.MemoryMB, room/2), min(defaults.DiskMB, room/2)
		}
	}
	sandbox.Limits = Overlay(defaults, sandbox.Limits)
	if need := offer.SandboxMemoryMB(sandbox); offer.SandboxMB > 0 && need > offer.SandboxMB {
		return sandbox, notOffered("limits", "it needs %d MB of memory, and the worker has %d MB for all its live sandboxes (SANDPIT_SANDBOX_MEMORY_MB)", need, offer.SandboxMB)
	}
	return sandbox, nil
}

// SandboxMemoryMB is the most of the host's memory that a settled sandbox can take.
func (o Offer) SandboxMemoryMB(sandbox jobs.Sandbox) int {
	return sandboxMB(sandbox.Limits, o.Storage[sandbox.Runtime])
}

func sandboxMB(limits jobs.Limits, storage StorageOffer) int {
	if storage.Disk && limits.DiskMB > MostDiskInMemoryMB {
		return limits.MemoryMB
	}
	return limits.MemoryMB + limits.DiskMB
}

// SandboxJob is the job whose only step would get the sandbox that a settled request asks for. That step never runs.
func SandboxJob(sandbox jobs.Sandbox) jobs.Job {
	return jobs.Job{
		Queue: sandbox.Queue, Language: sandbox.Language, Template: sandbox.Template, Image: sandbox.Image, From: sandbox.From,
		Runtime: sandbox.Runtime, User: sandbox.User, WritableRoot: *sandbox.WritableRoot,
		Env: sandbox.Env, Files: sandbox.Files, Network: sandbox.Network, Secrets: sandbox.Secrets, Limits: sandbox.Limits,
		Command: jobs.Command{Argv: []string{"true"}}, Kind: jobs.KindRun,
	}
}

// CheckSandbox is Make for a live sandbox: it shows whether the offer would do.
func CheckSandbox(sandbox jobs.Sandbox, offer Offer) error {
	if offer.JobFormat < LayersFormat {
		return notOffered("sandbox", "is not known to workers of the first release")
	}
	sandbox, err := SettleSandbox(sandbox, offer)
	if err == nil {
		_, err = Make(SandboxJob(sandbox), offer)
	}
	return err
}

// Granting gives the offer for a sandbox that has run. A host that has been withdrawn since is refused by the proxy, and the sandbox goes on.
func (o Offer) Granting(sandbox jobs.Sandbox) Offer {
	if sandbox.Network != nil {
		o.Egress = map[string][]string{cmp.Or(sandbox.Queue, jobs.DefaultQueue): sandbox.Network.Allow}
	}
	return o
}

// OverlayEnv gives the variables of both, with those of top where they differ.
func OverlayEnv(base, top map[string]string) map[string]string {
	if len(base) == 0 {
		return top
	}
	both := maps.Clone(base)
	maps.Copy(both, top)
	return both
}

// Command is the plan of a job in a live sandbox. Its steps have the sandbox's limits, or for a build those that it is raised to.
type Command struct {
	Plan
	// Context names the interpreter that is to run Code, under the last step's limits. That step's Env is then the interpreter's, and CellEnv the job's own.
	Context, Code string
	CellEnv       []string
	Cwd           string
	// Private is the file or folder that holds the job's code, if that is to be removed afterwards.
	Private string
}

// MakeCommand plans a job in a settled sandbox.
func MakeCommand(job jobs.Job, sandbox jobs.Sandbox, offer Offer, env Environment) (command Command, err error) {
	command.Context, command.Code, command.Cwd = job.Context, job.Code, job.Cwd
	private, built := job.Context == "" && offer.runsPrivately(job, sandbox), offer.buildsPrivately(job, sandbox)
	sum := sha256.Sum256([]byte(job.ID))
	privateName := "." + hex.EncodeToString(sum[:6]) + "-"
	// A shell runs the tools of the sandbox's language, which need that language's variables.
	if name, _ := offer.Profiles.Find(job.Language); offer.Profiles[name].CodeIsShell && name != sandbox.Language {
		shell, own := offer.Profiles[name], offer.Profiles[sandbox.Language]
		shell.Env, shell.OfflineEnv = OverlayEnv(own.Env, shell.Env), OverlayEnv(own.OfflineEnv, shell.OfflineEnv)
		offer.Profiles = maps.Clone(offer.Profiles)
		offer.Profiles[name] = shell
	}
	if job.Context != "" {
		for _, name := range slices.Sorted(maps.Keys(job.Env)) {
			command.CellEnv = append(command.CellEnv, name+"="+job.Env[name])
		}
		job.Env = nil
	}
	job.Sandbox, job.Context, job.Env = "", "", OverlayEnv(sandbox.Env, job.Env)
	job.Language, job.User = cmp.Or(job.Language, sandbox.Language), cmp.Or(job.User, sandbox.User)
	job.Runtime, job.Network, job.Secrets, job.WritableRoot = sandbox.Runtime, sandbox.Network, sandbox.Secrets, *sandbox.WritableRoot
	if command.Plan, err = makeIn(job, offer.Granting(sandbox), env, &sandbox.Limits); err != nil {
		return command, err
	}
	switch {
	case command.Context != "":
		command.Files, command.Steps = command.Files[1:], command.Steps[len(command.Steps)-1:]
	case private:
		// Jobs run side by side, and the workspace may have a main file of its own. The name stays in the workspace, so that imports work.
		main := command.Files[0].Path
		command.Private = privateName + main
		argv := slices.Clone(command.Steps[0].Argv)
		command.Files[0].Path, argv[slices.Index(argv, main)] = command.Private, command.Private
		command.Steps[0].Argv = argv
	case built:
		command.Private = privateName + "build"
		command.buildIn(offer.profileIn(job, sandbox))
	}
	return command, nil
}

// runsPrivately reports whether a job's code can run under any name.
func (o Offer) runsPrivately(job jobs.Job, sandbox jobs.Sandbox) bool {
	profile := o.profileIn(job, sandbox)
	return isOnlyCode(job) && profile.Build.IsZero() && slices.Contains(profile.RunOn(sandbox.Runtime).Argv, profile.Main)
}

func (o Offer) profileIn(job jobs.Job, sandbox jobs.Sandbox) languages.Profile {
	name, _ := o.Profiles.Find(cmp.Or(job.Language, sandbox.Language))
	return o.Profiles[name]
}

func isOnlyCode(job jobs.Job) bool {
	return job.Code != "" && job.Command.IsZero() && len(job.Steps) == 0 && !job.BuildOnly
}

// Lane names the line in which a job waits for those before it in its sandbox, or is empty if it need wait for none.
func (o Offer) Lane(job jobs.Job, sandbox jobs.Sandbox) string {
	language, _ := o.Profiles.Find(cmp.Or(job.Language, sandbox.Language))
	switch {
	case job.Context != "":
		return language + "/" + job.Context
	case job.From != "":
		return "the workspace"
	case job.Code != "" && !o.runsPrivately(job, sandbox) && !o.buildsPrivately(job, sandbox):
		return "the main file"
	}
	return ""
}

// inSandbox gives a step's limits in a live sandbox. A build can raise all but its disk.
func inSandbox(kind jobs.Kind, step, sandbox jobs.Limits) jobs.Limits {
	limits := Overlay(step, sandbox)
	if kind == jobs.KindBuild {
		limits.MemoryMB, limits.CPUs, limits.Pids = max(step.MemoryMB, sandbox.MemoryMB), max(step.CPUs, sandbox.CPUs), max(step.Pids, sandbox.Pids)
	}
	// An operator's ceiling on CPU time holds by way of the wall clock, as commands share their sandbox's meter.
	if limits.CPUS > 0 {
		limits.TimeoutS, limits.CPUS = min(limits.TimeoutS, limits.CPUS/limits.CPUs), 0
	}
	return limits
}
