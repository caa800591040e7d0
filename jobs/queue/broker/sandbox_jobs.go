package broker

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
)

// sandboxHeader marks a job for a live sandbox, as one that lies in the object store could not be told by its body.
const sandboxHeader = "Sandpit-Sandbox"

// MayNameSandbox spares most jobs their decoding. One that hides the field in escapes is found when it is pulled.
func (m Message) MayNameSandbox() bool {
	return m.ForSandbox || bytes.Contains(m.Body, []byte(`"sandbox"`))
}

// OnSandboxJob reports the jobs of a queue that may name a sandbox, in order, as they are published and so ahead of any backlog.
// They have no Seq, and may not be stored yet. Those who give the same group take turns. It misses what is sent while the connection is down.
func (b *Broker) OnSandboxJob(queue, group string, seen func(Message)) (stop func(), err error) {
	return b.subscribe(jobsChannel.subject(queue, "*"), group, func(msg *nats.Msg) {
		message := Message{Body: msg.Data, ForSandbox: msg.Header.Get(sandboxHeader) != ""}
		if message.Queue, message.ID = parseSubject(msg.Subject); message.MayNameSandbox() {
			seen(message)
		}
	})
}

// AwaitStored gives the oldest unfinished message under the id of one that has just been seen, or ErrNotFound if none comes.
func (b *Broker) AwaitStored(ctx context.Context, seen Message) (Message, error) {
	if checkAddress(seen.Queue, seen.ID) != nil {
		return Message{}, ErrNotFound
	}
	for pause := 200 * time.Microsecond; ; pause *= 2 {
		raw, err := b.next(ctx, jobsChannel, seen.Queue, seen.ID, 1)
		if err == nil {
			return storedMessage(raw), nil
		}
		if !errors.Is(err, ErrNotFound) || pause > time.Second/2 {
			return Message{}, err
		}
		// A job that has been answered already will not come.
		if _, err := b.last(ctx, resultsChannel, seen.Queue, seen.ID); err == nil && pause > 10*time.Millisecond {
			return Message{}, ErrNotFound
		}
		time.Sleep(pause)
	}
}

// QueuedAt gives the unfinished message with that sequence, or ErrNotFound.
func (b *Broker) QueuedAt(ctx context.Context, queue string, seq uint64) (Message, error) {
	raw, err := b.stored(ctx, jobsChannel.stream(queue), queue, selector{Seq: seq})
	if err != nil {
		return Message{}, err
	}
	return storedMessage(raw), nil
}

// NextSeq is the sequence that a queue's next job will have.
func (b *Broker) NextSeq(ctx context.Context, queue string) (uint64, error) {
	stream, err := b.lookUpStream(ctx, jobsChannel.stream(queue), queue)
	if err != nil {
		return 0, err
	}
	return stream.CachedInfo().State.LastSeq + 1, nil
}

// Reconnects counts the times that the connection has come back, after which a subscriber may have missed something.
func (b *Broker) Reconnects() uint64 { return b.conn.Stats().Reconnects }

// Direct makes a delivery of a stored message that was not pulled. It stays in its queue until it is acked.
func (b *Broker) Direct(message Message) *Delivery {
	return &Delivery{Message: message, Count: 1, direct: b}
}

// HandedBack reports whether HandBack was called.
func (d *Delivery) HandedBack() bool { return d.handedBack }
