package wire

import (
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"time"
)

const (
	// MaxChannels is how many proxied connections a guest opens at once. Further connections wait in its listener's backlog.
	MaxChannels = 128
	// windowBytes is how far a sender may be ahead of the reader, so a slow one holds up only itself.
	windowBytes = 256 << 10
	numberBytes = 4
)

// Endpoint is the local end of a channel.
type Endpoint interface {
	io.ReadWriteCloser
	CloseWrite() error
	SetReadDeadline(deadline time.Time) error
}

// Channels joins endpoints to their peers at the other end of the stream, for one command.
type Channels struct {
	writer *Writer
	pumps  sync.WaitGroup

	mutex  sync.Mutex
	open   map[uint32]*channel
	closed bool
}

// channel's changing fields are guarded by the mutex of Channels.
type channel struct {
	number   uint32
	endpoint Endpoint
	changed  *sync.Cond
	// credit is what we may still send, and owed what we have received and not yet given credit for.
	credit, owed int
	inbox        []byte
	// ended is set once the peer sends no more, and stopped once it wants no more.
	ended, stopped bool
}

// NewChannels sends through writer.
func NewChannels(writer *Writer) *Channels {
	return &Channels{writer: writer, open: map[uint32]*channel{}}
}

// IsChannel reports whether the frame is for Channels.
func (f Frame) IsChannel() bool { return f.Kind >= KindOpen }

// Channel gives the number of the channel that the frame is about.
func (f Frame) Channel() (uint32, error) {
	if len(f.Payload) < numberBytes {
		return 0, f.Unexpected()
	}
	return binary.BigEndian.Uint32(f.Payload), nil
}

func channelFrame(kind Kind, number uint32) Frame {
	return Frame{kind, binary.BigEndian.AppendUint32(nil, number)}
}

// Open attaches an endpoint under a new number and tells the peer. It calls closed when it is done with it.
func (c *Channels) Open(number uint32, endpoint Endpoint, closed func()) error {
	return c.attach(number, endpoint, []Frame{channelFrame(KindOpen, number)}, closed)
}

// Attach takes over an endpoint for a number that the peer already knows.
func (c *Channels) Attach(number uint32, endpoint Endpoint) error {
	return c.attach(number, endpoint, nil, func() {})
}

func (c *Channels) attach(number uint32, endpoint Endpoint, first []Frame, closed func()) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	// The two ends do not finish with a channel at the same instant, hence the slack.
	if c.closed || c.open[number] != nil || len(c.open) >= 2*MaxChannels {
		_ = endpoint.Close()
		return fmt.Errorf("%w: channel %d cannot be opened", ErrProtocol, number)
	}
	opened := &channel{number: number, endpoint: endpoint, changed: sync.NewCond(&c.mutex), credit: windowBytes}
	c.open[number] = opened
	c.pumps.Go(func() {
		var both sync.WaitGroup
		both.Go(func() { c.pumpIn(opened) })
		if c.writer.Send(first...) == nil {
			c.pumpOut(opened)
		}
		both.Wait()
		_ = endpoint.Close()
		c.mutex.Lock()
		delete(c.open, number)
		c.mutex.Unlock()
		closed()
	})
	return nil
}

// Deliver takes a channel's frame, other than KindOpen, and never blocks.
func (c *Channels) Deliver(frame Frame) error {
	number, err := frame.Channel()
	if err != nil {
		return err
	}
	data := frame.Payload[numberBytes:]
	c.mutex.Lock()
	defer c.mutex.Unlock()
	target := c.open[number]
	switch {
	case target == nil: // It crossed the channel's end on the way.
		return nil
	case frame.Kind == KindData && target.owed+len(data) <= windowBytes:
		target.owed += len(data)
		target.inbox = append(target.inbox, data...)
	case frame.Kind == KindCredit && len(data) == numberBytes:
		target.credit = min(target.credit+int(min(binary.BigEndian.Uint32(data), windowBytes)), windowBytes)
	case frame.Kind == KindEOF:
		target.ended = true
	case frame.Kind == KindStop:
		target.stopped = true
		_ = target.endpoint.SetReadDeadline(time.Now())
	default:
		return frame.Unexpected()
	}
	target.changed.Broadcast()
	return nil
}

// Close ends every channel. Once it returns, no more of their frames are sent.
func (c *Channels) Close() {
	c.mutex.Lock()
	c.closed = true
	for _, open := range c.open {
		open.ended, open.stopped = true, true
		_ = open.endpoint.Close()
		open.changed.Broadcast()
	}
	c.mutex.Unlock()
	c.pumps.Wait()
}

// pumpOut and pumpIn ignore a failed Send: the stream's reader sees that too, and calls Close.
func (c *Channels) pumpOut(from *channel) {
	// Most connections send little, so the buffer starts small.
	buffer := make([]byte, numberBytes+4<<10)
	for {
		c.mutex.Lock()
		for from.credit == 0 && !from.stopped {
			from.changed.Wait()
		}
		room, stopped := min(from.credit, len(buffer)-numberBytes), from.stopped
		c.mutex.Unlock()
		if stopped {
			break
		}
		n, err := from.endpoint.Read(buffer[numberBytes:][:room])
		if n > 0 {
			c.mutex.Lock()
			from.credit -= n
			c.mutex.Unlock()
			binary.BigEndian.PutUint32(buffer, from.number)
			_ = c.writer.Send(Frame{KindData, buffer[:numberBytes+n]})
		}
		if err != nil {
			break
		}
		if numberBytes+n == len(buffer) && n < ChunkBytes {
			buffer = make([]byte, numberBytes+ChunkBytes)
		}
	}
	_ = c.writer.Send(channelFrame(KindEOF, from.number))
}

func (c *Channels) pumpIn(to *channel) {
	var data []byte
	for written := 0; ; {
		c.mutex.Lock()
		for len(to.inbox) == 0 && !to.ended {
			to.changed.Wait()
		}
		data, to.inbox = to.inbox, data[:0]
		c.mutex.Unlock()
		if len(data) == 0 {
			_ = to.endpoint.CloseWrite()
			return
		}
		if _, err := to.endpoint.Write(data); err != nil {
			_ = c.writer.Send(channelFrame(KindStop, to.number))
			return
		}
		if written += len(data); written >= windowBytes/4 {
			c.mutex.Lock()
			to.owed -= written
			c.mutex.Unlock()
			credit := channelFrame(KindCredit, to.number)
			credit.Payload = binary.BigEndian.AppendUint32(credit.Payload, uint32(written))
			_ = c.writer.Send(credit)
			written = 0
		}
	}
}
