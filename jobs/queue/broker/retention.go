package broker

import (
	"context"
	"errors"
	"maps"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// ResultRetention is how long the queue's stream keeps a result; 0 is for ever.
func (b *Broker) ResultRetention(ctx context.Context, queue string) (time.Duration, error) {
	stream, err := b.js.Stream(ctx, resultsChannel.stream(queue))
	if err != nil {
		return 0, err
	}
	return stream.CachedInfo().Config.MaxAge, nil
}

func chunksPrefix(queue string) string { return "$O." + bucketName(queue) + ".C." }

// BrokenUploads lists the uploads that stopped before they became objects, and have had no chunk
// since the given time. Their chunks take room, and no listing of objects shows them.
func (b *Broker) BrokenUploads(ctx context.Context, queue string, before time.Time) (uploads []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	// A handle of its own: Info changes the one that it is called on.
	stream, err := b.js.Stream(ctx, bucketStream(queue))
	if err != nil {
		return nil, err
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(">"))
	if err != nil || len(info.State.Subjects) == 0 {
		return nil, err
	}
	bucket, err := b.bucket(ctx, queue)
	if err != nil {
		return nil, err
	}
	objects, err := bucket.List(ctx, jetstream.ListObjectsShowDeleted())
	if err != nil && !errors.Is(err, jetstream.ErrNoObjectsFound) {
		return nil, err
	}
	subjects := len(info.State.Subjects)
	maps.DeleteFunc(info.State.Subjects, func(subject string, _ uint64) bool { return !strings.HasPrefix(subject, chunksPrefix(queue)) })
	// A listing that is cut short gives no error, and would make whole objects look broken.
	if described := subjects - len(info.State.Subjects); len(objects) < described {
		return nil, nil
	}
	for _, object := range objects {
		delete(info.State.Subjects, chunksPrefix(queue)+object.NUID)
	}
	for subject := range info.State.Subjects {
		last, err := stream.GetLastMsgForSubject(ctx, subject)
		if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil, err
		}
		if err == nil && last.Time.Before(before) {
			uploads = append(uploads, subject[len(chunksPrefix(queue)):])
		}
	}
	return uploads, nil
}

// DeleteUpload removes the chunks of one of BrokenUploads.
func (b *Broker) DeleteUpload(ctx context.Context, queue, upload string) error {
	stream, err := b.streamNamed(ctx, bucketStream(queue), queue)
	if err != nil {
		return err
	}
	return stream.Purge(ctx, jetstream.WithPurgeSubject(chunksPrefix(queue)+upload))
}
