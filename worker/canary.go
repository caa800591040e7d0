package worker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// canary tells a job whose own sandbox cannot start from a runtime that answers and yet can start
// none, as when its disk is full. The first costs the job its attempts; the second is an outage.
type canary struct {
	// fallback is the spec of the smallest default image. It gives a second opinion, as the known image may have changed.
	fallback *runtimes.Spec
	// known holds the spec that last started, by runtime. Sick holds the runtimes that start none.
	known, sick sync.Map
}

func (c *canary) learn(runtime string, spec runtimes.Spec) {
	spec.Caches, spec.Ahead = nil, nil
	c.known.Store(runtime, spec)
}

// try fails if no sandbox starts, for a cause other than a missing image.
func (c *canary) try(ctx context.Context, runtime runtimes.Runtime) error {
	known, ok := c.known.Load(runtime.Name())
	if !ok {
		return nil
	}
	err := startAndDestroy(ctx, runtime, known.(runtimes.Spec))
	if err != nil && c.fallback != nil && c.fallback.Image != known.(runtimes.Spec).Image {
		if second := startAndDestroy(ctx, runtime, *c.fallback); !errors.Is(second, runtimes.ErrNoImage) {
			err = second
		}
	}
	if err != nil && !errors.Is(err, runtimes.ErrNoImage) {
		c.sick.Store(runtime.Name(), true)
		return fmt.Errorf("it starts no sandbox: %w", err)
	}
	c.sick.Delete(runtime.Name())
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
