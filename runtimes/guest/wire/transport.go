package wire

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"
)

// yamux calls its units frames too. Here they are segments, to tell them from the frames that they carry.
const (
	segmentHeaderBytes = 12
	maxSegmentBytes    = ChunkBytes + 1<<10

	typeData, typeWindow      = 0, 1
	flagSYN, flagACK, flagFIN = 1, 2, 4
)

// segment is a header, laid out as yamux's specification says.
type segment []byte

func (s segment) version() byte  { return s[0] }
func (s segment) kind() byte     { return s[1] }
func (s segment) flags() uint16  { return binary.BigEndian.Uint16(s[2:]) }
func (s segment) stream() uint32 { return binary.BigEndian.Uint32(s[4:]) }
func (s segment) length() uint32 { return binary.BigEndian.Uint32(s[8:]) }

// transport lies between yamux and the connection, and makes up for two things.
//
// yamux trusts its peer: it starts a goroutine for each ping, keeps any number of streams, and holds a
// stream's lock while half a segment is missing. So Read passes on only whole segments that a working peer sends.
//
// yamux also makes four writes for a request, and each wakes every process that relays the connection.
// So Write holds back all that the peer is not waiting for.
type transport struct {
	conn io.ReadWriteCloser
	// peerParity is 1 if the peer opens the streams with odd numbers, and otherwise 0.
	peerParity uint32

	from *bufio.Reader
	// checked counts the bytes that remain of the segment being read.
	checked int

	writing sync.Mutex
	held    []byte
	// dataNext is set between a data segment's header and its data, which yamux writes apart.
	dataNext bool

	mutex sync.Mutex
	// open holds the streams that the peer has not closed.
	open map[uint32]bool
	// busy counts the reads and writes under way on each stream.
	busy  map[*yamux.Stream]int
	cause error
	// rested is closed when the guest has come to the rest that the worker has asked for.
	rested chan struct{}

	// replaced is set once the connection is another session's, and so must be neither written nor closed.
	replaced atomic.Bool
}

// newBuffer has room for a whole segment.
func newBuffer(conn io.Reader) *bufio.Reader {
	return bufio.NewReaderSize(conn, segmentHeaderBytes+maxSegmentBytes)
}

func newTransport(conn io.ReadWriteCloser, from *bufio.Reader, peerParity uint32) *transport {
	return &transport{conn: conn, peerParity: peerParity, from: from, open: map[uint32]bool{}, busy: map[*yamux.Stream]int{}}
}

func (t *transport) Read(into []byte) (int, error) {
	if t.checked == 0 {
		header, err := t.nextHeader()
		if err != nil {
			return 0, err
		}
		size, err := t.check(header)
		if err != nil {
			return 0, t.fail(err)
		}
		if _, err := t.from.Peek(size); err != nil {
			return 0, t.lost(err)
		}
		t.checked = size
	}
	n, err := t.from.Read(into[:min(len(into), t.checked)])
	t.checked -= n
	return n, err
}

// check gives the size of a segment from the peer, with its header.
func (t *transport) check(s segment) (int, error) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if s.version() != 0 || s.kind() > typeWindow || s.flags()&^(flagSYN|flagACK|flagFIN) != 0 {
		return 0, fmt.Errorf("%w: a segment that begins with %q", ErrProtocol, []byte(s))
	}
	if s.flags()&flagSYN != 0 {
		if s.stream()%2 != t.peerParity || len(t.open) >= MaxStreams {
			return 0, fmt.Errorf("%w: stream %d cannot be opened beside %d others", ErrProtocol, s.stream(), len(t.open))
		}
		t.open[s.stream()] = true
	}
	size := segmentHeaderBytes
	if s.kind() == typeData {
		if !t.open[s.stream()] || s.length() > maxSegmentBytes {
			return 0, fmt.Errorf("%w: %d bytes that stream %d cannot take", ErrProtocol, s.length(), s.stream())
		}
		size += int(s.length())
	}
	if s.flags()&flagFIN != 0 {
		delete(t.open, s.stream())
	}
	return size, nil
}

func (t *transport) Write(data []byte) (int, error) {
	t.writing.Lock()
	defer t.writing.Unlock()
	t.held = append(t.held, data...)
	switch header := segment(data); {
	case t.dataNext:
		t.dataNext = false
	case header.kind() == typeData:
		t.dataNext = true
		return len(data), nil
	case header.kind() == typeWindow && header.flags()&flagSYN != 0:
		return len(data), t.opened(header.stream())
	case header.kind() == typeWindow && header.length() == 0: // It accepts or closes a stream.
		return len(data), nil
	}
	return len(data), t.writeHeld()
}

// opened counts a stream of ours. The count grows without end only if the peer closes none.
func (t *transport) opened(stream uint32) error {
	t.mutex.Lock()
	t.open[stream] = true
	count := len(t.open)
	t.mutex.Unlock()
	if count > MaxStreams {
		return t.fail(fmt.Errorf("%w: %d streams were left open", ErrProtocol, count))
	}
	return nil
}

func (t *transport) flush() {
	t.writing.Lock()
	defer t.writing.Unlock()
	if len(t.held) > 0 && !t.dataNext && t.writeHeld() != nil {
		_ = t.Close() // yamux has not seen this failure, and learns of it from its next read.
	}
}

func (t *transport) writeHeld() error {
	if t.replaced.Load() {
		return ErrReplaced
	}
	_, err := t.conn.Write(t.held)
	if t.held = t.held[:0]; err != nil {
		return t.lost(err)
	}
	return nil
}

// Close finds no earlier cause only if yamux itself has refused a segment.
func (t *transport) Close() error {
	_ = t.fail(fmt.Errorf("%w: a stream's window or state was ignored", ErrProtocol))
	if t.replaced.Load() {
		return nil
	}
	return t.conn.Close()
}

// lost does not wrap the cause, as an io.EOF in there would pass for the end of a body.
func (t *transport) lost(cause error) error {
	return t.fail(fmt.Errorf("%w: its stream ended (%s)", ErrLost, cause.Error()))
}

// fail records why the connection ended, and returns the first such cause. With nil, it only asks.
func (t *transport) fail(cause error) error {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if t.cause == nil && cause != nil {
		t.cause = cause
		for stream := range t.busy {
			_ = stream.SetDeadline(time.Now())
		}
	}
	return t.cause
}

// use has a read or write on the stream give up once the connection has ended. Otherwise yamux has it
// spin until the session's shutdown is complete, which many such spinners put off for seconds.
func (t *transport) use(stream *yamux.Stream) (done func()) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if t.busy[stream]++; t.cause != nil {
		_ = stream.SetDeadline(time.Now())
	}
	return func() {
		t.mutex.Lock()
		defer t.mutex.Unlock()
		if t.busy[stream]--; t.busy[stream] == 0 {
			delete(t.busy, stream)
		}
	}
}
