package cell

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"sync"
	"time"
)

const (
	// chunkBytes is what a body's writer gathers before it sends.
	chunkBytes = 128 << 10
	// LongestSilence tells a writer that has stopped from one that waits for its source, which sends stillHere in place of a chunk's length.
	LongestSilence = 2 * time.Minute
	stillHere      = math.MaxUint32
)

// WriteBody sends what write writes. The body ends only if write succeeds, so that the other side cannot take a part for the whole.
func WriteBody(to io.Writer, write func(body io.Writer) error) error {
	chunks := &chunkWriter{to: to}
	done := make(chan struct{})
	defer close(done)
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(LongestSilence / 8):
				_, _ = chunks.send(stillHere, nil) // The next chunk fails too.
			}
		}
	}()
	body := bufio.NewWriterSize(chunks, chunkBytes)
	if err := write(body); err != nil {
		return err
	}
	if err := body.Flush(); err != nil {
		return err
	}
	_, err := chunks.send(0, nil)
	return err
}

// EndBody sends the empty chunk.
func EndBody(to io.Writer) error {
	_, err := to.Write(make([]byte, 4))
	return err
}

type chunkWriter struct {
	mutex sync.Mutex
	to    io.Writer
	ended bool
}

func (w *chunkWriter) Write(data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	return w.send(uint32(len(data)), data)
}

func (w *chunkWriter) send(header uint32, data []byte) (int, error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.ended {
		return 0, io.ErrClosedPipe
	}
	w.ended = header == 0
	if _, err := w.to.Write(binary.BigEndian.AppendUint32(nil, header)); err != nil || len(data) == 0 {
		return 0, err
	}
	return w.to.Write(data)
}

// ErrCutShort reports a connection that ended within a body.
var ErrCutShort = errors.New("the layer was cut short")

// ReadBody gives a body's bytes, and reads none beyond it.
func ReadBody(from io.Reader) io.Reader { return &chunkReader{from: from} }

type chunkReader struct {
	from  io.Reader
	left  int64
	ended bool
}

func (r *chunkReader) Read(into []byte) (n int, err error) {
	for r.left == 0 && !r.ended && err == nil {
		var header uint32
		if err = binary.Read(r.from, binary.BigEndian, &header); err == nil && header != stillHere {
			r.left, r.ended = int64(header), header == 0
		}
	}
	if r.ended {
		return 0, io.EOF
	}
	if err == nil {
		n, err = r.from.Read(into[:min(int64(len(into)), r.left)])
		r.left -= int64(n)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = ErrCutShort
	}
	return n, err
}
