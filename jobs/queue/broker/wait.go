package broker

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
)

// Pending is a published job whose answer is being listened for. Close it when done.
type Pending struct {
	*listener
	seq uint64
}

// Start publishes a job, having subscribed to its result first.
func (b *Broker) Start(ctx context.Context, message Message) (*Pending, error) {
	listener, err := b.listen(message.Queue, message.ID)
	if err != nil {
		return nil, err
	}
	seq, err := b.Publish(ctx, message)
	if err != nil {
		listener.Close()
		return nil, err
	}
	return &Pending{listener: listener, seq: seq}, nil
}

// Run publishes a job and waits for its answer.
func (b *Broker) Run(ctx context.Context, message Message) (jobs.Result, error) {
	pending, err := b.Start(ctx, message)
	if err != nil {
		return jobs.Result{}, err
	}
	defer pending.Close()
	return pending.Result(ctx)
}

// Result waits for the answer to this very message: the job's result, or an id conflict.
func (p *Pending) Result(ctx context.Context) (jobs.Result, error) {
	return p.await(ctx, func(header nats.Header, _ jobs.Result) bool { return p.answers(header) }, p.findMissed)
}

// LoadLargeWith has Result get an answer that does not fit one message from lookup, which can first wait for memory.
func (p *Pending) LoadLargeWith(lookup Lookup) { p.loadLarge = lookup }

func (p *Pending) answers(header nats.Header) bool {
	return header.Get(answersHeader) == strconv.FormatUint(p.seq, 10)
}

// findMissed looks for an answer that the subscription missed.
func (p *Pending) findMissed(ctx context.Context) (jobs.Result, error) {
	// In this order: a message leaves the queue only after its answer is stored.
	queued, err := p.broker.next(ctx, jobsChannel, p.queue, p.id, p.seq)
	if err == nil && queued.Sequence == p.seq {
		return jobs.Result{}, nil
	}
	if err != nil && !errors.Is(err, ErrNotFound) {
		return jobs.Result{}, err
	}
	lookup := p.loadLarge
	if lookup == nil {
		lookup = p.broker.Get
	}
	for from := uint64(1); ; {
		stored, err := p.broker.next(ctx, resultsChannel, p.queue, p.id, from)
		if errors.Is(err, ErrNotFound) {
			return lookup(ctx, p.queue, p.id)
		}
		if err != nil {
			return jobs.Result{}, err
		}
		if p.answers(stored.Header) {
			result, err := p.decode(ctx, stored.Data)
			if isLost(err) {
				return lookup(ctx, p.queue, p.id)
			}
			return result, err
		}
		from = stored.Sequence + 1
	}
}

// Lookup gives a job's state or result, or ErrNotFound.
type Lookup func(ctx context.Context, queue, id string) (jobs.Result, error)

// Wait returns the recorded result of a job that was submitted before. Pass Broker.Get as lookup,
// or something better where the database is at hand. A result that does not fit one message comes from it too.
func (b *Broker) Wait(ctx context.Context, queue, id string, lookup Lookup) (jobs.Result, error) {
	listener, err := b.listen(queue, id)
	if err != nil {
		return jobs.Result{}, err
	}
	defer listener.Close()
	listener.loadLarge = lookup
	if err := b.Flush(ctx); err != nil {
		return jobs.Result{}, err
	}
	if state, err := lookup(ctx, queue, id); err != nil || state.Status.Finished() {
		return state, err
	}
	return listener.await(ctx,
		func(_ nats.Header, result jobs.Result) bool { return result.Reason != jobs.ReasonIDConflict },
		func(ctx context.Context) (jobs.Result, error) { return lookup(ctx, queue, id) })
}

// listener receives the results published under one id.
type listener struct {
	broker       *Broker
	queue, id    string
	subscription *nats.Subscription
	messages     chan *nats.Msg
	reconnects   uint64
	loadLarge    Lookup
}

func (b *Broker) listen(queue, id string) (*listener, error) {
	if err := checkAddress(queue, id); err != nil {
		return nil, err
	}
	l := &listener{broker: b, queue: queue, id: id, messages: make(chan *nats.Msg, 64), reconnects: b.conn.Stats().Reconnects}
	var err error
	l.subscription, err = b.conn.ChanSubscribe(resultsChannel.subject(queue, id), l.messages)
	return l, err
}

func (l *listener) decode(ctx context.Context, data []byte) (jobs.Result, error) {
	var brief jobs.Result
	switch {
	case l.loadLarge == nil || json.Unmarshal(data, &brief) != nil:
		return l.broker.decodeResult(ctx, l.queue, data)
	case brief.Object == "":
		return brief, nil
	}
	return l.loadLarge(ctx, l.queue, l.id)
}

// Close stops listening.
func (l *listener) Close() { _ = l.subscription.Unsubscribe() }

// await is driven by the subscription. It calls findMissed only after a reconnect or a fault, and
// now and then, because a cluster can drop a message without the client's connection breaking.
func (l *listener) await(ctx context.Context, wanted func(nats.Header, jobs.Result) bool,
	findMissed func(context.Context) (jobs.Result, error),
) (jobs.Result, error) {
	const recheckInterval = 15 * time.Second
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	var unknownFor time.Duration
	for due := time.Now().Add(recheckInterval); ; {
		select {
		case <-ctx.Done():
			return jobs.Result{}, context.Cause(ctx)
		case msg := <-l.messages:
			result, err := l.decode(ctx, msg.Data)
			if err != nil {
				due = time.Time{}
			} else if result.Status.Finished() && wanted(msg.Header, result) {
				return result, nil
			}
		case now := <-ticker.C:
			if l.broker.conn.IsClosed() {
				return jobs.Result{}, nats.ErrConnectionClosed
			}
			reconnects := l.broker.conn.Stats().Reconnects
			if l.broker.Check() != nil || (now.Before(due) && reconnects == l.reconnects) {
				continue
			}
			result, err := findMissed(ctx)
			if err == nil && result.Status.Finished() {
				return result, nil
			}
			// Workers make a lost stream again within seconds, so a queue that stays away has been removed.
			if unknownFor += time.Second; !errors.Is(err, ErrUnknownQueue) {
				unknownFor = 0
			} else if unknownFor >= recheckInterval {
				return jobs.Result{}, err
			}
			if err == nil || errors.Is(err, ErrNotFound) {
				due, l.reconnects = now.Add(recheckInterval), reconnects
			}
		}
	}
}
