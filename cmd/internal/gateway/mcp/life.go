package mcp

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	// idleS is how long a sandbox takes a worker's room after a call, before it is paused.
	idleS = 120
	// defaultMemoryMB is half of a live sandbox's usual, as a worker may have to hold one for each of many sessions.
	defaultMemoryMB = 512
	// roomTries is how many seconds a call waits for room for its sandbox, before it runs without.
	roomTries      = 30
	tidyingTimeout = 5 * time.Second
	// ownLabel marks the sandboxes of all workspaces.
	ownLabel = "mcp.sandbox"
)

// noSandboxError reports a call that can have no live sandbox, though a plain job might serve it.
type noSandboxError struct{ reason string }

func (e *noSandboxError) Error() string { return e.reason }

// create returns once a sandbox with the workspace's files runs.
func (c toolCall) create(ctx context.Context, before workspaceState, wanted sandbox, job jobs.Job) (state jobs.SandboxState, err error) {
	// All that lasts must be in /workspace, so the root is read-only.
	request := jobs.Sandbox{
		Queue: c.Queue, Language: wanted.Language, From: before.base.ID, Runtime: c.Runtime, WritableRoot: new(false), Network: job.Network, Secrets: job.Secrets,
		Limits: jobs.Limits{MemoryMB: wanted.MemoryMB, DiskMB: wanted.DiskMB}, TTLS: startWithinS, OnTTL: jobs.OnTTLPause,
		Labels: map[string]string{workspaceLabel: c.workspace, ownLabel: "true"},
	}
	if wanted.MemoryMB == 0 {
		if request.Limits.MemoryMB, err = c.defaultMemoryMB(ctx, wanted.Language); err != nil {
			return state, err
		}
	}
	state, err = c.start(ctx, before, request)
	// Our default may be above the operator's ceiling, to which the worker's own is lowered.
	if state.Reason == jobs.ReasonInvalidSandbox && wanted.MemoryMB == 0 {
		request.Limits.MemoryMB = 0
		state, err = c.start(ctx, before, request)
	}
	invalid, isInvalid := errors.AsType[*jobs.InvalidError](err)
	switch {
	case isInvalid:
		err = &noSandboxError{invalid.Error()}
	case errors.Is(err, broker.ErrNoControl):
		err = &noSandboxError{"no worker offers them"}
	case errors.Is(err, broker.ErrQueueFull):
		err = &noSandboxError{"the queue has too many"}
	case err == nil && state.State == jobs.SandboxEnded:
		err = &noSandboxError{cmp.Or(state.Message, whyEnded(state))}
	}
	return state, err
}

func (c toolCall) defaultMemoryMB(ctx context.Context, name string) (int, error) {
	languages, err := c.Languages(ctx, c.Queue)
	for _, language := range languages {
		if language.Name == name || slices.Contains(language.Aliases, name) {
			return max(defaultMemoryMB, language.Limits.MemoryMB), nil
		}
	}
	return defaultMemoryMB, err
}

func (c toolCall) start(ctx context.Context, before workspaceState, request jobs.Sandbox) (jobs.SandboxState, error) {
	// Calls that come together ask for the same one, unless an earlier try has used up its id.
	request.ID = c.stepID(before.steps+1) + "-" + digest(request)
	state, err := c.Broker.Sandboxes().Create(ctx, request)
	if err == nil && state.State == jobs.SandboxEnded {
		request.ID += "-" + rand.Text()[:8]
		state, err = c.Broker.Sandboxes().Create(ctx, request)
	}
	if err != nil {
		return state, err
	}
	if state, err = c.awaitRunning(ctx, request.ID); err != nil {
		c.endUnless(ctx, []sandbox{{ID: request.ID}}, nil)
	}
	return state, err
}

// wake gives a sandbox's state once it runs, or has ended.
func (c toolCall) wake(ctx context.Context, id string) (jobs.SandboxState, error) {
	state, err := c.extend(ctx, id, idleS)
	if err != nil || state.State != jobs.SandboxPaused {
		return state, err
	}
	return c.awaitRunning(ctx, id)
}

// isAwake is wake for a caller that can do without the sandbox.
func (c toolCall) isAwake(ctx context.Context, id string) (bool, error) {
	state, err := c.wake(ctx, id)
	if _, noRoom := errors.AsType[*noSandboxError](err); noRoom {
		return false, nil
	}
	return state.State == jobs.SandboxRunning, err
}

