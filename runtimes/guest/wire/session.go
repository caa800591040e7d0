package wire

import (
	"cmp"
	"errors"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
)

// MaxStreams is the most that a peer may hold open. The two ends do not finish with a stream at the same instant, hence the slack.
const MaxStreams = MaxCommands + InputLanes*InputsPerLane + MaxDialled + MaxTransfers + 2*MaxRequests + 2*MaxProxied + MaxAttached + MaxWatches + 64

// ErrLost reports a connection that ended by no choice of ours: the sandbox has died, or is cut off.
var ErrLost = errors.New("the sandbox was lost")

// Session is one end of a sandbox's connection.
type Session struct {
	mux        *yamux.Session
	transport  *transport
	maxPayload uint32
}

// WorkerEnd takes over a connection, whose Close must end blocked reads and writes.
func WorkerEnd(conn io.ReadWriteCloser) *Session {
	return openSession(yamux.Client, newTransport(conn, newBuffer(conn), 0), MaxFromGuest)
}

// GuestEnd is the counterpart of WorkerEnd.
func GuestEnd(conn io.ReadWriteCloser) *Session {
	return openSession(yamux.Server, newTransport(conn, newBuffer(conn), 1), MaxFromHost)
}

func openSession(start func(io.ReadWriteCloser, *yamux.Config) (*yamux.Session, error), transport *transport, maxPayload uint32) *Session {
	config := yamux.DefaultConfig()
	// An honest peer meets the transport's bound on streams first. A hostile one can fill this backlog, with a window for each stream.
	config.AcceptBacklog, config.LogOutput = MaxStreams+1, io.Discard
	// The worker keeps its own deadlines, a guest waits for a worker that is paused, and an idle sandbox is never woken.
	config.EnableKeepAlive, config.StreamOpenTimeout, config.StreamCloseTimeout, config.ConnectionWriteTimeout = false, 0, 0, math.MaxInt64
	mux, err := start(transport, config)
	if err != nil {
		panic(err) // Only a bad configuration is refused.
	}
	return &Session{mux, transport, maxPayload}
}

// Open makes a stream. The peer learns of it with its first frame.
func (s *Session) Open() (*Stream, error) { return s.wrap(s.mux.OpenStream()) }

// Accept waits for the peer to open a stream. It fails only once the connection has ended.
func (s *Session) Accept() (*Stream, error) { return s.wrap(s.mux.AcceptStream()) }

func (s *Session) wrap(raw *yamux.Stream, err error) (*Stream, error) {
	if err != nil {
		return nil, s.explain(err)
	}
	return &Stream{session: s, raw: raw, reader: NewReader(raw, s.maxPayload), writer: NewWriter(segmentWriter{raw})}, nil
}

// explain puts the cause of the connection's end, if it has ended, in place of what yamux makes of that.
func (s *Session) explain(err error) error {
	if err == nil {
		return nil
	}
	if s.mux.IsClosed() {
		_ = s.transport.Close() // yamux is about to do so, which records a cause.
	}
	return cmp.Or(s.transport.fail(nil), err)
}

// Close ends the connection, and returns once nothing reads or writes it.
func (s *Session) Close() {
	_ = s.transport.lost(io.ErrClosedPipe)
	_ = s.mux.Close()
}

// Stream carries the frames of one request. Any goroutine may send, and one at a time may receive.
type Stream struct {
	session *Session
	raw     *yamux.Stream
	reader  *Reader
	writer  *Writer

	mutex sync.Mutex
	// peerClosed is nil until Discard is called.
	peerClosed chan struct{}
}

// Next gives io.EOF once the peer has closed the stream, and ErrLost or ErrProtocol if the connection has ended.
func (s *Stream) Next() (Frame, error) {
	defer s.session.transport.use(s.raw)()
	frame, err := s.reader.Next()
	if errors.Is(err, ErrProtocol) {
		return frame, err
	}
	return frame, s.session.explain(err)
}

// Send waits while the peer is a whole window behind.
func (s *Stream) Send(frames ...Frame) error {
	defer s.session.transport.use(s.raw)()
	return s.session.explain(s.writer.Send(frames...))
}

// Body reads the body that comes next.
func (s *Stream) Body() *BodyReader { return &BodyReader{Next: s.Next} }

// Interrupt ends a Next or Send that waits for the peer. That may cut a frame, so only Close and Discard may follow.
func (s *Stream) Interrupt() { _ = s.raw.SetDeadline(time.Now()) }

// StopReading ends a Next that waits, and leaves Send and Discard alone.
func (s *Stream) StopReading() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.peerClosed == nil {
		_ = s.raw.SetReadDeadline(time.Now())
	}
}

// Close tells the peer that no more will be sent, and must come after the last Send. The stream can still be read.
func (s *Stream) Close() {
	s.CloseLater()
	s.session.transport.flush()
}

// CloseLater is Close for a peer that is not waiting for it. The news leaves with the next write on any stream.
func (s *Stream) CloseLater() { _ = s.raw.Close() }

// Discard drops all that still arrives, so that the peer never waits. The channel is closed when the
// peer closes the stream, or the connection ends.
func (s *Stream) Discard() <-chan struct{} {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.peerClosed == nil {
		s.peerClosed = make(chan struct{})
		_ = s.raw.SetReadDeadline(time.Time{})
		go func() {
			defer close(s.peerClosed)
			defer s.session.transport.use(s.raw)()
			// Nearly always nothing comes, and so no buffer is needed.
			if _, err := s.raw.Read(make([]byte, 1)); err == nil {
				_, _ = io.Copy(io.Discard, s.raw)
			}
		}()
	}
	return s.peerClosed
}

// segmentWriter keeps yamux, which makes a segment of each write, to the size that the peer accepts.
type segmentWriter struct{ to io.Writer }

func (w segmentWriter) Write(data []byte) (total int, err error) {
	for part := range slices.Chunk(data, maxSegmentBytes) {
		n, err := w.to.Write(part)
		if total += n; err != nil {
			return total, err
		}
	}
	return total, nil
}

// Socket is a connection that can be closed in one direction.
type Socket interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Splice joins a socket to the one at the stream's other end, with a body in each direction. It returns
// once both are closed. Its only errors are breaches of the protocol: a socket's failure just ends it.
func (s *Stream) Splice(socket Socket) error {
	received, closed := make(chan error, 1), make(chan struct{})
	go func() {
		defer close(closed)
		_, err := io.Copy(struct{ io.Writer }{socket}, s.Body())
		if err == nil {
			_ = socket.CloseWrite()
		}
		received <- err
		if !errors.Is(err, ErrProtocol) {
			<-s.Discard()
		}
		_ = socket.Close()
	}()
	_ = CopyBody(s.Send, socket)
	_ = s.Send(EndOfBody)
	err := <-received
	s.Close()
	if <-closed; errors.Is(err, ErrProtocol) {
		return err
	}
	return nil
}

// CopyBody sends all that it reads, as it comes, but not the body's end.
func CopyBody(send func(...Frame) error, from io.Reader) error {
	// Most connections and inputs carry little, so the buffer starts small.
	for buffer := make([]byte, 4<<10); ; {
		n, err := from.Read(buffer)
		if n > 0 {
			if err := send(Frame{KindBody, buffer[:n]}); err != nil {
				return err
			}
		}
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		if n == len(buffer) && n < ChunkBytes {
			buffer = make([]byte, ChunkBytes)
		}
	}
}
