package janitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// imageGrace spares the image of a newer version while an upgrade rolls through: to an older
	// janitor it looks superseded.
	imageGrace       = 24 * time.Hour
	parallelRemovals = 4
	// callTimeout keeps a back end that hangs from holding the schedule up for good.
	callTimeout = time.Minute
)

func (s *sweep) resources(ctx context.Context) {
	var backends sync.WaitGroup
	for _, inventory := range s.config.Inventories {
		backends.Go(func() { s.addError(s.inventory(ctx, inventory)) })
	}
	backends.Wait()
}

// inventory kills what is overdue at once. What is merely unused may be between its creation and
// its start, or its worker may be reading why it died, so it must still be unused on a second look.
func (s *sweep) inventory(ctx context.Context, inventory runtimes.Inventory) error {
	first, err := listResources(ctx, inventory)
	if err != nil {
		return err
	}
	unused := map[string]bool{}
	for _, r := range first {
		if isUnused(r) && !isOverdue(r) {
			unused[r.ID] = true
		}
	}
	removed := s.remove(ctx, inventory, first, isOverdue)
	if len(unused) == 0 && removed == 0 {
		return nil
	}
	if len(unused) > 0 {
		if err := sleep(ctx, s.config.Grace); err != nil {
			return err
		}
	}
	second, err := listResources(ctx, inventory)
	if err != nil {
		return err
	}
	removed += s.remove(ctx, inventory, second, func(r runtimes.Resource) bool { return unused[r.ID] && isUnused(r) })
	if removed == 0 {
		return nil
	}
	return s.removeFreed(ctx, inventory, first)
}

// removeFreed removes the volumes and images that were held only by sandboxes that are now gone.
func (s *sweep) removeFreed(ctx context.Context, inventory runtimes.Inventory, first []runtimes.Resource) error {
	last, err := listResources(ctx, inventory)
	s.remove(ctx, inventory, last, func(r runtimes.Resource) bool {
		wasHeld := slices.ContainsFunc(first, func(before runtimes.Resource) bool { return before.ID == r.ID && before.InUse })
		return r.Kind != runtimes.KindSandbox && wasHeld && isUnused(r)
	})
	return err
}

func listResources(ctx context.Context, inventory runtimes.Inventory) ([]runtimes.Resource, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return inventory.Resources(ctx)
}

func isOverdue(r runtimes.Resource) bool {
	return r.Kind == runtimes.KindSandbox && !r.Deadline.IsZero() && time.Now().After(r.Deadline)
}

func isUnused(r runtimes.Resource) bool {
	return !r.InUse && (r.Kind != runtimes.KindImage || time.Since(r.Created) > imageGrace)
}

// remove removes the resources that match, and returns how many are really gone. One failure does not stop the rest.
func (s *sweep) remove(ctx context.Context, inventory runtimes.Inventory, resources []runtimes.Resource, match func(runtimes.Resource) bool) int64 {
	var removed atomic.Int64
	var group errgroup.Group
	group.SetLimit(parallelRemovals)
	for _, r := range resources {
		if !match(r) {
			continue
		}
		group.Go(func() error {
			if s.tryRemoval(ctx, removalOf(r), func(ctx context.Context) error { return inventory.Remove(ctx, r) }) && !s.config.DryRun {
				removed.Add(1)
			}
			return nil
		})
	}
	_ = group.Wait()
	return removed.Load()
}

// tryRemoval reports whether the action was taken. That something has come into use since the last look is no failure.
func (s *sweep) tryRemoval(ctx context.Context, action Action, remove func(context.Context) error) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err := s.apply(action, func() error { return remove(ctx) })
	if !errors.Is(err, runtimes.ErrInUse) {
		s.addError(err)
	}
	return err == nil
}

func removalOf(r runtimes.Resource) Action {
	action := Action{Kind: string(r.Kind), Name: r.Name}
	switch {
	case isOverdue(r):
		action.Reason, action.Detail = "overdue", fmt.Sprintf("its deadline passed %v ago", time.Since(r.Deadline).Round(time.Second))
	case r.Kind == runtimes.KindSandbox:
		action.Reason, action.Detail = "orphaned", "it is not running, and no worker has removed it"
	case r.Kind == runtimes.KindImage:
		action.Reason, action.Detail = "superseded", "a newer image has replaced it"
	default:
		action.Reason, action.Detail = "unused", "no sandbox mounts it"
	}
	return action
}
