//go:build linux

package agent

import (
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// outputDelay gathers small writes, and lets a short command's output leave together with its outcome.
const outputDelay = 5 * time.Millisecond

// output drains a command's streams as fast as they are written, however slow the worker is.
type output struct {
	writer  *wire.Writer
	pipes   [2]*os.File
	limit   int
	drains  sync.WaitGroup
	sending sync.Mutex // Held while frames are sent, to keep them in order.

	mutex    sync.Mutex
	pending  []wire.Frame
	flush    *time.Timer // Set while pending waits to be sent.
	written  [2]int64
	tails    [2]ring
	reported []runtimes.Limit
}

func captureOutput(writer *wire.Writer, pipes [2]*os.File, limit int) *output {
	o := &output{writer: writer, pipes: pipes, limit: limit}
	for stream := range pipes {
		o.tails[stream].size = wire.TailBytes(limit)
		o.drains.Go(func() { o.drain(stream) })
	}
	return o
}

func (o *output) drain(stream int) {
	pipe, buffer := o.pipes[stream], make([]byte, 1<<10)
	for {
		n, err := pipe.Read(buffer)
		o.add(stream, buffer[:n])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if err != nil {
			return
		}
		if n == len(buffer) && n < wire.ChunkBytes {
			buffer = make([]byte, wire.ChunkBytes)
		}
	}
	// finish has called, and the pipe may still hold the last words.
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			for n, _ := unix.Read(int(fd), buffer); n > 0; n, _ = unix.Read(int(fd), buffer) {
				o.add(stream, buffer[:n])
			}
		})
	}
}

func (o *output) add(stream int, data []byte) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	live := data[:min(int64(len(data)), max(0, int64(o.limit)-o.written[stream]))]
	o.written[stream] += int64(len(data))
	o.tails[stream].write(data[len(live):])
	if len(live) == 0 {
		return
	}
	if last := len(o.pending) - 1; last >= 0 && o.pending[last].Kind == wire.KindOutput &&
		o.pending[last].Payload[0] == byte(stream) && len(o.pending[last].Payload)+len(live) <= wire.ChunkBytes {
		o.pending[last].Payload = append(o.pending[last].Payload, live...)
		return
	}
	o.queue(streamFrame(wire.KindOutput, stream, live))
}

func streamFrame(kind wire.Kind, stream int, data []byte) wire.Frame {
	return wire.Frame{Kind: kind, Payload: slices.Concat([]byte{byte(stream)}, data)}
}

// reportPressure tells the worker once, and without delay: the sandbox may be about to die.
func (o *output) reportPressure(limit runtimes.Limit) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if !slices.Contains(o.reported, limit) {
		o.reported = append(o.reported, limit)
		o.queue(wire.Frame{Kind: wire.KindPressure, Payload: []byte(limit)})
		o.flush.Reset(0)
	}
}

// queue needs the mutex.
func (o *output) queue(frame wire.Frame) {
	o.pending = append(o.pending, frame)
	if o.flush == nil {
		o.flush = time.AfterFunc(outputDelay, func() {
			o.sending.Lock()
			defer o.sending.Unlock()
			_ = o.writer.Send(o.take()...) // If the stream is broken, Serve is ending too.
		})
	}
}

func (o *output) take() []wire.Frame {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.flush != nil {
		o.flush.Stop()
	}
	frames := o.pending
	o.pending, o.flush = nil, nil
	return frames
}

// finish is called once every process is dead, and returns the frames still to be sent.
// It does not wait for the pipes' end: a descriptor in transit on a socket can hold one open.
func (o *output) finish() ([]wire.Frame, [2]int64) {
	for _, pipe := range o.pipes {
		_ = pipe.SetReadDeadline(time.Now())
	}
	o.drains.Wait()
	o.sending.Lock()
	defer o.sending.Unlock()
	frames := o.take()
	for stream, tail := range o.tails {
		for _, part := range [][]byte{tail.data[tail.oldest:], tail.data[:tail.oldest]} {
			for chunk := range slices.Chunk(part, wire.ChunkBytes) {
				frames = append(frames, streamFrame(wire.KindTail, stream, chunk))
			}
		}
	}
	return frames, o.written
}

// ring keeps the last size bytes written to it.
type ring struct {
	size, oldest int
	data         []byte
}

func (r *ring) write(data []byte) {
	data = data[max(0, len(data)-r.size):]
	growth := min(len(data), r.size-len(r.data))
	if growth > 0 && r.data == nil {
		r.data = make([]byte, 0, r.size) // Its pages cost nothing until they are used.
	}
	r.data = append(r.data, data[:growth]...)
	for data = data[growth:]; len(data) > 0; {
		n := copy(r.data[r.oldest:], data)
		data, r.oldest = data[n:], (r.oldest+n)%r.size
	}
}
