package broker

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
)

// Cancel asks for a job to be stopped. The request stays in its stream until the job has ended.
func (b *Broker) Cancel(ctx context.Context, queue, id string) error {
	if err := checkAddress(queue, id); err != nil {
		return err
	}
	_, err := b.store(ctx, &nats.Msg{Subject: cancelChannel.subject(queue, id)})
	return publishError(queue, err)
}

// Cancelled reports whether a cancel is waiting for this job.
func (b *Broker) Cancelled(ctx context.Context, queue, id string) (bool, error) {
	if checkAddress(queue, id) != nil {
		return false, nil
	}
	_, err := b.last(ctx, cancelChannel, queue, id)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// PullCancel is PullJob for the stored cancels of a queue.
func (b *Broker) PullCancel(queue string, wait time.Duration) (*Delivery, error) {
	return b.pull(cancelChannel, queue, wait)
}

// OnCancel reports cancels as they are published. It misses those sent while the connection is down.
func (b *Broker) OnCancel(queue string, cancelled func(id string)) (stop func(), err error) {
	return b.subscribe(cancelChannel.subject(queue, "*"), "", func(msg *nats.Msg) {
		_, id := parseSubject(msg.Subject)
		cancelled(id)
	})
}

func (b *Broker) subscribe(subject, group string, handle nats.MsgHandler) (stop func(), err error) {
	subscription, err := b.conn.QueueSubscribe(subject, group, handle)
	if err != nil {
		return nil, err
	}
	return func() { _ = subscription.Unsubscribe() }, nil
}
