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

const objectsPrefix = "sandpit-"

// Bucket is one of a queue's two object stores.
type Bucket struct {
	broker      *Broker
	queue, name string
}

// Objects is the bucket of large jobs, results and artifacts, which the queue's publishers can write to.
func (b *Broker) Objects(queue string) Bucket { return Bucket{b, queue, objectsPrefix + queue} }

// Layers is the bucket of kept workspaces and templates. Its underscore keeps every queue's name from leading to it.
func (b *Broker) Layers(queue string) Bucket { return Bucket{b, queue, "sandpit_layers-" + queue} }

// PutObject stores content under name, in the queue's Objects.
func (b *Broker) PutObject(ctx context.Context, queue, name string, content io.Reader) error {
	return b.Objects(queue).Put(ctx, name, content)
}

// OpenObject reads one of the queue's Objects.
func (b *Broker) OpenObject(ctx context.Context, queue, name string) (content io.ReadCloser, size int64, err error) {
	return b.Objects(queue).Open(ctx, name)
}

// DeleteObject removes one of the queue's Objects.
func (b *Broker) DeleteObject(ctx context.Context, queue, name string) error {
	return b.Objects(queue).Delete(ctx, name)
}

func (k Bucket) stream() string { return "OBJ_" + k.name }

func (k Bucket) handle(ctx context.Context) (jetstream.ObjectStore, error) {
	b := k.broker
	if known, ok := b.buckets.Load(k.name); ok {
		return known.(jetstream.ObjectStore), nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	bucket, err := b.js.ObjectStore(ctx, k.name)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		return nil, unknownQueue(k.queue)
	}
	if err != nil {
		return nil, err
	}
	b.buckets.Store(k.name, bucket)
	return bucket, nil
}

// Put stores content under name.
func (k Bucket) Put(ctx context.Context, name string, content io.Reader) error {
	bucket, err := k.handle(ctx)
	if err != nil {
		return err
	}
	// Each chunk costs the server a sync.
	chunk := min(512<<10, k.broker.maxBodyBytes())
	meta := jetstream.ObjectMeta{Name: name, Opts: &jetstream.ObjectMetaOptions{ChunkSize: uint32(chunk)}}
	_, err = bucket.Put(ctx, meta, content)
	// Before it reads any content, the library gives up on a name whose present metadata does not parse.
	if errors.Is(err, jetstream.ErrBadObjectMeta) || errors.Is(err, nats.ErrBadHeaderMsg) {
		if err = k.Delete(ctx, name); err == nil {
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

// Delete succeeds if the object is already gone. The library's Delete would leave a tombstone,
// in whichever bucket the object's own metadata names.
func (k Bucket) Delete(ctx context.Context, name string) error {
	info, err := k.info(ctx, name)
	if err != nil && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrObjectDamaged) {
		return err
	}
	stream, err := k.broker.streamNamed(ctx, k.stream(), k.queue)
	if err == nil {
		err = stream.Purge(ctx, jetstream.WithPurgeSubject(k.metaSubject(name)))
	}
	if err != nil || !plainToken.MatchString(info.NUID) {
		return err
	}
	return k.DeleteUpload(ctx, info.NUID)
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
