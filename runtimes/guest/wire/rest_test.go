package wire_test

import (
	"errors"
	"io"
	"sync/atomic"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// movable is a guest's connection, whose other end a new worker can take.
type movable struct {
	*io.PipeReader
	toGuest  *io.PipeWriter
	toWorker atomic.Pointer[io.PipeWriter]
}

func (m *movable) Write(data []byte) (int, error) { return m.toWorker.Load().Write(data) }

func (m *movable) newWorker() io.ReadWriteCloser {
	from, to := io.Pipe()
	m.toWorker.Store(to)
	return struct {
		io.ReadCloser
		io.Writer
	}{from, m.toGuest}
}

func TestAGuestAtRestTakesANewWorker(t *testing.T) {
	conn := &movable{}
	conn.PipeReader, conn.toGuest = io.Pipe()
	first := wire.WorkerEnd(conn.newWorker())
	guest := wire.GuestEnd(conn)
	// flood has the guest send without end, and checks that some of it comes.
	flood := func(worker, guest *wire.Session) *wire.Stream {
		ours, err := worker.Open()
		must.Succeed(t, err, ours.Send(wire.Frame{Kind: wire.KindReadFile}))
		theirs, err := guest.Accept()
		must.Succeed(t, err)
		go func() {
			for theirs.Send(wire.Frame{Kind: wire.KindBody, Payload: make([]byte, 1000)}) == nil {
			}
		}()
		_, err = io.CopyN(io.Discard, ours.Body(), 1e6)
		must.Succeed(t, err)
		return ours
	}
	stream := flood(first, guest)
	resume, err := first.Rest()
	must.Succeed(t, err, resume())
	_, err = io.CopyN(io.Discard, stream.Body(), 1e6)
	must.Succeed(t, err)

	resume, err = first.Rest()
	next := conn.newWorker()
	must.Succeed(t, err, wire.TakeOver(next))
	if _, err := guest.Accept(); !errors.Is(err, wire.ErrReplaced) {
		t.Fatalf("the old session ended with %v", err)
	}
	second, successor := wire.WorkerEnd(next), guest.Successor()
	flood(second, successor)

	_ = conn.toWorker.Load().Close()
	successor.Close()
	second.Close()
	_ = resume()
	first.Close()
}
