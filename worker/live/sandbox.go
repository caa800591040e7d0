package live

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live/access"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

const (
	maxStarts = 5
	// patience is how long a call to NATS or Postgres is repeated.
	patience = time.Minute
	// A janitor kills a sandbox this long after its worker last put that off.
	janitorSlack = 10 * time.Minute
	// lingering is how long after a pause the jobs that were on their way here are still passed on.
	lingering = 5 * time.Second
)

// Stopped is why a sandbox's running jobs were stopped.
type Stopped struct{ Verdict ledger.Verdict }

func (s *Stopped) Error() string { return s.Verdict.Message }

var (
	errEnded  = &Stopped{ledger.Verdict{Status: jobs.StatusCancelled, Reason: jobs.ReasonSandboxEnded, Message: "The job's sandbox was ended."}}
	errPaused = &Stopped{ledger.Verdict{Status: jobs.StatusCancelled, Reason: jobs.ReasonSandboxPaused, Message: "The job's sandbox was paused, as its time was up."}}
	errLost   = &Stopped{ledger.Verdict{Status: jobs.StatusError, Reason: jobs.ReasonWorkerLost, Message: "The sandbox's worker lost its claim while the job ran."}}
)

// Sandbox is one claim on a live sandbox.
type Sandbox struct {
	holder     *Holder
	claim      store.SandboxClaim
	log        *slog.Logger
	reservedMB int
	// life ends with the claim, and draining when the worker drains.
	life, draining context.Context
	stop           context.CancelCauseFunc
	orders         chan order
	// signalled says that the expiry, wanted, evicting or overBudget may have changed.
	signalled  chan struct{}
	evicting   atomic.Bool
	overBudget atomic.Pointer[quotas.Exceeded]
	// earlierCPUMS is what it used under earlier claims.
	earlierCPUMS float64

	// These are set before any job or request is served.
	request jobs.Sandbox
	box     *runner.Live
	// base holds the layers that it lies on.
	base store.Holder
	// stopServing is run's alone. With access.ErrEnded, the processes that still run are recorded as killed.
	stopServing func(cause error)
	// failedPauses is run's alone too.
	failedPauses int

	mutex sync.Mutex
	// trusted is when the lease lapses unless it is renewed, by this host's clock.
	trusted, expires time.Time
	// open is set while it takes jobs and requests. paused is set from a recorded pause on, and frozen if it stays here.
	open, paused, frozen, wanted bool
	active, deadlineSet          time.Time
	use                          store.SandboxUse
	samples                      []sandboxio.Sample
	lines                        lines
}

type order struct {
	broker.Order
	reply func(error)
}

func (h *Holder) newSandbox(draining context.Context, claimed store.ClaimedSandbox, reservedMB int, asked time.Time) *Sandbox {
	claim := store.SandboxClaim{Queue: claimed.Queue, ID: claimed.ID, Epoch: claimed.Epoch}
	s := &Sandbox{
		holder: h, claim: claim, log: h.config.Log.With("queue", claim.Queue, "sandbox", claim.ID), reservedMB: reservedMB, draining: draining,
		orders: make(chan order, 16), signalled: make(chan struct{}, 1), base: store.SandboxHolder(claim.Queue, claim.ID), stopServing: func(error) {},
		trusted: asked.Add(h.config.Lease), use: store.SandboxUse{SandboxClaim: claim, CPUMS: claimed.CPUMS}, earlierCPUMS: claimed.CPUMS,
	}
	s.life, s.stop = context.WithCancelCause(context.WithoutCancel(draining))
	return s
}

func (s *Sandbox) address() address { return address{s.claim.Queue, s.claim.ID} }

func (s *Sandbox) locked(do func()) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	do()
}

func (s *Sandbox) signal() {
	select {
	case s.signalled <- struct{}{}:
	default:
	}
}

// run is the sandbox's whole time on this worker.
func (s *Sandbox) run(claimed store.ClaimedSandbox) {
	h := s.holder
	unwatch, err := h.watch(s.life, s.claim.Queue)
	stopOrders, ordersErr := h.config.Broker.OnOrder(s.claim.Queue, s.claim.ID, s.takeOrder)
	if err = errors.Join(err, ordersErr); err == nil {
		err = s.start(claimed)
	}
	if err != nil {
		s.giveUp(claimed, err)
	} else {
		s.keep()
	}

	s.stop(errLost)
	s.locked(func() { s.open = false })
	if stopOrders != nil {
		stopOrders()
	}
	for len(s.orders) > 0 {
		(<-s.orders).reply(broker.ErrNoHolder)
	}
	s.stopServing(access.ErrEnded)
	s.awaitJobs(context.Background())
	if s.box != nil {
		s.box.Close()
	}
	ctx, cancel := context.WithTimeout(context.Background(), queryTimeout)
	defer cancel()
	s.reportNow(ctx)
	h.change(func() { delete(h.held, s.address()); h.left[s.address()] = s })
	h.wake()
	s.passOnJobs(ctx)
	time.AfterFunc(lingering, func() {
		h.change(func() {
			if h.left[s.address()] == s {
				delete(h.left, s.address())
			}
		})
		unwatch()
	})
}

