package broker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// Requests to create and to end share one stream, which keeps them in order.
	sandboxesChannel channel = "sandboxes"
	endChannel       channel = "end"
	statesChannel    channel = "states"

	sandboxStreamBytes = 32 << 20
	// These subjects are one word longer than a channel's, so that no tenant's account imports them.
	wantedPrefix = "sandpit.worker.wanted."
	orderPrefix  = "sandpit.worker.order."
)

// ensureSandboxes makes the two streams of live sandboxes. A queue of an earlier release may have left little room for them.
func (b *Broker) ensureSandboxes(ctx context.Context, queue string, topology Topology, like jetstream.StreamConfig) error {
	if topology.Replicas == 0 {
		topology.Replicas = like.Replicas
	}
	for _, c := range []channel{statesChannel, sandboxesChannel} {
		config := topology.newStream(c, queue)
		err := b.ensureStream(ctx, c, config, topology)
		if LacksStorage(err) {
			config.MaxBytes = leastStreamBytes
			err = b.ensureStream(ctx, c, config, topology)
		}
		if err != nil {
			return fmt.Errorf("the stream %s: %w", config.Name, err)
		}
	}
	return b.ensureConsumer(ctx, sandboxesChannel, queue, topology.Lease)
}

// SandboxRequest is a stored request to create a sandbox, whose JSON is the Body, or to end one.
type SandboxRequest struct {
	*Delivery
	End bool
}

// PullSandboxRequest is PullJob for those requests. The next comes only once this one is acked.
func (b *Broker) PullSandboxRequest(queue string, wait time.Duration) (*SandboxRequest, error) {
	delivery, err := b.pull(sandboxesChannel, queue, wait)
	if delivery == nil {
		return nil, err
	}
	return &SandboxRequest{delivery, strings.HasPrefix(delivery.msg.Subject(), endChannel.subject(queue, ""))}, nil
}

// QueuedSandbox gives the stored request to create a sandbox, or ErrNotFound.
func (b *Broker) QueuedSandbox(ctx context.Context, queue, id string) (Message, error) {
	if checkAddress(queue, id) != nil {
		return Message{}, ErrNotFound
	}
	raw, err := b.next(ctx, sandboxesChannel, queue, id, 1)
	if errors.Is(err, ErrUnknownQueue) {
		err = ErrNotFound // Only workers of the first release have served the queue.
	}
	if err != nil {
		return Message{}, err
	}
	return storedMessage(raw), nil
}

// PublishState tells of a sandbox's change.
func (b *Broker) PublishState(ctx context.Context, state jobs.SandboxState) error {
	data, err := encode(state)
	if err == nil {
		_, err = b.store(ctx, &nats.Msg{Subject: statesChannel.subject(state.Queue, state.ID), Data: data})
	}
	return err
}

// AwaitSandbox calls look until it is done, or fails: at once, at each change of the sandbox, and every second.
func (b *Broker) AwaitSandbox(ctx context.Context, queue, id string, look func() (done bool, err error)) error {
	if err := checkAddress(queue, id); err != nil {
		return err
	}
	changed := make(chan struct{}, 1)
	stop, err := b.subscribe(statesChannel.subject(queue, id), "", func(*nats.Msg) {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	if err != nil {
		return err
	}
	defer stop()
	for {
		if done, err := look(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-changed:
		case <-time.After(time.Second):
		}
	}
}

// PublishWanted tells workers that a sandbox waits to run. They also look by themselves, so losing it only delays that.
func (b *Broker) PublishWanted(queue, id string) { _ = b.conn.Publish(wantedPrefix+queue+"."+id, nil) }

// OnWanted reports what PublishWanted says of every queue.
func (b *Broker) OnWanted(wanted func(queue string)) (stop func(), err error) {
	return b.subscribe(wantedPrefix+"*.*", "", func(msg *nats.Msg) {
		queue, _, _ := strings.Cut(strings.TrimPrefix(msg.Subject, wantedPrefix), ".")
		wanted(queue)
	})
}

// Order is what a sandbox's holder is told to do.
type Order struct {
	Do        string `json:"do"`
	FilesOnly bool   `json:"files_only,omitempty"`
	// Name is a snapshot's, or a job's.
	Name string `json:"name,omitempty"`
}

// The values of Order.Do.
const (
	// OrderLook has it read the sandbox's row, which has changed.
	OrderLook     = "look"
	OrderPause    = "pause"
	OrderSnapshot = "snapshot"
	// OrderRun names a job that waits in the queue.
	OrderRun = "run"
)

// Tell sends an order, and waits for nothing.
func (b *Broker) Tell(queue, id string, order Order) {
	data, _ := json.Marshal(order) // It has no field that could fail.
	_ = b.conn.Publish(orderPrefix+queue+"."+id, data)
}

// Ask waits until an order has been carried out. It gives the holder's refusal, or ErrNoHolder.
func (b *Broker) Ask(ctx context.Context, queue, id string, order Order) error {
	err := b.call(ctx, orderPrefix+queue+"."+id, order, &struct{}{})
	if errors.Is(err, nats.ErrNoResponders) {
		return ErrNoHolder
	}
	return err
}

// OnOrder passes on the orders for one sandbox. carryOut must not block, and calls reply once, if at all.
func (b *Broker) OnOrder(queue, id string, carryOut func(order Order, reply func(error))) (stop func(), err error) {
	return b.subscribe(orderPrefix+queue+"."+id, "", func(msg *nats.Msg) {
		var order Order
		if json.Unmarshal(msg.Data, &order) == nil {
			carryOut(order, func(err error) { b.answer(msg, struct{}{}, err) })
		}
	})
}
