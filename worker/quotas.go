package worker

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
)

// cpuAccount is the CPU time of an attempt's steps and tests that has yet to be charged to its queue. That of a command is its sandbox's.
type cpuAccount struct{ nanoseconds atomic.Int64 }

func (c *cpuAccount) add(used time.Duration) { c.nanoseconds.Add(int64(used)) }

// meter has a request's steps enter their CPU time in the attempt's account.
func (a *attempt) meter(request *runner.Request) {
	request.OnCPU, request.Budgeted = a.cpu.add, a.admitter.budgets.Of(a.delivery.Queue).CPUSPerDay > 0
}

// chargeCPU charges the queue for all in the account but the result's own figure, which its commit charges.
// That is nothing for most jobs. It is tried once, as a repeat could count twice.
func (a *attempt) chargeCPU(ctx context.Context, resultMS float64) {
	owed := time.Duration(a.cpu.nanoseconds.Load()) - time.Duration(math.Round(resultMS*float64(time.Millisecond)))
	if owed < time.Millisecond {
		return
	}
	a.cpu.add(-owed)
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	if err := a.store.ChargeCPU(ctx, a.delivery.Queue, a.delivery.ID, float64(owed)/float64(time.Millisecond)); err != nil {
		a.log.Warn("cannot add a try's CPU time to its queue's usage", "cpu", owed.String(), "error", err)
	}
}

// affordableArtifacts leaves out the artifacts that would have to be stored, while the queue is over its budget for that.
func (a *attempt) affordableArtifacts(ctx context.Context, result *jobs.Result) ([]runner.Artifact, error) {
	large := func(artifact runner.Artifact) bool { return artifact.Content != nil }
	if !slices.ContainsFunc(a.run.Artifacts, large) {
		return a.run.Artifacts, nil
	}
	err := a.retrier.do(ctx, "check the queue's storage", objectPatience, func() error {
		ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
		defer cancel()
		return a.admitter.budgets.CheckStorage(ctx, a.delivery.Queue)
	}, broker.ErrOverQuota)
	if !errors.Is(err, broker.ErrOverQuota) {
		return a.run.Artifacts, err
	}
	result.ArtifactsOmitted = "large files were left out, as " + err.Error()
	return slices.DeleteFunc(slices.Clone(a.run.Artifacts), large), nil
}
