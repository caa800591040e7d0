package pool

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	startTimeout = 2 * time.Minute
	// firstStartTimeout has room for building or pulling the image, or fetching a checkpoint.
	firstStartTimeout = 20 * time.Minute
)

// imageState is what the pool knows of an image in one runtime.
type imageState int

const (
	// An image that has not started, or last failed to, gets one start at a time.
	imageUntried imageState = iota
	imageOnTrial
	imageWorks
)

// start is one attempt to start a sandbox.
type start struct {
	subpool *subpool
	spec    runtimes.Spec
	began   time.Time
	trial   bool
	// yields is set on a spare start that gives way to running jobs.
	yields bool
}

// count is the runtime's count of such starts.
func (s start) count() *int {
	if s.yields {
		return &s.subpool.backend.yieldingStarts
	}
	return &s.subpool.backend.starting
}

// beginStarts serves waiting jobs first, longest wait first, and then refills.
func (p *Pool) beginStarts(ctx context.Context, subpools []*subpool, schedule *schedule) {
	var unserved []*waiter
	for _, s := range subpools {
		// Busy programs can hold up a start that yields for as long as they run, so no job relies on one.
		unserved = append(unserved, s.waiters[min(s.starting-s.yielding, len(s.waiters)):]...)
	}
	slices.SortStableFunc(unserved, func(a, b *waiter) int { return a.since.Compare(b.since) })
	for _, w := range unserved {
		p.beginStart(ctx, w.subpool, schedule, false)
	}
	for _, s := range subpools {
		p.refill(ctx, s, schedule)
	}
}

func (p *Pool) refill(ctx context.Context, s *subpool, schedule *schedule) {
	for len(s.idle)+s.starting-len(s.waiters) < s.target {
		if s.shortSince.IsZero() {
			s.shortSince = schedule.now
		}
		// Starting faster than removing would pile containers up without end.
		if len(p.toRemove) > p.maxBacklog() || !schedule.reached(s.retryAt) {
			return
		}
		// A miss costs the next job more than a busy core costs this one. A spec seen only once
		// gives no reason to expect a next job.
		empty := len(s.idle) == 0 && s.target > 1
		var due bool
		if s.backend.yields {
			lacksOne := len(s.idle) > 0 && len(s.idle)+s.starting == s.target-1
			due = !lacksOne || schedule.reached(s.shortSince.Add(headStart))
		} else {
			due = empty || schedule.allows(s.shortSince)
		}
		if !due || !p.beginStart(ctx, s, schedule, true) {
			return
		}
	}
	s.shortSince = time.Time{}
}

// beginStart reports false if the runtime has no room for another start.
func (p *Pool) beginStart(ctx context.Context, s *subpool, schedule *schedule, spare bool) bool {
	b := s.backend
	state := s.imageState()
	attempt := start{subpool: s, spec: s.spec, began: schedule.now, trial: state == imageUntried, yields: spare && b.yields}
	attempt.spec.Spare = spare
	switch count := attempt.count(); {
	case attempt.trial:
		s.setImageState(imageOnTrial)
	case state == imageWorks && *count < p.maxTasks():
		*count++
	default:
		return false
	}
	s.starting++
	if attempt.yields {
		s.yielding++
	} else {
		schedule.spare--
	}
	p.tasks.Go(func() { p.start(ctx, attempt) })
	return true
}

func (p *Pool) start(ctx context.Context, attempt start) {
	s, b := attempt.subpool, attempt.subpool.backend
	timeout := startTimeout
	if attempt.trial || attempt.spec.Memory != nil {
		timeout = firstStartTimeout
	}
	startCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	sandbox, err := b.Start(startCtx, attempt.spec)
	if p.config.OnStart != nil && ctx.Err() == nil {
		p.config.OnStart(s.key.runtime, time.Since(attempt.began), err)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.wake()
	s.starting--
	if attempt.yields {
		s.yielding--
	}
	if !attempt.trial {
		*attempt.count()--
	}
	switch {
	case err == nil:
		s.setImageState(imageWorks)
		p.addStarted(s, &member{sandbox: sandbox, backend: b, startedAt: attempt.began})
	case ctx.Err() == nil:
		p.startFailed(attempt, err)
	}
}

func (p *Pool) addStarted(s *subpool, m *member) {
	s.failures, s.retryAt = 0, time.Time{}
	s.backOff.Reset()
	switch {
	case p.closed, s.restores() && len(s.waiters) == 0:
		p.retire(m)
	case len(s.waiters) > 0:
		p.serve(s.waiters.pop(), m, false)
	default:
		s.idle = append(s.idle, m)
	}
}

func (p *Pool) startFailed(attempt start, err error) {
	s := attempt.subpool
	if attempt.trial || s.imageState() == imageWorks {
		s.setImageState(imageUntried)
	}
	s.failures++
	s.retryAt = time.Now().Add(s.backOff.NextBackOff())
	// Logging at powers of two keeps a long outage to a few lines.
	if s.failures&(s.failures-1) == 0 {
		p.config.Log.Warn("cannot start a sandbox", "runtime", s.key.runtime, "image", attempt.spec.Image, "failures", s.failures, "error", err)
	}
	// One failure may be bad luck, so the waiters get a trial start. If that fails, the waiters who
	// came before it get its error. The cause may have passed for those who came later.
	err = fmt.Errorf("start a %s sandbox: %w", s.key.runtime, err)
	for attempt.trial && len(s.waiters) > s.starting && !s.waiters[0].since.After(attempt.began) {
		s.waiters.pop().fail(err)
	}
}
