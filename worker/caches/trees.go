package caches

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

// bucket has an underscore where each queue's has a hyphen, so no queue's name can lead to it.
const bucket = "sandpit_caches"

// trees holds each version's tar.
type trees struct{ js jetstream.JetStream }

func objectName(name, version string) string { return name + "/" + version }

// transferContext always has a deadline, or the NATS client would give a whole transfer the time of one request.
func transferContext(ctx context.Context, cache store.Cache) (context.Context, context.CancelFunc) {
	const slowestBytesPerSecond = 1 << 20
	return context.WithTimeout(ctx, 2*time.Minute+time.Duration(cache.Bytes/slowestBytesPerSecond)*time.Second)
}

// ensureBucket gives the bucket as many replicas as the best-kept queue has, so a cluster needs no setting for it.
func (t trees) ensureBucket(ctx context.Context) (jetstream.ObjectStore, error) {
	replicas := 1
	streams := t.js.ListStreams(ctx)
	for stream := range streams.Info() {
		if strings.HasPrefix(stream.Config.Name, "OBJ_sandpit") {
			replicas = max(replicas, stream.Config.Replicas)
		}
	}
	if err := streams.Err(); err != nil {
		return nil, err
	}
	stream, err := t.js.Stream(ctx, "OBJ_"+bucket)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return broker.CreateBucket(ctx, t.js, jetstream.ObjectStoreConfig{Bucket: bucket, Replicas: replicas})
	}
	if err != nil {
		return nil, err
	}
	// Only the replicas change, so that the bucket keeps its cap.
	if config := stream.CachedInfo().Config; config.Replicas != replicas {
		config.Replicas = replicas
		if _, err := t.js.UpdateStream(ctx, config); err != nil {
			return nil, err
		}
	}
	return t.js.ObjectStore(ctx, bucket)
}

func (t trees) put(ctx context.Context, cache store.Cache, tree io.Reader) error {
	objects, err := t.ensureBucket(ctx)
	if err != nil {
		return err
	}
	// Storing the same tree again would pull the old chunks from under a reader.
	if t.check(ctx, cache) == nil {
		return nil
	}
	ctx, cancel := transferContext(ctx, cache)
	defer cancel()
	// Each chunk costs the server a sync.
	chunk := uint32(min(512<<10, t.js.Conn().MaxPayload()/2))
	meta := jetstream.ObjectMeta{Name: objectName(cache.Name, cache.Version), Opts: &jetstream.ObjectMetaOptions{ChunkSize: chunk}}
	_, err = objects.Put(ctx, meta, tree)
	return err
}

func (t trees) check(ctx context.Context, cache store.Cache) error {
	tree, err := t.opener(cache)(ctx)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, tree)
	return errors.Join(err, tree.Close())
}

func (t trees) opener(cache store.Cache) func(context.Context) (io.ReadCloser, error) {
	return func(ctx context.Context) (io.ReadCloser, error) {
		ctx, cancel := transferContext(ctx, cache)
		var object io.ReadCloser
		objects, err := t.js.ObjectStore(ctx, bucket)
		if err == nil {
			object, err = objects.Get(ctx, objectName(cache.Name, cache.Version))
		}
		if err != nil {
			cancel()
			return nil, fmt.Errorf("read the cache %s@%s from NATS: %w", cache.Name, cache.Version, err)
		}
		return &checkedTree{object: object, cancel: cancel, cache: cache, left: cache.Bytes, sum: sha256.New()}, nil
	}
}

// remove deletes one version's tar, or with no version all of the name's.
func (t trees) remove(ctx context.Context, name, version string) error {
	objects, err := t.js.ObjectStore(ctx, bucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	infos, err := objects.List(ctx)
	if err != nil && !errors.Is(err, jetstream.ErrNoObjectsFound) {
		return err
	}
	for _, info := range infos {
		if strings.HasPrefix(info.Name, objectName(name, version)) {
			if err := objects.Delete(ctx, info.Name); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkedTree holds the last bytes back unless the whole matches the version in Postgres.
// An error at the end of the stream would come too late, as a tar reader stops before that.
type checkedTree struct {
	object io.ReadCloser
	cancel context.CancelFunc
	cache  store.Cache
	left   int64
	sum    hash.Hash
}

func (c *checkedTree) Read(data []byte) (int, error) {
	if c.left > 0 {
		n, err := c.object.Read(data[:min(int64(len(data)), c.left)])
		c.sum.Write(data[:n])
		c.left -= int64(n)
		if c.left > 0 && !errors.Is(err, io.EOF) {
			return n, err
		}
		if versionOf(c.sum) == c.cache.Version {
			return n, nil
		}
	}
	if versionOf(c.sum) == c.cache.Version {
		return 0, io.EOF
	}
	return 0, fmt.Errorf("the cache %s@%s is damaged in NATS; fill it again", c.cache.Name, c.cache.Version)
}

func (c *checkedTree) Close() error {
	defer c.cancel()
	return c.object.Close()
}
