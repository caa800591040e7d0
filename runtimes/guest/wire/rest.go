package wire

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/hashicorp/yamux"
)

// A connection comes to rest when each end has sent restMark between two segments. The guest then waits for one byte.
var restMark = [segmentHeaderBytes]byte{1: 0x7f}

const (
	goOn       = 'g'
	newSession = 'n'
)

// ErrReplaced ends a guest's session when a copy of the guest has got a new worker. Successor gives the next.
var ErrReplaced = errors.New("another worker has taken the sandbox over")

// Rest is for the worker's end. It returns once nothing is on its way in either direction, and holds up all
// writes until resume. Close waits for resume too.
func (s *Session) Rest() (resume func() error, err error) {
	t, rested := s.transport, make(chan struct{})
	t.writing.Lock()
	t.mutex.Lock()
	t.rested = rested
	t.mutex.Unlock()
	if _, err := t.conn.Write(restMark[:]); err != nil {
		t.writing.Unlock()
		return nil, t.lost(err)
	}
	select {
	case <-rested:
	case <-s.mux.CloseChan():
		t.writing.Unlock()
		return nil, s.explain(ErrLost)
	}
	return sync.OnceValue(func() error {
		defer t.writing.Unlock()
		if _, err := t.conn.Write([]byte{goOn}); err != nil {
			return t.lost(err)
		}
		return nil
	}), nil
}

// TakeOver is called before WorkerEnd, on a new connection to a guest that was at rest.
func TakeOver(conn io.Writer) error {
	if _, err := conn.Write([]byte{newSession}); err != nil {
		return fmt.Errorf("%w: its stream ended (%s)", ErrLost, err.Error())
	}
	return nil
}

// Successor is for a guest's end that has ended with ErrReplaced.
func (s *Session) Successor() *Session {
	s.Close()
	// What the new worker has sent may be in the buffer already.
	return openSession(yamux.Server, newTransport(s.transport.conn, s.transport.from, 1), MaxFromHost)
}

// nextHeader deals with the marks that come before the peer's next segment.
func (t *transport) nextHeader() (segment, error) {
	for {
		header, err := t.from.Peek(segmentHeaderBytes)
		if err != nil {
			return nil, t.lost(err)
		}
		if !bytes.Equal(header, restMark[:]) {
			return header, nil
		}
		_, _ = t.from.Discard(segmentHeaderBytes)
		if isGuest := t.peerParity == 1; isGuest {
			err = t.rest()
		} else {
			err = t.noteRested()
		}
		if err != nil {
			return nil, t.fail(err)
		}
	}
}

func (t *transport) noteRested() error {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if t.rested == nil {
		return fmt.Errorf("%w: a rest that was not asked for", ErrProtocol)
	}
	close(t.rested)
	t.rested = nil
	return nil
}

// rest is the guest's part. A checkpoint finds it waiting here.
func (t *transport) rest() error {
	t.writing.Lock()
	defer t.writing.Unlock()
	if _, err := t.conn.Write(restMark[:]); err != nil {
		return t.lost(err)
	}
	switch word, err := t.from.ReadByte(); {
	case err != nil:
		return t.lost(err)
	case word == goOn:
		return nil
	case word == newSession:
		t.replaced.Store(true)
		return t.fail(ErrReplaced)
	default:
		return fmt.Errorf("%w: a rest that ends with %q", ErrProtocol, word)
	}
}
