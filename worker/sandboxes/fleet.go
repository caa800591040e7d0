package sandboxes

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// fleet knows which queues still have a worker that would reject a sandbox's jobs.
type fleet struct {
	mutex sync.Mutex
	read  time.Time
	old   []string
}

func (f *fleet) check(ctx context.Context, workers Store, queue string) error {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if time.Since(f.read) > time.Second {
		rows, err := workers.WorkersSeen(ctx, store.WorkerPresence)
		if err != nil {
			return err
		}
		f.read, f.old = time.Now(), nil
		for _, row := range rows {
			var offer struct {
				JobFormat int `json:"job_format"`
			}
			if row.State != store.WorkerStopped && json.Unmarshal(row.Offer, &offer) == nil && offer.JobFormat < plan.LayersFormat {
				f.old = append(f.old, row.Queues...)
			}
		}
	}
	if slices.Contains(f.old, queue) {
		return &jobs.InvalidError{Field: "sandbox", Problem: fmt.Sprintf("the queue %q still has a worker of a release without live sandboxes; upgrade it first", queue)}
	}
	return nil
}
