package sandboxes

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/queues"
)

const (
	sweepInterval = 2 * time.Second
	callTimeout   = 10 * time.Second
	// jobsAhead is how many jobs a sandbox's first one is looked for among, if the request had to wait in its stream.
	jobsAhead = 256
)

// Run answers control requests, routes jobs and sweeps, for all queues, until ctx ends. It also follows the stored requests
// of the served queues, unless that is nil. It calls ready once requests can reach it. It rides out outages.
func (c *Control) Run(ctx context.Context, served *queues.Activity, ready func()) error {
	var group sync.WaitGroup
	defer group.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if served != nil {
		group.Go(func() {
			served.Each(ctx, func(ctx context.Context, queue string) {
				c.Ledger.Repeat(ctx, "follow the requests for sandboxes of "+queue, time.Second, func() error { return c.followRequests(ctx, queue) })
			})
		})
	}
	group.Go(func() { c.watch(ctx) })
	return c.Broker.ServeSandboxes(ctx, c, ready)
}

func (c *Control) followRequests(ctx context.Context, queue string) error {
	for ctx.Err() == nil {
		request, err := c.Broker.PullSandboxRequest(queue, time.Second)
		if request == nil {
			if err != nil {
				return err
			}
			continue
		}
		applyCtx, cancel := context.WithTimeout(ctx, callTimeout)
		switch {
		case jobs.CheckID(request.ID) != nil:
			c.Log.Warn("a request for a sandbox was dropped, as its subject has no valid id", "queue", queue)
		case request.End:
			_, err = c.End(applyCtx, queue, request.ID)
			err = ignore(err, broker.ErrNotFound)
		default:
			err = c.applyRequest(applyCtx, request.Message)
		}
		if cancel(); err != nil {
			request.HandBack(0)
			return err
		}
		request.Ack()
	}
	return nil
}

// applyRequest records a stored request, and answers it with the sandbox's state. One that is refused is recorded as ended.
func (c *Control) applyRequest(ctx context.Context, message broker.Message) error {
	began := time.Now()
	var row store.Sandbox
	sandbox, err := broker.DecodeSandbox(message)
	if err == nil {
		row, err = c.create(ctx, sandbox, jobsAhead)
	}
	var reason string
	if _, invalid := errors.AsType[*jobs.InvalidError](err); invalid || errors.Is(err, broker.ErrQueueFull) || errors.Is(err, broker.ErrSandboxID) {
		reason = jobs.ReasonInvalidSandbox
	} else if errors.Is(err, broker.ErrOverQuota) {
		reason = jobs.ReasonQuotaExceeded
	}
	if reason != "" {
		fingerprint := sha256.Sum256(message.Body)
		refused := jobs.Sandbox{Queue: message.Queue, ID: message.ID, Labels: ledger.Glance(message.Body).Labels, OnTTL: jobs.OnTTLEnd}
		var created bool
		row, created, err = c.Store.CreateSandbox(ctx, store.NewSandbox{Request: refused, Fingerprint: fingerprint[:], Message: err.Error(), Refused: reason})
		if created {
			c.Changed(ctx, row)
		}
	}
	// A repeat, or another request under the id, gets the state that stands.
	if err == nil && row.CreatedAt.Before(began) && row.State != jobs.SandboxQueued {
		err = c.Broker.PublishState(ctx, row.SandboxState)
	}
	return err
}

// watch sweeps, and routes the jobs of each queue that has sandboxes. Other queues are spared a second copy of their jobs.
func (c *Control) watch(ctx context.Context) {
	routed := map[string]func(){}
	defer func() {
		for _, stop := range routed {
			stop()
		}
	}()
	// After an outage of Postgres, holders get a lease's time to renew theirs.
	well := time.Now()
	c.Ledger.Repeat(ctx, "watch the live sandboxes", sweepInterval, func() error {
		passCtx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		began := time.Now()
		queues, err := c.Store.QueuesWithSandboxes(passCtx)
		if err != nil || time.Since(began) > c.lease()/3 {
			well = time.Now()
			return err
		}
		for queue, stop := range routed {
			if !slices.Contains(queues, queue) {
				stop()
				delete(routed, queue)
			}
		}
		for _, queue := range queues {
			if routed[queue] == nil {
				stop, err := c.Broker.OnSandboxJob(queue, "routers", func(seen broker.Message) {
					ctx, cancel := context.WithTimeout(ctx, callTimeout)
					defer cancel()
					if err := c.routeSeen(ctx, seen); err != nil {
						c.Log.Debug("a job is left to be routed when it is pulled", "error", err)
					}
				})
				if err != nil {
					return err
				}
				routed[queue] = stop
			}
		}
		_, _, err = c.Sweep(passCtx, time.Since(well) < c.lease(), false)
		return err
	})
}

func (c *Control) lease() time.Duration { return cmp.Or(c.Ledger.Lease, broker.DefaultLease) }

// Sweep ends the sandboxes whose worker is lost, ends or pauses those past their time, and gives a result to the jobs that were running in them.
func (c *Control) Sweep(ctx context.Context, spareHolders, dryRun bool) (changed []store.Sandbox, settled []store.JobAddress, err error) {
	changed, err = c.Store.SweepSandboxes(ctx, store.SandboxSweep{Lease: c.lease(), SpareHolders: spareHolders, DryRun: dryRun})
	if err != nil || dryRun {
		return changed, nil, err
	}
	for _, row := range changed {
		c.Changed(ctx, row)
		c.Broker.Tell(row.Queue, row.ID, broker.Order{Do: broker.OrderLook})
	}
	stranded, err := c.Store.StrandedCommands(ctx, 500)
	for _, job := range stranded {
		message, err := c.Broker.Queued(ctx, job.Queue, job.ID)
		var done bool
		if err == nil {
			done, err = c.RouteStored(ctx, message)
		}
		// The ledger settles one whose message is gone.
		if err = ignore(ignore(err, broker.ErrNotFound), broker.ErrUnknownQueue); err != nil {
			return changed, settled, err
		}
		if done {
			settled = append(settled, job)
		}
	}
	return changed, settled, err
}
