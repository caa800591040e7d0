package layers

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"sync"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
)

// Draft is a layer that so far lies only on this worker's disk. An outage of NATS cannot cost it.
type Draft struct {
	store.Layer
	file *file
	// sent counts the bytes that are in the bucket.
	sent  int64
	close sync.Once
}

// Draft keeps the layer that write writes, and checks that it is one. The caller closes it.
func (s *Store) Draft(write func(to io.Writer) error) (*Draft, error) {
	content, err := newFile(s.Dir)
	if err != nil {
		return nil, err
	}
	var size layer.Size
	hash, checked := sha256.New(), make(chan error, 1)
	toCheck, forCheck := io.Pipe()
	go func() {
		err := Compress(io.MultiWriter(content, hash), func(to io.Writer) (err error) {
			size, err = layer.Measure(io.TeeReader(toCheck, to), s.Checked(runtimes.TreeRoot))
			return err
		})
		// A sandbox must be read to its end, or it is of no more use.
		_, _ = io.Copy(io.Discard, toCheck)
		checked <- err
	}()
	err = write(forCheck)
	forCheck.CloseWithError(err)
	if err = cmp.Or(err, <-checked); err != nil {
		content.release()
		return nil, err
	}
	return &Draft{file: content, Layer: store.Layer{
		ID: rand.Text(), SHA256: hex.EncodeToString(hash.Sum(nil)), StoredBytes: content.size,
		Bytes: size.Bytes, Growth: size.Bytes - size.Hidden, Entries: size.Entries,
	}}, nil
}

// Mountable gives the draft to a runtime, under the key that it has once it is stored. It can be opened until Close.
func (d *Draft) Mountable(queue string) runtimes.Layer {
	return runtimes.Layer{Key: keyOf(queue, d.Layer), Open: func(context.Context) (io.ReadCloser, error) { return d.Open() }}
}

// Open gives the tar stream.
func (d *Draft) Open() (io.ReadCloser, error) { return d.file.open() }

// Close may be called twice, or on nil.
func (d *Draft) Close() {
	if d != nil {
		d.close.Do(d.file.release)
	}
}