// start opens the sandbox, and records that it runs.
func (s *Sandbox) start(claimed store.ClaimedSandbox) (err error) {
	ctx, cancel := context.WithCancelCause(s.life)
	defer cancel(nil)
	defer context.AfterFunc(s.draining, func() { cancel(runner.ErrOutage) })()
	config := s.holder.config
	request, err := plan.SettleSandbox(claimed.Request, config.Offer())
	if err != nil {
		return err
	}
	hold := func(list []store.Layer) error {
		return s.retry(ctx, func() error { return config.Store.HoldLayers(ctx, s.base, list) })
	}
	saved, message := claimed.Saved, ""
	if claimed.State == jobs.SandboxQueued && claimed.Starts == 1 {
		message = claimed.Message
	}
	box, err := s.holder.worker.Open(ctx, request, saved, claimed.State != jobs.SandboxQueued, hold)
	// Files that can be had are worth more than memory that never starts.
	if saved != nil && saved.Memory != nil && ctx.Err() == nil && (errors.Is(err, runtimes.ErrStaleMemory) || err != nil && claimed.Starts >= maxStarts && !errors.Is(err, runner.ErrOutage)) {
		saved, message = &store.SavedSandbox{Files: saved.Files}, fmt.Sprintf("Its files were brought back, but not its processes: %.300s.", err)
		box, err = s.holder.worker.Open(ctx, request, saved, claimed.State != jobs.SandboxQueued, hold)
	} else if saved != nil && saved.Memory == nil && claimed.State == jobs.SandboxPaused {
		message = strings.TrimSpace("Its files were brought back, but not its processes. " + saved.Lacks)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if claimed.State == jobs.SandboxQueued && saved != nil && saved.Memory != nil {
		box.Kernels.Forked()
	}
	request.Files, request.Template = nil, box.Environment().Template
	s.locked(func() {
		s.box, s.request = box, request
		s.putOffJanitor()
	})
	return s.begin(message, saved != nil)
}

// begin records that the sandbox runs, after a start or a thaw, and lets jobs and requests in.
func (s *Sandbox) begin(message string, hadSaved bool) error {
	config := s.holder.config
	listener, err := config.Broker.ListenSandbox(s.claim.Queue, s.claim.ID, s.serving)
	if err != nil {
		return err
	}
	env, dir := s.box.Defaults()
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(s.life))
	var served sync.WaitGroup
	served.Go(func() {
		access.Serve(ctx, listener, access.Target{
			Sandbox: s.box.Live, Env: func() []string { return slices.Clone(env) }, Dir: dir, Shell: config.Offer().Profiles[s.request.Language].Shell, MaxFileBytes: config.MaxFileBytes,
			Touch: s.touch, Samples: s.recentUse, Record: s.recordProcess, Log: s.log,
		})
	})
	s.stopServing = func(cause error) {
		cancel(cause)
		served.Wait()
	}

	var row store.Sandbox
	var waitingSeq uint64
	err = s.retry(s.life, func() (err error) {
		row, waitingSeq, err = config.Store.SandboxRuns(s.life, s.claim, store.StartedSandbox{
			Request: s.request, Kept: s.box.Keeps(), Message: message, PausedLife: config.PausedLife,
		})
		return err
	})
	if err != nil {
		return err
	}
	s.locked(func() {
		waitingSeq = cmp.Or(min(waitingSeq, s.lines.early), waitingSeq, s.lines.early)
		// Requests need not wait for the search below.
		s.open, s.paused, s.frozen, s.lines.closed, s.lines.early = true, false, false, true, 0
	})
	s.observe(row)
	if waitingSeq > 0 {
		if err := s.retry(s.life, func() error { return s.holder.catchUp(s.life, s.claim.Queue, &waitingSeq) }); err != nil {
			s.log.Warn("jobs that waited for the sandbox will come as they are pulled", "error", err)
		}
	}
	s.reopen()
	config.Control.Changed(s.life, row)
	if hadSaved {
		s.prune(s.base)
	}
	return nil
}

