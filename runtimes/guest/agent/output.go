//go:build linux

package agent

import (
	"errors"
	"io"
	"math"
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

// A stream is in a burst once burstReads reads come closer together than burstPause.
// It is then read after each such pause, from a pipe that is large enough to last that long.
const (
	burstReads     = 32
	burstPause     = 2 * time.Millisecond
	burstPipeBytes = 512 << 10
)

// output drains a command's streams as fast as they are written, however slow the worker is.
// Only an uncapped or a launched command waits for the worker, as its output cannot all be kept.
type output struct {
	stream *wire.Stream
	// journal, if set, gets all the output in the stream's place.
	journal *journal
	limit   int64
	command wire.Start
	drains  sync.WaitGroup
	sending sync.Mutex // Held while frames are sent, to keep them in order.

	mutex    sync.Mutex
	pipes    []*os.File
	deadline time.Time // Set by finish.
	pending  []wire.Frame
	// pendingBytes is the output in pending, and flush the timer that will send it.
	pendingBytes int
	flush        *time.Timer
	written      [2]int64
	tails        [2]ring
	warned       []runtimes.Limit
}

// captureOutput takes over the pipes.
func captureOutput(to *wire.Stream, pipes []*os.File, command wire.Start) *output {
	o := &output{stream: to, pipes: slices.Clone(pipes), command: command, limit: int64(command.OutputBytes)}
	if command.Uncapped {
		o.limit = math.MaxInt64
	}
	return o.start()
}

// journalOutput is captureOutput for a launched command.
func journalOutput(to *journal, pipes []*os.File, command wire.Start) *output {
	return (&output{journal: to, pipes: slices.Clone(pipes), command: command}).start()
}

func (o *output) start() *output {
	for stream, pipe := range slices.Clone(o.pipes) {
		o.tails[stream].size = wire.TailBytes(o.command.OutputBytes)
		o.drains.Go(func() { o.drain(stream, pipe) })
	}
	return o
}

func (o *output) drain(stream int, pipe *os.File) {
	buffer := make([]byte, 1<<10)
	for reads, since := 1, time.Now(); ; reads++ {
		n, err := pipe.Read(buffer)
		o.add(stream, buffer[:n])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if err != nil {
			_ = pipe.Close()
			return
		}
		if (n == len(buffer) || reads == burstReads) && len(buffer) < wire.ChunkBytes {
			buffer = make([]byte, wire.ChunkBytes)
		}
		if reads == burstReads {
			if time.Since(since) < burstReads*burstPause && o.command.Terminal == nil {
				pipe = o.drainBurst(stream, pipe, buffer)
			}
			reads, since = 0, time.Now()
		}
	}
	// finish has called, and the pipe may still hold the last output.
	withDescriptor(pipe, func(fd int) { o.readRest(stream, fd, buffer) })
	if o.command.Step || o.command.Terminal != nil {
		_ = pipe.Close() // This hangs a terminal up.
		return
	}
	// What the command has left in the background would otherwise die of SIGPIPE at its next write.
	go func() {
		_ = pipe.SetReadDeadline(time.Time{})
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{pipe})
		_ = pipe.Close()
	}()
}

// readRest takes what was written before the command ended. A background process may write on for ever, hence the bound.
func (o *output) readRest(stream, fd int, buffer []byte) {
	bound := 2 * burstPipeBytes // No program can make a pipe larger, unless the host allows it.
	if o.command.Step {
		bound = 64 << 20 // A step's leftovers have been killed, so a generous bound costs nothing.
	}
	for total := 0; total < bound; {
		n, _ := unix.Read(fd, buffer)
		if n <= 0 {
			return
		}
		o.add(stream, buffer[:n])
		total += n
	}
}

// drainBurst reads on a tick until the pipe is quiet, and returns the file that replaces it.
// Go's poller is woken by every write to an open file, even one that nobody waits on, and that
// costs the program more than the write itself. So the pipe is a bare descriptor meanwhile.
func (o *output) drainBurst(stream int, pipe *os.File, buffer []byte) *os.File {
	bare, err := -1, os.ErrClosed
	withDescriptor(pipe, func(fd int) { bare, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil {
		return pipe
	}
	_ = pipe.Close()
	_, _ = unix.FcntlInt(uintptr(bare), unix.F_SETPIPE_SZ, burstPipeBytes) // A smaller pipe is only slower.
	for {
		time.Sleep(burstPause)
		// A program that fills the pipe within a pause must not be kept waiting.
		if n := o.readWaiting(stream, bare, buffer); n == 0 || n >= burstPipeBytes/2 || o.isFinishing() {
			break
		}
	}
	pipe = os.NewFile(uintptr(bare), "pipe")
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.pipes[stream] = pipe
	_ = pipe.SetReadDeadline(o.deadline)
	return pipe
}

// readWaiting takes what the pipe holds, and returns its size. A read of a pipe is short only if it empties it.
func (o *output) readWaiting(stream, fd int, buffer []byte) (total int) {
	for {
		n, _ := unix.Read(fd, buffer)
		o.add(stream, buffer[:max(n, 0)])
		if total += max(n, 0); n < len(buffer) || total >= burstPipeBytes {
			return total
		}
	}
}

func withDescriptor(file *os.File, use func(fd int)) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}

func (o *output) isFinishing() bool {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return !o.deadline.IsZero()
}

func (o *output) mostWritten() int64 {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return max(o.written[wire.Stdout], o.written[wire.Stderr])
}

func (o *output) add(stream int, data []byte) {
	o.mutex.Lock()
	o.record(stream, data)
	full := o.command.Uncapped && o.pendingBytes >= wire.ChunkBytes
	o.mutex.Unlock()
	if o.journal != nil {
		o.journal.write(byte(stream), data)
	} else if full {
		o.send()
	}
}

// record needs the mutex.
func (o *output) record(stream int, data []byte) {
	live := data[:min(int64(len(data)), max(0, o.limit-o.written[stream]))]
	o.written[stream] += int64(len(data))
	o.tails[stream].write(data[len(live):])
	if len(live) == 0 {
		return
	}
	o.pendingBytes += len(live)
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

// warn tells the worker of a limit that is near, once and without delay: the sandbox may be about to die.
func (o *output) warn(limit runtimes.Limit) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if !slices.Contains(o.warned, limit) {
		o.warned = append(o.warned, limit)
		o.queue(wire.Frame{Kind: wire.KindNearLimit, Payload: []byte(limit)})
		o.flush.Reset(0)
	}
}

// queue needs the mutex.
func (o *output) queue(frame wire.Frame) {
	o.pending = append(o.pending, frame)
	if o.flush == nil {
		o.flush = time.AfterFunc(outputDelay, o.send)
	}
}

func (o *output) send() {
	o.sending.Lock()
	defer o.sending.Unlock()
	_ = o.stream.Send(o.take()...) // If the connection is broken, Serve is ending too.
}

func (o *output) take() []wire.Frame {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.flush != nil {
		o.flush.Stop()
	}
	frames := o.pending
	o.pending, o.pendingBytes, o.flush = nil, 0, nil
	return frames
}

// finish is called once the command has ended, and returns the frames still to be sent. It does not wait
// for the pipes' end: a background process, or a descriptor in transit on a socket, can hold one open.
func (o *output) finish() ([]wire.Frame, [2]int64) {
	o.mutex.Lock()
	o.deadline = time.Now()
	for _, pipe := range o.pipes {
		_ = pipe.SetReadDeadline(o.deadline)
	}
	o.mutex.Unlock()
	if o.journal != nil {
		o.journal.finish()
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
