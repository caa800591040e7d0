// Package frames turns a run's output into the frames that followers of a job receive.
package frames

import (
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	// batchDelay joins small writes into one frame, and keeps a quick job's frames off its path.
	batchDelay = 25 * time.Millisecond
	// maxUnsentBytes bounds what waits for a slow connection. Beyond it output is only in the result.
	maxUnsentBytes = 32 << 20
)

// Writer gathers output into frames. Writing to it never waits for the network.
type Writer struct {
	template jobs.Frame
	publish  func(jobs.Frame)

	mutex   sync.Mutex
	pending []piece
	unsent  int
	timer   *time.Timer
	closed  bool

	// sending keeps flushes in order, and guards split.
	sending sync.Mutex
	// split holds, for each stream, the start of a character whose end has not been written yet.
	split []piece
}

type piece struct {
	kind string
	step int
	data []byte
}

func (p piece) continues(other piece) bool { return p.kind == other.kind && p.step == other.step }

// NewWriter gives publish each frame, made from the template.
func NewWriter(template jobs.Frame, publish func(jobs.Frame)) *Writer {
	return &Writer{template: template, publish: publish}
}

// Start sends the frame that begins an attempt.
func (w *Writer) Start() { w.add(piece{kind: jobs.FrameStart}) }

// Write copies data, and sends it soon.
func (w *Writer) Write(step int, stderr bool, data []byte) {
	kind := jobs.FrameStdout
	if stderr {
		kind = jobs.FrameStderr
	}
	w.add(piece{kind: kind, step: step, data: data})
}

func (w *Writer) add(next piece) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.closed || w.unsent > maxUnsentBytes {
		return
	}
	w.unsent += len(next.data)
	if last := len(w.pending) - 1; last >= 0 && next.continues(w.pending[last]) {
		w.pending[last].data = append(w.pending[last].data, next.data...)
	} else {
		next.data = slices.Clone(next.data)
		w.pending = append(w.pending, next)
	}
	if w.timer == nil {
		w.timer = time.AfterFunc(batchDelay, func() { w.flush(false) })
	}
}

func (w *Writer) take(closing bool) []piece {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.timer != nil {
		w.timer.Stop()
	}
	pending := w.pending
	w.pending, w.unsent, w.timer, w.closed = nil, 0, nil, w.closed || closing
	return pending
}

func (w *Writer) flush(closing bool) {
	w.sending.Lock()
	defer w.sending.Unlock()
	for _, next := range w.take(closing) {
		if next.kind == jobs.FrameStart {
			w.send(next)
			continue
		}
		w.releaseSplit(func(held piece) bool { return held.step != next.step })
		if i := slices.IndexFunc(w.split, next.continues); i >= 0 {
			next.data = append(w.split[i].data, next.data...)
			w.split = slices.Delete(w.split, i, i+1)
		}
		for len(next.data) > 0 {
			whole := broker.WholeCharacters(next.data[:min(len(next.data), broker.MaxFrameBytes)])
			if whole == 0 {
				w.split = append(w.split, piece{next.kind, next.step, slices.Clone(next.data)})
				break
			}
			w.send(piece{next.kind, next.step, next.data[:whole]})
			next.data = next.data[whole:]
		}
	}
	w.releaseSplit(func(piece) bool { return closing })
}

// releaseSplit sends the held bytes that nothing will complete any more.
func (w *Writer) releaseSplit(over func(piece) bool) {
	w.split = slices.DeleteFunc(w.split, func(held piece) bool {
		if over(held) {
			w.send(held)
		}
		return over(held)
	})
}

func (w *Writer) send(next piece) {
	frame := w.template
	frame.Type, frame.Step = next.kind, next.step
	w.publish(broker.WithData(frame, next.data))
}

// Close sends what is left, and then the given frames.
func (w *Writer) Close(last ...jobs.Frame) {
	w.flush(true)
	for _, frame := range last {
		w.publish(frame)
	}
}

// Discard drops what is left.
func (w *Writer) Discard() { w.take(true) }
