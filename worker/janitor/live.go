package janitor

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// liveSandboxes ends or pauses those past their time, and ends those whose worker is lost. After an outage, workers get time to renew their leases.
func (s *sweep) liveSandboxes(ctx context.Context, outage *atomic.Int64) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	spare := time.Since(time.Unix(0, outage.Load())) < 2*broker.DefaultLease
	checkCtx, cancelCheck := context.WithTimeout(ctx, databaseTimeout)
	defer cancelCheck()
	if err := checkDatabase(checkCtx, s.config.Store); err != nil {
		outage.Store(time.Now().UnixNano())
		s.addError(err)
		return
	}
	changed, settled, err := s.config.Sandboxes.Sweep(ctx, spare, s.config.DryRun)
	for _, row := range changed {
		// The others have only lost their worker's claim.
		if row.State == jobs.SandboxEnded || row.Reason == jobs.ReasonExpired {
			s.report(Action{Kind: "live_sandbox", Name: row.Queue + "/" + row.ID, Reason: row.Reason, Detail: "it is " + row.State})
		}
	}
	for _, job := range settled {
		s.report(Action{Kind: "job", Name: job.Queue + "/" + job.ID, Reason: "lost", Detail: "its sandbox has ended"})
	}
	s.addError(err)
}
