package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// streamsOf names all the streams of a queue. That of its jobs comes first, as the queue exists while that does.
func (b *Broker) streamsOf(queue string) (channels, buckets []string) {
	for _, c := range []channel{jobsChannel, sandboxesChannel, cancelChannel, resultsChannel, outputChannel, statesChannel} {
		channels = append(channels, c.stream(queue))
	}
	return channels, []string{b.Objects(queue).stream(), b.Layers(queue).stream()}
}

// Footprint is what a queue has in NATS. That of an unknown queue is zero.
type Footprint struct {
	// Streams counts those that exist, with the buckets. TakesJobs is set if that of the jobs is one.
	Streams   int
	TakesJobs bool
	// Unfinished and Replicas are of the stream of jobs.
	Unfinished int64
	Replicas   int
	// StoredBytes is of all streams and buckets. ReservedBytes is what Topology.ReserveBytes sets.
	StoredBytes, ReservedBytes int64
}

// Footprint measures a queue, or what is left of one.
func (b *Broker) Footprint(ctx context.Context, queue string) (found Footprint, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	channels, buckets := b.streamsOf(queue)
	for i, name := range append(channels, buckets...) {
		stream, err := b.js.Stream(ctx, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			continue
		} else if err != nil {
			return found, fmt.Errorf("the stream %s: %w", name, err)
		}
		info := stream.CachedInfo()
		found.Streams++
		found.StoredBytes += int64(info.State.Bytes)
		if i < len(channels) {
			found.ReservedBytes += max(info.Config.MaxBytes, 0)
		}
		if name == jobsChannel.stream(queue) {
			found.TakesJobs, found.Unfinished, found.Replicas = true, int64(info.State.Msgs), info.Config.Replicas
		}
	}
	return found, nil
}

// DeleteQueue deletes a queue's streams and buckets, with all that they hold. It is safe to repeat.
func (b *Broker) DeleteQueue(ctx context.Context, queue string) error {
	channels, buckets := b.streamsOf(queue)
	for _, name := range append(channels, buckets...) {
		ctx, cancel := context.WithTimeout(ctx, 3*callTimeout)
		err := b.js.DeleteStream(ctx, name)
		if cancel(); err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
			return fmt.Errorf("delete the stream %s: %w", name, err)
		}
	}
	return nil
}
