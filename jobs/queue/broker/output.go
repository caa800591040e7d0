package broker

import (
	"context"
	"encoding/json"
	"errors"
	"time"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
)

// MaxFrameBytes is the most output in one frame. With every byte escaped, it still fits one message.
const MaxFrameBytes = 32 << 10

// PublishFrame sends live output without waiting for the server. The result, not the frames, is the record.
func (b *Broker) PublishFrame(queue, id string, frame jobs.Frame) error {
	data, err := encode(frame)
	if err != nil {
		return err
	}
	return b.conn.Publish(outputChannel.subject(queue, id), data)
}

// WithData returns the frame holding data, as text if it is text.
func WithData(frame jobs.Frame, data []byte) jobs.Frame {
	if utf8.Valid(data) {
		frame.Data = string(data)
	} else {
		frame.Base64 = data
	}
	return frame
}

// WholeCharacters is the length of data without a character that is cut off at its end.
func WholeCharacters(data []byte) int {
	for i := len(data) - 1; i >= max(len(data)-utf8.UTFMax+1, 0); i-- {
		if utf8.RuneStart(data[i]) {
			if !utf8.FullRune(data[i:]) {
				return i
			}
			break
		}
	}
	return len(data)
}

// Follow calls each for a job's frames after sequence after, in order, up to and including the
// "end" frame. If the frames have expired, it gives the result's output in their place.
func (b *Broker) Follow(ctx context.Context, queue, id string, after uint64, lookup Lookup, each func(jobs.Frame) error) error {
	listener, err := b.listenForFrames(queue, id)
	if err != nil {
		return err
	}
	defer listener.Close()
	follower := follower{broker: b, queue: queue, id: id, after: after, each: each}
	if err := follower.loadEpoch(ctx); err != nil {
		return err
	}
	// An end frame can be lost, or be behind after; the record then says that no more will come.
	const recheck = 5 * time.Second
	ticker := time.NewTicker(recheck)
	defer ticker.Stop()
	var final *jobs.Result
	for first := true; ; first = false {
		err := follower.catchUp(ctx)
		if follower.ended || follower.err != nil {
			return follower.err
		}
		if err != nil && (first || ctx.Err() != nil || b.conn.IsClosed()) {
			return err
		}
		if final != nil && err == nil {
			return follower.finish(*final)
		}
		if !first {
			select {
			case <-ctx.Done():
				return context.Cause(ctx)
			case <-listener.messages:
				continue
			case <-ticker.C:
			}
		}
		state, err := lookup(ctx, queue, id)
		if err != nil && (first || errors.Is(err, ErrNotFound) || errors.Is(err, ErrUnknownQueue)) {
			return err
		}
		if err == nil && state.Status.Finished() {
			final = &state
			// The last frames follow the result closely.
			ticker.Reset(250 * time.Millisecond)
			select {
			case <-listener.messages:
			case <-ticker.C:
			}
		}
	}
}

// listenForFrames only wakes the reader, which takes the frames from the stream at its own pace.
func (b *Broker) listenForFrames(queue, id string) (*listener, error) {
	if err := checkAddress(queue, id); err != nil {
		return nil, err
	}
	l := &listener{messages: make(chan *nats.Msg, 1)}
	wake := func() {
		select {
		case l.messages <- nil:
		default:
		}
	}
	var err error
	l.subscription, err = b.conn.Subscribe(outputChannel.subject(queue, id), func(*nats.Msg) {
		wake()
		// The stream may store the frame a moment after subscribers get it.
		time.AfterFunc(10*time.Millisecond, wake)
		time.AfterFunc(200*time.Millisecond, wake)
	})
	return l, err
}

type follower struct {
	broker    *Broker
	queue, id string
	after     uint64
	epoch     int64
	each      func(jobs.Frame) error
	ended     bool
	// err is the error from each, which is final; a broker's error is tried again.
	err error
}

// loadEpoch reads the epoch of the last frame seen, so that a reader who resumes gets no frames of an earlier try.
func (f *follower) loadEpoch(ctx context.Context) error {
	if f.after == 0 {
		return nil
	}
	stored, err := f.broker.next(ctx, outputChannel, f.queue, f.id, f.after)
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	var seen jobs.Frame
	if err == nil && stored.Sequence == f.after && json.Unmarshal(stored.Data, &seen) == nil {
		f.epoch = seen.Epoch
	}
	return err
}

func (f *follower) catchUp(ctx context.Context) error {
	for !f.ended && f.err == nil {
		stored, err := f.broker.next(ctx, outputChannel, f.queue, f.id, f.after+1)
		if errors.Is(err, ErrNotFound) {
			return nil
		}
		if err != nil {
			return err
		}
		f.deliver(stored)
	}
	return nil
}

func (f *follower) deliver(stored *jetstream.RawStreamMsg) {
	f.after = stored.Sequence
	var frame jobs.Frame
	// A lower epoch is a worker that woke after losing the job.
	if json.Unmarshal(stored.Data, &frame) != nil || frame.Epoch < f.epoch {
		return
	}
	frame.Seq, f.epoch = stored.Sequence, frame.Epoch
	f.ended = frame.Type == jobs.FrameEnd
	f.err = f.each(frame)
}

// finish closes a job's output from its record.
func (f *follower) finish(result jobs.Result) error {
	frame := jobs.Frame{Seq: f.after, Epoch: f.epoch, Attempt: result.Attempts, Step: max(len(result.Steps)-1, 0)}
	if f.after == 0 {
		for _, stream := range []struct {
			kind, text string
			exact      []byte
		}{{jobs.FrameStdout, result.Stdout, result.StdoutBase64}, {jobs.FrameStderr, result.Stderr, result.StderrBase64}} {
			if stream.exact == nil {
				stream.exact = []byte(stream.text)
			}
			frame.Type = stream.kind
			for rest := stream.exact; len(rest) > 0; {
				size := len(rest)
				if size > MaxFrameBytes {
					size = WholeCharacters(rest[:MaxFrameBytes])
				}
				if err := f.each(WithData(frame, rest[:size:size])); err != nil {
					return err
				}
				rest = rest[size:]
			}
		}
	}
	frame.Type, frame.Status = jobs.FrameEnd, result.Status
	return f.each(frame)
}
