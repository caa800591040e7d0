package broker

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"regexp"

	"github.com/nats-io/nats.go/jetstream"
)

var plainToken = regexp.MustCompile(`^[\w-]{1,64}$`)

func (k Bucket) metaPrefix() string   { return "$O." + k.name + ".M." }
func (k Bucket) chunksPrefix() string { return "$O." + k.name + ".C." }

func (k Bucket) metaSubject(name string) string {
	return k.metaPrefix() + base64.URLEncoding.EncodeToString([]byte(name))
}

func (k Bucket) stored(ctx context.Context, which selector) (*jetstream.RawStreamMsg, error) {
	return k.broker.stored(ctx, k.stream(), k.queue, which)
}

// info reads an object's metadata, which any publisher can write, and so is not trusted.
func (k Bucket) info(ctx context.Context, name string) (info jetstream.ObjectInfo, err error) {
	msg, err := k.stored(ctx, selector{Last: k.metaSubject(name)})
	if err == nil && json.Unmarshal(msg.Data, &info) != nil {
		err = ErrObjectDamaged
	}
	return info, err
}

// Open reads an object. It follows no link, as one could lead to another queue.
func (k Bucket) Open(ctx context.Context, name string) (content io.ReadCloser, size int64, err error) {
	info, err := k.info(ctx, name)
	switch {
	case err != nil:
		return nil, 0, err
	case info.Deleted || (info.Opts != nil && info.Opts.Link != nil):
		return nil, 0, ErrNotFound
	case int64(info.Size) < 0 || !plainToken.MatchString(info.NUID):
		return nil, 0, ErrObjectDamaged
	}
	digest, err := jetstream.DecodeObjectDigest(info.Digest)
	if err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrObjectDamaged, err)
	}
	return io.NopCloser(&objectReader{
		ctx: ctx, bucket: k, subject: k.chunksPrefix() + info.NUID,
		left: int64(info.Size), hash: sha256.New(), digest: digest,
	}), int64(info.Size), nil
}

// objectReader asks for one chunk at a time. The library's reader has one deadline for the whole
// object, cannot be cancelled, and waits out that deadline if a chunk is missing.
type objectReader struct {
	ctx     context.Context
	bucket  Bucket
	subject string
	seq     uint64
	left    int64
	chunk   []byte
	hash    hash.Hash
	digest  []byte
}

func (r *objectReader) Read(p []byte) (int, error) {
	for len(r.chunk) == 0 {
		if r.left == 0 {
			return 0, io.EOF
		}
		if err := r.fetch(); err != nil {
			return 0, err
		}
	}
	n := copy(p, r.chunk)
	r.chunk = r.chunk[n:]
	return n, nil
}

func (r *objectReader) fetch() error {
	msg, err := r.bucket.stored(r.ctx, selector{Seq: r.seq + 1, Next: r.subject})
	if errors.Is(err, ErrNotFound) {
		return fmt.Errorf("%w: part of it is missing", ErrObjectDamaged)
	}
	if err != nil {
		return err
	}
	r.hash.Write(msg.Data)
	// The last chunk is held back unless the whole is right, as not every reader goes on to the end.
	left := r.left - int64(len(msg.Data))
	if left < 0 || (left == 0 && !bytes.Equal(r.hash.Sum(nil), r.digest)) {
		return fmt.Errorf("%w: it does not match its digest", ErrObjectDamaged)
	}
	r.seq, r.left, r.chunk = msg.Sequence, left, msg.Data
	return nil
}

func (b *Broker) readObject(ctx context.Context, queue, name string, maxBytes int64, read func(content io.Reader, size int64) error) error {
	content, size, err := b.OpenObject(ctx, queue, name)
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	if size > maxBytes {
		return ErrObjectTooLarge
	}
	return read(content, size)
}
