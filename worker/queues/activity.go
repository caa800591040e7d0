package queues

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// activeLook is the time between two looks at an active queue. Two in a row that find nothing make it idle.
	activeLook = 5 * time.Second
	// idleLook bounds the wait of a message whose news a NATS cluster has lost.
	idleLook = time.Minute
	// fewQueues is the most that start as active when they come together. More start as idle, and get a look at once.
	fewQueues = 16
)

// Broker is what an Activity needs of NATS.
type Broker interface {
	Check() error
	Reconnects() uint64
	OnWork(queue string, published func()) (stop func(), err error)
	HasWork(ctx context.Context, queue string) (bool, error)
}

// Activity knows which of a replica's queues are active, so that only those are polled and checked.
//
// An idle queue has only subscriptions, and the first message published to it makes it active. It stays so while NATS holds
// anything unfinished for it, on any replica, so a redelivery never needs to wake it. It is safe for concurrent use.
type Activity struct {
	broker Broker

	mutex  sync.Mutex
	queues map[string]*followed
	// active is sorted, and outdated is closed when it is replaced.
	active   []string
	outdated chan struct{}
}

type followed struct {
	name           string
	active, always bool
	// stopListening is set while it has subscriptions. These begin one look before it is idle, so that no message falls between the two.
	stopListening func()
	due           time.Time
	// wakes tells a look that its finding is out of date.
	wakes int
}

// NewActivity follows no queue until Set.
func NewActivity(broker Broker) *Activity {
	return &Activity{broker: broker, queues: map[string]*followed{}, outdated: make(chan struct{})}
}

// Set replaces the queues that are followed. The first stays active, so a replica with one queue always polls and checks it.
func (a *Activity) Set(names []string) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	old := a.queues
	many := len(names)-len(old) > fewQueues
	a.queues = make(map[string]*followed, len(names))
	for i, name := range names {
		queue, known := old[name]
		if !known {
			queue = &followed{name: name}
		}
		delete(old, name)
		a.queues[name], queue.always = queue, i == 0
		if queue.always || !known && (!many || !a.listen(queue)) {
			queue.wake()
		}
	}
	for _, queue := range old {
		queue.wake()
	}
	a.publish()
}

// Wake makes a queue active, if it is followed.
func (a *Activity) Wake(name string) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	if queue := a.queues[name]; queue != nil && queue.wake() {
		a.publish()
	}
}

func (q *followed) wake() (wasIdle bool) {
	if q.stopListening != nil {
		q.stopListening()
	}
	wasIdle = !q.active
	q.active, q.stopListening, q.due, q.wakes = true, nil, time.Now().Add(activeLook), q.wakes+1
	return wasIdle
}

func (a *Activity) listen(queue *followed) (listens bool) {
	stop, err := a.broker.OnWork(queue.name, func() { a.Wake(queue.name) })
	if err == nil {
		queue.stopListening = stop
	}
	return err == nil
}

func (a *Activity) publish() {
	a.active = nil
	for name, queue := range a.queues {
		if queue.active {
			a.active = append(a.active, name)
		}
	}
	slices.Sort(a.active)
	close(a.outdated)
	a.outdated = make(chan struct{})
}

// Active gives the active queues, sorted, and a channel that is closed at their next change or the next Set. The caller must not change the list.
func (a *Activity) Active() (names []string, outdated <-chan struct{}) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	return a.active, a.outdated
}

// Each calls follow in a goroutine whenever a queue becomes active, with a context that ends when it no longer is.
// It returns once ctx and all of those have ended.
func (a *Activity) Each(ctx context.Context, follow func(ctx context.Context, queue string)) {
	var group sync.WaitGroup
	defer group.Wait()
	stops := map[string]context.CancelFunc{}
	for ctx.Err() == nil {
		active, outdated := a.Active()
		for queue, stop := range stops {
			if _, still := slices.BinarySearch(active, queue); !still {
				stop()
				delete(stops, queue)
			}
		}
		for _, queue := range active {
			if stops[queue] == nil {
				whileActive, stop := context.WithCancel(ctx)
				stops[queue] = stop
				group.Go(func() { follow(whileActive, queue) })
			}
		}
		select {
		case <-ctx.Done():
		case <-outdated:
		}
	}
}

// Run looks at each queue when it is due, and at all after a reconnect, until ctx ends. Then it follows none.
func (a *Activity) Run(ctx context.Context) {
	defer a.Set(nil)
	var reconnects uint64
	for ticks := time.Tick(time.Second); ctx.Err() == nil; {
		if count := a.broker.Reconnects(); a.broker.Check() == nil {
			var looks errgroup.Group
			looks.SetLimit(8)
			for queue, wakes := range a.due(count != reconnects) {
				looks.Go(func() error {
					// A queue that cannot be read counts as active, where its fault is reported and mended.
					hasWork, err := a.broker.HasWork(ctx, queue.name)
					a.found(queue, wakes, hasWork || err != nil)
					return nil
				})
			}
			reconnects, _ = count, looks.Wait()
		}
		select {
		case <-ctx.Done():
		case <-ticks:
		}
	}
}

func (a *Activity) due(all bool) (wakes map[*followed]int) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	wakes, now := map[*followed]int{}, time.Now()
	for _, queue := range a.queues {
		if !queue.always && (all && !queue.active || !now.Before(queue.due)) {
			wakes[queue] = queue.wakes
		}
	}
	return wakes
}

func (a *Activity) found(queue *followed, wakes int, hasWork bool) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	wasActive := queue.active
	switch {
	case queue.wakes != wakes:
	case hasWork:
		queue.wake()
	case queue.stopListening == nil:
		a.listen(queue)
		queue.due = time.Now().Add(activeLook)
	default:
		// Chance spreads the looks at queues that came together.
		queue.active, queue.due = false, time.Now().Add(idleLook-rand.N(idleLook/3))
	}
	if queue.active != wasActive {
		a.publish()
	}
}
