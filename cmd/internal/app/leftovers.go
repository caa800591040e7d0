package app

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// leave stops this process's spawners, and removes the volumes that nobody else in its deployment uses.
func (b *backends) leave(ctx context.Context) {
	_ = b.engine.Close()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	if err := b.engine.RemoveUnusedVolumes(ctx); err != nil {
		b.log.Debug("volumes are left to a janitor", "error", err)
	}
}

// removeLeftovers removes all that a temporary deployment has. The spawners of its workers end by themselves,
// and are gone once the volumes that they mount are.
func (b *backends) removeLeftovers(ctx context.Context, p *Process) {
	_ = b.engine.Close()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	var refused error
	err := poll.Every(ctx, 50*time.Millisecond, func() (bool, error) {
		left, err := b.engine.Resources(ctx)
		// Deployments share the images.
		left = slices.DeleteFunc(left, func(r runtimes.Resource) bool { return r.Kind == runtimes.KindImage })
		// Docker holds a volume for a moment after its container has left the list, so a refusal is not final.
		for _, r := range left {
			if r.Kind == runtimes.KindSandbox || !r.InUse {
				refused = cmp.Or(b.engine.Remove(ctx, r), refused)
			}
		}
		return len(left) == 0, err
	})
	if err == nil {
		// The volume of layers is no janitor's.
		err = poll.Every(ctx, 50*time.Millisecond, func() (bool, error) {
			refused = b.engine.RemoveUnusedVolumes(ctx)
			return refused == nil, nil
		})
	}
	if err != nil {
		p.Note("clean up: %v; to finish that, run: sandpit janitor --deployment %s", cmp.Or(refused, err), b.deployment)
	}
}
