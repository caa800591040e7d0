package broker

import (
	"context"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"
)

// OnWork reports each job, cancel and request for a sandbox as it is published to the queue, which may be before it is stored,
// and the deletion of the queue. It misses those sent while the connection is down.
// The server sends whole messages, so stop it once it has told of one.
func (b *Broker) OnWork(queue string, published func()) (stop func(), err error) {
	var stops []func()
	stop = func() {
		for _, stop := range stops {
			stop()
		}
	}
	for _, subject := range []string{
		jobsChannel.subject(queue, ">"), cancelChannel.subject(queue, ">"), sandboxesChannel.subject(queue, ">"), endChannel.subject(queue, ">"),
		// While anyone subscribes to a subject with no stream, its publishers wait for a timeout, and are not told that the queue is unknown.
		"$JS.EVENT.ADVISORY.STREAM.DELETED." + jobsChannel.stream(queue),
	} {
		unsubscribe, err := b.subscribe(subject, "", func(*nats.Msg) { published() })
		if err != nil {
			stop()
			return nil, err
		}
		stops = append(stops, unsubscribe)
	}
	return stop, nil
}

// HasWork reports whether any job, cancel or request for a sandbox is unfinished, also one that a worker has taken.
func (b *Broker) HasWork(ctx context.Context, queue string) (bool, error) {
	for _, c := range []channel{jobsChannel, cancelChannel, sandboxesChannel} {
		consumer, err := b.consumer(ctx, c, queue)
		if c == sandboxesChannel && errors.Is(err, ErrUnknownQueue) {
			break // Only workers of the first release have served the queue.
		}
		if err != nil {
			return false, err
		}
		if info := consumer.CachedInfo(); info.NumPending > 0 || info.NumAckPending > 0 {
			return true, nil
		}
	}
	return false, nil
}

// WholeQueues has an entry for each of Queues, which says whether all its streams and buckets exist. It costs one listing.
func (b *Broker) WholeQueues(ctx context.Context) (map[string]bool, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	whole, exists := map[string]bool{}, map[string]bool{}
	names, prefix := b.js.StreamNames(ctx), jobsChannel.stream("")
	for name := range names.Name() {
		exists[name] = true
		if queue, ok := strings.CutPrefix(name, prefix); ok {
			whole[queue] = false
		}
	}
	for queue := range whole {
		whole[queue] = exists[b.Objects(queue).stream()] && exists[b.Layers(queue).stream()]
		for _, c := range []channel{resultsChannel, outputChannel, cancelChannel, sandboxesChannel, statesChannel} {
			whole[queue] = whole[queue] && exists[c.stream(queue)]
		}
	}
	return whole, names.Err()
}