// giveUp ends a sandbox that cannot start, or leaves it for another try. One that has run is ended only if its files are lost.
func (s *Sandbox) giveUp(claimed store.ClaimedSandbox, cause error) {
	_, invalid := errors.AsType[*jobs.InvalidError](cause)
	_, notOffered := errors.AsType[*plan.NotOfferedError](cause)
	outage := errors.Is(cause, runner.ErrOutage)
	switch {
	case s.life.Err() != nil, errors.Is(cause, store.ErrFenced):
	case claimed.State == jobs.SandboxQueued && (invalid || notOffered && claimed.Starts >= maxStarts):
		s.end(jobs.ReasonInvalidSandbox, cause.Error())
	case invalid, claimed.State == jobs.SandboxQueued && claimed.Starts >= maxStarts && !outage:
		s.end(jobs.ReasonSandboxLost, fmt.Sprintf("It could not be started: %.1000s.", cause))
	default:
		s.log.Warn("cannot start a live sandbox", "error", cause)
		s.holder.change(func() {
			s.holder.notBefore[s.address()] = time.Now().Add(time.Duration(claimed.Starts) * time.Second / 2)
		})
		s.release(outage)
	}
}

// keep carries out orders and watches the clock, until the sandbox has ended or left.
func (s *Sandbox) keep() {
	look, expiry := time.NewTimer(time.Second), time.NewTimer(0)
	defer look.Stop()
	defer expiry.Stop()
	for s.life.Err() == nil {
		s.locked(func() { expiry.Reset(time.Until(s.expires)) })
		select {
		case <-s.life.Done():
		case <-s.box.Done():
			s.died()
		case <-s.draining.Done():
			s.drain()
		case <-expiry.C:
			s.expire()
		case order := <-s.orders:
			s.carryOut(order)
		case <-look.C:
			look.Reset(s.sample())
		case <-s.signalled:
			var thaw bool
			exceeded := s.overBudget.Swap(nil)
			if s.locked(func() { thaw = s.frozen && s.wanted }); thaw && exceeded == nil && s.mayThaw() {
				s.thaw()
			} else if exceeded != nil && !s.isFrozen() {
				s.pauseOverBudget(exceeded)
			} else if s.evicting.Load() {
				s.evict()
			}
		}
	}
	if errors.Is(context.Cause(s.life), errEnded) {
		s.sample()
	}
}

func (s *Sandbox) died() {
	switch {
	case s.isFrozen():
		s.release(true)
	case s.box.Fatal() == runtimes.LimitMemory:
		// The job that caused it finds that out for itself.
		s.finishJobs(5 * time.Second)
		s.end(jobs.ReasonOutOfMemory, fmt.Sprintf("It needed more than its memory limit, memory_mb, of %d MB.", s.request.Limits.MemoryMB))
	default:
		s.finishJobs(5 * time.Second)
		s.end(jobs.ReasonSandboxLost, "It stopped answering, or was killed.")
	}
}

// expire ends or pauses the sandbox, unless its time has been put off.
func (s *Sandbox) expire() {
	row, err := s.look()
	switch {
	case err != nil:
		s.locked(func() { s.expires = time.Now().Add(time.Second) })
	case row.Left > 0 || s.life.Err() != nil:
	case row.State == jobs.SandboxPaused:
		// A sweep knows whether its clock has stopped.
		s.locked(func() { s.expires = time.Now().Add(lookInterval) })
	case row.OnTTL == jobs.OnTTLPause:
		s.stopJobs(errPaused)
		if err := s.pause(pause{reason: jobs.ReasonExpired, stopClock: true, patience: patience}); err != nil {
			s.end(jobs.ReasonExpired, fmt.Sprintf("It could not be paused: %.1000s.", err))
		}
	default:
		s.end(jobs.ReasonExpired, "")
	}
}

// end records the sandbox's end, and ends the claim. If Postgres is away, a sweep will find the worker lost.
func (s *Sandbox) end(reason, message string) {
	config := s.holder.config
	s.locked(func() { s.open = false })
	_ = s.retry(s.life, func() error {
		row, changed, err := config.Store.EndSandbox(s.life, s.claim.Queue, s.claim.ID, s.claim.Epoch, reason, message)
		if changed {
			config.Control.Changed(s.life, row)
		}
		return err
	})
	s.stop(errEnded)
}

