package tools

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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

var workspaceName = regexp.MustCompile(`^[\w-]{1,64}$`)

// workspace is the jobs mcp-<name>-1, -2 and so on, each starting from the files that the one before kept.
// An id belongs to the first job that takes it, so calls that overlap fall into line, even through different gateways.
type workspace struct {
	Client
	broker *broker.Broker
	name   string
}

func (t *Toolbox) open(ctx context.Context, name string) (workspace, error) {
	client := clientOf(ctx)
	if name = cmp.Or(name, client.workspace); !workspaceName.MatchString(name) {
		return workspace{}, &jobs.InvalidError{Field: "workspace", Problem: fmt.Sprintf("must be 1 to 64 of A-Z a-z 0-9 _ -, not %.80q", name)}
	}
	return workspace{Client: client, broker: t.Broker, name: name}, nil
}

func (w workspace) id(step int) string { return "mcp-" + w.name + "-" + strconv.Itoa(step) }

// state is a workspace at one moment.
type state struct {
	steps int
	// base is the last job that kept its files, or zero. It holds only its id and labels.
	base jobs.Result
	// expired is set if there were files, and they are gone.
	expired bool
}

// count finds the last step by doubling and then halving, from one that is known to exist.
func (w workspace) count(ctx context.Context, known int) (int, error) {
	missing := 0
	for stride := 1; missing != known+1; stride *= 2 {
		probe := known + stride
		if missing != 0 {
			probe = (known + missing) / 2
		}
		switch _, err := w.Results.State(ctx, w.Queue, w.id(probe)); {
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

// settle waits for the last step to end.
func (w workspace) settle(ctx context.Context, known int) (state, error) {
	steps, err := w.count(ctx, known)
	if err != nil || steps == 0 {
		return state{}, err
	}
	base, err := w.broker.Wait(ctx, w.Queue, w.id(steps), w.Results.State)
	if err == nil && !kept(base) {
		if base.Labels[fromLabel] == "" {
			return state{steps: steps}, nil
		}
		base, err = w.Results.State(ctx, w.Queue, base.Labels[fromLabel])
	}
	if errors.Is(err, broker.ErrNotFound) || err == nil && (!kept(base) || base.Workspace.ExpiresAt.Before(time.Now())) {
		return state{steps: steps, expired: true}, nil
	}
	return state{steps: steps, base: jobs.Result{ID: base.ID, Labels: base.Labels}}, err
}

func kept(result jobs.Result) bool { return result.Workspace != nil && result.Workspace.Kept }

// outcome is a job's result, with the state that it started from.
type outcome struct {
	jobs.Result
	before state
}

// peek runs a job on a copy of the workspace.
func (w workspace) peek(ctx context.Context, job jobs.Job) (outcome, error) {
	before, err := w.settle(ctx, 0)
	if err != nil {
		return outcome{}, err
	}
	job.From, job.Labels = before.base.ID, map[string]string{workspaceLabel: w.name}
	result, err := w.run(ctx, job)
	return outcome{result, before}, err
}

// advance runs a job as the workspace's next step.
func (w workspace) advance(ctx context.Context, job jobs.Job) (outcome, error) {
	for known := 0; ; {
		before, err := w.settle(ctx, known)
		if err != nil {
			return outcome{}, err
		}
		known = before.steps + 1
		job.ID, job.From, job.KeepWorkspace = w.id(known), before.base.ID, true
		job.Labels = map[string]string{workspaceLabel: w.name, fromLabel: job.From, callLabel: rand.Text()}
		result, err := w.run(ctx, job)
		if err == nil && result.Reason == jobs.ReasonIDConflict {
			continue
		}
		// The copy before this one stays, for a peek that has just chosen it.
		if older := before.base.Labels[fromLabel]; err == nil && kept(result) && older != "" {
			_, _ = w.broker.Release(ctx, w.Queue, older) // It expires anyway.
		}
		return outcome{result, before}, err
	}
}

func (w workspace) run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	job.Queue, job.Reuse, job.Runtime, job.StartWithinS = w.Queue, w.Reuse, w.Runtime, startWithinS
	message, err := broker.NewMessage(job)
	if err != nil {
		return jobs.Result{}, err
	}
	if err := w.broker.Check(); err != nil {
		return jobs.Result{}, err
	}
	message.TraceParent = w.TraceParent
	result, err := w.broker.Run(ctx, message)
	if err != nil && ctx.Err() != nil && w.present.Err() == nil {
		w.cancelOwn(ctx, message.ID, job.Labels[callLabel])
	}
	return result, err
}

// cancelOwn leaves the job alone if another call won its id. If it fails, the job runs to its time limit.
func (w workspace) cancelOwn(ctx context.Context, id, call string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if owner, err := w.Results.State(ctx, w.Queue, id); err == nil && owner.Labels[callLabel] == call {
		_ = w.broker.Cancel(ctx, w.Queue, id)
	}
}
