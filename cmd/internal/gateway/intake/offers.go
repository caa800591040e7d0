package intake

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// Offers knows what the live workers can run. It is safe for concurrent use.
type Offers struct {
	Store *store.Store

	reading sync.Mutex
	last    atomic.Pointer[survey]
}

type survey struct {
	began   time.Time
	byQueue map[string][]plan.Offer
	// unreadable marks the queues of a newer worker, which may take any job.
	unreadable map[string]bool
}

// since gives a survey that was begun at or after a time.
func (o *Offers) since(ctx context.Context, oldest time.Time) (*survey, error) {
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
	found := &survey{began: time.Now(), byQueue: map[string][]plan.Offer{}, unreadable: map[string]bool{}}
	workers, err := o.Store.Workers(ctx)
	if err != nil {
		return nil, err
	}
	for _, worker := range workers {
		var offer plan.Offer
		unreadable := json.Unmarshal(worker.Offer, &offer) != nil
		for _, queue := range worker.Queues {
			found.byQueue[queue] = append(found.byQueue[queue], offer)
			found.unreadable[queue] = found.unreadable[queue] || unreadable
		}
	}
	o.last.Store(found)
	return found, nil
}

// Refusal says why no live worker of the job's queue would take it, or is nil. With no worker up, any job may wait for one.
func (o *Offers) Refusal(ctx context.Context, job jobs.Job) error {
	// A yes may be stale, as the worker judges again. A no is final, so it must be fresh.
	const yesLife = 3 * time.Second
	now := time.Now()
	var refusal error
	for _, oldest := range []time.Time{now.Add(-yesLife), now} {
		found, err := o.since(ctx, oldest)
		if err != nil {
			return err
		}
		if refusal = found.refusal(job); refusal == nil {
			break
		}
	}
	return refusal
}

func (o *Offers) serves(ctx context.Context, queue string) bool {
	found, err := o.since(ctx, time.Now())
	return err == nil && len(found.byQueue[queue]) > 0
}

func (s *survey) refusal(job jobs.Job) (first error) {
	if s.unreadable[job.Queue] {
		return nil
	}
	for _, offer := range s.byQueue[job.Queue] {
		_, err := plan.Make(job, offer)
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
	found, err := o.since(ctx, time.Now())
	if err != nil {
		return nil, err
	}
	return Languages(found.byQueue[queue]...), nil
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
