package wire_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"testing"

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

// joined gives a function that makes a channel between two Channels, and returns its far ends.
func joined(t *testing.T) func(number uint32) (left, right *net.UnixConn) {
	var sides [2]*wire.Channels
	first, second := net.Pipe()
	for i, stream := range []net.Conn{first, second} {
		sides[i] = wire.NewChannels(wire.NewWriter(stream))
		t.Cleanup(func() { _ = stream.Close(); sides[i].Close() })
		go func() {
			reader := wire.NewReader(stream, wire.MaxFromGuest)
			for frame, err := reader.Next(); err == nil; frame, err = reader.Next() {
				if err := sides[i].Deliver(frame); err != nil {
					t.Error(err)
				}
			}
		}()
	}
	return func(number uint32) (left, right *net.UnixConn) {
		var far [2]*net.UnixConn
		for i, side := range sides {
			near, other, err := guest.SocketPair()
			must.Succeed(t, err)
			must.Succeed(t, side.Attach(number, near))
			t.Cleanup(func() { _ = other.Close() })
			far[i] = other
		}
		return far[0], far[1]
	}
}

func TestAChannelThatNobodyReadsHoldsUpNoOther(t *testing.T) {
	open := joined(t)
	stuck, unread := open(1)
	stopped := make(chan error)
	go func() {
		_, err := stuck.Write(make([]byte, 64<<20))
		stopped <- err
	}()

	left, right := open(2)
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

func TestAPeerThatIgnoresTheWindowIsRefused(t *testing.T) {
	channels := wire.NewChannels(wire.NewWriter(io.Discard))
	defer channels.Close()
	near, unread, err := guest.SocketPair()
	must.Succeed(t, err)
	defer func() { _ = unread.Close() }()
	must.Succeed(t, channels.Attach(0, near))
	for sent := 0; err == nil && sent < 64<<20; sent += wire.ChunkBytes {
		err = channels.Deliver(wire.Frame{Kind: wire.KindData, Payload: make([]byte, wire.ChunkBytes)})
	}
	if !errors.Is(err, wire.ErrProtocol) {
		t.Fatalf("got %v", err)
	}
}
