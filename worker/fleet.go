package worker

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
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
	offer  plan.Offer
	// unreadable marks the offer of a newer version, which may well take the job.
	unreadable bool
}

// checkElsewhere gives errElsewhere if another replica of the job's queue may take it.
func (f *fleet) checkElsewhere(ctx context.Context, job jobs.Job) error {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	// A yes may be a little stale, as the job is only handed back. A no rejects it, so it must be fresh.
	if time.Since(f.read) < time.Second && f.takes(job) {
		return errElsewhere
	}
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
			other := peer{queues: row.Queues}
			other.unreadable = json.Unmarshal(row.Offer, &other.offer) != nil
			f.peers = append(f.peers, other)
		}
	}
	if f.takes(job) || f.recovering() {
		return errElsewhere
	}
	return nil
}

func (f *fleet) takes(job jobs.Job) bool {
	return slices.ContainsFunc(f.peers, func(other peer) bool {
		if !slices.Contains(other.queues, job.Queue) {
			return false
		}
		if other.unreadable {
			return true
		}
		_, err := plan.Make(job, other.offer)
		return err == nil
	})
}
