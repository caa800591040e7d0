package pool

import (
	"context"
	"slices"
	"time"
)

const (
	// maxJobs bounds whatever a scrub might miss, and whatever the guest might leak.
	maxJobs = 1000
	// maxReuseWait is how long a scrubbed sandbox waits for the next job with its key.
	maxReuseWait       = 5 * time.Minute
	maxCustomReuseWait = time.Minute
	scrubTimeout       = 30 * time.Second
)

// reuseGroup holds a subpool's sandboxes that belong to one reuse key. None ever leaves it for another.
type reuseGroup struct {
	// idle holds the scrubbed ones, latest last.
	idle      []*member
	scrubbing int
	// leased counts the key's jobs that hold a sandbox or wait for one.
	leased int
	// waiters never outnumber the scrubs under way.
	waiters waiters
}

func (c *reuseGroup) empty() bool { return len(c.idle)+c.scrubbing+c.leased == 0 }

// takeReused joins the waiter to its key's reuseGroup, and reports whether a used sandbox will serve it.
func (p *Pool) takeReused(w *waiter, key string) bool {
	c := w.subpool.reuseGroups[key]
	if c == nil {
		c = &reuseGroup{}
		w.subpool.reuseGroups[key] = c
	}
	w.reuseGroup = c
	c.leased++
	switch last := len(c.idle) - 1; {
	case last >= 0:
		// Taking the latest lets spare ones time out.
		m := c.idle[last]
		c.idle = slices.Delete(c.idle, last, last+1)
		p.serve(w, m, true)
	case c.scrubbing > len(c.waiters):
		// A scrub ends sooner, and costs far less, than the start that would replace a fresh sandbox.
		c.waiters = append(c.waiters, w)
	default:
		return false
	}
	return true
}

func (p *Pool) beginScrubs(ctx context.Context) {
	for _, lease := range p.toScrub {
		p.tasks.Go(func() { p.scrub(ctx, lease) })
	}
	p.toScrub = nil
}

func (p *Pool) scrub(ctx context.Context, lease *Lease) {
	m, c := lease.member, lease.reuseGroup
	m.sandbox.SetDeadline(time.Time{})
	scrubCtx, cancel := context.WithTimeout(ctx, scrubTimeout)
	defer cancel()
	err := m.sandbox.Scrub(scrubCtx)
	if err != nil && ctx.Err() == nil {
		p.config.Log.Info("a sandbox will not be reused", "sandbox", m.sandbox.ID(), "error", err)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.wake()
	c.scrubbing--
	m.scrubbedAt = time.Now()
	switch {
	case err != nil || p.closed || !m.usable(m.scrubbedAt):
		p.retire(m)
		if len(c.waiters) > c.scrubbing {
			p.takeFresh(c.waiters.pop())
		}
	case len(c.waiters) > 0:
		p.serve(c.waiters.pop(), m, true)
	default:
		c.idle = append(c.idle, m)
	}
}

// trimReusable retires the scrubbed sandboxes that have waited longest, until the rest fit in
// budgetMB. It returns what those hold.
func (p *Pool) trimReusable(subpools []*subpool, budgetMB int) (heldMB int) {
	for {
		var oldest *reuseGroup
		heldMB = 0
		for _, s := range subpools {
			for _, c := range s.reuseGroups {
				heldMB += len(c.idle) * s.idleMB()
				if len(c.idle) > 0 && (oldest == nil || c.idle[0].scrubbedAt.Before(oldest.idle[0].scrubbedAt)) {
					oldest = c
				}
			}
		}
		if heldMB <= budgetMB || oldest == nil {
			return heldMB
		}
		p.retire(oldest.idle[0])
		oldest.idle = slices.Delete(oldest.idle, 0, 1)
	}
}
