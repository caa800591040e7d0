package janitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/robfig/cron/v3"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/quotas"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// These are the defaults of Config.
const (
	DefaultGrace            = 5 * time.Second
	DefaultHistoryRetention = 30 * 24 * time.Hour
	DefaultOutputRetention  = 7 * 24 * time.Hour
)

// Broker is what a janitor needs of NATS.
type Broker interface {
	Check() error
	Queues(ctx context.Context) ([]string, error)
	Scan(ctx context.Context, queue string, from uint64, each func(broker.Message) bool) error
	ResultRetention(ctx context.Context, queue string) (time.Duration, error)
	Objects(queue string) broker.Bucket
	Layers(queue string) broker.Bucket
}

// Store is what a janitor needs of Postgres.
type Store interface {
	quotas.TallyStore
	Check(ctx context.Context) error
	SaveSweep(ctx context.Context, sweep store.JanitorSweep, actions []Action) error
	Queues(ctx context.Context) ([]store.QueueStatus, error)
	UnknownQueues(ctx context.Context, names []string) ([]string, error)
	CountOlder(ctx context.Context, set store.Aging, age time.Duration) (int64, error)
	DeleteOlder(ctx context.Context, set store.Aging, age time.Duration, limit int) (int64, error)
	ExpiredWorkspaces(ctx context.Context, limit int) ([]store.KeptWorkspace, error)
	ForgetWorkspace(ctx context.Context, workspace store.KeptWorkspace) error
	KnownLayers(ctx context.Context, queue string, ids []string) ([]string, error)
	ObjectOwners(ctx context.Context, queue string, ids []string) (map[string]store.ObjectOwner, error)
}

// Config sets a janitor up. A part whose source is missing is not swept.
type Config struct {
	Inventories []runtimes.Inventory
	// Set both Ledger, which gives the janitor its name, and Store, or neither. Without NATS, leave Broker unset:
	// a nil pointer in it would count as a broker. Neither server need be up.
	Ledger *ledger.Ledger
	Store  Store
	Broker Broker
	// Sandboxes, if set, has live sandboxes swept.
	Sandboxes *sandboxes.Control
	// Grace is how long a stopped sandbox or an unused volume is left to its worker.
	Grace time.Duration
	// HistoryRetention is how long a finished job keeps its row, and so its id. OutputRetention is
	// how long it keeps its input, output and artifacts, which never outlast the row.
	HistoryRetention, OutputRetention time.Duration
	// ImagesMaxMB is what the images that were pulled for jobs may take on this host. With 0, none is removed.
	ImagesMaxMB int64
	// DryRun reports what a sweep would do, and changes nothing.
	DryRun bool
	// OnAction, if set, is called with each action as it is taken, from several goroutines.
	OnAction func(Action)
	Log      *slog.Logger
}

// Action is something that a sweep did, or in a dry run would do.
type Action = store.JanitorAction

// Janitor sweeps one deployment.
type Janitor struct {
	config Config

	mu sync.Mutex
	// unrecorded holds the actions that are not yet saved in Postgres.
	unrecorded []Action
	// outage is when a sweep of live sandboxes last failed, in Unix nanoseconds.
	outage atomic.Int64
}

// part is a piece of the janitor's work that can run, and fail, apart from the others.
type part struct {
	name  string
	sweep func(*sweep, context.Context)
	// turn, if set, is the least time between two scheduled sweeps of the part, by all janitors together.
	turn time.Duration
	// round is set for a part that visits the queues.
	round *round
}

// New starts nothing.
func New(config Config) *Janitor {
	config.Grace = cmp.Or(config.Grace, DefaultGrace)
	config.HistoryRetention = cmp.Or(config.HistoryRetention, DefaultHistoryRetention)
	config.OutputRetention = min(cmp.Or(config.OutputRetention, DefaultOutputRetention), config.HistoryRetention)
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	return &Janitor{config: config}
}