// release gives up the claim on a sandbox that is queued or paused. A sweep ends one that was recorded as running.
func (s *Sandbox) release(refund bool) {
	config := s.holder.config
	_ = s.retry(s.life, func() error { // Otherwise the lease lapses.
		row, err := config.Store.ReleaseSandbox(s.life, s.claim, refund)
		if err == nil {
			config.Control.Changed(s.life, row)
		}
		return err
	})
	s.stop(errLost)
}

// retry repeats a call to NATS or Postgres for a while, unless another try would fail alike.
func (s *Sandbox) retry(ctx context.Context, call func() error) (err error) {
	final := append(layers.Refusals(), store.ErrFenced, store.ErrLayerGone, store.ErrTooMany)
	_, _ = backoff.Retry(ctx, func() (struct{}, error) {
		err = call()
		if _, refused := layers.WhyRefused(err); refused || store.Permanent(err) || slices.ContainsFunc(final, func(kind error) bool { return errors.Is(err, kind) }) {
			return struct{}{}, backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithMaxElapsedTime(patience), backoff.WithBackOff(&backoff.ExponentialBackOff{
		InitialInterval: 50 * time.Millisecond, Multiplier: 2, MaxInterval: time.Second,
	}))
	return err
}

// takeOrder passes on what takes time, so that an end is never kept waiting.
func (s *Sandbox) takeOrder(given broker.Order, reply func(error)) {
	switch given.Do {
	case broker.OrderLook:
		go func() { _, err := s.look(); reply(err) }()
	case broker.OrderRun:
		go s.holder.remind(s, given.Name)
	default:
		select {
		case s.orders <- order{given, reply}:
		default:
			reply(fmt.Errorf("%w: %d pauses and snapshots are waiting already", broker.ErrSandboxState, cap(s.orders)))
		}
	}
}

func (s *Sandbox) look() (store.Sandbox, error) {
	ctx, cancel := context.WithTimeout(s.life, queryTimeout)
	defer cancel()
	row, err := s.holder.config.Store.Sandbox(ctx, s.claim.Queue, s.claim.ID)
	if err == nil {
		s.observe(row)
	}
	return row, err
}

// observe takes note of the sandbox's row, and reports whether the claim still holds.
func (s *Sandbox) observe(row store.Sandbox) (holds bool) {
	switch {
	case row.State == jobs.SandboxEnded && row.Reason != jobs.ReasonWorkerLost:
		s.stop(errEnded)
	case row.Epoch > s.claim.Epoch || row.ID == "" || row.Epoch == s.claim.Epoch && !row.Held:
		s.stop(errLost)
	case row.Epoch == s.claim.Epoch:
		s.locked(func() { s.expires, s.wanted = time.Now().Add(row.Left), row.Wanted && row.State == jobs.SandboxPaused })
		s.signal()
		return true
	}
	return false
}

func (s *Sandbox) renewed(asked time.Time) {
	s.locked(func() {
		if s.trusted = asked.Add(s.holder.config.Lease); s.box != nil && time.Since(s.deadlineSet) > time.Minute {
			s.putOffJanitor()
		}
	})
	s.dispatch(nil)
}

// putOffJanitor needs the mutex.
func (s *Sandbox) putOffJanitor() {
	s.deadlineSet = time.Now()
	s.box.SetDeadline(s.deadlineSet.Add(janitorSlack + s.holder.config.Lease))
}

// serving is false once the lease may have lapsed, so a worker that wakes from a freeze serves nothing until Postgres has said that it may.
func (s *Sandbox) serving() (serving bool) {
	s.locked(func() { serving = s.servingLocked() })
	return serving
}

func (s *Sandbox) servingLocked() bool {
	return s.open && s.life.Err() == nil && time.Now().Before(s.trusted)
}

func (s *Sandbox) isFrozen() (frozen bool) {
	s.locked(func() { frozen = s.frozen })
	return frozen
}

func (s *Sandbox) reopen() {
	s.locked(func() { s.open, s.lines.closed, s.active = true, false, time.Now() })
	s.dispatch(nil)
}

// prune ends the holds on layers that the sandbox no longer needs. Any that are left end with it.
func (s *Sandbox) prune(keep ...store.Holder) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), queryTimeout)
	defer cancel()
	var names []string
	for _, holder := range keep {
		names = append(names, holder.Name)
	}
	if err := s.holder.config.Store.PruneSandboxHolders(ctx, s.claim, names...); err != nil {
		s.log.Warn("cannot release a sandbox's earlier layers", "error", err)
	}
}
