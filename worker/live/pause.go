package live

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// pausePatience is how long a user's pause waits for the jobs that are running.
const pausePatience = 10 * time.Second

// pause says how a sandbox is to be paused.
type pause struct {
	reason, message string
	// leave is set if it may not stay frozen on this host.
	stopClock, filesOnly, leave bool
	// patience is how long running jobs are waited for.
	patience time.Duration
}

func (s *Sandbox) carryOut(order order) {
	var err error
	switch order.Do {
	case broker.OrderPause:
		err = s.pause(pause{reason: jobs.ReasonPaused, stopClock: true, filesOnly: order.FilesOnly, leave: order.FilesOnly, patience: pausePatience})
	case broker.OrderSnapshot:
		err = s.snapshot(order.Name)
	default:
		err = fmt.Errorf("%w: its worker is too old to %.32s it", broker.ErrSandboxState, order.Do)
	}
	if unsavable, ok := errors.AsType[*runner.UnsavableError](err); ok {
		err = fmt.Errorf("%w: %s", broker.ErrSandboxState, unsavable.Reason)
	} else if err != nil && s.life.Err() != nil {
		err = broker.ErrNoHolder
	} else if err != nil && !errors.Is(err, broker.ErrSandboxState) {
		s.log.Warn("cannot "+order.Do+" a sandbox", "error", err)
	}
	order.reply(err)
}

// drain pauses the sandbox for another replica. The worker stops its jobs once their grace is over.
func (s *Sandbox) drain() {
	if err := s.pause(pause{reason: jobs.ReasonDrained, leave: true, patience: 24 * time.Hour}); err != nil {
		s.end(jobs.ReasonWorkerLost, fmt.Sprintf("Its worker was stopped, and could not store it: %.1000s.", err))
	}
}

// evict makes room on this host. A sandbox that cannot be stored stays, and counts as busy.
func (s *Sandbox) evict() {
	if err := s.pause(pause{reason: jobs.ReasonIdle, leave: true}); err != nil {
		s.touch()
		s.evicting.Store(false)
	}
}

// pause stores the sandbox. If that cannot be done, it runs on.
func (s *Sandbox) pause(how pause) error {
	if s.isFrozen() {
		if how.leave {
			s.release(true)
		}
		return nil
	}
	if !s.finishJobs(how.patience) {
		s.reopen()
		return fmt.Errorf("%w: a job is running in it; wait for that, or cancel it", broker.ErrSandboxState)
	}
	// No request may be told of a success that the stored files lack.
	s.locked(func() { s.open = false })
	// The next holder counts on from what is recorded.
	s.sample()
	s.reportNow(s.life)
	config, holder := s.holder.config, store.SandboxHolder(s.claim.Queue, s.claim.ID)
	saved, err := s.save(holder, !how.filesOnly, func() {})
	if saved.Lacks != "" {
		s.log.Warn("a sandbox is paused with its files alone", "cause", saved.Lacks)
	}
	inPlace := !how.leave && saved.Memory == nil
	if err != nil {
		s.thawOrEnd()
		s.reopen()
		s.prune(s.base)
		return err
	}
	// Nobody else can claim it before the pause is recorded, and so no later hold is pruned.
	s.prune(s.base, holder)
	var row store.Sandbox
	err = s.retry(s.life, func() (err error) {
		// The claim may end with this very statement.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), queryTimeout)
		defer cancel()
		paused := store.PausedSandbox{Saved: saved, Reason: how.reason, StopClock: how.stopClock, InPlace: inPlace}
		paused.Message = strings.TrimSpace(how.message + " " + saved.Lacks)
		// Over a budget the waiting jobs are refused, and must not wake the sandbox when that resets.
		if how.reason != jobs.ReasonQuotaExceeded {
			s.locked(func() { paused.WaitingSeq = s.lines.first() })
		}
		row, err = config.Store.PauseSandbox(ctx, s.claim, paused)
		return err
	})
	if err != nil {
		// The pause may have been recorded, and another worker be resuming it.
		s.stop(errLost)
		return err
	}
	s.locked(func() { s.paused, s.frozen = true, inPlace })
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), queryTimeout)
	defer cancel()
	config.Control.Changed(ctx, row)
	s.passOnJobs(ctx)
	if inPlace || saved.Memory != nil {
		s.stopServing(nil)
	}
	// A job that was passed on may have made the row wanted since.
	if s.observe(row) {
		_, _ = s.look() // The next heartbeat looks too.
	}
	return nil
}

// thaw resumes a sandbox that has stayed on this host.
func (s *Sandbox) thaw() {
	s.evicting.Store(false)
	err := s.box.Thaw(s.life)
	if err == nil {
		err = s.begin("", true)
	}
	if err != nil {
		s.release(false)
	}
}

func (s *Sandbox) snapshot(name string) error {
	if s.isFrozen() {
		return broker.ErrNoHolder // What it has stored serves.
	}
	config := s.holder.config
	defer s.prune(s.base)
	saved, err := s.save(store.SandboxHolder(s.claim.Queue, s.claim.ID), true, s.thawOrEnd)
	if err != nil {
		return err
	}
	err = s.retry(s.life, func() error {
		_, err := config.Store.AddSnapshot(s.life, name, s.request, saved, config.PausedLife)
		return err
	})
	if errors.Is(err, store.ErrTooMany) {
		return sandboxes.TooManySnapshots(s.claim.Queue)
	}
	return err
}

// save leaves the sandbox frozen, and calls read once it need not be.
func (s *Sandbox) save(holder store.Holder, memory bool, read func()) (store.SavedSandbox, error) {
	select {
	case s.holder.saves <- struct{}{}:
		defer func() { <-s.holder.saves }()
	case <-s.life.Done():
		return store.SavedSandbox{}, context.Cause(s.life)
	}
	ctx, cancel := context.WithTimeout(s.life, broker.SaveTimeout)
	defer cancel()
	return s.box.Save(ctx, holder, memory, read, func(call func() error) error { return s.retry(ctx, call) })
}

func (s *Sandbox) thawOrEnd() {
	ctx, cancel := context.WithTimeout(s.life, patience)
	defer cancel()
	if err := s.box.Thaw(ctx); err != nil && s.life.Err() == nil {
		s.end(jobs.ReasonSandboxLost, fmt.Sprintf("It could not be thawed: %.1000s.", err))
	}
}
