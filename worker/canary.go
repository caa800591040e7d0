package worker

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// canary tells a job whose own sandbox cannot start from a runtime that answers and yet can start
// none, as when its disk is full. The first costs the job its attempts; the second is an outage.
type canary struct {
	// known holds a spec that should start, by runtime. Sick holds the runtimes where it does not.
	known, sick sync.Map
}

func (c *canary) learn(runtime string, spec runtimes.Spec) {
	spec.Caches, spec.Ahead = nil, nil
	c.known.LoadOrStore(runtime, spec)
}

func (c *canary) try(ctx context.Context, runtime runtimes.Runtime) error {
	spec, ok := c.known.Load(runtime.Name())
	if !ok {
		return nil
	}
	sandbox, err := runtime.Start(ctx, spec.(runtimes.Spec))
	if err != nil {
		c.sick.Store(runtime.Name(), true)
		return fmt.Errorf("it starts no sandbox: %w", err)
	}
	c.sick.Delete(runtime.Name())
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	// If this fails the sandbox stops by itself, and a janitor removes it.
	_ = sandbox.Destroy(ctx)
	return nil
}

// retry tries again where the last try failed.
func (c *canary) retry(ctx context.Context, runtime runtimes.Runtime) error {
	if _, sick := c.sick.Load(runtime.Name()); !sick {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, transferTime)
	defer cancel()
	if err := pause(ctx, time.Second); err != nil {
		return err
	}
	return c.try(ctx, runtime)
}
