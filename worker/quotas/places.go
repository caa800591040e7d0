package quotas

import (
	"context"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/worker/queues"
)

const (
	// lookInterval is how often a full queue is looked at, for a place that has come free at another worker.
	lookInterval = 250 * time.Millisecond
	lookTimeout  = 10 * time.Second
	// A worker pulls for one in so many of the free places before it looks again, as other workers see the same ones.
	shareOfFree = 4
)

// Counter is what Places need of Postgres.
type Counter interface {
	RunningJobs(ctx context.Context, queues []string) (map[string]int64, error)
}

// Places keeps one worker from pulling jobs that max_running has no place for, so that they wait in their queue and in order.
// It only saves work: the claim decides. It is safe for concurrent use.
type Places struct {
	catalog *queues.Catalog
	store   Counter
	opened  func()
	changed chan struct{}

	mutex sync.Mutex
	gates map[string]*gate
}

type gate struct {
	// pulls is how many more jobs may be pulled, and unclaimed how many have been and have yet to ask for a place.
	pulls, unclaimed int
}

// NewPlaces starts nothing. It calls opened whenever a queue may no longer be paused.
func NewPlaces(catalog *queues.Catalog, store Counter, opened func()) *Places {
	return &Places{catalog: catalog, store: store, opened: opened, changed: make(chan struct{}, 1), gates: map[string]*gate{}}
}

func (p *Places) most(queue string) int {
	settings, _ := p.catalog.Get(queue)
	return settings.MaxRunning
}

// Paused reports whether the queue's jobs must stay where they are.
func (p *Places) Paused(queue string) bool {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	g := p.gates[queue]
	return g != nil && g.pulls <= 0
}

// Ticket follows a pulled job to its end. A nil one is of a job that needs no place.
type Ticket struct {
	places      *Places
	gate        *gate
	most        int
	asked, full bool
}

// Pulled must be called before Paused is asked about the queue again.
func (p *Places) Pulled(queue string) *Ticket {
	most := p.most(queue)
	if most == 0 {
		return nil
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	g := p.gates[queue]
	if g == nil {
		g = &gate{}
		p.gates[queue] = g
	}
	g.pulls, g.unclaimed = g.pulls-1, g.unclaimed+1
	return &Ticket{places: p, gate: g, most: most}
}

// MaxRunning is the quota for the job's claim, or 0.
func (t *Ticket) MaxRunning() int {
	if t == nil {
		return 0
	}
	return t.most
}

// Asked notes the outcome of the job's claim. A queue that was full is left until the next look, so that nothing spins.
func (t *Ticket) Asked(full bool) {
	if t == nil || t.asked {
		return
	}
	t.places.mutex.Lock()
	defer t.places.mutex.Unlock()
	t.asked, t.full = true, full
	if t.gate.unclaimed--; full {
		t.gate.pulls = 0
	} else {
		t.places.lookSoon()
	}
}

// Done notes that the job has left this worker.
func (t *Ticket) Done() {
	if t != nil && !t.full {
		t.Asked(false)
		t.places.lookSoon()
	}
}

func (p *Places) lookSoon() {
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

// Run looks for free places until ctx ends. While Postgres is away, paused queues stay so.
func (p *Places) Run(ctx context.Context) {
	for ticks := time.Tick(lookInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		case <-p.changed:
		}
		if p.look(ctx) {
			p.opened()
		}
	}
}

func (p *Places) look(ctx context.Context) (opened bool) {
	var paused []string
	var unclaimed []int
	p.mutex.Lock()
	for queue, g := range p.gates {
		if p.most(queue) == 0 {
			delete(p.gates, queue)
			opened = true
		} else if g.pulls <= 0 {
			paused, unclaimed = append(paused, queue), append(unclaimed, g.unclaimed)
		}
	}
	p.mutex.Unlock()
	if len(paused) == 0 {
		return opened
	}
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	running, err := p.store.RunningJobs(ctx, paused)
	if err != nil {
		return opened
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for i, queue := range paused {
		// A job that was claimed during the query may count twice, but its claim has asked for another look.
		if free := p.most(queue) - int(running[queue]) - unclaimed[i]; free > 0 {
			p.gates[queue].pulls, opened = (free+shareOfFree-1)/shareOfFree, true
		}
	}
	return opened
}
