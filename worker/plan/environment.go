package plan

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// MostDiskInMemoryMB is the largest disk_mb that stays in memory where a runtime could put it on disk.
const MostDiskInMemoryMB = 1024

// Environment is where a job runs: in a template, an image, the root that an earlier job has kept, or else its language's image.
// Its JSON is stored with a kept workspace.
type Environment struct {
	// Image is what sandboxes start from. Empty means the language's.
	Image string `json:"image"`
	// Named is the name that the allow list judges. It is empty for a default image, and for a language's.
	Named string `json:"named,omitempty"`
	// Template is name:version, or empty.
	Template string `json:"template,omitempty"`
	// Env is the image's variables with the template's over them, and Dir its WORKDIR.
	Env []string `json:"env,omitempty"`
	Dir string   `json:"dir,omitempty"`
	// KeptRoot is set if this job, or one that it comes from, has a writable root.
	KeptRoot bool `json:"kept_root,omitempty"`
	// Root lies over the image.
	Root []runtimes.Layer `json:"-"`
}

// Custom reports whether it is more than a language's image.
func (e Environment) Custom() bool { return e.Named != "" || e.Template != "" || e.KeptRoot }

// StorageOffer is what a runtime can give besides a read-only image and a workspace in memory.
type StorageOffer struct {
	Layers bool `json:"layers"`
	Disk   bool `json:"disk"`
	// Lacks says why it has no layers.
	Lacks string `json:"lacks,omitempty"`
}

// Inherits reports whether a job goes on in the environment of the job that it comes from.
// It must if that has kept a root, which fits no other.
func (o Offer) Inherits(job jobs.Job, parent Environment) (bool, error) {
	named := job.Template != "" || job.Image != ""
	if !parent.KeptRoot {
		return parent.Custom() && !named, nil
	}
	templateName, _ := jobs.SplitTemplate(parent.Template)
	where, fits := "the image "+cmp.Or(parent.Named, untagged(parent.Image)), !named
	field := EnvironmentField(job)
	switch {
	case parent.Template != "":
		// A rebuild must not end the sessions that are under way, so a plain name means the parent's version.
		where, fits = "the template "+parent.Template, fits || job.Template == parent.Template || job.Template == templateName
	case parent.Named != "":
		name := FullImageName(job.Image)
		fits = fits || name == parent.Named || name == FullImageName(parent.Image)
	case !named:
		// Every image has a shell, but not another language's tools.
		language, known := o.Profiles.Find(job.Language)
		profile := o.Profiles[language]
		field, fits = "language", !known || profile.CodeIsShell || untagged(profile.Image) == untagged(parent.Image)
	}
	if !fits {
		return false, invalid(field, "does not fit job %q, whose writable root was made in %s and can only go on there", job.From, where)
	}
	return true, nil
}

// untagged drops a default image's tag, which changes from release to release.
func untagged(image string) string {
	if IsDefaultImage(image) {
		image, _, _ = strings.Cut(image, ":")
	}
	return image
}

// EnvironmentField names the field that chose a job's environment, for errors.
func EnvironmentField(job jobs.Job) string {
	switch {
	case job.Template != "":
		return "template"
	case job.Image != "":
		return "image"
	}
	return "from"
}

// user is empty for the one that every sandbox has.
func (p planner) user() string {
	if p.job.User == guest.UserName {
		return ""
	}
	return p.job.User
}

