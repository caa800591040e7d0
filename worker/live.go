package worker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues"
)

// liveWorker gives the holder of live sandboxes the parts that it shares with jobs.
type liveWorker struct {
	*services
	catalog *queues.Catalog
	log     *slog.Logger
	phases  shutdown
}

func (w liveWorker) Accepts(queue string) bool { return w.health.Accepts(queue) }

func (w liveWorker) SharesAllowlist(queue string) bool {
	settings, _ := w.catalog.Get(queue)
	return settings.EgressAllow != nil
}

func (w liveWorker) Elsewhere(ctx context.Context, sandbox jobs.Sandbox) bool {
	return w.admitter.fleet.checkElsewhere(ctx, sandbox.Queue, func(offer plan.Offer) bool { return plan.CheckSandbox(sandbox, offer) == nil }) != nil
}

// Open admits a sandbox as it would the job that asks for the same environment.
func (w liveWorker) Open(ctx context.Context, sandbox jobs.Sandbox, saved *store.SavedSandbox, resumes bool, hold func([]store.Layer) error) (*runner.Live, error) {
	job := admitted{live: true, resumes: resumes, Submission: ledger.Submission{
		Message: broker.Message{Queue: sandbox.Queue, ID: sandbox.ID, Submitted: time.Now()}, Job: plan.SandboxJob(sandbox),
	}}
	admitter := *w.admitter
	if resumes {
		admitter.offer = func() plan.Offer { return w.admitter.offer().Granting(sandbox) }
	}
	var err error
	if saved == nil {
		err = admitter.prepare(ctx, &job)
	} else {
		parent := saved.Files
		if saved.Memory != nil {
			parent = saved.Base
		}
		// It goes on in the environment that was stored, whatever has become of the template or the tag.
		job.Job.From, job.Job.Template, job.Job.Image = cmp.Or(sandbox.From, sandbox.ID), "", ""
		err = admitter.prepareFrom(ctx, &job, parent, 0)
	}
	if errors.Is(err, errElsewhere) {
		err = &plan.NotOfferedError{Field: plan.EnvironmentField(job.Job), Problem: "is offered only by another replica"}
	}
	if err == nil && job.request.Environment.Named != "" {
		err = admitter.planInImage(ctx, &job)
	}
	if base := job.request.Base.All(); err == nil && len(base) > 0 {
		if err = hold(base); errors.Is(err, store.ErrLayerGone) {
			err = &jobs.InvalidError{Field: plan.EnvironmentField(job.Job), Problem: "has been removed"}
		}
	}
	if err != nil {
		return nil, err
	}
	if job.origin != "" {
		objects := objects{store: w.broker, retrier: retrier{health: w.health, log: w.log, queue: job.Queue}, claim: store.Claim{Queue: job.Queue}}
		origin, err := objects.fetchOrigin(ctx, job, w.runner.WorkspaceMB)
		if err != nil {
			return nil, err
		}
		defer origin.Close()
		job.request.Origin = origin.Section(0)
	}
	return w.runner.OpenLive(ctx, job.request, saved, func() []string { return w.admitter.offer().Egress[sandbox.Queue] })
}

// RunJob makes an attempt that has no slot, and whose delivery was not pulled.
func (w liveWorker) RunJob(ctx context.Context, sandbox *live.Sandbox, message broker.Message) (again bool) {
	phases := w.phases
	running, stop := context.WithCancelCause(phases.running)
	defer stop(nil)
	defer context.AfterFunc(ctx, func() { stop(context.Cause(ctx)) })()
	phases.running = running
	delivery := w.broker.Direct(message)
	attempt := newAttempt(w.services, w.log, delivery, nil)
	attempt.job.sandbox = sandbox
	attempt.handle(phases)
	return delivery.HandedBack()
}

// prepareCommand plans a job in the sandbox that has taken it. One that was pulled is routed instead, and never runs from here.
func (a *admitter) prepareCommand(ctx context.Context, job *admitted, deliveries uint64) (err error) {
	if job.sandbox != nil {
		job.command, err = job.sandbox.Plan(job.Job)
		job.request = runner.Request{Plan: job.command.Plan, Artifacts: job.Job.Artifacts, KeepWorkspace: job.Job.KeepWorkspace, ReplacesWorkspace: job.Job.From != ""}
		if err == nil {
			var parent store.Workspace
			parent, job.request.InputBytes, err = a.findParent(ctx, job)
			job.request.Base.Layers = parent.Layers
		}
		return err
	}
	if deliveries == 1 && a.holder.Runs(job.Queue, job.Job.Sandbox) {
		return errForHolder
	}
	verdict, err := a.control.Route(ctx, job.Submission, deliveries > 1)
	if verdict.Status != "" {
		return &live.Stopped{Verdict: verdict}
	}
	return cmp.Or(err, errForHolder)
}
