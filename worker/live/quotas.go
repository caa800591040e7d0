package live

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// maxFailedPauses is how often a sandbox that is over its budget may fail to be stored, before it is ended.
const maxFailedPauses = 3

// checkBudgets tells the sandboxes whose queue has spent its CPU time.
func (h *Holder) checkBudgets(ctx context.Context) (failures error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	byQueue := map[string]*quotas.Exceeded{}
	for _, sandbox := range h.sandboxes() {
		exceeded, checked := byQueue[sandbox.claim.Queue]
		if !checked {
			var err error
			exceeded, err = h.config.Control.Budgets.CPUSpent(ctx, sandbox.claim.Queue)
			byQueue[sandbox.claim.Queue], failures = exceeded, errors.Join(failures, err)
		}
		if sandbox.overBudget.Store(exceeded); exceeded != nil {
			sandbox.signal()
		}
	}
	return failures
}

// affords reports whether a wanted sandbox's queue has CPU time left. If not, a new one is ended, and one that has files waits.
func (h *Holder) affords(ctx context.Context, row store.Sandbox) bool {
	exceeded, err := h.config.Control.Budgets.CPUSpent(ctx, row.Queue)
	if exceeded == nil && err == nil {
		return true
	}
	h.skip(address{row.Queue, row.ID}, lookInterval)
	if exceeded != nil && row.State == jobs.SandboxQueued {
		// After an error it is listed again.
		if row, changed, _ := h.config.Store.EndSandbox(ctx, row.Queue, row.ID, row.Epoch, jobs.ReasonQuotaExceeded, exceeded.Error()); changed {
			h.config.Control.Changed(ctx, row)
		}
	}
	return false
}

// pauseOverBudget stores the sandbox and takes it off the host, whatever its queue stores already, so that its files are not lost.
func (s *Sandbox) pauseOverBudget(exceeded *quotas.Exceeded) {
	message := fmt.Sprintf("It was paused, as %v.", exceeded)
	s.stopJobs(&Stopped{ledger.Verdict{
		Status: jobs.StatusCancelled, Reason: jobs.ReasonQuotaExceeded, Message: fmt.Sprintf("The job's sandbox was paused, as %v.", exceeded),
	}})
	err := s.pause(pause{reason: jobs.ReasonQuotaExceeded, message: message, stopClock: true, leave: true, patience: patience})
	if err == nil {
		return
	}
	if s.failedPauses++; s.failedPauses >= maxFailedPauses {
		s.end(jobs.ReasonQuotaExceeded, fmt.Sprintf("It could not be paused (%.1000s), and %v.", err, exceeded))
	}
}

// mayThaw takes one of the queue's places for a sandbox that lies frozen here. Without one it stays wanted, and is signalled again.
func (s *Sandbox) mayThaw() bool {
	config := s.holder.config
	if config.Control.Budgets.Of(s.claim.Queue).MaxSandboxes == 0 {
		return true
	}
	ctx, cancel := context.WithTimeout(s.life, queryTimeout)
	defer cancel()
	taken, err := config.Store.TakeSandboxPlace(ctx, s.claim)
	return err == nil && taken
}
