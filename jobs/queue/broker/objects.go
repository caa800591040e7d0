package broker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Errors of the object store.
var (
	ErrBucketFull     = errors.New("the queue's object store is full")
	ErrObjectTooLarge = errors.New("the stored object is too large")
	// ErrObjectDamaged reports an object whose content is missing or does not match its digest.
	ErrObjectDamaged = errors.New("the stored object is damaged")
)

// ObjectKind is the first part of a stored object's name; the second is its job's id.
type ObjectKind string

// The kinds of object that Sandpit stores. Plain clients may give their jobs any other name.
const (
	ObjectJob       ObjectKind = "job"
	ObjectResult    ObjectKind = "result"
	ObjectArtifact  ObjectKind = "artifact"
	ObjectWorkspace ObjectKind = "workspace"
)

// Name names one of a job's objects of this kind.
func (k ObjectKind) Name(id, part string) string { return string(k) + "/" + id + "/" + part }

func bucketName(queue string) string   { return "sandpit-" + queue }
func bucketStream(queue string) string { return "OBJ_" + bucketName(queue) }

func (b *Broker) bucket(ctx context.Context, queue string) (jetstream.ObjectStore, error) {
	if known, ok := b.buckets.Load(queue); ok {
		return known.(jetstream.ObjectStore), nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	bucket, err := b.js.ObjectStore(ctx, bucketName(queue))
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		return nil, unknownQueue(queue)
	}
	if err != nil {
		return nil, err
	}
	b.buckets.Store(queue, bucket)
	return bucket, nil
}

// PutObject stores content under name, in the queue's bucket.
func (b *Broker) PutObject(ctx context.Context, queue, name string, content io.Reader) error {
	bucket, err := b.bucket(ctx, queue)
	if err != nil {
		return err
	}
	// Each chunk costs the server a sync.
	chunk := min(512<<10, b.maxBodyBytes())
	meta := jetstream.ObjectMeta{Name: name, Opts: &jetstream.ObjectMetaOptions{ChunkSize: uint32(chunk)}}
	_, err = bucket.Put(ctx, meta, content)
	// Before it reads any content, the library gives up on a name whose present metadata does not parse.
	if errors.Is(err, jetstream.ErrBadObjectMeta) || errors.Is(err, nats.ErrBadHeaderMsg) {
		if err = b.DeleteObject(ctx, queue, name); err == nil {
			_, err = bucket.Put(ctx, meta, content)
		}
	}
	if isFull(err) {
		return fmt.Errorf("%w: %w", ErrBucketFull, err)
	}
	return err
}

// isLost reports an object that no further try will bring back.
func isLost(err error) bool {
	return errors.Is(err, ErrNotFound) || errors.Is(err, ErrObjectDamaged) || errors.Is(err, ErrObjectTooLarge)
}

// DeleteObject succeeds if the object is already gone. The library's Delete would leave a tombstone,
// in whichever bucket the object's own metadata names.
func (b *Broker) DeleteObject(ctx context.Context, queue, name string) error {
	info, err := b.objectInfo(ctx, queue, name)
	if err != nil && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrObjectDamaged) {
		return err
	}
	stream, err := b.streamNamed(ctx, bucketStream(queue), queue)
	if err == nil {
		err = stream.Purge(ctx, jetstream.WithPurgeSubject(metaSubject(queue, name)))
	}
	if err != nil || !plainToken.MatchString(info.NUID) {
		return err
	}
	return b.DeleteUpload(ctx, queue, info.NUID)
}

// PointedObject returns the name in a body of the form {"object": "<name>"}, or "".
func PointedObject(body []byte) string {
	const longestPointer = 4096
	if len(body) > longestPointer || !bytes.Contains(body, []byte(`"object"`)) {
		return ""
	}
	var fields map[string]string
	if json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &fields) != nil || len(fields) != 1 {
		return ""
	}
	return fields["object"]
}

// isFull tells a stream's or the server's size limit from other faults, which share its error code.
func isFull(err error) bool {
	var api *jetstream.APIError
	if !errors.As(err, &api) {
		return false
	}
	for _, sign := range []string{"maximum messages", "maximum bytes", "insufficient resources", "resource limits exceeded"} {
		if strings.Contains(api.Description, sign) {
			return true
		}
	}
	return false
}
