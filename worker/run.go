package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// janitorSlack is how long after a step's own timeout a janitor may kill its sandbox.
const janitorSlack = 15 * time.Second

// run is one attempt at a job's steps.
type run struct {
	*task
	order  order
	claim  store.Claim
	live   *liveOutput
	egress *egress.Session
	result jobs.Result
	// keptObject names the workspace once it is stored.
	keptObject string

	// started is set once a program may have begun.
	started bool
	sandbox *pool.Lease
	// hitLimit is set once a step in this sandbox has; it is then not reused.
	hitLimit       bool
	workspaceBytes int64
}

func (t *task) newRun(order order, claim store.Claim) *run {
	r := &run{task: t, order: order, claim: claim, workspaceBytes: order.inputBytes}
	r.result = r.blankResult()
	r.live = newLiveOutput(jobs.Frame{Epoch: claim.Epoch, Attempt: claim.Attempts}, func(frame jobs.Frame) {
		if err := t.config.Broker.PublishFrame(claim.Queue, claim.ID, frame); err != nil {
			t.log.Debug("live output dropped", "error", err)
		}
	})
	return r
}

// blankResult holds what is known of the job before anything has run.
func (r *run) blankResult() jobs.Result {
	result := r.submission.Result(ledger.Verdict{})
	result.Language, result.Runtime = r.order.Language, r.order.Runtime
	result.Worker, result.Attempts = r.config.ID, r.claim.Attempts
	for _, cache := range r.order.caches {
		result.Caches[cache.Name] = cache.Version
	}
	if r.submission.Job.KeepWorkspace {
		result.Workspace = &jobs.Workspace{Reason: "the job's sandbox was stopped before the workspace could be saved"}
	}
	return result
}

// execute leaves a verdict in the result, unless a fault of ours, or the end of ctx, gives an error.
func (r *run) execute(ctx context.Context) error {
	err := r.runSteps(ctx)
	if badInput := (*runtimes.LoadError)(nil); errors.As(err, &badInput) && !r.started {
		r.discardSandbox()
		r.conclude(ledger.Rejected(&jobs.InvalidError{Field: "files", Problem: badInput.Problem}))
		return nil
	}
	if invalid := (*jobs.InvalidError)(nil); errors.As(err, &invalid) {
		r.conclude(ledger.Rejected(invalid))
		return nil
	}
	if err != nil {
		return err
	}
	return r.collect(ctx)
}

func (r *run) runSteps(ctx context.Context) error {
	if err := r.openFirstSandbox(ctx); err != nil {
		return err
	}
	r.live.start()
	for i, step := range r.order.Steps {
		before := r.workspaceBytes
		if err := r.runStep(ctx, i, step); err != nil {
			return err
		}
		last := i == len(r.order.Steps)-1
		if last || r.sandbox == nil || (r.result.Status != jobs.StatusSucceeded && !step.ContinueOnFailure) {
			return nil
		}
		next := r.order.Steps[i+1]
		if !needsMove(step, next, r.workspaceBytes > before) {
			continue
		}
		if err := r.moveWorkspace(ctx, step, next); errors.Is(err, errUnmovable) {
			r.conclude(unmovable(step, err))
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (r *run) runStep(ctx context.Context, index int, step plan.Step) error {
	exec := runtimes.Exec{
		Argv: step.Argv, Env: step.Env, Stdin: step.Stdin,
		Timeout: time.Duration(step.Limits.TimeoutS * float64(time.Second)), OutputBytes: step.Limits.OutputBytes,
		OnOutput: func(stderr bool, data []byte) { r.live.write(index, stderr, data) },
	}
	if r.order.cacheEnv != nil {
		exec.Env = r.order.cacheEnv(step.Allow, exec.Env)
	}
	if len(step.Allow) > 0 {
		if r.egress == nil {
			r.egress = r.config.Proxy.Session(r.config.Offer.Egress[r.submission.Queue])
		}
		serve, env, end := r.egress.Step(step.Allow)
		defer end()
		exec.Proxy, exec.Env = serve, slices.Concat(env, exec.Env)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	r.sandbox.SetDeadline(time.Now().Add(exec.Timeout + janitorSlack))
	r.started = true
	began := time.Now()
	outcome, err := r.sandbox.Exec(ctx, exec)
	r.lap("exec")
	if errors.Is(context.Cause(ctx), errCancelled) && err != nil {
		outcome.Signal, outcome.Wall = "SIGKILL", time.Since(began)
		addStep(&r.result, step, outcome, ledger.Cancelled)
	}
	if err != nil {
		return fmt.Errorf("the sandbox was lost: %w", err)
	}
	verdict := judge(step, outcome, len(r.order.Steps) > 1)
	addStep(&r.result, step, outcome, verdict)
	r.conclude(verdict)
	r.workspaceBytes, r.hitLimit = outcome.WorkspaceBytes, r.hitLimit || outcome.Limit != ""
	if outcome.SandboxEnded {
		r.discardSandbox()
	}
	return nil
}

func (r *run) conclude(verdict ledger.Verdict) {
	r.result.Status, r.result.Reason, r.result.Message = verdict.Status, verdict.Reason, verdict.Message
}

// fail ends a job whose attempts are used up. Nothing of the broken try is passed off as the program's.
func (r *run) fail(last store.Fault) {
	attempts, queueMS := r.result.Attempts, r.result.QueueMS
	r.result = r.blankResult()
	r.result.Attempts, r.result.QueueMS = attempts, queueMS
	r.stages = slices.DeleteFunc(r.stages, func(stage Stage) bool { return stage.Name == "exec" })
	r.conclude(ledger.Verdict{
		Status: jobs.StatusError, Reason: last.Reason,
		Message: fmt.Sprintf("The job used up max_attempts, %d; the last ended because %.1000s.", r.maxAttempts(), last.Message),
	})
}

func (r *run) finishResult() {
	if r.egress != nil {
		records, dropped := r.egress.Records()
		r.result.Egress, r.result.EgressDropped = append(r.result.Egress, records...), dropped
	}
	spent := map[string]time.Duration{}
	for _, stage := range r.stages {
		spent[stage.Name] += stage.End.Sub(stage.Start)
	}
	r.result.StageMS = map[string]float64{}
	for name, duration := range spent {
		r.result.StageMS[name] = milliseconds(duration)
	}
}
