package pool

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// burstWindow is the span whose jobs a subpool should serve from its idle sandboxes, with no help from refills.
	burstWindow = time.Second
	// halfLife is how long a burst is remembered in full.
	halfLife = 30 * time.Second
	// A spec that one job used is forgotten sooner than one that several did.
	rememberOnce = 2 * time.Minute
	rememberUsed = 15 * time.Minute
	// minKept lets a second job come before the first one's sandbox is replaced.
	minKept = 2
	// maxKeptCells bounds how many slots have a cell ready before any job has come.
	maxKeptCells = 8
	// maxLearned bounds the specs that are held ready besides those given to Keep, as each job may bring its own.
	maxLearned = 16

	// A custom spec is held ready from its muchUsed'th job on, and for rememberEach for each of its jobs, up to rememberCustom.
	muchUsed       = 3
	rememberEach   = 15 * time.Second
	rememberCustom = 5 * time.Minute
	// maxCounted bounds the custom specs that hold nothing, and whose jobs are still counted.
	maxCounted = 128
)

// demand estimates how many sandboxes a subpool should hold.
type demand struct {
	// kept is set by Pool.Keep.
	kept    bool
	lastUse time.Time
	takes   int
	// recent holds the times of the takes within burstWindow of the last.
	recent []time.Time
	peak   int
	peakAt time.Time
}

// record notes that a job took a fresh sandbox.
func (d *demand) record(now time.Time) {
	d.takes++
	for len(d.recent) > 0 && now.Sub(d.recent[0]) >= burstWindow {
		d.recent = d.recent[1:]
	}
	d.recent = append(d.recent, now)
	if len(d.recent) >= d.burst(now) {
		d.peak, d.peakAt = len(d.recent), now
	}
}

func (d *demand) burst(now time.Time) int {
	return d.peak >> (now.Sub(d.peakAt) / halfLife)
}

// inBurst reports whether a job took a fresh sandbox within burstWindow.
func (d *demand) inBurst(now time.Time) bool {
	return len(d.recent) > 0 && now.Sub(d.recent[len(d.recent)-1]) < burstWindow
}

func (d *demand) wanted(now time.Time) int {
	idle := now.Sub(d.lastUse)
	switch {
	case d.kept:
		return max(d.burst(now)+1, minKept)
	case d.takes > 1 && idle < rememberUsed:
		return d.burst(now) + 1
	case idle < rememberOnce:
		return 1
	}
	return 0
}

// wanted is the subpool's demand. Most custom specs never come again, and some cannot start at all.
func (s *subpool) wanted(now time.Time) int {
	d := &s.demand
	switch {
	case s.restores():
	case !s.custom() || d.kept:
		return d.wanted(now)
	case d.takes >= muchUsed && s.state == imageWorks && now.Sub(d.lastUse) < min(time.Duration(d.takes)*rememberEach, rememberCustom):
		return d.burst(now) + 1
	}
	return 0
}

// light reports whether the sandboxes are cells with no kernel of their own, and with no interpreter but a forked one.
func (s *subpool) light() bool {
	return s.backend.yields && s.key.runtime == runtimes.Docker && (s.spec.Ahead == nil || s.spec.Ahead.Interpreter == "python")
}

// idleMB estimates what one idle sandbox holds on the host, with its interpreter and helpers.
func (s *subpool) idleMB() int {
	switch {
	case s.key.runtime == runtimes.MicroVM:
		return 160
	case s.key.runtime == runtimes.GVisor:
		return 50
	case s.light():
		return 4
	}
	return 25
}

// subpoolsByLastUse lists the subpools in the order in which they get memory, the last used first.
func (p *Pool) subpoolsByLastUse() []*subpool {
	return slices.SortedFunc(maps.Values(p.subpools), func(a, b *subpool) int {
		return cmp.Or(
			b.demand.lastUse.Compare(a.demand.lastUse),
			cmp.Compare(a.key.runtime, b.key.runtime),
			cmp.Compare(a.key.spec, b.key.spec),
		)
	})
}

// setTargets sets each subpool's target, and retires what is above it. Custom specs get only what the others leave.
func (p *Pool) setTargets(subpools []*subpool, now time.Time) {
	var usual, custom []*subpool
	for _, s := range subpools {
		if s.custom() {
			custom = append(custom, s)
		} else {
			usual = append(usual, s)
		}
	}
	leftMB := p.grant(usual, p.config.MemoryMB-p.trimReusable(usual, p.config.MemoryMB*3/4), now)
	p.grant(custom, leftMB-p.trimReusable(custom, leftMB*3/4), now)

	counted := 0
	for _, s := range subpools {
		// A job's own start may have overtaken a spare one. The next job of the burst will take what is left over.
		overtaken := s.backend.yields && s.demand.inBurst(now)
		if surplus := len(s.idle) - s.target; surplus > 0 && !overtaken {
			p.retire(s.idle[:surplus]...)
			s.idle = slices.Delete(s.idle, 0, surplus)
		}
		switch {
		case !s.unused():
		case s.custom() && !s.restores() && counted < maxCounted && now.Sub(s.demand.lastUse) < rememberOnce:
			counted++
		default:
			delete(p.subpools, s.key)
		}
	}
}

// grant sets the subpools' targets, and returns what is left of the budget. That is granted one
// sandbox at a time, so a burst on one spec cannot leave another with none.
func (p *Pool) grant(subpools []*subpool, leftMB int, now time.Time) int {
	wanted := make([]int, len(subpools))
	learned := 0
	for i, s := range subpools {
		s.target = 0
		if s.demand.kept || learned < maxLearned {
			wanted[i] = min(s.wanted(now), 2*p.config.Slots+minKept)
		}
		if !s.demand.kept && wanted[i] > 0 {
			learned++
		}
		if s.demand.kept && s.light() && !s.spec.Live {
			wanted[i] = max(wanted[i], min(p.config.Slots, maxKeptCells)+1)
		}
	}
	for granted := true; granted; {
		granted = false
		for i, s := range subpools {
			if s.target < wanted[i] && s.idleMB() <= leftMB {
				s.target++
				leftMB -= s.idleMB()
				granted = true
			}
		}
	}
	return leftMB
}
