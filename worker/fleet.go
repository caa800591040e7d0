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

// fleet remembers what the other replicas offer.
type fleet struct {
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

// anotherCanRun reports whether some other replica of the job's queue would take it.
func (w *Worker) anotherCanRun(ctx context.Context, job jobs.Job) (bool, error) {
	w.fleet.mutex.Lock()
	defer w.fleet.mutex.Unlock()
	// A yes may be a little stale, as the job is only handed back. A no rejects it, so it must be fresh.
	if time.Since(w.fleet.read) < time.Second && w.fleet.takes(job) {
		return true, nil
	}
	within := store.WorkerPresence
	if time.Since(w.began) < within {
		// The whole fleet may be starting, and this replica only be the first.
		within = 24 * time.Hour
	}
	rows, err := w.config.Store.WorkersSeen(ctx, within)
	if err != nil {
		return false, err
	}
	w.fleet.read, w.fleet.peers = time.Now(), nil
	for _, row := range rows {
		if row.ID != w.config.ID {
			other := peer{queues: row.Queues}
			other.unreadable = json.Unmarshal(row.Offer, &other.offer) != nil
			w.fleet.peers = append(w.fleet.peers, other)
		}
	}
	return w.fleet.takes(job), nil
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
