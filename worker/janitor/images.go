package janitor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// images is a part of its own, as removing large images must not delay the end of an overdue sandbox.
func (s *sweep) images(ctx context.Context) {
	for _, inventory := range s.config.Inventories {
		if host, pulls := inventory.(runtimes.Pulling); pulls {
			s.addError(s.trimImages(ctx, host))
		}
	}
}

// trimImages removes the least recently used of the pulled images, until the rest fit the budget or are all in use.
func (s *sweep) trimImages(ctx context.Context, host runtimes.Pulling) error {
	listing, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pulled, err := host.PulledImages(listing)
	if err != nil {
		return err
	}
	var total int64
	for _, image := range pulled {
		total += image.Bytes
	}
	slices.SortFunc(pulled, func(a, b runtimes.PulledImage) int { return a.LastUsed.Compare(b.LastUsed) })
	for _, image := range pulled {
		if total <= s.config.ImagesMaxMB<<20 || ctx.Err() != nil {
			break
		}
		// One that has just been pulled has no container yet.
		idle := time.Since(image.LastUsed)
		if image.InUse || idle < s.config.Grace {
			continue
		}
		action := Action{
			Kind: string(runtimes.KindImage), Name: image.Name, Reason: "unused",
			Detail: fmt.Sprintf("pulled images take %d MB of %d, and it was last used %v ago", total>>20, s.config.ImagesMaxMB, idle.Round(time.Second)),
		}
		if s.tryRemoval(ctx, action, func(ctx context.Context) error { return host.RemovePulled(ctx, image) }) {
			total -= image.Bytes
		}
	}
	return nil
}
