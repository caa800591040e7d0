package worker

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// listenTime is short, as a pull cannot be taken back and a drain waits for it.
const listenTime = time.Second

type pulled = *broker.Delivery

// source is the part of broker.Source that the dispatcher needs.
type source interface {
	Pull(wait time.Duration) (*broker.Delivery, error)
}

// lane is a queue with its place in the turns.
type lane struct {
	Queue
	source  source
	running int
	// pass rises by 1/Weight with each job. The lane with the lowest goes next.
	pass float64
	// listening is set while a long pull is open. Such a lane is taken to be empty.
	listening bool
}

// dispatcher gives free slots to the queues in weighted turns. A queue that may have jobs is asked
// when a slot is free; an empty one gets a long pull that reserves no slot, so it holds up no other.
type dispatcher struct {
	lanes []*lane
	free  int
	// clock is the pass of the latest turn. A lane that was idle starts from it, with no credit saved up.
	clock    float64
	woken    chan struct{}
	finished chan *lane
	heard    chan hearing
}

// hearing is how a long pull ended.
type hearing struct {
	lane     *lane
	delivery pulled
}

// dispatch is what the dispatcher needs of the worker.
type dispatch struct {
	paused func(queue string) bool
	failed func(error)
	// start must call done once, when the job's slot is free again.
	start    func(delivery pulled, done func())
	stopping func()
}

func newDispatcher(queues []Queue, slots int) *dispatcher {
	d := &dispatcher{free: slots, woken: make(chan struct{}, 1), finished: make(chan *lane, slots), heard: make(chan hearing, len(queues))}
	for _, queue := range queues {
		queue.Weight = max(queue.Weight, 1)
		d.lanes = append(d.lanes, &lane{Queue: queue})
	}
	return d
}

// wake makes the dispatcher ask again whether it is paused.
func (d *dispatcher) wake() {
	select {
	case d.woken <- struct{}{}:
	default:
	}
}

// run returns when ctx has ended and no pull is open. Started jobs may still be running.
func (d *dispatcher) run(ctx context.Context, worker dispatch) {
	for ctx.Err() == nil {
		if d.free > 0 && len(d.heard) == 0 && len(d.finished) == 0 {
			if next := d.next(worker.paused); next != nil {
				d.ask(next, worker)
				continue
			}
		}
		select {
		case <-ctx.Done():
		case <-d.woken:
		case lane := <-d.finished:
			d.free++
			lane.running--
		case heard := <-d.heard:
			d.hear(heard, worker)
		}
	}
	worker.stopping()
	for _, lane := range d.lanes {
		if !lane.listening {
			continue
		}
		if heard := <-d.heard; heard.delivery != nil {
			heard.delivery.HandBack(0)
		}
	}
}

func (l *lane) hasRoom() bool { return l.Cap == 0 || l.running < l.Cap }

// next picks whose turn it is, or nil. A tie goes to the lane with fewer jobs running.
func (d *dispatcher) next(paused func(queue string) bool) *lane {
	var best *lane
	for _, lane := range d.lanes {
		lane.pass = max(lane.pass, d.clock)
		if lane.listening || !lane.hasRoom() || paused(lane.Name) {
			continue
		}
		if best == nil || lane.pass < best.pass || (lane.pass == best.pass && lane.running < best.running) {
			best = lane
		}
	}
	return best
}

func (d *dispatcher) ask(lane *lane, worker dispatch) {
	delivery, err := lane.source.Pull(0)
	if delivery == nil {
		if err != nil {
			worker.failed(err)
		}
		d.listen(lane, worker)
		return
	}
	d.clock = lane.pass
	d.start(lane, delivery, worker)
}

func (d *dispatcher) listen(lane *lane, worker dispatch) {
	lane.listening = true
	go func() {
		delivery, err := lane.source.Pull(listenTime)
		if err != nil {
			worker.failed(err)
			// Or a queue that fails at once would be asked in a tight loop.
			time.Sleep(listenTime / 4)
		}
		d.heard <- hearing{lane, delivery}
	}()
}

func (d *dispatcher) hear(heard hearing, worker dispatch) {
	heard.lane.listening = false
	switch {
	case heard.delivery == nil:
	case d.free == 0 || worker.paused(heard.lane.Name):
		// Another replica may have room; if not, this lane is now in line for the next slot.
		heard.delivery.HandBack(0)
	default:
		d.start(heard.lane, heard.delivery, worker)
	}
}

func (d *dispatcher) start(lane *lane, delivery pulled, worker dispatch) {
	d.free--
	lane.running++
	lane.pass = max(lane.pass, d.clock) + 1/float64(lane.Weight)
	worker.start(delivery, func() { d.finished <- lane })
	if !delivery.More && d.free > 0 && lane.hasRoom() {
		d.listen(lane, worker)
	}
}
