package broker

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const listTimeout = time.Minute

// ResultRetention is how long the queue's stream keeps a result; 0 is for ever.
func (b *Broker) ResultRetention(ctx context.Context, queue string) (time.Duration, error) {
	stream, err := b.js.Stream(ctx, resultsChannel.stream(queue))
	if err != nil {
		return 0, err
	}
	return stream.CachedInfo().Config.MaxAge, nil
}

// Bytes is the room that the bucket takes on one server, or 0 if it does not exist.
func (k Bucket) Bytes(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stream, err := k.broker.js.Stream(ctx, k.stream())
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	return int64(stream.CachedInfo().State.Bytes), nil
}

// Object describes a stored object.
type Object struct {
	Name string
	// Kind and JobID are read from the name. A name of a client's own counts as ObjectJob, with no JobID.
	Kind   ObjectKind
	JobID  string
	Stored time.Time
}

// List gives every object, damaged ones too.
func (k Bucket) List(ctx context.Context) (objects []Object, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	err = k.eachMetadata(ctx, func(msg jetstream.Msg, stored time.Time) {
		// The subject is what finds an object again, whatever its metadata says.
		name, _ := base64.URLEncoding.DecodeString(strings.TrimPrefix(msg.Subject(), k.metaPrefix()))
		object := Object{Name: string(name), Kind: ObjectJob, Stored: stored}
		if parts := strings.SplitN(object.Name, "/", 3); len(parts) == 3 {
			switch kind := ObjectKind(parts[0]); kind {
			case ObjectJob, ObjectResult, ObjectArtifact, ObjectWorkspace:
				object.Kind, object.JobID = kind, parts[1]
			}
		}
		if k.metaSubject(object.Name) == msg.Subject() {
			objects = append(objects, object)
		}
	})
	if err != nil {
		return nil, err
	}
	return objects, nil
}

// eachMetadata visits every object's metadata, or fails. The library's List waits for ever
// after metadata that does not parse, and can be cut short without an error.
func (k Bucket) eachMetadata(ctx context.Context, visit func(msg jetstream.Msg, stored time.Time)) error {
	stream, err := k.broker.streamNamed(ctx, k.stream(), k.queue)
	if err != nil {
		return err
	}
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		FilterSubject: k.metaPrefix() + ">", DeliverPolicy: jetstream.DeliverLastPerSubjectPolicy,
		AckPolicy: jetstream.AckNonePolicy, InactiveThreshold: listTimeout, MemoryStorage: true, Replicas: 1,
	})
	if err != nil {
		return err
	}
	info := consumer.CachedInfo()
	defer func() { _ = stream.DeleteConsumer(ctx, info.Name) }() // It expires anyway.
	var visited uint64
	for info.NumPending > 0 {
		// Each could be as large as a message.
		const batchSize = 32
		batch, err := consumer.FetchNoWait(batchSize)
		if err != nil {
			return err
		}
		var pending uint64
		for msg := range batch.Messages() {
			if meta, err := msg.Metadata(); err == nil {
				visit(msg, meta.Timestamp)
				visited, pending = visited+1, meta.NumPending
			}
		}
		if err = errors.Join(batch.Error(), ctx.Err()); err == nil && pending == 0 {
			info, err = consumer.Info(ctx)
		}
		if err != nil {
			return err
		}
	}
	if visited != info.Delivered.Consumer {
		return errors.New("part of the list of stored objects was lost on its way")
	}
	return nil
}

// BrokenUploads lists the uploads that stopped before they became objects, and have had no chunk
// since the given time. Their chunks take room, and no listing of objects shows them.
func (k Bucket) BrokenUploads(ctx context.Context, before time.Time) (uploads []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	// This opens a handle of its own, as Info changes the one that it is called on.
	stream, err := k.broker.js.Stream(ctx, k.stream())
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, unknownQueue(k.queue)
	}
	if err != nil {
		return nil, err
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(k.chunksPrefix()+">"))
	if err != nil || len(info.State.Subjects) == 0 {
		return nil, err
	}
	err = k.eachMetadata(ctx, func(msg jetstream.Msg, _ time.Time) {
		var object struct{ NUID string }
		_ = json.Unmarshal(msg.Data(), &object) // An object whose metadata does not parse owns no chunks.
		delete(info.State.Subjects, k.chunksPrefix()+object.NUID)
	})
	if err != nil {
		return nil, err
	}
	for subject := range info.State.Subjects {
		// A publisher can put a wildcard in a subject, and deleting by that would take other chunks too.
		upload := strings.TrimPrefix(subject, k.chunksPrefix())
		if !plainToken.MatchString(upload) {
			continue
		}
		last, err := k.stored(ctx, selector{Last: subject})
		if err != nil && !errors.Is(err, ErrNotFound) {
			return nil, err
		}
		if err == nil && last.Time.Before(before) {
			uploads = append(uploads, upload)
		}
	}
	return uploads, nil
}

// DeleteUpload removes the chunks of one of BrokenUploads.
func (k Bucket) DeleteUpload(ctx context.Context, upload string) error {
	stream, err := k.broker.streamNamed(ctx, k.stream(), k.queue)
	if err != nil {
		return err
	}
	return stream.Purge(ctx, jetstream.WithPurgeSubject(k.chunksPrefix()+upload))
}
