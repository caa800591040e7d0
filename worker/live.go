package worker

import (
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	// gatherTime joins small writes into one frame, and keeps a quick job's frames off its path.
	gatherTime = 25 * time.Millisecond
	// maxUnsentBytes bounds what waits for a slow connection. Beyond it output is only in the result.
	maxUnsentBytes = 32 << 20
)

// liveOutput turns a run's output into frames. Writing to it never waits for the network.
type liveOutput struct {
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

func newLiveOutput(template jobs.Frame, publish func(jobs.Frame)) *liveOutput {
	return &liveOutput{template: template, publish: publish}
}

func (l *liveOutput) start() { l.add(piece{kind: jobs.FrameStart}) }

func (l *liveOutput) write(step int, stderr bool, data []byte) {
	kind := jobs.FrameStdout
	if stderr {
		kind = jobs.FrameStderr
	}
	l.add(piece{kind: kind, step: step, data: data})
}

func (l *liveOutput) add(next piece) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.closed || l.unsent > maxUnsentBytes {
		return
	}
	l.unsent += len(next.data)
	if last := len(l.pending) - 1; last >= 0 && next.continues(l.pending[last]) {
		l.pending[last].data = append(l.pending[last].data, next.data...)
	} else {
		next.data = slices.Clone(next.data)
		l.pending = append(l.pending, next)
	}
	if l.timer == nil {
		l.timer = time.AfterFunc(gatherTime, func() { l.flush(false) })
	}
}

func (l *liveOutput) take(closing bool) []piece {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.timer != nil {
		l.timer.Stop()
	}
	pending := l.pending
	l.pending, l.unsent, l.timer, l.closed = nil, 0, nil, l.closed || closing
	return pending
}

func (l *liveOutput) flush(closing bool) {
	l.sending.Lock()
	defer l.sending.Unlock()
	for _, next := range l.take(closing) {
		if next.kind == jobs.FrameStart {
			l.send(next)
			continue
		}
		l.releaseSplit(func(held piece) bool { return held.step != next.step })
		if i := slices.IndexFunc(l.split, next.continues); i >= 0 {
			next.data = append(l.split[i].data, next.data...)
			l.split = slices.Delete(l.split, i, i+1)
		}
		for len(next.data) > 0 {
			whole := broker.WholeCharacters(next.data[:min(len(next.data), broker.MaxFrameBytes)])
			if whole == 0 {
				l.split = append(l.split, piece{next.kind, next.step, slices.Clone(next.data)})
				break
			}
			l.send(piece{next.kind, next.step, next.data[:whole]})
			next.data = next.data[whole:]
		}
	}
	l.releaseSplit(func(piece) bool { return closing })
}

// releaseSplit sends the held bytes that nothing will complete any more.
func (l *liveOutput) releaseSplit(over func(piece) bool) {
	l.split = slices.DeleteFunc(l.split, func(held piece) bool {
		if over(held) {
			l.send(held)
		}
		return over(held)
	})
}

func (l *liveOutput) send(next piece) {
	frame := l.template
	frame.Type, frame.Step = next.kind, next.step
	l.publish(broker.WithData(frame, next.data))
}

// close sends what is left, and then the given frames.
func (l *liveOutput) close(last ...jobs.Frame) {
	l.flush(true)
	for _, frame := range last {
		l.publish(frame)
	}
}

// abandon drops what is left.
func (l *liveOutput) abandon() { l.take(true) }
