package worker

import (
	"context"
	"maps"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
)

// longPoll is short, as a pull cannot be taken back and a drain waits for it.
const longPoll = time.Second

type jobSource interface {
	PullJob(queue string, wait time.Duration) (*broker.Delivery, error)
}

// dispatcher gives free slots to the queues in weighted turns, by stride scheduling. A queue that may have
// jobs is asked when a slot is free; an empty one gets a long poll that reserves no slot, so it holds up no other.
type dispatcher struct {
	source jobSource
	// paused is set for a queue whose jobs must not be pulled just now. Call wake when that may have changed.
	paused func(queue string) bool
	// failed is told of each pull that fails.
	failed func(error)
	// rested is told of each job that gives its slot back while it runs.
	rested func(queue, id string)

	// active gives the queues to pull from, and a channel that is closed when they or their weights change.
	active   func() ([]Queue, <-chan struct{})
	outdated <-chan struct{}
	queues   []*queueState
	// known also has the queues that are no longer active, while they have jobs running or a poll open.
	known map[string]*queueState
	slots *capacity.Slots
	// clock is the pass of the latest turn. A queue that was idle starts from it, with no credit saved up.
	clock    float64
	woken    chan struct{}
	finished chan *queueState
	polled   chan pollResult
}

// queueState is a queue with its place in the turns.
type queueState struct {
	Queue
	active  bool
	running int
	// pass rises by 1/Weight with each job. The queue with the lowest goes next.
	pass float64
	// polling is set while a long poll is open. Such a queue is taken to be empty.
	polling bool
}

func (q *queueState) hasRoom() bool { return q.Cap == 0 || q.running < q.Cap }

type pollResult struct {
	queue *queueState
	// delivery is nil if no job came.
	delivery *broker.Delivery
}

// startFunc starts work on a job. It must call done once, when the job has ended.
type startFunc func(delivery *broker.Delivery, slot *capacity.Slot, done func())

func newDispatcher(source jobSource, active func() ([]Queue, <-chan struct{}), slots *capacity.Slots) *dispatcher {
	// Beyond this many, the polls that have ended wait to be heard.
	const endedPolls = 1024
	return &dispatcher{
		source: source, active: active, known: map[string]*queueState{}, slots: slots,
		woken: make(chan struct{}, 1), finished: make(chan *queueState, slots.Most()), polled: make(chan pollResult, endedPolls),
	}
}

// follow takes over the queues that are active now.
func (d *dispatcher) follow() {
	var active []Queue
	active, d.outdated = d.active()
	for _, state := range d.queues {
		state.active = false
	}
	d.queues = nil
	for _, queue := range active {
		state := d.known[queue.Name]
		if state == nil {
			state = &queueState{}
			d.known[queue.Name] = state
		}
		queue.Weight = max(queue.Weight, 1)
		state.Queue, state.active = queue, true
		d.queues = append(d.queues, state)
	}
	maps.DeleteFunc(d.known, func(_ string, state *queueState) bool { return !state.active && !state.polling && state.running == 0 })
}

func (d *dispatcher) isOutdated() bool {
	select {
	case <-d.outdated:
		return true
	default:
		return false
	}
}

func (d *dispatcher) hasSlot() bool {
	free, _ := d.slots.Load()
	return free > 0
}

func (d *dispatcher) wake() {
	select {
	case d.woken <- struct{}{}:
	default:
	}
}

// run returns when ctx has ended and no pull is open. Started jobs may still be running.
func (d *dispatcher) run(ctx context.Context, start startFunc) {
	for d.follow(); ctx.Err() == nil; {
		if d.hasSlot() && !d.isOutdated() && len(d.polled) == 0 && len(d.finished) == 0 {
			if queue := d.next(); queue != nil {
				d.pull(queue, start)
				continue
			}
		}
		select {
		case <-ctx.Done():
		case <-d.woken:
		case <-d.outdated:
			d.follow()
		case queue := <-d.finished:
			queue.running--
		case result := <-d.polled:
			d.endPoll(result, start)
		}
	}
	for _, queue := range d.known {
		if !queue.polling {
			continue
		}
		if result := <-d.polled; result.delivery != nil {
			result.delivery.HandBack(0)
		}
	}
}

// next picks whose turn it is, or nil. A tie goes to the queue with fewer jobs running.
func (d *dispatcher) next() (best *queueState) {
	for _, queue := range d.queues {
		queue.pass = max(queue.pass, d.clock)
		if queue.polling || !queue.hasRoom() || d.paused(queue.Name) {
			continue
		}
		if best == nil || queue.pass < best.pass || (queue.pass == best.pass && queue.running < best.running) {
			best = queue
		}
	}
	return best
}

func (d *dispatcher) pull(queue *queueState, start startFunc) {
	delivery, err := d.source.PullJob(queue.Name, 0)
	if err != nil {
		d.failed(err)
	}
	if delivery == nil {
		d.startPoll(queue)
		return
	}
	d.clock = queue.pass
	d.assign(queue, delivery, start)
}

func (d *dispatcher) startPoll(queue *queueState) {
	queue.polling = true
	// A change of the catalog rewrites the state, which only the loop may read.
	name := queue.Name
	go func() {
		delivery, err := d.source.PullJob(name, longPoll)
		if err != nil {
			d.failed(err)
			// Without a pause, a queue that fails at once would be asked in a tight loop.
			time.Sleep(longPoll / 4)
		}
		d.polled <- pollResult{queue, delivery}
	}()
}

func (d *dispatcher) endPoll(result pollResult, start startFunc) {
	result.queue.polling = false
	switch {
	case result.delivery == nil:
	case !d.hasSlot() || !result.queue.active || d.paused(result.queue.Name):
		// Another replica may have room; if not, this queue is now in line for the next slot.
		result.delivery.HandBack(0)
	default:
		d.assign(result.queue, result.delivery, start)
	}
}

// assign gives a job a slot.
func (d *dispatcher) assign(queue *queueState, delivery *broker.Delivery, start startFunc) {
	slot := d.slots.Take(func() { d.rested(delivery.Queue, delivery.ID) })
	queue.running++
	queue.pass = max(queue.pass, d.clock) + 1/float64(queue.Weight)
	start(delivery, slot, func() {
		slot.Release()
		d.finished <- queue
	})
	if !delivery.More && d.hasSlot() && queue.hasRoom() {
		d.startPoll(queue)
	}
}
