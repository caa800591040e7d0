// Package upload takes in JSON request bodies under bounds on their size, their nesting, and the
// memory of all together. A large body waits on disk until it is whole and there is room to decode it,
// so neither a slow sender nor an endless one holds memory.
package upload

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// Why a body is refused.
var (
	ErrTooLarge = errors.New("the body is too large")
	ErrTooDeep  = fmt.Errorf("the body nests deeper than %d levels", MaxDepth)
	ErrTooMany  = fmt.Errorf("the body has more than %d JSON values", MaxValues)
	ErrBusy     = errors.New("the gateway has no room for another large body or answer just now")
	// ErrBroken wraps the error of a body that could not be read to its end.
	ErrBroken = errors.New("the body did not arrive whole")
)

const (
	// smallBytes is about what a connection costs anyway.
	smallBytes = 8 << 10
	// turns is how many bodies are worked on at once. Decoding multiplies even a small one, and callers come in bursts.
	turns = 64
	// diskFactor is how much more may wait on disk than may be in memory.
	diskFactor     = 16
	leastDiskBytes = 256 << 20
)

// Dock is safe for concurrent use.
type Dock struct {
	memory      *Room
	disk, turns *semaphore.Weighted
}

// NewDock lets memoryBytes of large bodies be in memory at once. A larger one is taken alone.
// A body that finds no room within patience gets ErrBusy.
func NewDock(memoryBytes int64, patience time.Duration) (*Dock, error) {
	file, err := namelessFile()
	if err != nil {
		return nil, fmt.Errorf("large request bodies need a directory to wait in; set TMPDIR to a writable one: %w", err)
	}
	return &Dock{
		memory: newRoom(memoryBytes, memoryBytes, patience),
		turns:  semaphore.NewWeighted(turns),
		disk:   semaphore.NewWeighted(max(diskFactor*memoryBytes, leastDiskBytes)),
	}, file.Close()
}

func namelessFile() (*os.File, error) {
	file, err := os.CreateTemp("", "sandpit-body-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Body is a whole body, with a turn to work on it. Close it before any long wait: what is kept through one belongs in a Room.
type Body struct {
	// Content reads the body until Close.
	Content *io.SectionReader
	release func()
}

// Close gives back the turn, the memory and the disk.
func (b *Body) Close() {
	b.release()
}

// Receive takes in a body whose declared length is -1 if unknown.
func (d *Dock) Receive(ctx context.Context, holder string, body io.Reader, declared, limit int64) (Body, error) {
	if declared > limit {
		return Body{}, tooLarge(limit)
	}
	checked := &checkedReader{body: body, limit: limit}
	head := bytes.NewBuffer(make([]byte, 0, min(max(declared, 0), smallBytes)+bytes.MinRead))
	if _, err := head.ReadFrom(io.LimitReader(checked, smallBytes+1)); err != nil {
		return Body{}, err
	}
	if head.Len() > smallBytes {
		return d.receiveLarge(ctx, holder, io.MultiReader(head, checked))
	}
	received, err := d.admit(ctx, holder, int64(head.Len()))
	received.Content = io.NewSectionReader(bytes.NewReader(head.Bytes()), 0, int64(head.Len()))
	return received, err
}

func (d *Dock) receiveLarge(ctx context.Context, holder string, body io.Reader) (Body, error) {
	file, err := namelessFile()
	if err != nil {
		return Body{}, err
	}
	spool := &meteredWriter{to: file, room: d.disk}
	discard := func() {
		_ = file.Close() // Nothing in it is wanted any more.
		d.disk.Release(spool.taken)
	}
	var admitted Body
	if _, err = io.Copy(spool, body); err == nil {
		admitted, err = d.admit(ctx, holder, spool.taken)
	}
	if err != nil {
		discard()
		return Body{}, err
	}
	return Body{Content: io.NewSectionReader(file, 0, spool.taken), release: sync.OnceFunc(func() {
		discard()
		admitted.Close()
	})}, nil
}

// admit takes the memory first, so that large bodies which wait for it hold up no small one.
func (d *Dock) admit(ctx context.Context, holder string, size int64) (Body, error) {
	release, err := d.memory.Reserve(ctx, holder, size)
	if err != nil {
		return Body{}, err
	}
	if err := d.turns.Acquire(ctx, 1); err != nil {
		release()
		return Body{}, context.Cause(ctx)
	}
	return Body{release: sync.OnceFunc(func() {
		d.turns.Release(1)
		release()
	})}, nil
}

func tooLarge(limit int64) error {
	return fmt.Errorf("%w: the limit is %d MiB", ErrTooLarge, limit>>20)
}

// meteredWriter refuses at once when room runs out: writers that waited could wait for each other.
type meteredWriter struct {
	to    io.Writer
	room  *semaphore.Weighted
	taken int64
}

func (w *meteredWriter) Write(p []byte) (int, error) {
	if !w.room.TryAcquire(int64(len(p))) {
		return 0, ErrBusy
	}
	w.taken += int64(len(p))
	return w.to.Write(p)
}

// checkedReader fails at the first read that passes a limit.
type checkedReader struct {
	body        io.Reader
	limit, read int64
	nesting     nesting
}

func (r *checkedReader) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	r.read += int64(n)
	switch {
	case r.read > r.limit:
		return 0, tooLarge(r.limit)
	case r.nesting.tooDeep(p[:n]):
		return 0, ErrTooDeep
	case r.nesting.commas >= MaxValues:
		return 0, ErrTooMany
	case err != nil && !errors.Is(err, io.EOF):
		return n, fmt.Errorf("%w: %w", ErrBroken, err)
	}
	return n, err
}
