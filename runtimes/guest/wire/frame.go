// Package wire is the protocol between a worker and a guest. Package guest describes it.
package wire

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
)

// Kind says what a frame holds.
type Kind byte

// A stream's first frame is a request. Package guest lists what follows each.
const (
	KindSetup Kind = iota + 1
	KindLoad
	KindCopy
	KindStart
	KindCollect
	KindExport
	KindScrub
	KindClear
	KindSetSize
	KindInput
	KindCloseInput
	KindSignal
	KindResize
	KindKill
	KindStop
	KindPace
	KindReadFile
	KindWriteFile
	KindStat
	KindList
	KindMakeFolder
	KindMove
	KindRemove
	KindDial
	// The requests from here to KindSetAttributes are for a live sandbox.
	KindAdopt
	KindLaunch
	KindLaunched
	KindAttach
	KindSetLimits
	KindSetProxy
	KindUsage
	KindFreeze
	KindPack
	KindUnpack
	KindWatch
	KindAttributes
	KindSetAttributes
	// KindProxy is the only request that a guest makes.
	KindProxy

	// KindReply is a request's answer.
	KindReply
	// KindBody frames carry the bytes of a file, an input or a connection. An empty one ends them.
	KindBody
	// KindStarted says that a command runs, or that a folder is watched.
	KindStarted
	// KindOutput and KindTail carry Stdout or Stderr, then bytes: those up to the cap, and the last ones past it.
	KindOutput
	KindTail
	// KindNearLimit names a limit that a command is near, in case the guest does not live to report more.
	KindNearLimit
	// KindProgress tells of a step whose clock the worker holds.
	KindProgress
	// KindEntries carries a part of a list: of files, of their changes or of commands.
	KindEntries
	// KindChunk carries a launched command's output.
	KindChunk
	kindEnd
)

const (
	headerBytes = 5
	// ChunkBytes is the most data in one frame.
	ChunkBytes = 64 << 10
	// MaxFromGuest bounds a payload from a guest, and MaxFromHost one from a worker.
	MaxFromGuest = ChunkBytes + 16
	MaxFromHost  = 32 << 20
)

// ErrProtocol reports bytes that no working peer sends.
var ErrProtocol = errors.New("protocol broken")

// Frame is a kind, a big-endian 32-bit length and a payload.
type Frame struct {
	Kind    Kind
	Payload []byte
}

// EndOfBody follows a body's last bytes.
var EndOfBody = Frame{Kind: KindBody}

// Message makes a frame from one of this package's message types.
func Message(kind Kind, message any) Frame {
	payload, err := json.Marshal(message)
	if err != nil {
		panic(err) // Those types hold nothing that JSON refuses.
	}
	return Frame{kind, payload}
}

// Decode is the reverse of Message.
func (f Frame) Decode(message any) error {
	if err := json.Unmarshal(f.Payload, message); err != nil {
		return fmt.Errorf("%w: a malformed message of kind %d", ErrProtocol, f.Kind)
	}
	return nil
}

// Unexpected is the error for a frame that does not belong where it came.
func (f Frame) Unexpected() error {
	return fmt.Errorf("%w: an unexpected frame of kind %d and %d bytes", ErrProtocol, f.Kind, len(f.Payload))
}

// Reader decodes frames.
type Reader struct {
	from       io.Reader
	maxPayload uint32
}

// NewReader refuses longer payloads before it allocates for them.
func NewReader(from io.Reader, maxPayload uint32) *Reader {
	return &Reader{from, maxPayload}
}

// Next returns a frame that the caller may keep.
func (r *Reader) Next() (Frame, error) {
	var header [headerBytes]byte
	if _, err := io.ReadFull(r.from, header[:]); err != nil {
		return Frame{}, err
	}
	kind, length := Kind(header[0]), binary.BigEndian.Uint32(header[1:])
	if kind == 0 || kind >= kindEnd || length > r.maxPayload {
		return Frame{}, fmt.Errorf("%w: a frame of kind %d and %d bytes", ErrProtocol, kind, length)
	}
	payload := make([]byte, length)
	if _, err := io.ReadFull(r.from, payload); errors.Is(err, io.EOF) {
		return Frame{}, io.ErrUnexpectedEOF
	} else if err != nil {
		return Frame{}, err
	}
	return Frame{kind, payload}, nil
}

// Writer encodes frames. It is safe for concurrent use.
type Writer struct {
	mutex  sync.Mutex
	to     io.Writer
	buffer []byte
}

// NewWriter writes to a stream.
func NewWriter(to io.Writer) *Writer { return &Writer{to: to} }

// Send joins small frames into one write, as each write wakes every process that relays the stream.
func (w *Writer) Send(frames ...Frame) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for i, frame := range frames {
		w.buffer = append(w.buffer, byte(frame.Kind))
		w.buffer = binary.BigEndian.AppendUint32(w.buffer, uint32(len(frame.Payload)))
		w.buffer = append(w.buffer, frame.Payload...)
		if len(w.buffer) >= ChunkBytes || i == len(frames)-1 {
			_, err := w.to.Write(w.buffer)
			w.buffer = w.buffer[:0]
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// BodyFrames splits data into KindBody frames that share its memory.
func BodyFrames(data []byte) []Frame {
	var frames []Frame
	for chunk := range slices.Chunk(data, ChunkBytes) {
		frames = append(frames, Frame{KindBody, chunk})
	}
	return frames
}

// BodyWriter sends what is written to it as KindBody frames.
type BodyWriter func(frames ...Frame) error

func (send BodyWriter) Write(data []byte) (int, error) {
	if err := send(BodyFrames(data)...); err != nil {
		return 0, err
	}
	return len(data), nil
}

// BodyReader reads KindBody frames up to the empty one. Its first error is final.
type BodyReader struct {
	Next func() (Frame, error)
	rest []byte
	err  error
}

func (b *BodyReader) Read(into []byte) (int, error) {
	if len(b.rest) == 0 && b.err == nil {
		switch frame, err := b.Next(); {
		case errors.Is(err, io.EOF):
			b.err = io.ErrUnexpectedEOF
		case err != nil:
			b.err = err
		case frame.Kind != KindBody:
			b.err = frame.Unexpected()
		case len(frame.Payload) == 0:
			b.err = io.EOF
		default:
			b.rest = frame.Payload
		}
	}
	n := copy(into, b.rest)
	b.rest = b.rest[n:]
	return n, b.err
}

// Finish skips to the body's end, and fails if the stream broke on the way.
func (b *BodyReader) Finish() error {
	_, err := io.Copy(io.Discard, b)
	return err
}