// awaitRunning also returns for a sandbox that has ended. While no worker takes it, it makes room.
func (c toolCall) awaitRunning(ctx context.Context, id string) (jobs.SandboxState, error) {
	control := c.Broker.Sandboxes()
	for tries := 0; tries < roomTries; {
		brief, cancel := context.WithTimeout(ctx, time.Second)
		state, err := control.Resume(brief, c.Queue, id)
		if cancel(); errors.Is(err, context.DeadlineExceeded) || errors.Is(err, broker.ErrSandboxEnded) {
			state, err = control.Get(ctx, c.Queue, id)
		}
		if err != nil || state.State == jobs.SandboxRunning || state.State == jobs.SandboxEnded {
			return state, err
		}
		if state.Worker == "" {
			tries++
			c.pauseLongestIdle(ctx)
		}
	}
	return jobs.SandboxState{}, &noSandboxError{"no worker has room for one"}
}

// pauseLongestIdle does now what the time of some workspace's sandbox would soon do. One that a call uses has a longer life.
func (c toolCall) pauseLongestIdle(ctx context.Context) {
	const leastIdleS = 2
	control := c.Broker.Sandboxes()
	running, _ := control.List(ctx, c.Queue, broker.SandboxFilter{States: []string{jobs.SandboxRunning}, Labels: map[string]string{ownLabel: "true"}})
	idle := slices.DeleteFunc(running, func(s jobs.SandboxState) bool {
		return s.TTLS != idleS || time.Until(s.ExpiresAt).Seconds() > idleS-leastIdleS
	})
	if len(idle) > 0 {
		longest := slices.MinFunc(idle, func(a, b jobs.SandboxState) int { return a.ExpiresAt.Compare(b.ExpiresAt) })
		_, _ = control.Pause(ctx, c.Queue, longest.ID, false) // The caller looks again, whatever has come of this.
	}
}

// extend takes a sandbox that has been forgotten for one that has ended.
func (c toolCall) extend(ctx context.Context, id string, ttlS float64) (jobs.SandboxState, error) {
	state, err := c.Broker.Sandboxes().Extend(ctx, c.Queue, id, ttlS)
	if errors.Is(err, broker.ErrSandboxEnded) {
		state, err = c.Broker.Sandboxes().Get(ctx, c.Queue, id)
	}
	if errors.Is(err, broker.ErrNotFound) {
		return jobs.SandboxState{State: jobs.SandboxEnded, Reason: jobs.ReasonExpired}, nil
	}
	return state, err
}

// keepAwake keeps a job's sandbox from being paused until stop is called. Its life covers the job, as the client may leave
// while that runs on. It is set again and again, as the call before may cut it short when it ends.
func (c toolCall) keepAwake(ctx context.Context, job jobs.Job) (stop func()) {
	const buildTimeoutS = 300
	life := min(idleS+buildTimeoutS+job.Limits.TimeoutS, jobs.MaxTTLS)
	ctx, cancel := context.WithCancel(ctx)
	var group sync.WaitGroup
	group.Go(func() {
		for ctx.Err() == nil {
			_, _ = c.extend(context.WithoutCancel(ctx), job.Sandbox, life) // The next may succeed, and the job's result tells of a pause.
			select {
			case <-ctx.Done():
			case <-time.After(idleS * time.Second / 3):
			}
		}
	})
	return func() {
		cancel()
		group.Wait()
		if c.connected.Err() == nil {
			_, _ = c.extend(c.connected, job.Sandbox, idleS) // If this fails, it is paused later.
		}
	}
}

// endUnless ends the sandboxes that are not among those spared. One that it fails to end is paused, and expires.
func (c toolCall) endUnless(ctx context.Context, sandboxes, spared []sandbox) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyingTimeout)
	defer cancel()
	_ = c.end(ctx, slices.DeleteFunc(slices.Clone(sandboxes), func(s sandbox) bool {
		return slices.ContainsFunc(spared, func(other sandbox) bool { return other.ID == s.ID })
	}))
}

func (c toolCall) end(ctx context.Context, sandboxes []sandbox) (err error) {
	for _, s := range sandboxes {
		if _, failure := c.Broker.Sandboxes().End(ctx, c.Queue, s.ID); !errors.Is(failure, broker.ErrNotFound) {
			err = cmp.Or(err, failure)
		}
	}
	return err
}

// endSession gives back the room of a session's own workspace. Named ones are for later sessions too.
func (c toolCall) endSession(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyingTimeout)
	defer cancel()
	steps, err := c.countSteps(ctx, 0)
	if err != nil || steps == 0 {
		return err
	}
	last, err := c.results.State(ctx, c.Queue, c.stepID(steps))
	if err != nil {
		return err
	}
	return c.end(ctx, sandboxesAfter(last))
}
