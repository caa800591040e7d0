package pool

import (
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// placement says which subpool serves a spec.
type placement struct {
	backend *backend
	key     subpoolKey
	// asked is the caller's spec, and started is the one that the subpool starts for it.
	asked, started runtimes.Spec
}

// place needs no lock.
func (p *Pool) place(runtime string, spec runtimes.Spec) (placement, error) {
	b := p.backends[runtime]
	if b == nil {
		return placement{}, fmt.Errorf("the pool has no runtime %q", runtime)
	}
	return b.place(spec), nil
}

func (b *backend) place(asked runtimes.Spec) placement {
	started := asked
	if b.resizing != nil {
		started = b.resizing.Generalize(asked)
	}
	return placement{backend: b, key: subpoolKey{b.Name(), started.Key()}, asked: asked, started: started}
}

func (p *Pool) subpoolFor(place placement) *subpool {
	s := p.subpools[place.key]
	if s == nil {
		s = &subpool{key: place.key, backend: place.backend, reuseGroups: map[string]*reuseGroup{}, backOff: newBackOff()}
		p.subpools[place.key] = s
	}
	// An equal spec may still carry a newer way to open its caches.
	s.spec, s.asked = place.started, place.asked
	return s
}

// lenderFor gives a subpool with an idle sandbox that differs from those of s only in its interpreter's variables, or else s.
// Those tell of the size, and are read at the start. So the first job of a size is warm too, and starts its program plainly.
func (p *Pool) lenderFor(s *subpool) *subpool {
	if s.spec.Ahead == nil {
		return s
	}
	wanted := keyWithoutEnv(s.spec)
	for _, other := range p.subpools {
		if other.backend == s.backend && other.spec.Ahead != nil && len(other.idle) > 0 && !other.idle[0].dead() && keyWithoutEnv(other.spec) == wanted {
			return other
		}
	}
	return s
}

func keyWithoutEnv(spec runtimes.Spec) string {
	ahead := *spec.Ahead
	ahead.Env, spec.Ahead = nil, &ahead
	return spec.Key()
}

// followBackends asks the runtimes again, as one changes its answers when a host turns out to refuse cells.
// Making keys is dear beside the rest of a pass, so that part is left out of most.
func (p *Pool) followBackends(now time.Time) {
	for _, b := range p.backends {
		b.yields = b.resizing != nil && b.resizing.Yields()
	}
	if now.Sub(p.regrouped) < idleTick {
		return
	}
	p.regrouped = now
	for _, s := range p.subpools {
		s.demand.kept = false
		if s.backend.resizing != nil && s.backend.place(s.asked).key != s.key {
			s.demand = demand{}
		}
	}
	for i, place := range p.kept {
		if place.backend.resizing != nil {
			place = place.backend.place(place.asked)
			p.kept[i] = place
		}
		s := p.subpools[place.key]
		if s == nil {
			s = p.subpoolFor(place)
		}
		s.demand.kept = true
	}
}
