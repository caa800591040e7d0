package broker

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// CheckQueue fails unless a job could pass through all parts of the queue. A part that is missing
// gives ErrUnknownQueue, and Ensure makes it again. It stores nothing.
func (b *Broker) CheckQueue(ctx context.Context, queue string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	objects := b.Objects(queue)
	for _, part := range []struct{ stream, subject string }{
		{jobsChannel.stream(queue), jobsChannel.subject(queue, ">")},
		{resultsChannel.stream(queue), resultsChannel.subject(queue, ">")},
		{cancelChannel.stream(queue), cancelChannel.subject(queue, ">")},
		{objects.stream(), objects.chunksPrefix() + ">"},
		{outputChannel.stream(queue), outputChannel.subject(queue, ">")},
	} {
		if err := b.checkStream(ctx, part.stream, part.subject); err != nil {
			return fmt.Errorf("the stream %s: %w", part.stream, err)
		}
	}
	for _, c := range []channel{jobsChannel, cancelChannel} {
		consumer, err := b.consumer(ctx, c, queue)
		if err == nil && consumer.CachedInfo().Paused {
			err = errors.New("it is paused")
		}
		if err != nil {
			return fmt.Errorf("the consumer of %s: %w", c.stream(queue), err)
		}
	}
	return nil
}

// CheckLayers is CheckQueue for the bucket of layers and the streams of live sandboxes. Only workers need those, and those of the first release make none.
func (b *Broker) CheckLayers(ctx context.Context, queue string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	layers := b.Layers(queue)
	for stream, subject := range map[string]string{
		layers.stream():                layers.chunksPrefix() + ">",
		sandboxesChannel.stream(queue): sandboxesChannel.subject(queue, ">"),
		statesChannel.stream(queue):    statesChannel.subject(queue, ">"),
	} {
		if err := b.checkStream(ctx, stream, subject); err != nil {
			return fmt.Errorf("the stream %s: %w", stream, err)
		}
	}
	return nil
}

func (b *Broker) checkStream(ctx context.Context, name, subject string) error {
	stream, err := b.js.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return missingPart{}
	}
	if err != nil {
		return err
	}
	switch info := stream.CachedInfo(); {
	case info.Config.Sealed:
		return errors.New("it is sealed")
	case !slices.Contains(info.Config.Subjects, subject):
		return fmt.Errorf("it no longer takes %s", subject)
	case info.Config.Replicas == 1:
		// A replicated stream leaves a server that cannot write by itself.
		return checkWritable(ctx, stream)
	}
	return nil
}

// checkWritable deletes a message that cannot exist. A server that has once failed to write to a stream
// refuses every change until it restarts, and this is the only way to learn that without storing something.
func checkWritable(ctx context.Context, stream jetstream.Stream) error {
	err := stream.DeleteMsg(ctx, math.MaxInt64)
	if !errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) {
		return err
	}
	for _, harmless := range []string{"EOF", "found", "not permitted"} {
		if strings.Contains(err.Error(), harmless) {
			return nil
		}
	}
	return fmt.Errorf("its server has failed to write to it, and needs a restart: %w", err)
}

// missingPart is the ErrUnknownQueue of a queue that has existed.
type missingPart struct{}

func (missingPart) Error() string { return "it has been deleted" }
func (missingPart) Unwrap() error { return ErrUnknownQueue }
