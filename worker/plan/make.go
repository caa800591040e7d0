package plan

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/egress"
)

// planner holds what every step of one job is settled from.
type planner struct {
	job     jobs.Job
	offer   Offer
	name    string
	profile languages.Profile
}

// Make settles a job against an offer. An error is a *jobs.InvalidError, or a *NotOfferedError
// if another worker's offer might take the job.
func Make(job jobs.Job, offer Offer) (Plan, error) {
	if err := job.Validate(); err != nil {
		return Plan{}, err
	}
	job.Code = languages.CleanSource(job.Code)
	name, ok := offer.Profiles.Find(job.Language)
	if !ok {
		return Plan{}, notOffered("language", "%q is not offered; the languages are %s", job.Language, strings.Join(offer.Languages(), ", "))
	}
	p := planner{job: job, offer: offer, name: name, profile: offer.Profiles[name]}
	plan := Plan{
		Language: name,
		Image:    p.profile.Image,
		Caches:   p.caches(),
		Mounts:   slices.Concat(offer.Mounts, p.profile.Mounts),
	}
	var err error
	if plan.Runtime, err = p.runtime(); err != nil {
		return Plan{}, err
	}
	if plan.Files, err = p.files(); err != nil {
		return Plan{}, err
	}
	if err := p.checkNetwork("network", job.Network); err != nil {
		return Plan{}, err
	}
	if plan.Steps, err = p.steps(); err != nil {
		return Plan{}, err
	}
	return plan, nil
}

// runtime gives exactly the one that the job names: any stand-in could be weaker in some way.
func (p planner) runtime() (string, error) {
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
