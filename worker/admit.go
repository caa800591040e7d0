package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/quotas"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
	"github.com/sandpit-run/sandpit/worker/secrets"
	"github.com/sandpit-run/sandpit/worker/templates"
)

type queueReader interface {
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	Cancelled(ctx context.Context, queue, id string) (bool, error)
}

type recordReader interface {
	Summary(ctx context.Context, queue, id string) (store.Record, error)
	Workspace(ctx context.Context, queue, name string) (store.Workspace, error)
	Template(ctx context.Context, queue, name string, version int) (store.Template, error)
}

// admitter decides whether this worker may run a job now, and looks up all that the job refers to. It writes nothing.
type admitter struct {
	broker queueReader
	store  recordReader
	ledger *ledger.Ledger
	fleet  *fleet
	// offer changes with the queues' allowlists.
	offer  func() plan.Offer
	caches Caches
	images Images
	layers *layers.Store
	vault  *secrets.Vault

	control *sandboxes.Control
	holder  *live.Holder
	budgets *quotas.Budgets
}

// admitted is a job that is ready to be claimed.
type admitted struct {
	ledger.Submission
	request runner.Request
	// origin names the archive to start from, if the workspace was kept as one, or is empty.
	origin string
	// template is nil unless the job builds one.
	template *templates.Planned
	// sandbox is the live one that has taken the job, or nil. command is then its plan.
	sandbox *live.Sandbox
	command plan.Command
	// live is set if it is no job, but stands for a live sandbox that is to be started.
	live bool
	// resumes is set if that sandbox has run before.
	resumes bool
}

// admit fills in the submission even with an error, as a rejected job is answered too.
func (a *admitter) admit(ctx context.Context, delivery *broker.Delivery, job *admitted) error {
	message := delivery.Message
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	var readErr, earlierErr, cancelErr, planErr error
	var lookups sync.WaitGroup
	lookups.Go(func() { earlierErr = a.checkEarlier(ctx, message) })
	lookups.Go(func() { cancelErr = a.checkCancel(ctx, message) })
	job.Submission, readErr = a.ledger.Read(ctx, message)
	if planErr = job.Invalid; readErr == nil && planErr == nil {
		if job.Job.Sandbox != "" {
			planErr = a.prepareCommand(ctx, job, delivery.Count)
		} else {
			planErr = a.prepare(ctx, job)
		}
	}
	lookups.Wait()
	// The order matters: a message that waits behind another with its id must not be cancelled, rejected or expired.
	err := cmp.Or(readErr, earlierErr, cancelErr, planErr)
	if err == nil || errors.Is(err, errElsewhere) || errors.Is(err, errForHolder) {
		err = cmp.Or(a.checkDeadline(ctx, job.Submission), err)
	}
	if err == nil {
		if err = a.budgets.CheckJob(ctx, job.Job); errors.Is(err, broker.ErrOverQuota) {
			err = a.unlessStarted(ctx, job.Submission, err)
		}
	}
	return err
}

func (a *admitter) checkCancel(ctx context.Context, message broker.Message) error {
	cancelled, err := a.broker.Cancelled(ctx, message.Queue, message.ID)
	if cancelled {
		return errCancelled
	}
	return err
}

// checkEarlier holds a message back while an earlier one with its id is unfinished, so that the first one published wins.
func (a *admitter) checkEarlier(ctx context.Context, message broker.Message) error {
	first, err := a.broker.Queued(ctx, message.Queue, message.ID)
	if errors.Is(err, broker.ErrNotFound) || (err == nil && first.Seq >= message.Seq) {
		return nil
	}
	if err != nil {
		return err
	}
	record, err := a.store.Summary(ctx, message.Queue, message.ID)
	if errors.Is(err, store.ErrNotFound) || (err == nil && !record.Result.Status.Finished()) {
		return errBehindEarlier
	}
	return err
}

func (a *admitter) checkDeadline(ctx context.Context, job ledger.Submission) error {
	if !job.Overdue() {
		return nil
	}
	return a.unlessStarted(ctx, job, errExpired)
}

// unlessStarted spares a job that waits for a retry, as a refusal would say that it never ran.
func (a *admitter) unlessStarted(ctx context.Context, job ledger.Submission, refusal error) error {
	record, err := a.store.Summary(ctx, job.Queue, job.ID)
	if errors.Is(err, store.ErrNotFound) || (err == nil && !record.UnderWay) {
		return refusal
	}
	return err
}

// prepare plans the job's steps, and finds its workspace, environment and caches.
func (a *admitter) prepare(ctx context.Context, admitted *admitted) error {
	if admitted.Job.BuildTemplate != nil {
		return a.prepareTemplateBuild(ctx, admitted)
	}
	parent, archiveBytes, err := a.findParent(ctx, admitted)
	if err != nil {
		return err
	}
	return a.prepareFrom(ctx, admitted, parent, archiveBytes)
}

