package wire_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// FuzzReader holds that any bytes give bounded frames, which encode back to those bytes, or an error.
func FuzzReader(f *testing.F) {
	f.Add([]byte("\x07\x00\x00\x00\x02{}"))
	f.Add([]byte("\x09\x00\x00\x00\x00\x0e\x00\x00\x00\x05\x00\x00\x00\x01x"))
	f.Add([]byte("\x07\xff\xff\xff\xff"))
	f.Add([]byte("\x09\x00\x00\x00\x09cut"))
	f.Add([]byte("Traceback (most recent call last):"))
	f.Fuzz(func(t *testing.T, input []byte) {
		reader := wire.NewReader(bytes.NewReader(input), wire.MaxFromGuest)
		var again bytes.Buffer
		for {
			frame, err := reader.Next()
			if err != nil {
				if !errors.Is(err, wire.ErrProtocol) && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
					t.Fatalf("an error of no known kind: %v", err)
				}
				break
			}
			if len(frame.Payload) > wire.MaxFromGuest {
				t.Fatalf("a payload of %d bytes", len(frame.Payload))
			}
			must.Succeed(t, wire.NewWriter(&again).Send(frame))
		}
		if !bytes.HasPrefix(input, again.Bytes()) {
			t.Fatalf("the frames of %q encode to %q", input, again.Bytes())
		}
	})
}

func TestABodyThatIsCutShortIsAnError(t *testing.T) {
	var stream bytes.Buffer
	must.Succeed(t, wire.NewWriter(&stream).Send(wire.BodyFrames([]byte("half"))...))
	body := &wire.BodyReader{Next: wire.NewReader(&stream, wire.MaxFromGuest).Next}
	if got, err := io.ReadAll(body); string(got) != "half" || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("read %q, %v", got, err)
	}
}

// recording is what an end writes when it opens a stream for each frame.
func recording(f *testing.F, end func(io.ReadWriteCloser) *wire.Session, frames ...wire.Frame) []byte {
	ours, theirs := net.Pipe()
	session := end(ours)
	go func() {
		defer session.Close()
		for _, frame := range frames {
			if stream, err := session.Open(); err == nil {
				_ = stream.Send(frame, wire.Frame{Kind: wire.KindBody, Payload: []byte("body")}, wire.EndOfBody)
				stream.Close()
			}
		}
	}()
	written, err := io.ReadAll(theirs)
	must.Succeed(f, err)
	return written
}

// fuzzEnd holds that any bytes from the peer give bounded frames, and then a known error.
func fuzzEnd(f *testing.F, end func(io.ReadWriteCloser) *wire.Session, maxPayload int) {
	f.Add([]byte("Traceback (most recent call last):"))
	f.Fuzz(func(t *testing.T, input []byte) {
		// The end comes a moment late, as a session that has ended gives out no more streams.
		ours, theirs := net.Pipe()
		session := end(ours)
		defer session.Close()
		go func() { _, _ = io.Copy(io.Discard, theirs) }()
		go func() {
			_, _ = theirs.Write(input)
			time.Sleep(time.Millisecond)
			_ = theirs.Close()
		}()
		for {
			stream, err := session.Accept()
			if errors.Is(err, wire.ErrProtocol) || errors.Is(err, wire.ErrLost) {
				return
			}
			must.Succeed(t, err)
			for frame, err := stream.Next(); err == nil; frame, err = stream.Next() {
				if len(frame.Payload) > min(maxPayload, len(input)) {
					t.Fatalf("a payload of %d bytes", len(frame.Payload))
				}
				for _, message := range []any{&wire.Setup{}, &wire.Load{}, &wire.Start{}, &wire.Control{}, &wire.FileRequest{}, &wire.Dial{}, &wire.Reply{}} {
					if err := frame.Decode(message); err != nil && !errors.Is(err, wire.ErrProtocol) {
						t.Fatalf("an error of no known kind: %v", err)
					}
				}
			}
		}
	})
}

func FuzzWorkerEnd(f *testing.F) {
	f.Add(recording(f, wire.GuestEnd, wire.Message(wire.KindProxy, wire.Control{ID: 1}), wire.Message(wire.KindReply, wire.Reply{Outcome: &wire.Outcome{}})))
	fuzzEnd(f, wire.WorkerEnd, wire.MaxFromGuest)
}

func FuzzGuestEnd(f *testing.F) {
	f.Add(recording(f, wire.WorkerEnd, wire.Message(wire.KindSetup, wire.Setup{}), wire.Message(wire.KindStart, wire.Start{Argv: []string{"true"}})))
	fuzzEnd(f, wire.GuestEnd, wire.MaxFromHost)
}

// counted counts the writes to a connection.
type counted struct {
	net.Conn
	writes atomic.Int64
}

func (c *counted) Write(data []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(data)
}

