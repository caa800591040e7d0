package worker

import (
	"context"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/templates"
)

// prepareTemplateBuild is prepare for a job that builds a template. Its request only says what a step needs.
func (a *admitter) prepareTemplateBuild(ctx context.Context, admitted *admitted) (err error) {
	admitted.template, err = templates.Plan(ctx, a.store, admitted.Job, a.offer(), func(job jobs.Job, env plan.Environment) (plan.Plan, error) {
		return a.plan(ctx, job, env)
	})
	if err == nil {
		admitted.request = runner.Request{Plan: admitted.template.Plan}
	}
	return err
}

// describeBase waits until the host has the image that a build starts from.
func (a *admitter) describeBase(ctx context.Context, admitted *admitted) (err error) {
	build := admitted.template
	build.Image, err = a.describe(ctx, build.FromField(), plan.Environment{Image: admitted.request.Image})
	if err != nil || plan.IsDefaultImage(build.Image.Image) || strings.Contains(build.Image.Image, "@") {
		return err
	}
	// One that was made on the host has no digest.
	config, err := a.images.DescribeImage(ctx, build.Image.Image)
	build.ImageID = config.ID
	return err
}

// buildTemplate is execute for such a job.
func (a *attempt) buildTemplate(ctx context.Context, claim store.Claim) error {
	build := templates.Build{
		Planned: a.job.template, Claim: claim, Store: a.store, Objects: a.broker, Runner: a.runner,
		Hooks: runner.Request{OnStart: a.live.Start, OnOutput: a.live.Write, OnStage: a.stages.lap, OnExec: a.slot.Begin},
		Retry: func(ctx context.Context, what string, call func() error, final ...error) error {
			return a.retrier.do(ctx, what, objectPatience, call, final...)
		},
	}
	a.meter(&build.Hooks)
	err := build.Run(ctx, &a.outcome.Result)
	a.run = &runner.Run{Started: build.Started}
	return err
}

// dropContext removes the context of a build that has its result. If it fails, the janitor does that later.
func (a *attempt) dropContext(ctx context.Context) {
	if build := a.job.Job.BuildTemplate; build == nil || build.ContextSHA256 == "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	if err := a.broker.DeleteObject(ctx, a.job.Queue, templates.ContextObject(a.job.ID)); err != nil {
		a.log.Warn("cannot remove the build's context", "error", err)
	}
}
