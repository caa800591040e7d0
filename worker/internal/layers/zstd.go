package layers

import (
	"cmp"
	"io"
	"io/fs"
	"sync"

	"github.com/klauspost/compress/zstd"
)

const window = 1 << 20

// Making either costs more than a small workspace's whole stream. Only a wrong option could make it fail.
var (
	encoders = sync.Pool{New: func() any {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(window))
		return encoder
	}}
	decoders = sync.Pool{New: func() any {
		// The window bounds its memory, as a queue's publishers can replace an archive in their bucket.
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8*window))
		return decoder
	}}
)

// Compress packs what write writes, as layers and archives of workspaces are packed.
func Compress(to io.Writer, write func(io.Writer) error) error {
	encoder := encoders.Get().(*zstd.Encoder)
	encoder.Reset(to)
	err := cmp.Or(write(encoder), encoder.Close())
	encoder.Reset(nil)
	encoders.Put(encoder)
	return err
}

// Decompress reads what Compress wrote, from its start.
func Decompress(packed *io.SectionReader) io.ReadCloser { return decompress(packed, func() {}) }

func decompress(packed *io.SectionReader, closed func()) io.ReadCloser {
	decoder := decoders.Get().(*zstd.Decoder)
	_ = decoder.Reset(io.NewSectionReader(packed, 0, packed.Size())) // Read reports what is wrong with the stream.
	return &stream{decoder: decoder, closed: closed}
}

// stream may be closed while it is read. Its decoder must not go to another until that read has ended.
type stream struct {
	mutex   sync.Mutex
	decoder *zstd.Decoder
	closed  func()
}

func (s *stream) Read(data []byte) (int, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.decoder == nil {
		return 0, fs.ErrClosed
	}
	return s.decoder.Read(data)
}

func (s *stream) Close() error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.decoder != nil {
		_ = s.decoder.Reset(nil)
		decoders.Put(s.decoder)
		s.decoder = nil
		s.closed()
	}
	return nil
}
