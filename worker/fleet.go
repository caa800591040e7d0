package worker

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
)

type workerLister interface {
	WorkersSeen(ctx context.Context, within time.Duration) ([]store.Worker, error)
}

// fleet knows what the other replicas offer.
type fleet struct {
	store workerLister
	self  string
	began time.Time
	// recovering reports a recent outage, after which the others may not have checked in again.
	recovering func() bool

	mutex sync.Mutex
	read  time.Time
	peers []peer
}

type peer struct {
	queues []string
	// live is set if it has checked in lately, and has not stopped.
	live  bool
	offer plan.Offer
	// unreadable marks the offer of a newer version, which may well take the job.
	unreadable bool
}

// checkElsewhere gives errElsewhere if another replica of the queue may have an offer that suits.
func (f *fleet) checkElsewhere(ctx context.Context, queue string, suits func(plan.Offer) bool) error {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	// A yes may be a little stale, as the job is only handed back. A no rejects it, so it must be fresh.
	if time.Since(f.read) < time.Second && f.takes(queue, suits) {
		return errElsewhere
	}
	if err := f.refresh(ctx); err != nil {
		return err
	}
	if f.takes(queue, suits) || f.recovering() {
		return errElsewhere
	}
	return nil
}

// keepsArchives reports whether the queue has a worker that can open a kept workspace only as one archive.
func (f *fleet) keepsArchives(ctx context.Context, queue string) (bool, error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if time.Since(f.read) >= time.Second {
		if err := f.refresh(ctx); err != nil {
			return false, err
		}
	}
	return slices.ContainsFunc(f.peers, func(other peer) bool {
		return other.live && slices.Contains(other.queues, queue) && !other.unreadable && other.offer.JobFormat < plan.LayersFormat
	}), nil
}

func (f *fleet) refresh(ctx context.Context) error {
	within := store.WorkerPresence
	if time.Since(f.began) < within {
		// The whole fleet may be starting, and this replica only be the first.
		within = 24 * time.Hour
	}
	rows, err := f.store.WorkersSeen(ctx, within)
	if err != nil {
		return err
	}
	f.read, f.peers = time.Now(), nil
	for _, row := range rows {
		if row.ID != f.self {
			other := peer{queues: row.Queues, live: row.State != store.WorkerStopped && time.Since(row.SeenAt) < store.WorkerPresence}
			other.unreadable = json.Unmarshal(row.Offer, &other.offer) != nil
			f.peers = append(f.peers, other)
		}
	}
	return nil
}

func (f *fleet) takes(queue string, suits func(plan.Offer) bool) bool {
	return slices.ContainsFunc(f.peers, func(other peer) bool {
		return slices.Contains(other.queues, queue) && (other.unreadable || suits(other.offer))
	})
}
