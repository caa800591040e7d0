package broker

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

// Delivery is a pulled message. Unless it is acked or kept, it is delivered again after a lease.
// A lost ack, hand-back or keep only brings a redelivery, which is always safe, so none reports an error.
type Delivery struct {
	Message
	// Count is 1 on the first delivery.
	Count uint64
	// More says that other messages were waiting behind this one.
	More bool
	msg  jetstream.Msg
	// stale, if set, reports that an ack would reach another job's message.
	stale func() bool
	// direct stands in for msg if the message was not pulled.
	direct     *Broker
	handedBack bool
}

const shortJob = 250 * time.Millisecond

// PullJob takes one job, or returns nil if none comes within wait, which may be zero.
// It cannot be cancelled, as a message already on its way would then be stranded for a lease.
func (b *Broker) PullJob(queue string, wait time.Duration) (*Delivery, error) {
	return b.pull(jobsChannel, queue, wait)
}

func (b *Broker) pull(c channel, queue string, wait time.Duration) (*Delivery, error) {
	// A handle goes by name, so it also serves a consumer that has been made again.
	cached, _ := b.consumers.Load(c.stream(queue))
	consumer, ok := cached.(jetstream.Consumer)
	if !ok {
		var err error
		if consumer, err = b.consumer(context.Background(), c, queue); err != nil {
			return nil, err
		}
		b.consumers.Store(c.stream(queue), consumer)
	}
	var batch jetstream.MessageBatch
	var err error
	if wait == 0 {
		batch, err = consumer.FetchNoWait(1)
	} else {
		batch, err = consumer.Fetch(1, jetstream.FetchMaxWait(wait))
	}
	if err != nil {
		return nil, err
	}
	msg, ok := <-batch.Messages()
	if !ok {
		return nil, batch.Error()
	}
	meta, err := msg.Metadata()
	if err != nil {
		return nil, err
	}
	queue, id := parseSubject(msg.Subject())
	delivery := &Delivery{
		Message: Message{
			Queue: queue, ID: id, Body: msg.Data(), TraceParent: traceParent(msg.Headers()), Signature: msg.Headers().Get(sender.Header),
			Seq: meta.Sequence.Stream, Submitted: meta.Timestamp,
		},
		Count: meta.NumDelivered,
		More:  meta.NumPending > 0,
		msg:   msg,
	}
	if pulled := time.Now(); c == jobsChannel {
		// NATS takes an ack by its sequence alone. A short job ends before a new stream has come so far, and is spared the look.
		delivery.stale = func() bool {
			return time.Since(pulled) > shortJob && b.replaced(context.Background(), delivery.Message)
		}
	}
	return delivery, nil
}

// Ack deletes the message for good.
func (d *Delivery) Ack() {
	if d.direct != nil {
		_ = d.direct.Remove(context.Background(), d.Message)
	} else if d.stale == nil || !d.stale() {
		_ = d.msg.Ack()
	}
}

// Keep puts redelivery off for another lease.
func (d *Delivery) Keep() {
	if d.direct == nil {
		_ = d.msg.InProgress()
	}
}

// HandBack offers the message to any worker after delay.
func (d *Delivery) HandBack(delay time.Duration) {
	if d.handedBack = true; d.direct == nil {
		_ = d.msg.NakWithDelay(delay)
	}
}

// Flush waits until the server has seen every ack and hand-back so far.
func (b *Broker) Flush(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return b.conn.FlushWithContext(ctx)
}
