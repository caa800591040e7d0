package health

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// CheckInterval is the time between two checks while all is well.
	CheckInterval = 3 * time.Second
	// checkPause is the least time between two checks, and so their rate during an outage.
	checkPause   = 250 * time.Millisecond
	checkTimeout = 10 * time.Second
)

// Broker is what a Checker needs of NATS.
type Broker interface {
	Check() error
	CheckQueue(ctx context.Context, queue string) error
	CheckLayers(ctx context.Context, queue string) error
}

// Queues are those that the worker serves. Only a check calls Size and Ensure, so neither is under way once a check-in has left the queue out.
type Queues interface {
	Names() []string
	// Active are those that have work, or have lost a part.
	Active() []string
	// Size gives a queue the worker's topology, unless it has done so before.
	Size(ctx context.Context, queue string) error
	// Ensure makes what a queue lacks, unless it has been removed.
	Ensure(ctx context.Context, queue string) error
}

// Checker checks NATS, the runtimes and Postgres, and keeps a State up to date.
type Checker struct {
	State    *State
	Broker   Broker
	Runtimes []runtimes.Runtime
	Queues   Queues
	Canary   Canary
	// CheckIn writes what a check has found to Postgres, and so is the check of Postgres.
	CheckIn func(ctx context.Context, outage error) error
	Log     *slog.Logger
}

// Run checks until ctx ends.
func (c *Checker) Run(ctx context.Context) {
	for sleep(ctx, checkPause) == nil {
		select {
		case <-ctx.Done():
			return
		case <-c.State.checkRequested:
		case <-time.After(CheckInterval):
		}
		outage := c.checkServices(ctx)
		if err := c.CheckIn(ctx, outage); err != nil && outage == nil {
			outage = fmt.Errorf("cannot use Postgres: %w", err)
		}
		if ctx.Err() == nil {
			c.State.setOutage(outage)
		}
	}
}

// SandboxStarted gives the canary a spec that is known to work.
func (c *Checker) SandboxStarted(runtime string, spec runtimes.Spec) {
	c.Canary.remember(runtime, spec)
}

// FindOutage looks for a cause of a failed start that is not the job's own, and stops the worker from pulling if there is one.
func (c *Checker) FindOutage(ctx context.Context, name string, thorough bool) error {
	// A sandbox's caches come from NATS.
	outage := c.Broker.Check()
	for _, runtime := range c.Runtimes {
		if outage == nil && runtime.Name() == name {
			outage = c.checkRuntime(ctx, runtime, thorough)
		}
	}
	if outage == nil || ctx.Err() != nil {
		return nil
	}
	c.State.setOutage(outage)
	return outage
}

func (c *Checker) checkServices(ctx context.Context) error {
	if err := c.Broker.Check(); err != nil {
		return err
	}
	for _, runtime := range c.Runtimes {
		failing := c.Canary.failing(runtime.Name())
		if failing {
			// Starting a sandbox costs more than the other checks, so it is done less often.
			_ = sleep(ctx, time.Second)
		}
		if err := c.checkRuntime(ctx, runtime, failing); err != nil {
			return err
		}
	}
	return c.checkQueues(ctx)
}

func (c *Checker) checkRuntime(ctx context.Context, runtime runtimes.Runtime, startSandbox bool) error {
	checkCtx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	_, err := runtime.Check(checkCtx)
	if err == nil && startSandbox {
		err = c.Canary.try(ctx, runtime)
	}
	if err != nil {
		return fmt.Errorf("runtime %s: %w", runtime.Name(), err)
	}
	return nil
}

// checkQueues checks the queues that are active or broken. One broken queue does not stop the others, so it is an outage only if all are.
func (c *Checker) checkQueues(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	served := c.Queues.Names()
	queues := slices.Concat(c.Queues.Active(), c.State.keepQueues(served))
	queues = slices.Compact(slices.Sorted(slices.Values(queues)))
	problems := make([]error, len(queues))
	var group sync.WaitGroup
	for i, queue := range queues {
		group.Go(func() { problems[i] = c.checkQueue(ctx, queue) })
	}
	group.Wait()
	if len(queues) > 0 && len(queues) >= len(served) && !slices.Contains(problems, nil) {
		return fmt.Errorf("queue %s: %w", queues[0], problems[0])
	}
	for i, queue := range queues {
		c.State.setBroken(queue, problems[i])
	}
	return nil
}

// checkQueue makes again what NATS has lost.
func (c *Checker) checkQueue(ctx context.Context, queue string) error {
	err := c.Broker.CheckQueue(ctx, queue)
	if err == nil {
		err = c.Broker.CheckLayers(ctx, queue)
	}
	if errors.Is(err, broker.ErrUnknownQueue) {
		c.Log.Warn("a part of the queue is gone from NATS; creating it again", "queue", queue, "error", err)
		return c.Queues.Ensure(ctx, queue)
	}
	if err != nil {
		return err
	}
	if err := c.Queues.Size(ctx, queue); err != nil {
		c.Log.Warn("a queue keeps its sizes, replicas and lease, as it cannot be given the worker's", "queue", queue, "error", err)
	}
	return nil
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(duration):
		return nil
	}
}

// Canary starts a sandbox that has started before. That tells a job whose own sandbox cannot start from a
// runtime that answers and yet starts none, as when its disk is full. Only the first costs the job its attempts.
type Canary struct {
	// Fallback is the spec of the smallest default image. It gives a second opinion, as the remembered image may have changed.
	Fallback *runtimes.Spec
	// specs holds the spec that last started, and failed whether the last try failed, by runtime.
	specs, failed sync.Map
}

func (c *Canary) remember(runtime string, spec runtimes.Spec) {
	// A job's own image or layers may be gone by the time of the next check.
	if spec.Custom() {
		return
	}
	spec.Caches, spec.Ahead, spec.Imports = nil, nil, nil
	c.specs.Store(runtime, spec)
}

func (c *Canary) failing(runtime string) bool {
	failed, _ := c.failed.Load(runtime)
	return failed == true
}

// try fails if no sandbox starts, for a cause other than a missing image.
func (c *Canary) try(ctx context.Context, runtime runtimes.Runtime) error {
	remembered, _ := c.specs.Load(runtime.Name())
	spec, ok := remembered.(runtimes.Spec)
	if !ok {
		return nil
	}
	// A start may have to build the image.
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	err := startAndDestroy(ctx, runtime, spec)
	if err != nil && c.Fallback != nil && c.Fallback.Image != spec.Image {
		if second := startAndDestroy(ctx, runtime, *c.Fallback); !errors.Is(second, runtimes.ErrNoImage) {
			err = second
		}
	}
	failed := err != nil && !errors.Is(err, runtimes.ErrNoImage)
	if c.failed.Store(runtime.Name(), failed); failed {
		return fmt.Errorf("it starts no sandbox: %w", err)
	}
	return nil
}

func startAndDestroy(ctx context.Context, runtime runtimes.Runtime, spec runtimes.Spec) error {
	sandbox, err := runtime.Start(ctx, spec)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	// If this fails the sandbox stops by itself, and a janitor removes it.
	_ = sandbox.Destroy(ctx)
	return nil
}
