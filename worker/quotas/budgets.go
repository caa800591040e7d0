// Package quotas holds queues to their quotas, across all replicas. Over a count, work waits: see Places. Over a budget,
// it is refused: see Budgets. Tally keeps the figures that both operators and budgets read.
package quotas

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/queues"
)

// These name the budgets, as a queue's settings do.
const (
	CPU     = "cpu_s_per_day"
	Storage = "storage_mb"
)

// Exceeded is the refusal of work that a budget has no room for. It is a broker.ErrOverQuota.
type Exceeded struct {
	// Quota is CPU or Storage.
	Quota string
	// RetryAfter is the time until the budget resets, or else a fair pause between tries.
	RetryAfter time.Duration
	detail     string
}

func (e *Exceeded) Error() string { return broker.ErrOverQuota.Error() + ": " + e.detail }
func (e *Exceeded) Unwrap() error { return broker.ErrOverQuota }

// Verdict is that on a refused job.
func (e *Exceeded) Verdict() ledger.Verdict {
	return ledger.Verdict{Status: jobs.StatusRejected, Reason: jobs.ReasonQuotaExceeded, Message: e.Error()}
}

// Records is what Budgets need of Postgres.
type Records interface {
	UsageToday(ctx context.Context, queue string) (store.Usage, error)
	HeldBytes(ctx context.Context, queues []string) (map[string]int64, error)
}

// Buckets is what this package needs of NATS.
type Buckets interface {
	Queues(ctx context.Context) ([]string, error)
	Objects(queue string) broker.Bucket
	Layers(queue string) broker.Bucket
}

// Budgets is safe for concurrent use. It reads the figures anew for each check, and nothing for a queue without that budget.
// A nil one refuses nothing.
type Budgets struct {
	Catalog *queues.Catalog
	Store   Records
	Broker  Buckets
	// OnRefused, if set, is told of each refusal.
	OnRefused func(queue, quota string)
}

// Of gives a queue's quotas.
func (b *Budgets) Of(queue string) (settings store.QueueSettings) {
	if b != nil {
		settings, _ = b.Catalog.Get(queue)
	}
	return settings
}

// CheckOpen refuses new work for a queue that is being removed, as nobody would run it.
func (b *Budgets) CheckOpen(queue string) error {
	if b.Of(queue).Removing {
		return fmt.Errorf("%w: %q is being removed", broker.ErrUnknownQueue, queue)
	}
	return nil
}

// CheckJob gives an *Exceeded if the job may not start, as do the other checks for their kinds of work.
func (b *Budgets) CheckJob(ctx context.Context, job jobs.Job) error {
	return b.checkWork(ctx, job.Queue, job.KeepWorkspace || job.BuildTemplate != nil)
}

// CheckSandbox is for a new live sandbox.
func (b *Budgets) CheckSandbox(ctx context.Context, sandbox jobs.Sandbox) error {
	return b.checkWork(ctx, sandbox.Queue, sandbox.OnTTL == jobs.OnTTLPause)
}

func (b *Budgets) checkWork(ctx context.Context, queue string, stores bool) error {
	if err := b.CheckCPU(ctx, queue); err != nil || !stores {
		return err
	}
	return b.CheckStorage(ctx, queue)
}

// CheckCPU is for work that takes CPU time.
func (b *Budgets) CheckCPU(ctx context.Context, queue string) error {
	exceeded, err := b.CPUSpent(ctx, queue)
	if exceeded != nil {
		return b.refuse(queue, exceeded)
	}
	return err
}

// CPUSpent is nil while the queue has CPU time left today. It counts as no refusal.
func (b *Budgets) CPUSpent(ctx context.Context, queue string) (*Exceeded, error) {
	limit := b.Of(queue).CPUSPerDay
	if limit == 0 {
		return nil, nil
	}
	usage, err := b.Store.UsageToday(ctx, queue)
	if err != nil || usage.CPUMS/1000 < float64(limit) {
		return nil, err
	}
	resets := usage.Day.AddDate(0, 0, 1)
	return &Exceeded{Quota: CPU, RetryAfter: max(time.Until(resets), time.Second), detail: fmt.Sprintf(
		"%q has used %.1f s of CPU time today, and its %s is %d; that resets at %s", queue, usage.CPUMS/1000, CPU, limit, resets.Format(time.RFC3339))}, nil
}

// CheckStorage is for work that stores something.
func (b *Budgets) CheckStorage(ctx context.Context, queue string) error {
	limit := float64(b.Of(queue).StorageMB)
	if limit == 0 {
		return nil
	}
	objects, objectsErr := b.Broker.Objects(queue).Bytes(ctx)
	layers, layersErr := b.Broker.Layers(queue).Bytes(ctx)
	// The bucket has at least the layers that count, and its size is far quicker to read.
	if err := errors.Join(objectsErr, layersErr); err != nil || megabytes(objects+layers) < limit {
		return err
	}
	held, err := b.Store.HeldBytes(ctx, []string{queue})
	if err != nil || megabytes(objects+held[queue]) < limit {
		return err
	}
	detail := fmt.Sprintf("%q stores %.1f MB, and its %s is %.0f; to free some, release kept workspaces, remove templates or snapshots, or end paused sandboxes",
		queue, megabytes(objects+held[queue]), Storage, limit)
	if megabytes(objects) >= 0.1 {
		detail += fmt.Sprintf("; %.1f MB of it is large inputs, results and artifacts, which go when their retention ends", megabytes(objects))
	}
	return b.refuse(queue, &Exceeded{Quota: Storage, RetryAfter: time.Minute, detail: detail})
}

func megabytes(bytes int64) float64 { return float64(bytes) / (1 << 20) }

func (b *Budgets) refuse(queue string, exceeded *Exceeded) error {
	if b.OnRefused != nil {
		b.OnRefused(queue, exceeded.Quota)
	}
	return exceeded
}
