package mcp

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	workspaceLabel = "mcp.workspace"
	fromLabel      = "mcp.from"
	sandboxesLabel = "mcp.sandboxes"
	// callLabel makes two calls with the same arguments two jobs.
	callLabel = "mcp.call"
	// startWithinS keeps a call from waiting for ever where no worker is up.
	startWithinS = 300
)

var workspaceForm = regexp.MustCompile(`^[\w-]{1,64}$`)

// stepID names a workspace's steps, which are the jobs mcp-<name>-1, -2 and so on. Each starts from the files that the one before kept,
// so no file depends on a live sandbox. An id belongs to the first job that takes it, so calls that overlap run one after the other,
// even through different gateways.
func (c toolCall) stepID(step int) string { return "mcp-" + c.workspace + "-" + strconv.Itoa(step) }

// workspaceState is a workspace at one moment.
type workspaceState struct {
	steps int
	// base is the last job that kept its files, or zero. It holds only its id, labels and sandbox.
	base jobs.Result
	// expired is set if there were files, and they are gone.
	expired bool
	// sandboxes has the one that was used last first.
	sandboxes []sandbox
}

// countSteps finds the last step by doubling and then halving, from one that is known to exist.
func (c toolCall) countSteps(ctx context.Context, known int) (int, error) {
	missing := 0
	for stride := 1; missing != known+1; stride *= 2 {
		probe := known + stride
		if missing != 0 {
			probe = (known + missing) / 2
		}
		switch _, err := c.results.State(ctx, c.Queue, c.stepID(probe)); {
		case err == nil:
			known = probe
		case errors.Is(err, broker.ErrNotFound):
			missing = probe
		default:
			return 0, err
		}
	}
	return known, nil
}

// awaitLastStep waits for the last step to end, and returns the state after it.
func (c toolCall) awaitLastStep(ctx context.Context, known int) (workspaceState, error) {
	steps, err := c.countSteps(ctx, known)
	if err != nil || steps == 0 {
		return workspaceState{}, err
	}
	base, err := c.Broker.Wait(ctx, c.Queue, c.stepID(steps), c.results.State)
	state := workspaceState{steps: steps, sandboxes: sandboxesAfter(base)}
	if err == nil && !kept(base) {
		if base.Labels[fromLabel] == "" {
			return state, nil
		}
		base, err = c.results.State(ctx, c.Queue, base.Labels[fromLabel])
	}
	if errors.Is(err, broker.ErrNotFound) || err == nil && (!kept(base) || base.Workspace.ExpiresAt.Before(time.Now())) {
		state.expired = true
		return state, nil
	}
	state.base = jobs.Result{ID: base.ID, Labels: base.Labels, Sandbox: base.Sandbox}
	return state, err
}

func kept(result jobs.Result) bool { return result.Workspace != nil && result.Workspace.Kept }

// step is a job that is to follow a state of the workspace.
type step struct {
	job jobs.Job
	// sandboxes are the workspace's once the step is recorded.
	sandboxes []sandbox
	// created is the id of a sandbox that was made for it.
	created string
	// onCopy is set if it is no step after all, and what it writes is dropped.
	onCopy bool
	// notes tell the model what it would not assume.
	notes []string
}

// outcome is a job's result, with the step that it was and the state that it started from.
type outcome struct {
	jobs.Result
	before workspaceState
	step   step
}

// runOnCopy runs a job on a copy of the workspace.
func (c toolCall) runOnCopy(ctx context.Context, before workspaceState, next step) (outcome, error) {
	next.job.From, next.job.Labels = before.base.ID, map[string]string{workspaceLabel: c.workspace}
	result, err := c.run(ctx, next.job)
	return outcome{result, before, next}, err
}

// runNextStep runs what plan gives as the workspace's next step. It plans again if another call gets there first,
// or if the sandbox ends before the job has begun.
func (c toolCall) runNextStep(ctx context.Context, before workspaceState, plan func(workspaceState) (step, error)) (outcome, error) {
	const maxLostSandboxes = 2
	var notes []string
	for lost := 0; ; {
		next, err := plan(before)
		if err != nil {
			return outcome{}, err
		}
		if next.notes = slices.Concat(notes, next.notes); next.onCopy {
			return c.runOnCopy(ctx, before, next)
		}
		result, err := c.runStep(ctx, before, next)
		switch {
		case err != nil:
			return outcome{}, err
		case result.Reason == jobs.ReasonIDConflict:
		case result.Sandbox != "" && neverBegan(result) && lost < maxLostSandboxes:
			lost, notes = lost+1, next.notes
		default:
			return outcome{result, before, next}, nil
		}
		if before, err = c.awaitLastStep(ctx, before.steps+1); err != nil {
			return outcome{}, err
		}
		if next.created != "" {
			c.endUnless(ctx, []sandbox{{ID: next.created}}, before.sandboxes)
		}
	}
}

func neverBegan(result jobs.Result) bool {
	return result.Reason == jobs.ReasonSandboxEnded && result.Status == jobs.StatusRejected || result.Status == jobs.StatusError && result.Attempts == 0
}

// runStep tries for the next id, and tidies up if it gets it.
func (c toolCall) runStep(ctx context.Context, before workspaceState, next step) (jobs.Result, error) {
	job := next.job
	job.ID, job.KeepWorkspace = c.stepID(before.steps+1), true
	job.Labels = map[string]string{workspaceLabel: c.workspace, fromLabel: before.base.ID, callLabel: rand.Text()}
	if len(next.sandboxes) > 0 {
		list, err := json.Marshal(next.sandboxes)
		if err != nil {
			return jobs.Result{}, err
		}
		job.Labels[sandboxesLabel] = string(list)
	}
	if job.Sandbox == "" {
		job.From = before.base.ID
	} else {
		defer c.keepAwake(ctx, job)()
	}
	result, err := c.run(ctx, job)
	if err != nil || result.Reason == jobs.ReasonIDConflict {
		return result, err
	}
	c.endUnless(ctx, before.sandboxes, next.sandboxes)
	// The files that this step started from are kept, as another call may just have chosen them. Older ones are released.
	if older := before.base.Labels[fromLabel]; kept(result) && older != "" {
		_, _ = c.Broker.Release(ctx, c.Queue, older) // If this fails, they expire later.
	}
	return result, nil
}

func (c toolCall) run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	if job.Queue, job.StartWithinS = c.Queue, startWithinS; job.Sandbox == "" {
		job.Reuse, job.Runtime = c.Reuse, c.Runtime
	}
	message, err := broker.NewMessage(job)
	if err != nil {
		return jobs.Result{}, err
	}
	if err := c.Broker.Check(); err != nil {
		return jobs.Result{}, err
	}
	if err := c.Budgets.CheckJob(ctx, job); err != nil {
		return jobs.Result{}, err
	}
	message.TraceParent = c.TraceParent
	result, err := c.Broker.Run(ctx, message)
	if err != nil && ctx.Err() != nil && c.connected.Err() == nil {
		c.cancelOwnJob(ctx, message.ID, job.Labels[callLabel])
	}
	return result, err
}

// cancelOwnJob leaves the job alone if another call won its id. If it fails, the job runs to its time limit.
func (c toolCall) cancelOwnJob(ctx context.Context, id, call string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyingTimeout)
	defer cancel()
	if owner, err := c.results.State(ctx, c.Queue, id); err == nil && owner.Labels[callLabel] == call {
		_ = c.Broker.Cancel(ctx, c.Queue, id)
	}
}
