package broker

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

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

// Object describes a stored object.
type Object struct {
	Name string
	// Kind and JobID are read from the name. A name of a client's own counts as ObjectJob, with no JobID.
	Kind   ObjectKind
	JobID  string
	Size   int64
	Stored time.Time
}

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
	chunk := min(512<<10, b.room())
	_, err = bucket.Put(ctx, jetstream.ObjectMeta{Name: name, Opts: &jetstream.ObjectMetaOptions{ChunkSize: uint32(chunk)}}, content)
	if isFull(err) {
		return fmt.Errorf("%w: %w", ErrBucketFull, err)
	}
	return err
}

// putByContent stores data under a name made from its hash, so a repeat replaces nothing that a reader needs.
func (b *Broker) putByContent(ctx context.Context, kind ObjectKind, queue, id string, data []byte) (string, error) {
	bucket, err := b.bucket(ctx, queue)
	if err != nil {
		return "", err
	}
	hash := sha256.Sum256(data)
	// The hour in the name keeps a repeat from leaning on an object that is about to expire.
	name := kind.Name(id, time.Now().UTC().Format("2006010215-")+hex.EncodeToString(hash[:12]))
	if _, err := bucket.GetInfo(ctx, name); !errors.Is(err, jetstream.ErrObjectNotFound) {
		return name, err
	}
	return name, b.PutObject(ctx, queue, name, bytes.NewReader(data))
}

// OpenObject reads an object of the queue's bucket. It follows no link, as one could lead to another queue.
func (b *Broker) OpenObject(ctx context.Context, queue, name string) (content io.ReadCloser, size int64, err error) {
	bucket, err := b.bucket(ctx, queue)
	if err != nil {
		return nil, 0, err
	}
	info, err := bucket.GetInfo(ctx, name)
	if errors.Is(err, jetstream.ErrObjectNotFound) || (err == nil && info.Opts != nil && info.Opts.Link != nil) {
		return nil, 0, ErrNotFound
	}
	if err != nil {
		return nil, 0, damaged(err)
	}
	object, err := bucket.Get(ctx, name)
	if errors.Is(err, jetstream.ErrObjectNotFound) {
		return nil, 0, ErrNotFound
	}
	if err != nil {
		return nil, 0, damaged(err)
	}
	if opened, err := object.Info(); err != nil || opened.NUID != info.NUID || opened.Bucket != info.Bucket {
		return nil, 0, errors.Join(ErrObjectDamaged, object.Close())
	}
	return &objectReader{ReadCloser: object, broker: b, reconnects: b.conn.Stats().Reconnects}, int64(info.Size), nil
}

func damaged(err error) error {
	for _, sign := range []error{jetstream.ErrBadObjectMeta, jetstream.ErrDigestMismatch, jetstream.ErrInvalidDigestFormat} {
		if errors.Is(err, sign) {
			return fmt.Errorf("%w: %w", ErrObjectDamaged, err)
		}
	}
	return err
}

// objectReader gives up on an object whose chunks never come; the library would wait for ever.
type objectReader struct {
	io.ReadCloser
	broker     *Broker
	reconnects uint64
}

func (r *objectReader) Read(p []byte) (int, error) {
	const patience = 30 * time.Second
	for began := time.Now(); time.Since(began) < patience; {
		if n, err := r.ReadCloser.Read(p); n > 0 || err != nil || len(p) == 0 {
			return n, damaged(err)
		}
	}
	if r.broker.Check() != nil || r.broker.conn.Stats().Reconnects != r.reconnects {
		return 0, ErrDisconnected
	}
	return 0, fmt.Errorf("%w: part of it is missing", ErrObjectDamaged)
}

func (b *Broker) readObject(ctx context.Context, queue, name string, maxBytes int64) ([]byte, error) {
	content, size, err := b.OpenObject(ctx, queue, name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = content.Close() }()
	if size < 0 || size > maxBytes {
		return nil, ErrObjectTooLarge
	}
	data := bytes.NewBuffer(make([]byte, 0, size+bytes.MinRead))
	if _, err := data.ReadFrom(io.LimitReader(content, size+1)); err != nil {
		return nil, err
	}
	if int64(data.Len()) != size {
		return nil, ErrObjectDamaged
	}
	return data.Bytes(), nil
}

// Objects lists a queue's bucket.
func (b *Broker) Objects(ctx context.Context, queue string) ([]Object, error) {
	bucket, err := b.bucket(ctx, queue)
	if err != nil {
		return nil, err
	}
	infos, err := bucket.List(ctx)
	if err != nil && !errors.Is(err, jetstream.ErrNoObjectsFound) {
		return nil, err
	}
	objects := make([]Object, len(infos))
	for i, info := range infos {
		objects[i] = Object{Name: info.Name, Kind: ObjectJob, Size: int64(info.Size), Stored: info.ModTime}
		if parts := strings.SplitN(info.Name, "/", 3); len(parts) == 3 {
			switch kind := ObjectKind(parts[0]); kind {
			case ObjectJob, ObjectResult, ObjectArtifact, ObjectWorkspace:
				objects[i].Kind, objects[i].JobID = kind, parts[1]
			}
		}
	}
	return objects, nil
}

// DeleteObject removes an object and its tombstone. It succeeds if the object is already gone.
func (b *Broker) DeleteObject(ctx context.Context, queue, name string) error {
	bucket, err := b.bucket(ctx, queue)
	if err != nil {
		return err
	}
	if err := bucket.Delete(ctx, name); err != nil && !errors.Is(err, jetstream.ErrObjectNotFound) {
		return err
	}
	stream, err := b.streamNamed(ctx, bucketStream(queue), queue)
	if err != nil {
		return err
	}
	tombstone := "$O." + bucketName(queue) + ".M." + base64.URLEncoding.EncodeToString([]byte(name))
	return stream.Purge(ctx, jetstream.WithPurgeSubject(tombstone))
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
