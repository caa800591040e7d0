// Package upload receives JSON request bodies under bounds on their size, their nesting, and the
// memory of all together. A large body waits on disk until it is whole and there is memory to decode it,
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

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
)

// These errors say why a body is refused.
var (
	ErrTooLarge   = errors.New("the body is too large")
	ErrTooDeep    = fmt.Errorf("the body nests deeper than %d levels", maxDepth)
	ErrTooMany    = fmt.Errorf("the body has more than %d JSON values", maxValues)
	ErrIncomplete = errors.New("the body did not arrive whole")
)

const (
	// maxDepth is far more than any request needs: a job nests five levels.
	maxDepth = 32
	// maxValues is what a job may have. Decoded, a value takes many times the three bytes that it needs as text.
	maxValues = 250_000
	// maxOpenBodies is how many bodies are decoded at once. Decoding multiplies even a small one, and callers come in bursts.
	maxOpenBodies = 64
	// diskFactor is how much more may wait on disk than may be in memory.
	diskFactor   = 16
	minDiskBytes = 256 << 20
)

// Receiver is safe for concurrent use.
type Receiver struct {
	memory     *memory.Budget
	disk, open *semaphore.Weighted
}

// NewReceiver lets memoryBytes of large bodies be decoded at once, and a larger body alone.
// A body that gets no memory within maxWait is refused with memory.ErrBusy.
func NewReceiver(memoryBytes int64, maxWait time.Duration) (*Receiver, error) {
	file, err := unlinkedFile()
	if err != nil {
		return nil, fmt.Errorf("large request bodies need a directory to wait in; set TMPDIR to a writable one: %w", err)
	}
	return &Receiver{
		memory: memory.NewBudget(memoryBytes, memoryBytes, maxWait),
		open:   semaphore.NewWeighted(maxOpenBodies),
		disk:   semaphore.NewWeighted(max(diskFactor*memoryBytes, minDiskBytes)),
	}, file.Close()
}

func unlinkedFile() (*os.File, error) {
	file, err := os.CreateTemp("", "sandpit-body-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Body is a whole request body, with the memory to decode it.
type Body struct {
	*io.SectionReader
	// Close frees the memory and the disk. Few bodies can be open at once, so call it before any long wait.
	Close func()
	// SetAside frees the memory while wait runs, so nothing that was decoded may be kept. The body is then read from its start.
	// After an error it can only be closed.
	SetAside func(ctx context.Context, wait func() error) error
}

// Receive reads a body to its end. The declared length is -1 if it is unknown.
func (r *Receiver) Receive(ctx context.Context, token string, body io.Reader, declared, limit int64) (Body, error) {
	if declared > limit {
		return Body{}, tooLarge(limit)
	}
	checked := &checkedReader{body: body, limit: limit}
	head := bytes.NewBuffer(make([]byte, 0, min(max(declared, 0), memory.FreeBytes)+bytes.MinRead))
	if _, err := head.ReadFrom(io.LimitReader(checked, memory.FreeBytes+1)); err != nil {
		return Body{}, err
	}
	if head.Len() <= memory.FreeBytes {
		return r.openBody(ctx, token, bytes.NewReader(head.Bytes()), int64(head.Len()), func() {})
	}
	file, err := unlinkedFile()
	if err != nil {
		return Body{}, err
	}
	spool := &spoolFile{file: file, disk: r.disk}
	if _, err := io.Copy(spool, io.MultiReader(head, checked)); err != nil {
		spool.discard()
		return Body{}, err
	}
	return r.openBody(ctx, token, file, spool.size, spool.discard)
}

func (r *Receiver) openBody(ctx context.Context, token string, content io.ReaderAt, size int64, discard func()) (Body, error) {
	release, err := r.reserve(ctx, token, size)
	if err != nil {
		discard()
		return Body{}, err
	}
	reader := io.NewSectionReader(content, 0, size)
	setAside := func(ctx context.Context, wait func() error) error {
		release()
		if err := wait(); err != nil {
			return err
		}
		again, err := r.reserve(ctx, token, size)
		if err == nil {
			release = again
			_, err = reader.Seek(0, io.SeekStart)
		}
		return err
	}
	return Body{SectionReader: reader, SetAside: setAside, Close: sync.OnceFunc(func() { discard(); release() })}, nil
}

// reserve takes the memory first, so that large bodies which wait for it hold up no small one. Release may be called twice.
func (r *Receiver) reserve(ctx context.Context, token string, size int64) (release func(), err error) {
	releaseMemory, err := r.memory.Reserve(ctx, token, size)
	if err != nil {
		return nil, err
	}
	if r.open.Acquire(ctx, 1) != nil {
		releaseMemory()
		return nil, context.Cause(ctx)
	}
	return sync.OnceFunc(func() {
		r.open.Release(1)
		releaseMemory()
	}), nil
}

func tooLarge(limit int64) error {
	return fmt.Errorf("%w: the limit is %d MiB", ErrTooLarge, limit>>20)
}

// spoolFile holds a large body. It fails at once when the disk budget runs out, as writers that waited could wait for each other.
type spoolFile struct {
	file *os.File
	disk *semaphore.Weighted
	size int64
}

func (s *spoolFile) Write(p []byte) (int, error) {
	if !s.disk.TryAcquire(int64(len(p))) {
		return 0, memory.ErrBusy
	}
	s.size += int64(len(p))
	return s.file.Write(p)
}

func (s *spoolFile) discard() {
	_ = s.file.Close() // Nothing in it is wanted any more.
	s.disk.Release(s.size)
}

// checkedReader fails at the first read that passes a limit. It follows the JSON's depth and counts its commas, and checks no other syntax.
type checkedReader struct {
	body        io.Reader
	limit, read int64

	depth, commas     int
	inString, escaped bool
	// utf16 turns the scan off, as any byte can then be half of a letter. Only jobs.Decode reads UTF-16, and it stops at the first stray bracket.
	utf16 bool
}

func (r *checkedReader) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	for _, c := range p[:min(int64(n), max(2-r.read, 0))] {
		// UTF-16 shows in the first two bytes, as a zero or a byte order mark.
		r.utf16 = r.utf16 || c == 0 || c >= 0xfe
	}
	r.read += int64(n)
	switch {
	case r.read > r.limit:
		return 0, tooLarge(r.limit)
	case !r.utf16 && r.scan(p[:n]):
		return 0, ErrTooDeep
	case r.commas >= maxValues:
		return 0, ErrTooMany
	case err != nil && !errors.Is(err, io.EOF):
		return n, fmt.Errorf("%w: %w", ErrIncomplete, err)
	}
	return n, err
}

func (r *checkedReader) scan(chunk []byte) (tooDeep bool) {
	for _, c := range chunk {
		switch {
		case r.escaped:
			r.escaped = false
		case r.inString:
			r.escaped, r.inString = c == '\\', c != '"'
		case c == '"':
			r.inString = true
		case c == ',':
			r.commas++
		case c == '[' || c == '{':
			if r.depth++; r.depth > maxDepth {
				return true
			}
		case c == ']' || c == '}':
			r.depth = max(r.depth-1, 0)
		}
	}
	return false
}
