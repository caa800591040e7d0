package templates

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// diskMB is a step's disk_mb unless the job or the operator says otherwise, where that takes no memory.
const diskMB = 4096

// SplitRef checks name or name:version. The version is 0 if there is none.
func SplitRef(ref string) (name string, version int, err error) {
	name, version = jobs.SplitTemplate(ref)
	if err = jobs.CheckTemplate(name); err == nil && version < 0 {
		err = &jobs.InvalidError{Field: "template", Problem: fmt.Sprintf("%.140q must have a version from 1 up after the colon", ref)}
	}
	return name, version, err
}

// standIn is an ordinary job that asks all that a build's steps do, so that one set of rules decides who may run either.
func standIn(job jobs.Job) jobs.Job {
	return jobs.Job{
		Queue: job.Queue, Language: "bash", Command: jobs.Command{Argv: []string{"true"}}, Kind: jobs.KindBuild, User: "root", WritableRoot: true,
		Runtime: job.Runtime, BuildLimits: job.BuildLimits, Network: job.Network, Caches: []string{},
	}
}

// Offered returns an error if a worker with this offer would refuse the job, which need not be a build.
// It leaves the base of a build for the worker to judge.
func Offered(job jobs.Job, offer plan.Offer) error {
	if job.BuildTemplate == nil {
		_, err := plan.Make(job, offer)
		return err
	}
	dockerfile, err := Parse(job.Code, job.BuildTemplate.Args)
	if err != nil {
		return err
	}
	_, err = plan.Make(standIn(job), offer)
	return dockerfile.explain(err)
}

// explain puts a refusal of the stand-in in the terms of a build.
func (d *Dockerfile) explain(err error) error {
	refusal, ok := errors.AsType[*plan.NotOfferedError](err)
	if invalid, is := errors.AsType[*jobs.InvalidError](err); is {
		refusal, ok = (*plan.NotOfferedError)(invalid), true
	}
	switch {
	case !ok:
		return err
	case refusal.Field == "user" || refusal.Field == "writable_root":
		return &plan.NotOfferedError{Field: "build_template", Problem: fmt.Sprintf("a build is root in a writable root, and %s %s", refusal.Field, refusal.Problem)}
	case refusal.Field == "image":
		return atLine(d.fromLine, "FROM %.200s is neither a default image, such as sandpit/python, nor a template of this queue, and %s", d.From, refusal.Problem)
	case refusal.Field == "template":
		return atLine(d.fromLine, "FROM %s: %s", d.From, refusal.Problem)
	}
	return err
}

// Finder looks templates up.
type Finder interface {
	Template(ctx context.Context, queue, name string, version int) (store.Template, error)
}

// Planned is a build that a worker may run.
type Planned struct {
	// Plan has one step, whose limits, hosts and variables all steps share.
	Plan plan.Plan
	// Image is what the base's image says of itself. The worker sets it once the host has that image.
	Image plan.Environment
	// ImageID tells apart the images that have had its name, where it has no digest.
	ImageID string

	job        jobs.Job
	dockerfile *Dockerfile
	// base has no name if it is an image.
	base    store.Template
	allowed []string
	// operators describes what the operator gives every step, apart from limits.
	operators string
	// mostS bounds the time of all steps together.
	mostS float64
}

// FromField names the FROM, for an error that its image causes.
func (p *Planned) FromField() string {
	return fmt.Sprintf("Dockerfile: line %d", p.dockerfile.fromLine)
}

// Plan finds a build's base, and has makePlan judge a stand-in for its steps. It writes nothing.
func Plan(ctx context.Context, finder Finder, job jobs.Job, offer plan.Offer, makePlan func(jobs.Job, plan.Environment) (plan.Plan, error)) (*Planned, error) {
	dockerfile, err := Parse(job.Code, job.BuildTemplate.Args)
	if err != nil {
		return nil, err
	}
	p := &Planned{job: job, dockerfile: dockerfile, allowed: offer.Egress[job.Queue], mostS: offer.MaxJobS}
	if p.base, err = findBase(ctx, finder, job.Queue, dockerfile.From); err != nil {
		return nil, err
	}
	steps, env := standIn(job), plan.Environment{Image: p.base.Image, Named: p.base.Named}
	if env.Named == "" {
		if env.Image = images.Named(p.base.Image); env.Image == "" {
			return nil, atLine(dockerfile.fromLine, "FROM %s needs the image %s, which this worker lacks", dockerfile.From, p.base.Image)
		}
	}
	if p.base.Name != "" {
		steps.Template = p.base.Ref()
	} else if env.Named != "" {
		steps.Image = dockerfile.From
	}
	if p.Plan, err = makePlan(steps, env); err != nil {
		return nil, dockerfile.explain(err)
	}
	if job.BuildLimits.DiskMB == 0 && offer.Storage[p.Plan.Runtime].Disk {
		steps.BuildLimits.DiskMB = max(min(diskMB, offer.MaxBuildLimits.DiskMB), p.Plan.Steps[0].Limits.DiskMB)
		if p.Plan, err = makePlan(steps, env); err != nil {
			return nil, err
		}
	}
	p.operators = fmt.Sprintf("%q %q %q", offer.Env, offer.Profiles[p.Plan.Language].Env, p.Plan.Mounts)
	if p.Plan.Language = Language; job.Network == nil {
		p.Plan.Steps[0].Allow = p.allowed
	}
	return p, nil
}

// findBase takes the name for a default image, or else for a template, or else for any other image.
func findBase(ctx context.Context, finder Finder, queue, from string) (store.Template, error) {
	plain := strings.TrimSuffix(from, ":latest")
	if ref := images.Named(plain); ref != "" {
		name, _, _ := strings.Cut(ref, ":")
		return store.Template{Image: name}, nil
	}
	if name, version, err := SplitRef(plain); err == nil {
		if base, err := finder.Template(ctx, queue, name, version); !errors.Is(err, store.ErrNotFound) {
			return base, err
		}
	}
	name := plan.FullImageName(from)
	return store.Template{Image: name, Named: name}, nil
}
