// Package printer waits for a job on behalf of someone who watches it: it prints the output as it is
// written, and cancels the job if they stop waiting.
package printer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Canceller stores a job's cancel.
type Canceller interface {
	Cancel(ctx context.Context, queue, id string) error
}

// Broker publishes a job and follows its output.
type Broker interface {
	Canceller
	Get(ctx context.Context, queue, id string) (jobs.Result, error)
	Start(ctx context.Context, message broker.Message) (*broker.Pending, error)
	Follow(ctx context.Context, queue, id string, after uint64, lookup broker.Lookup, each func(jobs.Frame) error) error
}

// cancelTimeout is how long a cancel's outcome is waited for. The cancel itself holds for longer.
const cancelTimeout = 5 * time.Second

// Await returns the result of a published job. If ctx ends first it cancels the job, and returns
// the result of that, or else an unfinished state that says how far it got.
func Await(ctx context.Context, b Canceller, pending *broker.Pending, queue, id string) jobs.Result {
	result, err := pending.Result(ctx)
	if err == nil {
		return result
	}
	ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), cancelTimeout)
	defer stop()
	state := broker.NewResult(queue, id, jobs.StatusQueued, nil)
	if err := b.Cancel(ctx, queue, id); err != nil {
		state.Message = "The job may still run, as it could not be cancelled: " + err.Error() + "."
		return state
	}
	if result, err = pending.Result(ctx); err == nil {
		return result
	}
	state.Message = "The job's cancel is stored, but no worker has confirmed it yet."
	return state
}

// Run publishes a job, prints its output if there is a printer, and returns what Await does.
// A printer that cannot write cancels the job too, and its error comes with the result.
func Run(ctx context.Context, b Broker, message broker.Message, printer *Printer) (jobs.Result, error) {
	// The frames under a known id may be those of another job.
	_, unknown := b.Get(ctx, message.Queue, message.ID)
	// A publish that is given up halfway may still be stored, and would then run unwatched.
	pending, err := b.Start(context.WithoutCancel(ctx), message)
	if err != nil {
		return jobs.Result{}, err
	}
	defer pending.Close()
	if printer == nil {
		return Await(ctx, b, pending, message.Queue, message.ID), nil
	}

	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	following, stopFollowing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopFollowing()
	followed := make(chan struct{})
	go func() {
		defer close(followed)
		if errors.Is(unknown, broker.ErrNotFound) {
			// An error loses nothing, as Finish prints what the frames did not.
			_ = b.Follow(following, message.Queue, message.ID, 0, b.Get, printer.Frame)
		}
		if printer.err != nil {
			stopWaiting()
		}
	}()
	result := Await(waiting, b, pending, message.Queue, message.ID)
	if len(result.Steps) == 0 || ctx.Err() != nil {
		stopFollowing()
	}
	defer context.AfterFunc(ctx, stopFollowing)()
	<-followed
	return result, printer.Finish(result)
}

// Printer writes a job's output once: first from its frames, then what those lack from its result.
type Printer struct {
	Stdout, Stderr io.Writer
	// Note reports a retry, or output that is missing.
	Note func(format string, args ...any)

	// printed is what has been printed from the frames of the latest attempt. The job's output limits bound it.
	printed map[source][]byte
	err     error
}

// New returns a printer that passes output on exactly, except to a terminal, where it escapes control characters.
func New(console terminal.Console) *Printer {
	return &Printer{Stdout: terminal.Output(terminal.Guard(console.Stdout)), Stderr: terminal.Output(terminal.Guard(console.Stderr)), Note: console.Note}
}

// source is one stream of one step.
type source struct {
	step   int
	stream string
}

// Frame prints the next frame.
func (p *Printer) Frame(frame jobs.Frame) error {
	switch {
	case frame.Type == jobs.FrameStart:
		if len(p.printed) > 0 {
			p.Note("the job starts again, through no fault of its own; its output so far is void")
		}
		p.printed = nil
	// A frame with no sequence number was made from the result, which Finish prints instead.
	case frame.Seq > 0 && (frame.Type == jobs.FrameStdout || frame.Type == jobs.FrameStderr):
		if p.printed == nil {
			p.printed = map[source][]byte{}
		}
		from, data := source{frame.Step, frame.Type}, exact(frame.Data, frame.Base64)
		p.printed[from] = append(p.printed[from], data...)
		p.write(from, data)
	}
	return p.err
}

// Finish prints what the frames did not: all of it, or the end of a stream that passed its limit.
// In place of the output of tests, it prints their verdicts.
func (p *Printer) Finish(result jobs.Result) error {
	for i, step := range result.Steps {
		if i == len(result.Steps)-1 && testsRan(result) {
			break
		}
		if i == len(result.Steps)-1 {
			step.Output = result.Output
		}
		p.finish(source{i, jobs.FrameStdout}, exact(step.Stdout, step.StdoutBase64), step.StdoutDropped)
		p.finish(source{i, jobs.FrameStderr}, exact(step.Stderr, step.StderrBase64), step.StderrDropped)
	}
	if result.OutputExpired && len(p.printed) == 0 {
		p.Note("the job's output has passed its retention")
	}
	p.printDisplays(result)
	p.printTests(result)
	return p.err
}

func (p *Printer) finish(from source, kept []byte, dropped int64) {
	// Where bytes were dropped, the two halves of kept are the stream's start and end.
	head, sure := len(kept), len(kept)
	if dropped > 0 {
		head, sure = len(kept)-len(kept)/2, len(kept)/2
	}
	printed := p.printed[from]
	if both := min(len(printed), sure); !bytes.Equal(printed[:both], kept[:both]) {
		p.Note("part of the live %s was lost; here it is again from its start", from.stream)
		printed = nil
	}
	p.write(from, kept[min(len(printed), head):head])
	missing := int64(head) + dropped - int64(max(len(printed), head))
	if missing > 0 && p.err == nil {
		p.Note("%d bytes of %s are left out here, as it passed its limit, output_bytes", missing, from.stream)
	}
	p.write(from, kept[min(int64(head)-min(missing, 0), int64(len(kept))):])
}

func (p *Printer) write(from source, data []byte) {
	out := p.Stdout
	if from.stream == jobs.FrameStderr {
		out = p.Stderr
	}
	if p.err == nil && len(data) > 0 {
		_, p.err = out.Write(data)
	}
}

func exact(text string, data []byte) []byte {
	if data != nil {
		return data
	}
	return []byte(text)
}