// joined gives the two ends of a connection, and the count of their writes.
func joined(t *testing.T) (worker, agent *wire.Session, writes func() int64) {
	first, second := net.Pipe()
	left, right := &counted{Conn: first}, &counted{Conn: second}
	worker, agent = wire.WorkerEnd(left), wire.GuestEnd(right)
	t.Cleanup(func() { worker.Close(); agent.Close() })
	return worker, agent, func() int64 { return left.writes.Load() + right.writes.Load() }
}

// request sends a frame on a new stream, and gives both of its ends.
func request(t *testing.T, from, to *wire.Session) (opened, accepted *wire.Stream) {
	opened, err := from.Open()
	must.Succeed(t, err)
	must.Succeed(t, opened.Send(wire.Frame{Kind: wire.KindScrub}))
	accepted, err = to.Accept()
	must.Succeed(t, err)
	_, err = accepted.Next()
	must.Succeed(t, err)
	return opened, accepted
}

func TestARequestCostsOneWriteEachWay(t *testing.T) {
	const requests = 2 * wire.MaxStreams // So finished streams are also seen not to count.
	worker, agent, writes := joined(t)
	for range requests {
		asking, answering := request(t, worker, agent)
		must.Succeed(t, answering.Send(wire.Message(wire.KindReply, wire.Reply{})))
		answering.CloseLater()
		_, err := asking.Next()
		must.Succeed(t, err)
		asking.CloseLater()
	}
	if writes() != 2*requests {
		t.Fatalf("%d requests took %d writes", requests, writes())
	}
}

func TestAConnectionThatNobodyReadsHoldsUpNoOther(t *testing.T) {
	worker, agent, _ := joined(t)
	open := func() (left, right *net.UnixConn) {
		var far []*net.UnixConn
		opened, accepted := request(t, worker, agent)
		for _, stream := range []*wire.Stream{opened, accepted} {
			near, other, err := guest.SocketPair()
			must.Succeed(t, err)
			go func() { _ = stream.Splice(near) }()
			t.Cleanup(func() { _ = other.Close() })
			far = append(far, other)
		}
		return far[0], far[1]
	}
	stuck, unread := open()
	stopped := make(chan error)
	go func() {
		_, err := stuck.Write(make([]byte, 64<<20))
		stopped <- err
	}()

	left, right := open()
	sent := bytes.Repeat([]byte("0123456789"), 400_000)
	go func() {
		_, _ = left.Write(sent)
		_ = left.CloseWrite()
	}()
	if got, err := io.ReadAll(right); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("got %d of %d bytes, %v", len(got), len(sent), err)
	}
	_, err := right.Write([]byte("an answer after the half-close"))
	must.Succeed(t, errors.Join(err, right.Close()))
	if got, _ := io.ReadAll(left); string(got) != "an answer after the half-close" {
		t.Fatalf("got %q", got)
	}

	must.Succeed(t, unread.Close())
	if err := <-stopped; err == nil {
		t.Fatal("64 MB were taken for a reader that read nothing")
	}
}

// refusal sends yamux's segments to a worker that reads no stream, until it has had enough.
func refusal(t *testing.T, segment func(number uint32) []byte) error {
	ours, theirs := net.Pipe()
	worker := wire.WorkerEnd(ours)
	defer worker.Close()
	go func() { _, _ = io.Copy(io.Discard, theirs) }()
	for number := uint32(0); ; number++ {
		if _, err := theirs.Write(segment(number)); err != nil {
			_, err = worker.Open()
			return err
		}
		if number > wire.MaxStreams {
			t.Fatal("all was taken")
		}
	}
}

func header(kind, flags byte, stream, length uint32) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte{0, kind, 0, flags}, stream), length)
}

func TestAPeerThatIgnoresTheWindowIsRefused(t *testing.T) {
	err := refusal(t, func(number uint32) []byte {
		if number == 0 {
			return header(1, 1, 2, 0)
		}
		return append(header(0, 0, 2, wire.ChunkBytes), make([]byte, wire.ChunkBytes)...)
	})
	if !errors.Is(err, wire.ErrProtocol) {
		t.Fatalf("got %v", err)
	}
}

func TestAPeerThatOpensStreamsWithoutEndIsRefused(t *testing.T) {
	if err := refusal(t, func(number uint32) []byte { return header(1, 1, 2+2*number, 0) }); !errors.Is(err, wire.ErrProtocol) {
		t.Fatalf("got %v", err)
	}
}

func TestAPeerThatClosesNoStreamIsRefused(t *testing.T) {
	worker, agent, _ := joined(t)
	for range wire.MaxStreams {
		opened, _ := request(t, worker, agent)
		opened.CloseLater()
	}
	if _, err := worker.Open(); !errors.Is(err, wire.ErrProtocol) {
		t.Fatalf("got %v", err)
	}
}
