package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues"
)

// surveyInterval is the time between two listings of what NATS has.
const surveyInterval = 5 * time.Second

// served is the queues of the catalog that the worker's list has, with the settings that the catalog gives them.
type served struct {
	config   Config
	named    []string
	catalog  *queues.Catalog
	activity *queues.Activity
	// changed is called after each change of the catalog.
	changed func(added, removed []string)

	current atomic.Pointer[serving]
	// sized has the matched queues that have been given the worker's topology.
	sized sync.Map
}

// serving never changes once it is stored.
type serving struct {
	// names begin with those that the list names.
	names  []string
	queues map[string]Queue
	// offer has the queues' allowlists, and offerJSON is what the worker's row says of it.
	offer     plan.Offer
	offerJSON func() ([]byte, error)
}

func newServed(config Config, catalog *queues.Catalog, changed func(added, removed []string)) *served {
	s := &served{config: config, named: config.Queues.Names(), catalog: catalog, activity: queues.NewActivity(config.Broker), changed: changed}
	s.current.Store(&serving{offer: config.Offer})
	return s
}

// start makes the queues that the list names, unless they are being removed, and begins to serve.
func (s *served) start(ctx context.Context) error {
	if err := s.catalog.Refresh(ctx); err != nil {
		return err
	}
	var made []string
	for _, name := range s.named {
		if settings, _ := s.catalog.Get(name); settings.Removing {
			s.config.Log.Warn("a queue is being removed, and is not served", "queue", name)
			continue
		}
		if err := s.config.Broker.Ensure(ctx, name, s.config.Topology); err != nil {
			return err
		}
		made = append(made, name)
	}
	if err := s.config.Store.RegisterQueues(ctx, made); err != nil {
		return err
	}
	if err := s.survey(ctx); err != nil {
		s.config.Log.Warn("cannot list the queues in NATS just now", "error", err)
	}
	if err := s.catalog.Refresh(ctx); err != nil {
		return err
	}
	s.update()
	return nil
}

// run follows the catalog and NATS until ctx ends.
func (s *served) run(ctx context.Context) {
	var group sync.WaitGroup
	defer group.Wait()
	group.Go(func() { s.catalog.Run(ctx, s.config.Log) })
	group.Go(func() { s.activity.Run(ctx) })
	group.Go(func() {
		for ticks := time.Tick(surveyInterval); ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-ticks:
				if err := s.survey(ctx); err != nil {
					s.config.Log.Debug("cannot list the queues in NATS", "error", err)
				}
			}
		}
	})
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-s.update():
		}
	}
}

func (s *served) update() (outdated <-chan struct{}) {
	all, outdated := s.catalog.All()
	old, next := s.current.Load(), &serving{names: []string{}, queues: map[string]Queue{}, offer: s.config.Offer}
	next.offer.Egress = map[string][]string{}
	var added, matched []string
	for _, settings := range all {
		queue, listed := s.config.Queues.find(settings.Queue)
		if !listed || settings.Removing {
			continue
		}
		queue.Weight = cmp.Or(settings.Weight, queue.Weight)
		next.queues[queue.Name] = queue
		if allow := s.allowlist(queue.Name, settings.EgressAllow); len(allow) > 0 {
			next.offer.Egress[queue.Name] = allow
		}
		if !slices.Contains(s.named, queue.Name) {
			matched = append(matched, queue.Name)
		}
		if !old.has(queue.Name) {
			added = append(added, queue.Name)
		}
	}
	next.names = slices.DeleteFunc(append(append(next.names, s.named...), matched...), func(name string) bool { return !next.has(name) })
	next.offerJSON = sync.OnceValues(func() ([]byte, error) { return json.Marshal(next.offer) })
	removed := slices.DeleteFunc(slices.Clone(old.names), next.has)
	for _, name := range removed {
		s.sized.Delete(name)
	}
	// In this order, no job is pulled before its queue's allowlist is known.
	s.current.Store(next)
	s.activity.Set(next.names)
	s.changed(added, removed)
	return outdated
}

func (s *serving) has(queue string) bool {
	_, found := s.queues[queue]
	return found
}

// allowlist is the queue's own, if it has one, and otherwise what the worker's settings say.
func (s *served) allowlist(queue string, own []string) []string {
	if own != nil {
		return own
	}
	if narrowed, found := s.config.Offer.Egress[queue]; found {
		return narrowed
	}
	return s.config.EgressAllow
}

// survey registers the queues that only NATS knows, and wakes those that have lost a part, for the checker to make again.
func (s *served) survey(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	// A removal deletes the streams before the row. With the rows read first, one that ends meanwhile is not undone.
	if err := cmp.Or(s.config.Broker.Check(), s.catalog.Refresh(ctx)); err != nil {
		return err
	}
	known, _ := s.catalog.All()
	whole, err := s.config.Broker.WholeQueues(ctx)
	if err != nil {
		return err
	}
	for _, settings := range known {
		if !whole[settings.Queue] {
			s.activity.Wake(settings.Queue)
		}
		delete(whole, settings.Queue)
	}
	if len(whole) == 0 {
		return nil
	}
	return s.config.Store.RegisterQueues(ctx, slices.Collect(maps.Keys(whole)))
}

func (s *served) offer() plan.Offer { return s.current.Load().offer }

// activeQueues gives the dispatcher its queues.
func (s *served) activeQueues() (active []Queue, outdated <-chan struct{}) {
	names, outdated := s.activity.Active()
	current := s.current.Load()
	for _, name := range names {
		if current.has(name) {
			active = append(active, current.queues[name])
		}
	}
	return active, outdated
}

// Names is part of health.Queues.
func (s *served) Names() []string { return s.current.Load().names }

// Active is part of health.Queues.
func (s *served) Active() []string {
	names, _ := s.activity.Active()
	return names
}

// Size is part of health.Queues. A queue that is only matched waits for this until it has work, as there may be hundreds.
func (s *served) Size(ctx context.Context, queue string) error {
	if _, done := s.sized.LoadOrStore(queue, true); done || slices.Contains(s.named, queue) {
		return nil
	}
	err := s.Ensure(ctx, queue)
	if err != nil && !broker.LacksStorage(err) {
		s.sized.Delete(queue)
	}
	return err
}

// Ensure is part of health.Queues. It asks Postgres first, as an old catalog would undo a removal.
func (s *served) Ensure(ctx context.Context, queue string) error {
	if err := s.catalog.Refresh(ctx); err != nil {
		return err
	}
	if settings, known := s.catalog.Get(queue); !known || settings.Removing {
		return nil
	}
	topology := s.config.Topology
	topology.Small = !slices.Contains(s.named, queue)
	return s.config.Broker.Ensure(ctx, queue, topology)
}

// queueKeeper is what served needs of NATS.
type queueKeeper interface {
	queues.Broker
	Ensure(ctx context.Context, queue string, topology broker.Topology) error
	WholeQueues(ctx context.Context) (map[string]bool, error)
}
