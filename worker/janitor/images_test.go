package janitor

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// pulling holds images of 1 MB each.
type pulling struct {
	listed
	images []runtimes.PulledImage
}

func (p *pulling) PulledImages(context.Context) ([]runtimes.PulledImage, error) {
	return slices.Clone(p.images), nil
}

func (p *pulling) RemovePulled(ctx context.Context, image runtimes.PulledImage) error {
	err := p.Remove(ctx, runtimes.Resource{Name: image.Name})
	p.images = slices.DeleteFunc(p.images, func(other runtimes.PulledImage) bool { return err == nil && other == image })
	return err
}

func TestTheLeastRecentlyUsedImagesGoUntilTheRestFit(t *testing.T) {
	hoursIdle := map[string]int{"busy": 9, "taken": 8, "stuck": 7, "oldest": 6, "older": 5, "old": 4, "new": 0}
	for name, c := range map[string]struct {
		config Config
		gone   []string
	}{
		"at the budget": {Config{ImagesMaxMB: 7}, nil},
		"past it":       {Config{ImagesMaxMB: 5}, []string{"oldest", "older"}},
		"far past it":   {Config{ImagesMaxMB: 1}, []string{"oldest", "older", "old"}},
		"a dry run":     {Config{ImagesMaxMB: 5, DryRun: true}, []string{"taken", "stuck"}},
		"no budget":     {Config{}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			host := &pulling{}
			for name, hours := range hoursIdle {
				host.images = append(host.images, runtimes.PulledImage{Name: name, Bytes: 1 << 20, LastUsed: time.Now().Add(-time.Duration(hours) * time.Hour), InUse: name == "busy"})
			}
			c.config.Inventories = []runtimes.Inventory{host}
			actions, err := New(c.config).Sweep(t.Context())
			var want []string
			for _, name := range c.gone {
				want = append(want, "image "+name+" unused")
			}
			expectActions(t, actions, want...)
			removed := len(c.gone)
			if c.config.DryRun {
				removed = 0
			}
			if len(host.images) != len(hoursIdle)-removed || errors.Is(err, errStuck) != (removed > 0) || errors.Is(err, runtimes.ErrInUse) {
				t.Errorf("%d images are left, and the error is %v", len(host.images), err)
			}
		})
	}
}
