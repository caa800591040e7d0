package mcp

import (
	"context"
	"crypto/rand"
	"errors"
	"regexp"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	workspaceLabel = "mcp.workspace"
	fromLabel      = "mcp.from"
	// callLabel makes two calls with the same arguments two jobs.
	callLabel = "mcp.call"
	// startWithinS keeps a call from waiting for ever where no worker is up.
	startWithinS = 300
)

var workspaceForm = regexp.MustCompile(`^[\w-]{1,64}$`)

// stepID names a workspace's steps, which are the jobs mcp-<name>-1, -2 and so on. Each starts from the files that the one before kept.
// An id belongs to the first job that takes it, so calls that overlap run one after the other, even through different gateways.
func (c toolCall) stepID(step int) string { return "mcp-" + c.workspace + "-" + strconv.Itoa(step) }

// workspaceState is a workspace at one moment.
type workspaceState struct {
	steps int
	// base is the last job that kept its files, or zero. It holds only its id and labels.
	base jobs.Result
	// expired is set if there were files, and they are gone.
	expired bool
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
	if err == nil && !kept(base) {
		if base.Labels[fromLabel] == "" {
			return workspaceState{steps: steps}, nil
		}
		base, err = c.results.State(ctx, c.Queue, base.Labels[fromLabel])
	}
	if errors.Is(err, broker.ErrNotFound) || err == nil && (!kept(base) || base.Workspace.ExpiresAt.Before(time.Now())) {
		return workspaceState{steps: steps, expired: true}, nil
	}
	return workspaceState{steps: steps, base: jobs.Result{ID: base.ID, Labels: base.Labels}}, err
}

func kept(result jobs.Result) bool { return result.Workspace != nil && result.Workspace.Kept }

// outcome is a job's result, with the state that it started from.
type outcome struct {
	jobs.Result
	before workspaceState
}

// runOnCopy runs a job on a copy of the workspace.
func (c toolCall) runOnCopy(ctx context.Context, job jobs.Job) (outcome, error) {
	before, err := c.awaitLastStep(ctx, 0)
	if err != nil {
		return outcome{}, err
	}
	job.From, job.Labels = before.base.ID, map[string]string{workspaceLabel: c.workspace}
	result, err := c.run(ctx, job)
	return outcome{result, before}, err
}

// runNextStep runs a job as the workspace's next step.
func (c toolCall) runNextStep(ctx context.Context, job jobs.Job) (outcome, error) {
	for known := 0; ; {
		before, err := c.awaitLastStep(ctx, known)
		if err != nil {
			return outcome{}, err
		}
		known = before.steps + 1
		job.ID, job.From, job.KeepWorkspace = c.stepID(known), before.base.ID, true
		job.Labels = map[string]string{workspaceLabel: c.workspace, fromLabel: job.From, callLabel: rand.Text()}
		result, err := c.run(ctx, job)
		if err == nil && result.Reason == jobs.ReasonIDConflict {
			continue
		}
		// The files that this step started from are kept, as runOnCopy may just have chosen them. Older ones are released.
		if older := before.base.Labels[fromLabel]; err == nil && kept(result) && older != "" {
			_, _ = c.Broker.Release(ctx, c.Queue, older) // If this fails, they expire later.
		}
		return outcome{result, before}, err
	}
}

func (c toolCall) run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	job.Queue, job.Reuse, job.Runtime, job.StartWithinS = c.Queue, c.Reuse, c.Runtime, startWithinS
	message, err := broker.NewMessage(job)
	if err != nil {
		return jobs.Result{}, err
	}
	if err := c.Broker.Check(); err != nil {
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
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if owner, err := c.results.State(ctx, c.Queue, id); err == nil && owner.Labels[callLabel] == call {
		_ = c.Broker.Cancel(ctx, c.Queue, id)
	}
}
