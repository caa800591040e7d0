// Package caches keeps read-only package caches for npm, pip, cargo and Go.
//
// A Filler runs the tool in a sandbox and takes what it downloaded. The Catalog stores that tree as a tar
// in NATS, named by its hash, and lists it in Postgres, so every replica can mount it.
package caches

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

var (
	validName    = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)
	validVersion = regexp.MustCompile(fmt.Sprintf(`^[0-9a-f]{%d}$`, versionLength))
)

// Store is what a catalog needs of Postgres.
type Store interface {
	AddCache(ctx context.Context, cache store.Cache) (store.Cache, error)
	Cache(ctx context.Context, name, version string) (store.Cache, error)
	Caches(ctx context.Context) ([]store.Cache, error)
	RemoveCache(ctx context.Context, name, version string) (versions []string, err error)
}

// Catalog is a deployment's caches. It is safe for concurrent use.
type Catalog struct {
	store    Store
	archives archives
}

// New does no I/O. The first fill makes the bucket.
func New(db Store, js jetstream.JetStream) *Catalog {
	return &Catalog{store: db, archives: archives{js: js}}
}

// Resolve finds the caches that a job names, each as name or name@version. A name that cannot be used gives a
// *jobs.InvalidError. Given a step's allowed hosts and own variables, env adds the variables that point the tools at the caches.
func (c *Catalog) Resolve(ctx context.Context, names []string) (mounts []runtimes.Cache, env func(allow, own []string) []string, err error) {
	var found []store.Cache
	for _, reference := range names {
		cache, err := c.find(ctx, reference)
		if err != nil {
			return nil, nil, err
		}
		repeated, err := checkCombination(found, cache)
		if err != nil {
			return nil, nil, err
		}
		if !repeated {
			found = append(found, cache)
			mounts = append(mounts, runtimes.Cache{Name: cache.Name, Version: cache.Version, Open: c.archives.opener(cache)})
		}
	}
	return mounts, func(allow, own []string) []string { return stepEnv(found, allow, own) }, nil
}

func (c *Catalog) find(ctx context.Context, reference string) (store.Cache, error) {
	name, version, err := parseReference(reference)
	if err != nil {
		return store.Cache{}, invalid("%v", err)
	}
	cache, err := c.store.Cache(ctx, name, version)
	if errors.Is(err, store.ErrNotFound) {
		return cache, invalid("%v", unknown(reference))
	}
	if err != nil {
		return cache, fmt.Errorf("look up the cache %s: %w", reference, err)
	}
	if _, known := toolNamed(cache.Tool); !known {
		return cache, invalid("%q is a cache for %s, which this version of Sandpit does not know", name, cache.Tool)
	}
	return cache, nil
}

func checkCombination(found []store.Cache, cache store.Cache) (repeated bool, err error) {
	tool, _ := toolNamed(cache.Tool)
	for _, other := range found {
		switch {
		case other.Name == cache.Name && other.Version == cache.Version:
			return true, nil
		case other.Name == cache.Name:
			return false, invalid("%q is named in two versions", cache.Name)
		case other.Tool == cache.Tool && !tool.readsSeveral:
			return false, invalid("%q and %q are both for %s, which reads only one cache", other.Name, cache.Name, cache.Tool)
		}
	}
	return false, nil
}

// List gives every version of every cache, by name, the current version first.
func (c *Catalog) List(ctx context.Context) ([]store.Cache, error) { return c.store.Caches(ctx) }

// Remove deletes name@version, or every version of a name, and returns the versions.
// A sandbox that has one mounted keeps it.
func (c *Catalog) Remove(ctx context.Context, reference string) (versions []string, err error) {
	name, version, err := parseReference(reference)
	if err != nil {
		return nil, err
	}
	// The rows go first, so that no job is given a cache whose tree is gone.
	if versions, err = c.store.RemoveCache(ctx, name, version); err != nil {
		return nil, err
	}
	if err := c.archives.remove(ctx, name, version); err != nil {
		return versions, fmt.Errorf("jobs no longer get %s, but its room in NATS is not freed; remove it again: %w", reference, err)
	}
	if len(versions) == 0 {
		return nil, unknown(reference)
	}
	return versions, nil
}

// CheckName reports what is wrong with the name for a new cache.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("a cache's name is 1 to 64 of A-Z a-z 0-9 _ -, not %.100q", name)
	}
	return nil
}

func parseReference(reference string) (name, version string, err error) {
	name, version, pinned := strings.Cut(reference, "@")
	if pinned && !validVersion.MatchString(version) {
		return "", "", fmt.Errorf("%.100q has no valid version: that is the %d hex digits that `sandpit cache list` shows", reference, versionLength)
	}
	return name, version, CheckName(name)
}

func unknown(reference string) error {
	return fmt.Errorf("there is no cache %q; `sandpit cache list` shows those that are filled", reference)
}

func invalid(format string, args ...any) error {
	return &jobs.InvalidError{Field: "caches", Problem: fmt.Sprintf(format, args...)}
}

