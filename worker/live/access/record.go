package access

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// maxUnrecorded bounds the output that waits for a slow Record.
const maxUnrecorded = 256

// Origin is what only the request that started a process says of it.
type Origin struct {
	Labels map[string]string
	// Signature says which token sent the request, and has not been checked.
	Signature string
}

// adoptProcesses records those that run already, as after a pause or a move. Those that have ended were an earlier holder's to record.
func (s *server) adoptProcesses() {
	all, err := s.Sandbox.Launched(s.ctx)
	if err != nil && s.ctx.Err() == nil {
		s.Log.Warn("the processes that a sandbox came with cannot be listed, and will not be recorded", "error", err)
	}
	for _, p := range all {
		if !p.Ended && !isContext(p) {
			s.record(p, Origin{}, nil)
		}
	}
}

// record follows a process to its end. It is called only from a task that Serve waits for, or by Serve itself.
func (s *server) record(p runtimes.Launched, origin Origin, starter *follower) {
	s.unrecorded.Add(1)
	s.tasks.Go(func() {
		defer s.unrecorded.Add(-1)
		var stdout, stderr capture
		p.Written = 0
		outcome, err := s.Sandbox.Attach(s.ctx, p.ID, 0, func(chunk runtimes.Chunk) error {
			// Output that is no longer kept counts as stdout's.
			stdout.skip(chunk.Offset - p.Written)
			p.Written = chunk.Offset + int64(len(chunk.Data))
			if chunk.Stderr {
				stderr.add(chunk.Data)
			} else {
				stdout.add(chunk.Data)
			}
			if starter != nil && !starter.offer(chunk) {
				close(starter.output)
				starter = nil
			}
			return nil
		})
		if starter != nil {
			if err == nil {
				starter.outcome = new(outcome)
			}
			close(starter.output)
		}
		if err != nil {
			if !s.endedWithSandbox(err) {
				return
			}
			outcome = runtimes.Outcome{Signal: "SIGKILL", SandboxEnded: true, Wall: max(time.Since(p.Started), 0)}
			if s.died() {
				outcome.Limit = s.Sandbox.Fatal()
			}
		}
		p.Ended, outcome.Stdout, outcome.Stderr = true, stdout.captured(), stderr.captured()
		s.Record(p, origin, outcome)
	})
}

// endedWithSandbox tells what became of a process that could not be followed.
func (s *server) endedWithSandbox(err error) bool {
	if s.ctx.Err() == nil {
		// A broken stream can show a moment before the sandbox's death does.
		select {
		case <-s.Sandbox.Done():
			return true
		case <-s.ctx.Done():
		case <-time.After(patience):
			s.Log.Warn("a process cannot be followed, and will not be recorded", "error", err)
			return false
		}
	}
	return errors.Is(context.Cause(s.ctx), ErrEnded)
}

// follower is a caller that started a process and wants all its output. It shares the recorder's reading, as a second reader could come too late.
type follower struct {
	output chan jobs.ProcessOutput
	left   <-chan struct{}
	// outcome is set before output is closed, unless the follower is to read on by itself.
	outcome *runtimes.Outcome
}

// offer gives up on a follower that stalls, before the guest would give up on the recorder.
func (f *follower) offer(chunk runtimes.Chunk) bool {
	const stalled = 20 * time.Second
	chunk.Data = slices.Clone(chunk.Data)
	select {
	case f.output <- jobs.ProcessOutput(chunk):
		return true
	case <-f.left:
	case <-time.After(stalled):
	}
	return false
}

// keptBytes of each stream are recorded, half from its start and half from its end.
const keptBytes = 64 << 10

type capture struct {
	head, tail []byte
	total      int64
	// headDone is set after a gap, which nothing in the head may follow.
	headDone bool
}

func (c *capture) add(data []byte) {
	const half = keptBytes / 2
	c.total += int64(len(data))
	if !c.headDone {
		n := min(len(data), half-len(c.head))
		c.head, data = append(c.head, data[:n]...), data[n:]
	}
	data = data[max(len(data)-half, 0):]
	c.tail = append(slices.Delete(c.tail, 0, max(len(c.tail)+len(data)-half, 0)), data...)
}

func (c *capture) skip(n int64) {
	if n > 0 {
		c.total, c.tail, c.headDone = c.total+n, c.tail[:0], true
	}
}

func (c *capture) captured() runtimes.Captured {
	data := slices.Concat(c.head, c.tail)
	return runtimes.Captured{Data: data, Dropped: c.total - int64(len(data))}
}
