package cell

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

// chunkBytes is what a body's writer gathers before it sends.
const chunkBytes = 128 << 10

// WriteBody sends what write writes. The body ends only if write succeeds, so that the other side cannot take a part for the whole.
func WriteBody(to io.Writer, write func(body io.Writer) error) error {
	body := bufio.NewWriterSize(chunkWriter{to}, chunkBytes)
	if err := write(body); err != nil {
		return err
	}
	if err := body.Flush(); err != nil {
		return err
	}
	return EndBody(to)
}

// EndBody sends the empty chunk.
func EndBody(to io.Writer) error {
	_, err := to.Write(make([]byte, 4))
	return err
}

type chunkWriter struct{ io.Writer }

func (w chunkWriter) Write(data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	if _, err := w.Writer.Write(binary.BigEndian.AppendUint32(nil, uint32(len(data)))); err != nil {
		return 0, err
	}
	return w.Writer.Write(data)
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
	if r.left == 0 && !r.ended {
		var header [4]byte
		if _, err = io.ReadFull(r.from, header[:]); err == nil {
			r.left = int64(binary.BigEndian.Uint32(header[:]))
			r.ended = r.left == 0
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
