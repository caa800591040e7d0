package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes/poll"
	"github.com/sandpit-run/sandpit/store"
)

// stopTimeout outlasts the row and the leases of a worker that has died.
const stopTimeout = 2 * time.Minute

// Holdings is what goes with a queue.
type Holdings struct {
	WaitingJobs int64 `json:"waiting_jobs"`
	store.QueueRecords
	StoredBytes int64 `json:"stored_bytes" doc:"Of its streams and buckets."`
}

func (h Holdings) String() string {
	return fmt.Sprintf("waiting jobs: %d, running jobs: %d, live sandboxes: %d, jobs in history: %d, stored: %.1f MB, snapshots: %d, templates: %d, secrets: %d, tokens: %d",
		h.WaitingJobs, h.RunningJobs, h.LiveSandboxes, h.FinishedJobs, float64(h.StoredBytes)/(1<<20), h.Snapshots, h.Templates, h.Secrets, h.Tokens)
}

// Remove deletes a queue with all that it holds, if confirm returns nil. Only its usage stays. A removal that is cut
// short leaves the queue closed, and the next one finishes it.
func (a *Admin) Remove(ctx context.Context, queue string, confirm func(Holdings) error) (held Holdings, err error) {
	before, err := a.find(ctx, queue)
	if err == nil && before.Streams == 0 {
		err = before.mustExist()
	}
	if err == nil {
		err = a.checkNotNamed(ctx, queue)
	}
	if err != nil {
		return held, err
	}
	if held.QueueRecords, err = a.Store.QueueRecords(ctx, queue); err != nil {
		return held, err
	}
	held.WaitingJobs, held.StoredBytes = max(before.Unfinished-held.RunningJobs, 0), before.StoredBytes
	if err := confirm(held); err != nil {
		return held, err
	}
	if err := a.Store.BeginRemoval(ctx, queue); err != nil {
		return held, err
	}
	if err := a.finishRemoval(ctx, queue); err != nil {
		return held, fmt.Errorf("%w; the queue stays closed, and `sandpit queue remove %s` goes on from here", err, queue)
	}
	return held, nil
}

// checkNotNamed refuses a queue that a worker has by name, as that worker would make it again.
func (a *Admin) checkNotNamed(ctx context.Context, queue string) error {
	fleet, err := a.fleet(ctx)
	naming := fleet.ids(func(w worker) bool { return w.names(queue) })
	if naming == "" {
		return err
	}
	next := "without that name, or with a pattern such as * in its place"
	if queue == jobs.DefaultQueue {
		next = "with a list that neither names nor matches it"
	}
	return ConflictError(fmt.Sprintf("the queue %s is in the SANDPIT_QUEUES of %s, and would be made again; first restart those workers %s", queue, naming, next))
}

var errGone = errors.New("another removal has finished")

func (a *Admin) finishRemoval(ctx context.Context, queue string) error {
	if err := a.stop(ctx, queue); errors.Is(err, errGone) {
		return nil
	} else if err != nil {
		return err
	}
	// The streams go first, as workers register a queue that has streams and no row.
	if err := a.Broker.DeleteQueue(ctx, queue); err != nil {
		return err
	}
	return a.Store.DeleteQueue(ctx, queue)
}

// stop returns once no worker serves the queue and nothing runs in it, so that nothing of it can reach a later queue of its name.
func (a *Admin) stop(ctx context.Context, queue string) error {
	began, asked := time.Now(), map[store.QueueWork]bool{}
	return poll.Every(ctx, 200*time.Millisecond, func() (bool, error) {
		// The workers are read first: one that has let go of the queue starts nothing more.
		fleet, err := a.fleet(ctx)
		if err != nil {
			return false, err
		}
		work, err := a.Store.QueueWork(ctx, queue)
		if err != nil {
			return false, err
		}
		settings, err := a.Store.QueueSettingsOf(ctx, queue)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return false, err
		}
		serving := fleet.ids(func(w worker) bool { return slices.Contains(w.Queues, queue) })
		switch late := time.Since(began) > stopTimeout; {
		case !settings.Removing:
			return false, errGone
		case late && serving != "":
			return false, ConflictError(fmt.Sprintf("after %s the queue is still served by %s", stopTimeout, serving))
		case late && len(work) > 0:
			return false, ConflictError(fmt.Sprintf("after %s, %d of its jobs and sandboxes have not ended", stopTimeout, len(work)))
		}
		return serving == "" && len(work) == 0, a.end(ctx, queue, work, asked)
	})
}

// end ends the sandboxes and cancels the jobs that have not been asked yet. So they get a result, and their use is counted.
func (a *Admin) end(ctx context.Context, queue string, work []store.QueueWork, asked map[store.QueueWork]bool) error {
	var group errgroup.Group
	group.SetLimit(16)
	for _, item := range work {
		if asked[item] {
			continue
		}
		asked[item] = true
		group.Go(func() (err error) {
			if item.IsSandbox {
				_, err = a.Sandboxes.End(ctx, queue, item.ID)
			} else {
				err = a.Broker.Cancel(ctx, queue, item.ID)
			}
			// An earlier or another removal has got further.
			if errors.Is(err, broker.ErrUnknownQueue) || errors.Is(err, broker.ErrNotFound) {
				return nil
			}
			return err
		})
	}
	return group.Wait()
}

func (f fleet) ids(wanted func(worker) bool) string {
	var ids []string
	for _, w := range f {
		if wanted(w) {
			ids = append(ids, w.ID)
		}
	}
	return strings.Join(ids, ", ")
}
