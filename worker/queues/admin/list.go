package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues"
)

// Queue is a queue as its operator and its tenant see it. A setting that is nil is not set.
type Queue struct {
	Queue        string   `json:"queue"`
	Weight       *int     `json:"weight"`
	EgressAllow  []string `json:"egress_allow" doc:"Null leaves it to the workers."`
	MaxRunning   *int     `json:"max_running"`
	MaxSandboxes *int     `json:"max_sandboxes"`
	CPUSPerDay   *int64   `json:"cpu_s_per_day"`
	StorageMB    *int64   `json:"storage_mb"`
	ReserveMB    int64    `json:"reserve_mb,omitempty" doc:"A list leaves it out."`

	Use      store.QuotaUse `json:"use" doc:"What counts against each quota."`
	Workers  int            `json:"workers" doc:"The running workers that serve it, or will within seconds."`
	Removing bool           `json:"removing"`
	Warnings []string       `json:"warnings" doc:"Why it may not work as its settings say."`
}

// Get describes one queue.
func (a *Admin) Get(ctx context.Context, queue string) (Queue, error) {
	f, err := a.find(ctx, queue)
	if err = cmp.Or(err, f.mustExist()); err != nil {
		return Queue{}, err
	}
	described, err := a.describe(ctx, []store.QueueSettings{f.QueueSettings})
	if err != nil {
		return Queue{}, err
	}
	described[0].ReserveMB = (f.ReservedBytes + 1<<19) >> 20
	return described[0], nil
}

// List describes the queues that are wanted, sorted. Those that only NATS knows are among them.
func (a *Admin) List(ctx context.Context, wanted func(queue string) bool) ([]Queue, error) {
	all, err := a.Store.QueueSettings(ctx)
	if err != nil {
		return nil, err
	}
	inNATS, err := a.Broker.Queues(ctx)
	if err != nil {
		return nil, err
	}
	for _, queue := range inNATS {
		all = append(all, store.QueueSettings{Queue: queue})
	}
	slices.SortStableFunc(all, func(a, b store.QueueSettings) int { return strings.Compare(a.Queue, b.Queue) })
	all = slices.CompactFunc(all, func(a, b store.QueueSettings) bool { return a.Queue == b.Queue })
	return a.describe(ctx, slices.DeleteFunc(all, func(settings store.QueueSettings) bool { return !wanted(settings.Queue) }))
}

func (a *Admin) describe(ctx context.Context, all []store.QueueSettings) ([]Queue, error) {
	names := make([]string, len(all))
	for i, settings := range all {
		names[i] = settings.Queue
	}
	use, err := a.Store.QuotaUse(ctx, names)
	if err != nil {
		return nil, err
	}
	workers, err := a.fleet(ctx)
	if err != nil {
		return nil, err
	}
	described := make([]Queue, len(all))
	for i, s := range all {
		serving := slices.DeleteFunc(slices.Clone(workers), func(w worker) bool { return w.State == store.WorkerDraining || !w.matches(s.Queue) })
		described[i] = Queue{
			Queue: s.Queue, Weight: ifSet(s.Weight), EgressAllow: s.EgressAllow, MaxRunning: ifSet(s.MaxRunning), MaxSandboxes: ifSet(s.MaxSandboxes),
			CPUSPerDay: ifSet(s.CPUSPerDay), StorageMB: ifSet(s.StorageMB),
			Use: use[i], Workers: len(serving), Removing: s.Removing, Warnings: serving.warnings(s),
		}
	}
	return described, nil
}

func ifSet[N int | int64](number N) *N {
	if number == 0 {
		return nil
	}
	return &number
}

// warnings name no worker, as tenants read them too.
func (f fleet) warnings(s store.QueueSettings) []string {
	if s.Removing {
		return []string{beingRemoved(s.Queue).Error()}
	}
	warnings := []string{}
	isSet := s.Weight+s.MaxRunning+s.MaxSandboxes > 0 || s.CPUSPerDay+s.StorageMB > 0 || s.EgressAllow != nil
	if isSet && slices.ContainsFunc(f, worker.isOld) {
		warnings = append(warnings, fmt.Sprintf("a worker of an earlier release serves the queue %s, and heeds neither its quotas, its allowlist nor its weight; "+
			"upgrade it (`sandpit status` shows the versions)", s.Queue))
	}
	return warnings
}

// worker is a replica that is up, with what it offers.
type worker struct {
	store.Worker
	offer plan.Offer
}

type fleet []worker

func (a *Admin) fleet(ctx context.Context) (up fleet, err error) {
	rows, err := a.Store.Workers(ctx)
	for _, row := range rows {
		if row.State != store.WorkerStopped {
			w := worker{Worker: row}
			_ = json.Unmarshal(row.Offer, &w.offer) // Of a later release's offer, all that can be read is read.
			up = append(up, w)
		}
	}
	return up, err
}

func (w worker) isOld() bool { return w.offer.JobFormat < plan.TenantsFormat }

// list is its SANDPIT_QUEUES. An earlier release knows no patterns, so it serves just what it names.
func (w worker) list() []string {
	if w.isOld() {
		return w.Queues
	}
	return w.offer.QueueList
}

// names reports whether the worker makes the queue itself. It does that for the default one even if only a pattern matches it.
func (w worker) names(queue string) bool {
	return slices.Contains(w.list(), queue) || queue == jobs.DefaultQueue && w.matches(queue)
}

func (w worker) matches(queue string) bool {
	return slices.ContainsFunc(w.list(), func(pattern string) bool { return queues.Matches(pattern, queue) })
}