// prepareFrom is prepare, once the files that the job starts from are known.
func (a *admitter) prepareFrom(ctx context.Context, admitted *admitted, parent store.Workspace, archiveBytes int64) error {
	job := admitted.Job
	env, base, err := a.findEnvironment(ctx, job, parent)
	if err != nil {
		return err
	}
	steps, err := a.plan(ctx, job, env)
	if err != nil {
		return err
	}
	request := &admitted.request
	*request = runner.Request{
		Plan: steps, Remove: job.Remove, Artifacts: job.Artifacts, KeepWorkspace: job.KeepWorkspace, OperatorAllow: a.offer().Egress[job.Queue],
		Base: base, CanMount: a.offer().Storage[steps.Runtime].Layers, InputBytes: archiveBytes, Live: admitted.live,
	}
	// A job's own commands may be tests, or anything else whose outcome is meant to be new each time.
	ownSteps := !job.Command.IsZero() || len(job.Steps) > 0
	request.Compiles = !ownSteps && steps.Steps[0].Kind == jobs.KindBuild && !a.offer().Profiles[steps.Language].Build.IsZero()
	if len(job.Steps) == 2 && steps.Steps[0].Kind == jobs.KindBuild {
		request.Compiles = reflect.DeepEqual(job.Steps[0].Command, a.offer().Profiles[steps.Language].RunCodeBuild)
	}
	// A shared build holds only the workspace.
	request.Compiles = request.Compiles && !job.WritableRoot
	if job.Reuse != "" {
		// No queue's name holds a dot, so two queues never share a key.
		request.ReuseKey = job.Queue + "." + job.Reuse
	}
	for _, file := range steps.Files {
		request.InputBytes += runtimes.Footprint(int64(len(file.Content)))
	}
	// An archive cannot say where it was made.
	if job.KeepWorkspace && !steps.Environment.Custom() {
		if request.KeepArchive, err = a.fleet.keepsArchives(ctx, job.Queue); err != nil {
			return err
		}
	}
	if request.Arrange(); job.From != "" {
		request.LeaveRoomToRewrite(a.offer().Storage[steps.Runtime].Disk, a.offer().CapacityMB)
	}
	if err := a.grantSecrets(ctx, admitted); err != nil || len(steps.Caches) == 0 {
		return err
	}
	if a.caches == nil {
		return &jobs.InvalidError{Field: "caches", Problem: "this worker has none"}
	}
	request.CacheMounts, request.CacheEnv, err = a.caches.Resolve(ctx, steps.Caches)
	return err
}

// plan gives errElsewhere if only another replica's offer would do.
func (a *admitter) plan(ctx context.Context, job jobs.Job, env plan.Environment) (plan.Plan, error) {
	steps, err := plan.MakeIn(job, a.offer(), env)
	if _, notOffered := errors.AsType[*plan.NotOfferedError](err); notOffered {
		return steps, cmp.Or(a.fleet.checkElsewhere(ctx, job.Queue, func(offer plan.Offer) bool {
			_, err := plan.MakeIn(job, offer, env)
			return err == nil && plan.FieldUnknownTo(offer.JobFormat, job) == ""
		}), err)
	}
	return steps, err
}

// findParent gives the layers that the job named by from has kept. For an archive it gives the size, and sets the origin.
func (a *admitter) findParent(ctx context.Context, job *admitted) (parent store.Workspace, archiveBytes int64, err error) {
	if job.Job.From == "" {
		return parent, 0, nil
	}
	record, err := a.findOrigin(ctx, job.Submission)
	if err != nil {
		return parent, 0, err
	}
	if !store.IsLayered(record.WorkspaceObject) {
		job.origin = record.WorkspaceObject
		return parent, record.Result.Workspace.Bytes, nil
	}
	if parent, err = a.store.Workspace(ctx, job.Queue, record.WorkspaceObject); errors.Is(err, store.ErrNotFound) {
		err = badOrigin(job.Job.From, originExpired)
	}
	return parent, 0, err
}

// findOrigin looks up the job named by from. A workspace that was there at submission is still good.
func (a *admitter) findOrigin(ctx context.Context, job ledger.Submission) (store.Record, error) {
	from := job.Job.From
	record, err := a.store.Summary(ctx, job.Queue, from)
	if errors.Is(err, store.ErrNotFound) {
		if record.Result, err = a.ledger.Get(ctx, job.Queue, from); errors.Is(err, broker.ErrNotFound) {
			// Whether another queue has that id is not this queue's to know.
			return record, badOrigin(from, fmt.Sprintf("is unknown in queue %q; a job cannot continue from another queue", job.Queue))
		}
		record.Result.Status = jobs.StatusQueued
	}
	switch kept := record.Result.Workspace; {
	case err != nil:
	case !record.Result.Status.Finished():
		err = badOrigin(from, "is unfinished; wait for its result first")
	case kept == nil:
		err = badOrigin(from, "kept no workspace; it needs keep_workspace, and must have run")
	case !kept.Kept:
		err = badOrigin(from, "could not keep its workspace: "+kept.Reason)
	case record.WorkspaceObject == "" || kept.ExpiresAt.Before(job.Submitted):
		err = badOrigin(from, originExpired)
	}
	return record, err
}

const originExpired = "kept a workspace that has expired, or was released"

func badOrigin(from, problem string) error {
	return &jobs.InvalidError{Field: "from", Problem: fmt.Sprintf("job %q %s", from, problem)}
}