// add stores the cache that is in an exported workspace. It is spooled first, as its name is its hash.
func (c *Catalog) add(ctx context.Context, cache store.Cache, workspace io.Reader) (_ store.Cache, err error) {
	var packed spool.Spool
	defer packed.Close()
	if cache.Version, err = pack(&packed, workspace); err != nil {
		return cache, err
	}
	// An export can still fail after its last entry.
	if _, err := io.Copy(io.Discard, workspace); err != nil {
		return cache, err
	}
	cache.Bytes = packed.Size()
	if err := c.archives.put(ctx, cache, packed.Section(0)); err != nil {
		return cache, fmt.Errorf("store the cache in NATS: %w", err)
	}
	return c.store.AddCache(ctx, cache)
}

// bucket has an underscore where each queue's has a hyphen, so no queue's name can lead to it.
const bucket = "sandpit_caches"

// archives keeps the tar of each version in a bucket of NATS.
type archives struct{ js jetstream.JetStream }

func objectName(name, version string) string { return name + "/" + version }

// transferContext always has a deadline, or the NATS client would give a whole transfer the time of one request.
func transferContext(ctx context.Context, cache store.Cache) (context.Context, context.CancelFunc) {
	const slowestBytesPerSecond = 1 << 20
	return context.WithTimeout(ctx, 2*time.Minute+time.Duration(cache.Bytes/slowestBytesPerSecond)*time.Second)
}

// ensureBucket gives the bucket as many replicas as the most replicated queue has, so a cluster needs no setting for it.
func (a archives) ensureBucket(ctx context.Context) (jetstream.ObjectStore, error) {
	replicas := 1
	streams := a.js.ListStreams(ctx)
	for stream := range streams.Info() {
		if strings.HasPrefix(stream.Config.Name, "OBJ_sandpit") {
			replicas = max(replicas, stream.Config.Replicas)
		}
	}
	if err := streams.Err(); err != nil {
		return nil, err
	}
	stream, err := a.js.Stream(ctx, "OBJ_"+bucket)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return broker.CreateBucket(ctx, a.js, jetstream.ObjectStoreConfig{Bucket: bucket, Replicas: replicas})
	}
	if err != nil {
		return nil, err
	}
	// Only the replicas change, so that the bucket keeps its cap.
	if config := stream.CachedInfo().Config; config.Replicas != replicas {
		config.Replicas = replicas
		if _, err := a.js.UpdateStream(ctx, config); err != nil {
			return nil, err
		}
	}
	return a.js.ObjectStore(ctx, bucket)
}

func (a archives) put(ctx context.Context, cache store.Cache, tree io.Reader) error {
	objects, err := a.ensureBucket(ctx)
	if err != nil {
		return err
	}
	// Storing the same tree again would delete the old chunks while a worker may be reading them.
	if a.check(ctx, cache) == nil {
		return nil
	}
	ctx, cancel := transferContext(ctx, cache)
	defer cancel()
	// Each chunk costs the server a sync.
	chunk := uint32(min(512<<10, a.js.Conn().MaxPayload()/2))
	meta := jetstream.ObjectMeta{Name: objectName(cache.Name, cache.Version), Opts: &jetstream.ObjectMetaOptions{ChunkSize: chunk}}
	_, err = objects.Put(ctx, meta, tree)
	return err
}

func (a archives) check(ctx context.Context, cache store.Cache) error {
	tree, err := a.opener(cache)(ctx)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, tree)
	return errors.Join(err, tree.Close())
}

func (a archives) opener(cache store.Cache) func(context.Context) (io.ReadCloser, error) {
	return func(ctx context.Context) (io.ReadCloser, error) {
		ctx, cancel := transferContext(ctx, cache)
		var object io.ReadCloser
		objects, err := a.js.ObjectStore(ctx, bucket)
		if err == nil {
			object, err = objects.Get(ctx, objectName(cache.Name, cache.Version))
		}
		if err != nil {
			cancel()
			return nil, fmt.Errorf("read the cache %s@%s from NATS: %w", cache.Name, cache.Version, err)
		}
		return &verifyingReader{object: object, cancel: cancel, cache: cache, left: cache.Bytes, sum: sha256.New()}, nil
	}
}

// remove deletes one version's tar, or with no version all of the name's.
func (a archives) remove(ctx context.Context, name, version string) error {
	objects, err := a.js.ObjectStore(ctx, bucket)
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

// verifyingReader holds the last bytes back unless the whole matches the version in Postgres.
// An error at the end of the stream would come too late, as a tar reader stops before that.
type verifyingReader struct {
	object io.ReadCloser
	cancel context.CancelFunc
	cache  store.Cache
	left   int64
	sum    hash.Hash
}

func (r *verifyingReader) Read(data []byte) (int, error) {
	if r.left > 0 {
		n, err := r.object.Read(data[:min(int64(len(data)), r.left)])
		r.sum.Write(data[:n])
		r.left -= int64(n)
		if r.left > 0 && !errors.Is(err, io.EOF) {
			return n, err
		}
		if versionOf(r.sum) == r.cache.Version {
			return n, nil
		}
	}
	if versionOf(r.sum) == r.cache.Version {
		return 0, io.EOF
	}
	return 0, fmt.Errorf("the cache %s@%s is damaged in NATS; fill it again", r.cache.Name, r.cache.Version)
}

func (r *verifyingReader) Close() error {
	defer r.cancel()
	return r.object.Close()
}
