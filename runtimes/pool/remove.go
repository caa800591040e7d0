package pool

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"
	"golang.org/x/sync/errgroup"
)

const (
	removeTimeout = 30 * time.Second
	// While the pool stops, a back end that is away gets a few quick tries, and no long wait.
	stopTimeout = 30 * time.Second
	stopTries   = 3
)

// removal is a retired sandbox that is yet to be destroyed.
type removal struct {
	member *member
	since  time.Time
	// urgent is set if a program may still be running in it.
	urgent bool
	// backOff is nil until a removal has failed.
	backOff backoff.BackOff
	retryAt time.Time
}

func (p *Pool) retire(members ...*member) {
	for _, m := range members {
		p.toRemove = append(p.toRemove, &removal{member: m, since: time.Now()})
	}
}

// maxBacklog is how many sandboxes may wait for removal before refills stop.
func (p *Pool) maxBacklog() int { return 2*p.config.Slots + p.maxTasks() }

func (p *Pool) beginRemovals(ctx context.Context, schedule *schedule) {
	backlogged := len(p.toRemove) > p.maxBacklog()/2
	p.toRemove = slices.DeleteFunc(p.toRemove, func(r *removal) bool {
		if !schedule.reached(r.retryAt) {
			return false
		}
		b, count, most := r.member.backend, &p.removing, p.maxTasks()
		if b.yields {
			// These mostly wait for the kernel, so it takes many at once to keep up.
			count, most = &b.yieldingRemovals, 4*most
		}
		// Urgent ones do not queue: there are never more of them than jobs.
		if !r.urgent && (*count >= most || !b.yields && !backlogged && !schedule.allows(r.since)) {
			return false
		}
		*count++
		if !b.yields {
			schedule.spare--
		}
		p.tasks.Go(func() { p.remove(ctx, r, count) })
		return true
	})
}

func (p *Pool) remove(ctx context.Context, r *removal, count *int) {
	removeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	err := r.member.sandbox.Destroy(removeCtx)

	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.wake()
	*count--
	if err == nil {
		return
	}
	if r.backOff == nil {
		r.backOff = newBackOff()
		p.config.Log.Warn("cannot remove a sandbox; will try again", "sandbox", r.member.sandbox.ID(), "error", err)
	}
	r.urgent, r.retryAt = false, time.Now().Add(r.backOff.NextBackOff())
	p.toRemove = append(p.toRemove, r)
}

// removeAll runs last, when the pool is closed and no task is left.
func (p *Pool) removeAll(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		var group errgroup.Group
		group.SetLimit(p.maxTasks())
		for i, r := range p.toRemove {
			group.Go(func() error {
				if err := r.member.sandbox.Destroy(ctx); err != nil {
					return err
				}
				p.toRemove[i] = nil
				return nil
			})
		}
		err := group.Wait()
		p.toRemove = slices.DeleteFunc(p.toRemove, func(r *removal) bool { return r == nil })
		return struct{}{}, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(firstRetry)), backoff.WithMaxTries(stopTries))
	if err != nil {
		return fmt.Errorf("%d sandboxes are left for a janitor to remove: %w", len(p.toRemove), backoff.AsRetryError(err).LastErr)
	}
	return nil
}
