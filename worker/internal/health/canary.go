package health

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Canary starts a sandbox that has started before. That tells a job whose own sandbox cannot start from a
// runtime that answers and yet starts none, as when its disk is full. Only the first costs the job its attempts.
type Canary struct {
	// Fallback is the spec of the smallest default image. It gives a second opinion, as the remembered image may have changed.
	Fallback *runtimes.Spec
	// specs holds the spec that last started, and failed whether the last try failed, by runtime.
	specs, failed sync.Map
}

func (c *Canary) remember(runtime string, spec runtimes.Spec) {
	spec.Caches, spec.Ahead = nil, nil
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
