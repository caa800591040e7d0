// Package layers stores the layers of kept workspaces and templates, and keeps copies on the worker's disk.
//
// A layer is compressed with zstd, and lies in its queue's bucket in parts. Postgres has its hash, which is checked
// before anything reads it, and says who holds it.
//
// A job stores only what it changed, over its parent's layers. The upper ones are merged now and then, so a line of any length stays quick.
// In a cell, a workspace above 4 MB or 512 files is mounted, and a smaller one is copied in. A mounted file is copied when a job changes it,
// which parts it from its other hard links. Those copies have room beside the step's disk: in memory for a workspace of up to 256 MB,
// and otherwise on disk. A step that takes that room for new files fails with disk_full when it ends.
package layers

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

const (
	// partBytes bounds one object. The client sends an object without waiting, so NATS may hold all of it in memory.
	partBytes   = 16 << 20
	partTimeout = 2 * time.Minute
	// patience is how long a part is asked for again, while NATS is connected.
	patience = 30 * time.Second
)

// ErrLost reports a layer that no further try will bring back.
var ErrLost = errors.New("a stored layer is missing or damaged")

// Records is what layers need of Postgres.
type Records interface {
	AddLayer(ctx context.Context, holder store.Holder, layer store.Layer) error
	HoldLayers(ctx context.Context, holder store.Holder, layers []store.Layer) error
}

// Buckets is what they need of NATS.
type Buckets interface {
	Layers(queue string) broker.Bucket
	Check() error
}

// Store is one worker's way to the layers. It is safe for concurrent use.
type Store struct {
	Records Records
	Buckets Buckets
	// Dir holds the copies and drafts, as files with no name, which end with the process. It defaults to the temporary folder.
	Dir string
	// CacheBytes bounds the copies that nobody is reading.
	CacheBytes int64

	cache cache
}

// Close drops the copies.
func (s *Store) Close() { s.cache.trim(0) }

func objectName(id string, part int64) string { return id + "." + strconv.FormatInt(part, 10) }

// IDOf gives the layer that an object in a bucket of layers is part of.
func IDOf(object string) string {
	id, _, _ := strings.Cut(object, ".")
	return id
}

func keyOf(queue string, stored store.Layer) string {
	// The id is in it because an overlay refuses the same folder twice.
	sum := sha256.Sum256([]byte(queue + " " + stored.ID + " " + stored.SHA256))
	return hex.EncodeToString(sum[:])
}

// Mountable gives a list to a runtime. Nothing is fetched until a layer is opened.
func (s *Store) Mountable(queue string, list []store.Layer) (layers []runtimes.Layer) {
	for _, stored := range list {
		key := keyOf(queue, stored)
		layers = append(layers, runtimes.Layer{Key: key, Open: func(ctx context.Context) (io.ReadCloser, error) {
			cached, err := s.cache.get(ctx, key, s.CacheBytes, func() (*file, error) { return s.fetch(ctx, queue, stored) })
			if err != nil {
				return nil, err
			}
			defer cached.release()
			return cached.open()
		}})
	}
	return layers
}

// Flatten writes the workspace that a list makes, as an archive with no deletions.
func (s *Store) Flatten(ctx context.Context, to io.Writer, queue string, list []store.Layer) (layer.Size, error) {
	return layer.Merge(to, nil, sources(ctx, s.Mountable(queue, list)), s.Checked(runtimes.TreeWorkspace))
}

// Checked gives the options for streams whose size was bounded when they were written.
func (s *Store) Checked(tree runtimes.Tree) layer.Options {
	return layer.Options{Tree: tree, MaxBytes: 1 << 50, ScratchDir: s.Dir}
}

func sources(ctx context.Context, layers []runtimes.Layer) (all []layer.Source) {
	for _, one := range layers {
		all = append(all, func() (io.ReadCloser, error) { return one.Open(ctx) })
	}
	return all
}

// Bytes is the room that the workspace of a list takes.
func Bytes(list []store.Layer) (total int64) {
	for _, stored := range list {
		total += stored.Growth
	}
	return max(total, 0)
}

// Unpacked is the room that the layers take side by side, with all that the upper ones replace or delete.
func Unpacked(list []store.Layer) (total int64) {
	for _, stored := range list {
		total += stored.Bytes
	}
	return total
}

func (s *Store) fetch(ctx context.Context, queue string, stored store.Layer) (*file, error) {
	fetched, err := newFile(s.Dir)
	if err != nil {
		return nil, err
	}
	for start := int64(0); start < stored.StoredBytes && err == nil; start += partBytes {
		err = s.fetchPart(ctx, fetched, queue, objectName(stored.ID, start/partBytes), min(partBytes, stored.StoredBytes-start))
	}
	if err == nil {
		var sum string
		if sum, err = fetched.sum(); err == nil && sum != stored.SHA256 {
			err = fmt.Errorf("%w: %s does not match its hash", ErrLost, stored.ID)
		}
	}
	if err != nil {
		fetched.release()
		return nil, err
	}
	return fetched, nil
}

// fetchPart appends a part. It waits out an outage of NATS of any length.
func (s *Store) fetchPart(ctx context.Context, to *file, queue, name string, size int64) error {
	start, since := to.size, time.Now()
	_, err := backoff.Retry(ctx, func() (none struct{}, err error) {
		content, found, err := s.Buckets.Layers(queue).Open(ctx, name)
		if err == nil && found != size {
			err = broker.ErrObjectDamaged
		}
		if to.size = start; err == nil {
			_, err = io.CopyN(to, content, size)
		}
		switch {
		case errors.Is(err, broker.ErrNotFound), errors.Is(err, broker.ErrObjectDamaged):
			return none, backoff.Permanent(fmt.Errorf("%w: %s: %w", ErrLost, name, err))
		case s.Buckets.Check() != nil:
			since = time.Now()
		case errors.Is(err, spool.ErrWrite), time.Since(since) > patience:
			return none, backoff.Permanent(err)
		}
		return none, err
	}, backoff.WithMaxElapsedTime(0), backoff.WithBackOff(backoff.NewConstantBackOff(250*time.Millisecond)))
	if err != nil {
		return errors.Join(context.Cause(ctx), backoff.AsRetryError(err).LastErr)
	}
	return nil
}

// Put stores a draft, and keeps it as the worker's copy. After an error it goes on from where it stopped.
func (s *Store) Put(ctx context.Context, holder store.Holder, draft *Draft) error {
	addCtx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := s.Records.AddLayer(addCtx, holder, draft.Layer); err != nil {
		return err
	}
	for ; draft.sent < draft.StoredBytes; draft.sent += partBytes {
		ctx, cancel := context.WithTimeout(ctx, partTimeout)
		part := io.NewSectionReader(draft.file.data, draft.sent, min(partBytes, draft.StoredBytes-draft.sent))
		err := s.Buckets.Layers(holder.Queue).Put(ctx, objectName(draft.ID, draft.sent/partBytes), part)
		if cancel(); err != nil {
			return err
		}
	}
	s.cache.add(keyOf(holder.Queue, draft.Layer), draft.file, s.CacheBytes)
	return nil
}
