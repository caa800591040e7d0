package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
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

	queues []*queueState
	slots  *capacity.Slots
	// clock is the pass of the latest turn. A queue that was idle starts from it, with no credit saved up.
	clock    float64
	woken    chan struct{}
	finished chan *queueState
	polled   chan pollResult
}

// queueState is a queue with its place in the turns.
type queueState struct {
	Queue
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

func newDispatcher(source jobSource, queues []Queue, slots *capacity.Slots) *dispatcher {
	d := &dispatcher{
		source: source, slots: slots,
		woken: make(chan struct{}, 1), finished: make(chan *queueState, slots.Most()), polled: make(chan pollResult, len(queues)),
	}
	for _, queue := range queues {
		queue.Weight = max(queue.Weight, 1)
		d.queues = append(d.queues, &queueState{Queue: queue})
	}
	return d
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
	for ctx.Err() == nil {
		if d.hasSlot() && len(d.polled) == 0 && len(d.finished) == 0 {
			if queue := d.next(); queue != nil {
				d.pull(queue, start)
				continue
			}
		}
		select {
		case <-ctx.Done():
		case <-d.woken:
		case queue := <-d.finished:
			queue.running--
		case result := <-d.polled:
			d.endPoll(result, start)
		}
	}
	for _, queue := range d.queues {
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
	go func() {
		delivery, err := d.source.PullJob(queue.Name, longPoll)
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
	case !d.hasSlot() || d.paused(result.queue.Name):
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

// Queue is a queue that a worker serves.
type Queue struct {
	Name string
	// Weight is the queue's share of turns while others have jobs waiting too.
	Weight int
	// Cap is the most of its jobs that may run at once on this worker, resting ones too; 0 sets none.
	Cap int
}

// ParseQueues reads a list of the form name[:weight[:cap]],...
func ParseQueues(list string) ([]Queue, error) {
	const largest = 1_000_000
	var queues []Queue
	for entry := range strings.SplitSeq(list, ",") {
		if entry = strings.TrimSpace(entry); entry == "" {
			continue
		}
		parts := strings.SplitN(entry, ":", 3)
		queue := Queue{Name: strings.TrimSpace(parts[0]), Weight: 1}
		if err := jobs.CheckQueue(queue.Name); err != nil {
			return nil, err
		}
		for i, part := range parts[1:] {
			number, err := strconv.Atoi(strings.TrimSpace(part))
			if err != nil || number < 1 || number > largest {
				return nil, fmt.Errorf("queue %q: the form is name[:weight[:cap]], with whole numbers from 1 to %d", entry, largest)
			}
			*[]*int{&queue.Weight, &queue.Cap}[i] = number
		}
		if slices.ContainsFunc(queues, func(other Queue) bool { return other.Name == queue.Name }) {
			return nil, fmt.Errorf("queue %q is listed twice", queue.Name)
		}
		queues = append(queues, queue)
	}
	if len(queues) == 0 {
		return nil, errors.New("no queue is listed")
	}
	return queues, nil
}