func (j *Janitor) parts() (parts []part) {
	if len(j.config.Inventories) > 0 {
		parts = append(parts, part{name: "sandboxes", sweep: (*sweep).resources})
	}
	if j.config.ImagesMaxMB > 0 {
		parts = append(parts, part{name: "images", sweep: (*sweep).images})
	}
	if j.config.Ledger == nil {
		return parts
	}
	if j.config.Broker != nil {
		parts = append(parts, part{name: "queues", sweep: (*sweep).queues, turn: 5 * time.Second, round: &round{length: 10 * time.Minute}})
	}
	if j.config.Sandboxes != nil {
		parts = append(parts, part{name: "live sandboxes", sweep: func(s *sweep, ctx context.Context) { s.liveSandboxes(ctx, &j.outage) }})
	}
	return append(parts, part{name: "retention", sweep: (*sweep).retention, turn: min(time.Minute, j.config.OutputRetention), round: &round{length: 30 * time.Minute}})
}

// Sweep makes one pass. A part that fails stops no other, so there may be actions beside an error.
func (j *Janitor) Sweep(ctx context.Context) ([]Action, error) {
	parts := j.parts()
	actions, errs := make([][]Action, len(parts)), make([]error, len(parts))
	var group sync.WaitGroup
	for i, p := range parts {
		group.Go(func() { actions[i], errs[i] = j.sweep(ctx, p, false) })
	}
	group.Wait()
	return slices.Concat(actions...), joinDistinct(errs)
}

// joinDistinct joins errors without repeats, as in an outage every part fails in the same way.
func joinDistinct(errs []error) error {
	var distinct []error
	for _, err := range errs {
		if err != nil && !slices.ContainsFunc(distinct, func(other error) bool { return other.Error() == err.Error() }) {
			distinct = append(distinct, err)
		}
	}
	return errors.Join(distinct...)
}

// DefaultSchedule bounds how long an overdue sandbox outlives its deadline.
const DefaultSchedule = "@every 10s"

// Schedule says when to sweep.
type Schedule = cron.Schedule

// ParseSchedule takes a cron line of five fields or six (seconds first), a descriptor such as
// "@every 30s" or "@hourly", or a plain duration.
func ParseSchedule(text string) (Schedule, error) {
	const fields = cron.SecondOptional | cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.Descriptor
	refuse := func(why any) (Schedule, error) {
		return nil, fmt.Errorf("the janitor's schedule %q: %v; try \"@every 30s\" or \"*/5 * * * *\"", text, why)
	}
	spec := strings.TrimSpace(text)
	if every, err := time.ParseDuration(strings.TrimPrefix(spec, "@every ")); err == nil {
		if every < time.Second {
			return refuse("the shortest interval is 1s")
		}
		return cron.Every(every), nil
	}
	// The parser panics on a time zone with nothing after it.
	if strings.Contains(spec, "TZ=") && !strings.Contains(spec, " ") {
		return refuse("it has only a time zone")
	}
	schedule, err := cron.NewParser(fields).Parse(spec)
	if err != nil {
		return refuse(err)
	}
	if schedule.Next(time.Now()).IsZero() {
		return refuse("that time never comes")
	}
	return schedule, nil
}

// Run sweeps at once, and then on the schedule, until ctx ends. A failed sweep is logged, and tried again.
func (j *Janitor) Run(ctx context.Context, schedule Schedule) error {
	scheduler := cron.New(cron.WithLogger(cron.DiscardLogger))
	var first sync.WaitGroup
	for _, part := range j.parts() {
		// Each part is a job of its own, so that one that is slow or stuck never delays another.
		job := cron.NewChain(cron.SkipIfStillRunning(cron.DiscardLogger)).Then(j.scheduled(ctx, part))
		scheduler.Schedule(schedule, job)
		first.Go(job.Run)
	}
	scheduler.Start()
	<-ctx.Done()
	<-scheduler.Stop().Done()
	first.Wait()
	return nil
}

// scheduled logs when a part begins to fail and when it works again, and not on every sweep between.
func (j *Janitor) scheduled(ctx context.Context, p part) cron.FuncJob {
	failing := false
	return func() {
		_, err := j.sweep(ctx, p, true)
		switch {
		case ctx.Err() != nil:
		case err != nil && !failing:
			j.config.Log.Warn("the janitor cannot finish a sweep; it will keep trying", "part", p.name, "error", err)
		case err == nil && failing:
			j.config.Log.Info("the janitor sweeps again", "part", p.name)
		}
		failing = err != nil
	}
}
