package intake

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/templates"
)

// WorkerLister lists the live workers.
type WorkerLister interface {
	Workers(ctx context.Context) ([]store.Worker, error)
}

// Offers knows what the live workers can run. It is safe for concurrent use.
type Offers struct {
	Store WorkerLister

	reading sync.Mutex
	last    atomic.Pointer[snapshot]
}

// Fleet is the live workers of one queue. A worker counts in full in each of its queues.
type Fleet struct {
	Offers []plan.Offer
	// Slots and MemoryMB are what the workers that are ready have together.
	Slots, MemoryMB int
}

// maxAge is how old a snapshot may be where a worker checks again what follows from it.
const maxAge = 3 * time.Second

// snapshot holds the workers' offers as they were read at one time.
type snapshot struct {
	began   time.Time
	byQueue map[string]Fleet
	// unreadable marks the queues of a newer worker, which may take any job.
	unreadable map[string]bool
	// outdated has, for a queue, a worker that still takes jobs and does not know all their fields.
	outdated map[string]outdatedWorker
}

type outdatedWorker struct {
	id        string
	jobFormat int
}

// readSince returns a snapshot that was begun at or after a time. Callers that come together share one query.
func (o *Offers) readSince(ctx context.Context, oldest time.Time) (*snapshot, error) {
	if last := o.last.Load(); last != nil && !last.began.Before(oldest) {
		return last, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	o.reading.Lock()
	defer o.reading.Unlock()
	if last := o.last.Load(); last != nil && !last.began.Before(oldest) {
		return last, nil
	}
	found := &snapshot{began: time.Now(), byQueue: map[string]Fleet{}, unreadable: map[string]bool{}, outdated: map[string]outdatedWorker{}}
	workers, err := o.Store.Workers(ctx)
	if err != nil {
		return nil, err
	}
	for _, worker := range workers {
		var offer plan.Offer
		unreadable := json.Unmarshal(worker.Offer, &offer) != nil
		takesJobs := worker.State != store.WorkerDraining && worker.State != store.WorkerStopped
		for _, queue := range worker.Queues {
			if oldest, seen := found.outdated[queue]; takesJobs && !unreadable && offer.JobFormat < plan.JobFormat && (!seen || offer.JobFormat < oldest.jobFormat) {
				found.outdated[queue] = outdatedWorker{worker.ID, offer.JobFormat}
			}
			fleet := found.byQueue[queue]
			fleet.Offers = append(fleet.Offers, offer)
			if worker.State == store.WorkerReady {
				// The row counts resting jobs too. A worker whose offer has no slots lets none rest.
				fleet.Slots, fleet.MemoryMB = fleet.Slots+cmp.Or(offer.Slots, worker.Slots), fleet.MemoryMB+worker.MemoryMB
			}
			found.byQueue[queue] = fleet
			found.unreadable[queue] = found.unreadable[queue] || unreadable
		}
	}
	o.last.Store(found)
	return found, nil
}

// Check returns an error if no live worker of the job's queue would take it. With no worker up, any job may wait for one.
func (o *Offers) Check(ctx context.Context, job jobs.Job) error {
	return o.check(ctx, job.Queue, job, func(offer plan.Offer) error {
		// Only its sandbox's holder can judge a command.
		if job.Sandbox != "" {
			return nil
		}
		return templates.Offered(job, offer)
	})
}

// CheckSandbox is Check for a live sandbox, whose commands any worker of the queue must understand.
func (o *Offers) CheckSandbox(ctx context.Context, sandbox jobs.Sandbox) error {
	return o.check(ctx, sandbox.Queue, jobs.Job{Sandbox: "any", Secrets: sandbox.Secrets}, func(offer plan.Offer) error { return plan.CheckSandbox(sandbox, offer) })
}

func (o *Offers) check(ctx context.Context, queue string, job jobs.Job, offered func(plan.Offer) error) error {
	// An old snapshot may accept a job, as the worker checks it again. A refusal is final, so it needs a new snapshot.
	now := time.Now()
	var refusal error
	for _, oldest := range []time.Time{now.Add(-maxAge), now} {
		found, err := o.readSince(ctx, oldest)
		if err != nil {
			return err
		}
		if refusal = found.check(queue, job, offered); refusal == nil {
			break
		}
	}
	return refusal
}

// Fleet describes a queue's workers as they were a moment ago. That it has none is never old news.
func (o *Offers) Fleet(ctx context.Context, queue string) (Fleet, error) {
	now := time.Now()
	found, err := o.readSince(ctx, now.Add(-maxAge))
	if err == nil && len(found.byQueue[queue].Offers) == 0 {
		found, err = o.readSince(ctx, now)
	}
	if err != nil {
		return Fleet{}, err
	}
	return found.byQueue[queue], nil
}

func (o *Offers) hasWorkers(ctx context.Context, queue string) bool {
	found, err := o.readSince(ctx, time.Now())
	return err == nil && len(found.byQueue[queue].Offers) > 0
}

func (s *snapshot) check(queue string, job jobs.Job, offered func(plan.Offer) error) (first error) {
	// Any of a queue's workers may be handed the job, and one that does not know a field rejects it for good.
	if worker, found := s.outdated[queue]; found {
		if field := plan.FieldUnknownTo(worker.jobFormat, job); field != "" {
			return &plan.NotOfferedError{Field: field, Problem: fmt.Sprintf(
				"the queue %s still has a worker of an earlier release, %s, which would reject this field; upgrade it first", queue, worker.id)}
		}
	}
	if s.unreadable[queue] {
		return nil
	}
	for _, offer := range s.byQueue[queue].Offers {
		err := offered(offer)
		if err == nil {
			return nil
		}
		first = cmp.Or(first, err)
	}
	return first
}

// Language is a profile that some worker offers.
type Language struct {
	Name     string      `json:"name"`
	Aliases  []string    `json:"aliases"`
	MainFile string      `json:"main_file" doc:"The file that a job's code is saved as."`
	Compiled bool        `json:"compiled"`
	Runtimes []string    `json:"runtimes"`
	Limits   jobs.Limits `json:"limits" doc:"The defaults of a run step."`
}

// Languages lists what the live workers of a queue offer, by name.
func (o *Offers) Languages(ctx context.Context, queue string) ([]Language, error) {
	found, err := o.readSince(ctx, time.Now())
	if err != nil {
		return nil, err
	}
	return Languages(found.byQueue[queue].Offers...), nil
}

// Languages merges offers. Where they differ on a language, the first describes it.
func Languages(offers ...plan.Offer) []Language {
	byName := map[string]Language{}
	for _, offer := range offers {
		for name, profile := range offer.Profiles {
			language, seen := byName[name]
			if !seen {
				language = Language{
					Name: name, Aliases: append([]string{}, profile.Aliases...), MainFile: profile.Main,
					Compiled: !profile.Build.IsZero(), Limits: plan.Overlay(offer.Limits, profile.Limits),
				}
			}
			language.Runtimes = slices.Compact(slices.Sorted(slices.Values(slices.Concat(language.Runtimes, offer.Runtimes))))
			byName[name] = language
		}
	}
	languages := make([]Language, 0, len(byName))
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		languages = append(languages, byName[name])
	}
	return languages
}