// checkEnvironment holds what the job names, and what it inherits, to what the operator allows and the runtime can give.
func (p planner) checkEnvironment() error {
	job, env, offer := p.job, p.env, p.offer
	field := EnvironmentField(job)
	if env.Named != "" || !offer.hasOwnImage(env.Image) {
		if _, err := offer.AllowImage(field, cmp.Or(env.Named, env.Image)); err != nil {
			return err
		}
	}
	switch {
	case env.Named != "" && p.runtime == runtimes.Native:
		return notOffered(field, "needs a sandbox; the native runtime runs the host's own programs, and no image")
	case job.WritableRoot && offer.ForbidWritableRoot:
		return notOffered("writable_root", "is forbidden by the operator (SANDPIT_FORBID_WRITABLE_ROOT)")
	case env.KeptRoot && offer.ForbidWritableRoot:
		return notOffered("from", "job %q kept a writable root, which is forbidden by the operator (SANDPIT_FORBID_WRITABLE_ROOT)", job.From)
	case p.user() != "" && offer.ForbidUser:
		return notOffered("user", "is forbidden by the operator (SANDPIT_FORBID_USER), unless it is %s", guest.UserName)
	case offer.Storage[p.runtime].Layers:
		return nil
	case job.WritableRoot:
		field = "writable_root"
	case p.user() != "":
		field = "user"
	case env.Template == "" && !env.KeptRoot:
		return nil
	}
	return notOffered(field, "needs a sandbox with layered storage, which the runtime %s does not give here: %s",
		p.runtime, cmp.Or(offer.Storage[p.runtime].Lacks, "only the cells of docker and gvisor have it"))
}

func (o Offer) hasOwnImage(image string) bool {
	return IsDefaultImage(image) || slices.ContainsFunc(slices.Collect(maps.Values(o.Profiles)), func(profile languages.Profile) bool { return profile.Image == image })
}

// dir is the working folder of the job's own commands, or empty for the workspace.
func (p planner) dir() string {
	dir := cmp.Or(p.job.Cwd, p.env.Dir)
	if dir == "" || p.job.Command.IsZero() && len(p.job.Steps) == 0 || slices.Contains([]string{".", runtimes.WorkspaceDir}, path.Clean(dir)) {
		return ""
	}
	return dir
}

// imageEnv gives the variables of the image and the template.
func (p planner) imageEnv() map[string]string {
	values := map[string]string{}
	for _, entry := range p.env.Env {
		// Those two are left from building the image, and no other user could write there.
		if p.user() != "root" && (entry == "HOME=/root" || entry == "USER=root") {
			continue
		}
		if name, value, found := strings.Cut(entry, "="); found && name != "" {
			values[name] = value
		}
	}
	return values
}

// startsAhead reports whether a step may have an interpreter that was started early. That one is the language's image's,
// and runs in the workspace as the usual user.
func (p planner) startsAhead(step Step) bool {
	return p.profile.Ahead != "" && step.Kind == jobs.KindRun && !p.env.Custom() && !p.job.WritableRoot && p.user() == "" &&
		(step.Dir == "" || !slices.Equal(step.Argv, p.profile.Argv(p.profile.Run)))
}

// argv gives a command's arguments. A profile's shell and stdbuf are in its own image and in the default ones, but
// another may lack them, so there /bin/sh looks first. A job's own argv is never changed.
func (p planner) argv(d draft) []string {
	argv := p.profile.Argv(d.Command)
	if !p.foreign || d.Command.Argv != nil && !d.fromProfile {
		return argv
	}
	const ifPresent = `command -v "$0" >/dev/null && exec "$0" "$@"; `
	switch argv[0] {
	case p.profile.Shell:
		return slices.Concat([]string{"/bin/sh", "-c", ifPresent + `exec /bin/sh "$@"`}, argv)
	case "stdbuf":
		return slices.Concat([]string{"/bin/sh", "-c", ifPresent + `shift; exec "$@"`}, argv)
	}
	return argv
}

// mayWantDisk is a quick look at every disk_mb that could apply to one of the job's steps.
func (p planner) mayWantDisk() bool {
	most := max(p.job.Limits.DiskMB, p.job.BuildLimits.DiskMB, p.offer.Limits.DiskMB, p.offer.BuildLimits.DiskMB, p.profile.Limits.DiskMB, p.profile.BuildLimits.DiskMB)
	for _, step := range p.job.Steps {
		most = max(most, step.Limits.DiskMB)
	}
	for _, test := range p.job.Tests {
		most = max(most, test.Limits.DiskMB)
	}
	return most > MostDiskInMemoryMB
}

func (p Plan) wantsDisk() bool {
	return slices.ContainsFunc(p.Steps, func(step Step) bool { return step.Limits.DiskMB > MostDiskInMemoryMB }) ||
		slices.ContainsFunc(p.Tests, func(test Test) bool { return test.Limits.DiskMB > MostDiskInMemoryMB })
}
