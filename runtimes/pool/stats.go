package pool

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Stat counts the sandboxes of one runtime, image and size.
type Stat struct {
	Runtime string
	Image   string
	Size    runtimes.Size
	// Idle ones have served no job. Reusable ones are scrubbed, and wait for their key.
	Idle, Reusable, Starting, Target int
}

// Stats describes the pool, in a stable order. No two entries share runtime, image and size.
func (p *Pool) Stats() []Stat {
	p.mu.Lock()
	defer p.mu.Unlock()
	var stats []Stat
	for _, s := range p.subpools {
		if s.unused() {
			continue
		}
		i := slices.IndexFunc(stats, func(stat Stat) bool {
			return stat.Runtime == s.key.runtime && stat.Image == s.spec.Image && stat.Size == s.spec.Size
		})
		if i < 0 {
			i = len(stats)
			stats = append(stats, Stat{Runtime: s.key.runtime, Image: s.spec.Image, Size: s.spec.Size})
		}
		stats[i].Idle += len(s.idle)
		stats[i].Starting += s.starting
		stats[i].Target += s.target
		for _, c := range s.reuseGroups {
			stats[i].Reusable += len(c.idle)
		}
	}
	slices.SortFunc(stats, func(a, b Stat) int {
		return cmp.Or(cmp.Compare(a.Runtime, b.Runtime), cmp.Compare(a.Image, b.Image), cmp.Compare(fmt.Sprint(a.Size), fmt.Sprint(b.Size)))
	})
	return stats
}
