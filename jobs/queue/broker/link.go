package broker

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// A link is a net.Conn to a sandbox's holder. It is made only of the dialer's requests and their replies, as nothing else passes an account's import.
// Each way has one request under way. It names an offset, and bytes are kept until the other side has named a later one, so any request can be repeated.

const ioChannel channel = "io"

// ErrLinkBroken reports a connection to a sandbox that was cut, so that bytes may be missing.
var ErrLinkBroken = errors.New("the link to the sandbox is broken")

// A request is its operation, the link's id, an offset, a room, and data.
const (
	opOpen byte = iota + 1
	// opWrite without data waits for room. opWriteLast also ends the dialer's stream.
	opWrite
	opWriteLast
	// opRead waits for at most room bytes. With no room it only keeps the link alive.
	opRead
	// These two have no reply. opClose says that all was written.
	opClose
	opAbort
)

// A reply is its flags, an offset, a room, and data. That to a write says how far the stream has come, and how much more fits.
const (
	flagLast byte = 1 << iota
	// flagClosed says that the holder takes no more.
	flagClosed
	flagBroken
	flagTooMany
)

const (
	linkHeadBytes = 1 + len(linkID{}) + 8 + 4
	// linkChunkBytes is the most data in one message, and linkWindowBytes the most that one end keeps of one stream.
	linkChunkBytes  = 512 << 10
	linkWindowBytes = 1 << 20
	// linkHold is how long a request waits at the holder. A message that is lost stalls the link for a little longer than that.
	linkHold = 2 * time.Second
)

// linkID is random, so only the dialer can use its link.
type linkID [16]byte

// linkMessage is a request or a reply.
type linkMessage struct {
	code   byte
	id     linkID
	offset int64
	room   int
	data   []byte
}

// encode takes its data from the first n bytes of a buffer.
func (m linkMessage) encode(from *linkBuffer, n int) []byte {
	encoded := append(make([]byte, 0, linkHeadBytes+n), m.code)
	encoded = append(encoded, m.id[:]...)
	encoded = binary.BigEndian.AppendUint64(encoded, uint64(m.offset))
	encoded = binary.BigEndian.AppendUint32(encoded, uint32(m.room))
	if n > 0 {
		encoded = encoded[:linkHeadBytes+n]
		from.peek(encoded[linkHeadBytes:])
	}
	return encoded
}

func decodeLinkMessage(encoded []byte) (m linkMessage, ok bool) {
	if len(encoded) < linkHeadBytes {
		return m, false
	}
	m.code = encoded[0]
	rest := encoded[1+copy(m.id[:], encoded[1:]):]
	m.offset = int64(binary.BigEndian.Uint64(rest))
	m.room = int(min(binary.BigEndian.Uint32(rest[8:]), linkChunkBytes))
	m.data = encoded[linkHeadBytes:]
	return m, m.offset >= 0
}

// linkAddr is a link's subject.
type linkAddr string

func (linkAddr) Network() string  { return "nats" }
func (a linkAddr) String() string { return string(a) }

// linkEnd is the part of a net.Conn that the dialer's and the holder's ends share.
type linkEnd struct {
	address linkAddr
	id      linkID
	// serving is never called with mu held.
	serving func() bool
	// writing keeps the bytes of one Write together.
	writing sync.Mutex

	mu                 sync.Mutex
	changed            sync.Cond
	in, out            linkBuffer
	inEnded, outEnded  bool
	closed, peerClosed bool
	broken             error
	readBy, writeBy    time.Time
}

func (e *linkEnd) Read(p []byte) (int, error) {
	for {
		serving := e.serving()
		e.mu.Lock()
		n, waited, err := e.tryRead(p, serving)
		e.mu.Unlock()
		if !waited {
			return n, err
		}
	}
}

func (e *linkEnd) tryRead(p []byte, serving bool) (n int, waited bool, err error) {
	const lookAgain = 100 * time.Millisecond
	switch {
	case e.closed:
		return 0, false, net.ErrClosed
	case passed(e.readBy):
		return 0, false, os.ErrDeadlineExceeded
	case e.in.size > 0 && !serving:
		e.wait(earliest(e.readBy, time.Now().Add(lookAgain)))
	case e.in.size > 0 || len(p) == 0:
		n = e.in.peek(p)
		e.in.drop(n)
		e.changed.Broadcast()
		return n, false, nil
	case e.inEnded:
		return 0, false, io.EOF
	case e.broken != nil:
		return 0, false, e.broken
	default:
		e.wait(e.readBy)
	}
	return 0, true, nil
}

func (e *linkEnd) Write(p []byte) (written int, err error) {
	e.writing.Lock()
	defer e.writing.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	for {
		switch {
		case e.closed:
			return written, net.ErrClosed
		case e.broken != nil:
			return written, e.broken
		case e.outEnded || e.peerClosed:
			return written, io.ErrClosedPipe
		case passed(e.writeBy):
			return written, os.ErrDeadlineExceeded
		}
		if n := e.out.add(p[written:]); n > 0 {
			written += n
			e.changed.Broadcast()
		}
		if written == len(p) {
			return written, nil
		}
		e.wait(e.writeBy)
	}
}

// CloseWrite has the other side read io.EOF after what was written.
func (e *linkEnd) CloseWrite() error {
	e.change(func() { e.outEnded = true })
	return nil
}

func (e *linkEnd) LocalAddr() net.Addr  { return e.address }
func (e *linkEnd) RemoteAddr() net.Addr { return e.address }

func (e *linkEnd) SetDeadline(t time.Time) error {
	e.change(func() { e.readBy, e.writeBy = t, t })
	return nil
}

func (e *linkEnd) SetReadDeadline(t time.Time) error {
	e.change(func() { e.readBy = t })
	return nil
}

func (e *linkEnd) SetWriteDeadline(t time.Time) error {
	e.change(func() { e.writeBy = t })
	return nil
}

func (e *linkEnd) change(do func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	do()
	e.changed.Broadcast()
}

// wait returns after a change, or at a time unless that is zero. It needs mu.
func (e *linkEnd) wait(until time.Time) {
	if !until.IsZero() {
		defer time.AfterFunc(time.Until(until), func() { e.change(func() {}) }).Stop()
	}
	e.changed.Wait()
}

// shut marks this end as closed. It needs mu.
func (e *linkEnd) shut() {
	e.closed, e.outEnded = true, true
	e.in.clear()
}

func passed(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

// earliest takes the zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || (!b.IsZero() && b.Before(a)) {
		return b
	}
	return a
}
