package kernels

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// startLimit is how long a new interpreter may take to be ready.
	startLimit = time.Minute
	// callLimit bounds each call that is made after the cell's own context may have ended.
	callLimit = time.Minute

	// All of a cell's output passes through the worker. Past floodBytes it is slowed, to spare the worker's CPU.
	floodBytes, floodBytesPerSecond = 64 << 20, 32 << 20
)

// run is one cell's turn in an interpreter.
type run struct {
	sandbox  runtimes.Live
	in       *interpreter
	process  runtimes.Process
	language language
	cell     Cell
	request  request
	id       string

	escalation []step
	// thawed starts the clock of an interrupt.
	thawed func()

	// inputs are written to the interpreter in order.
	inputs chan string
	// begun gets what the driver has said once it is ready, and gapped is closed if that may have been missed.
	begun  chan begin
	gapped chan struct{}
	// read is closed once the reader has left. Until then, the fields below it are the reader's.
	read chan struct{}

	streams [2]stream
	begin   begin
	end     *end
	gallery gallery
	// complaint is stderr from before the cell began. It says why an interpreter did not start.
	complaint capture
	// gone is set if the interpreter has ended, and exit then says how.
	gone    bool
	exit    runtimes.Outcome
	readErr error
}

// stream is stdout or stderr. Only what comes between its begin and its end is the cell's.
type stream struct {
	splitter
	kept         capture
	begun, ended bool
}

const stdout, stderr = 0, 1

func (k *Kernels) newRun(in *interpreter, language language, cell Cell, request request) *run {
	r := &run{
		sandbox: k.sandbox, in: in, process: k.sandbox.Process(in.id), language: language, cell: cell, request: request, id: rand.Text()[:8],
		inputs: make(chan string, 4+len(k.escalation)), begun: make(chan begin, 1), gapped: make(chan struct{}), read: make(chan struct{}),
		complaint: capture{limit: 1 << 10}, escalation: k.escalation,
	}
	for i := range r.streams {
		r.streams[i] = stream{kept: capture{limit: cell.OutputBytes}, splitter: splitter{
			marker:  []byte(frameStart + in.token),
			output:  func(data []byte) { r.onOutput(i, data) },
			message: func(kind byte, body []byte) { r.onMessage(i, kind, body) },
		}}
	}
	return r
}

// toEnd returns once the cell is over, or its interpreter is dead.
func (r *run) toEnd(ctx context.Context) (Outcome, error) {
	calls, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	fresh, limit := r.in.fresh, r.cell.Timeout
	if r.in.fresh = false; fresh {
		r.inputs <- r.language.driver
		limit = startLimit
	}
	r.inputs <- r.language.hello(r.id)
	go r.write(calls)
	go r.follow(calls)

	// The cell is sent only to a driver that has answered, so one that is still busy never runs it late.
	started := time.Now()
	began, waitErr := r.awaitBegin(ctx, limit)
	if began != nil {
		started = time.Now()
		r.inputs <- r.language.run(r.request)
		waitErr = r.await(ctx, r.cell.Timeout)
	}
	var killed bool
	if waitErr != nil {
		var err error
		if killed, err = r.interrupt(calls, began, fresh); err != nil {
			stop()
			<-r.read
			r.gone = true
			return r.outcome(started), err
		}
		stop()
	}
	<-r.read
	r.gone = r.gone || killed

	outcome := r.outcome(started)
	switch {
	case errors.Is(waitErr, errTimeout):
		outcome.Limit, outcome.Signal = runtimes.LimitTime, "SIGINT"
		if killed {
			outcome.Signal = "SIGKILL"
		}
		return outcome, nil
	case waitErr != nil:
		return outcome, waitErr
	case outcome.SandboxEnded:
		return outcome, nil
	case r.gone && began == nil && !fresh:
		return Outcome{}, errGone
	case r.readErr != nil:
		return outcome, r.readErr
	case began == nil && outcome.Limit == "":
		complaint := strings.TrimSpace(shorten(string(r.complaint.captured().Data), r.complaint.limit))
		return Outcome{}, invalid("context", "needs %s, which did not start in this sandbox: %q", r.language.command[0], complaint)
	case r.end != nil && r.end.Refused != "":
		return Outcome{}, invalid("cwd", "cannot be entered: %q", shorten(r.end.Refused, maxErrorNameBytes))
	}
	return outcome, nil
}

var errTimeout = errors.New("the cell's time is up")

func after(limit time.Duration) <-chan time.Time {
	if limit == 0 {
		return nil
	}
	return time.After(limit)
}

// awaitBegin gives neither result if the reader has left.
func (r *run) awaitBegin(ctx context.Context, limit time.Duration) (*begin, error) {
	for gapped, late := r.gapped, after(limit); ; gapped = nil {
		select {
		case began := <-r.begun:
			return &began, nil
		case <-gapped:
			r.inputs <- r.language.hello(r.id)
		case <-r.read:
			return nil, nil
		case <-late:
			return nil, errTimeout
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// await returns nil once the reader has left.
func (r *run) await(ctx context.Context, limit time.Duration) error {
	select {
	case <-r.read:
		return nil
	case <-after(limit):
		return errTimeout
	case <-ctx.Done():
		return ctx.Err()
	}
}

// write leaves failures to the reader, which sees the interpreter or the sandbox end.
func (r *run) write(ctx context.Context) {
	for {
		select {
		case input := <-r.inputs:
			_ = r.process.Input(ctx, strings.NewReader(input))
		case <-ctx.Done():
			return
		}
	}
}

var errCellEnded = errors.New("the cell has ended")

// follow is the reader. It leaves at the end of the cell, or of the interpreter.
func (r *run) follow(ctx context.Context) {
	defer close(r.read)
	var taken int
	exit, err := r.sandbox.Attach(ctx, r.in.id, r.in.offset, func(chunk runtimes.Chunk) error {
		if taken == 0 && len(chunk.Data) > 0 && chunk.Offset > r.in.offset {
			close(r.gapped)
		}
		r.in.offset = chunk.Offset + int64(len(chunk.Data))
		if taken += len(chunk.Data); taken > floodBytes {
			time.Sleep(time.Duration(len(chunk.Data)) * time.Second / floodBytesPerSecond)
		}
		if chunk.Stderr {
			r.streams[stderr].write(chunk.Data)
		} else {
			r.streams[stdout].write(chunk.Data)
		}
		if r.streams[stdout].ended && r.streams[stderr].ended {
			return errCellEnded
		}
		return nil
	})
	switch {
	case err == nil:
		r.streams[stdout].flush()
		r.streams[stderr].flush()
		r.gone, r.exit = true, exit
	case !errors.Is(err, errCellEnded):
		r.gone, r.readErr = errors.Is(err, fs.ErrNotExist), err
	}
}

func (r *run) onOutput(i int, data []byte) {
	switch s := &r.streams[i]; {
	case s.begun && !s.ended:
		r.keep(i, data)
	case !s.begun && i == stderr:
		r.complaint.write(data)
	}
}

func (r *run) keep(i int, data []byte) {
	if live := r.streams[i].kept.write(data); len(live) > 0 && r.cell.OnOutput != nil {
		r.cell.OnOutput(i == stderr, live)
	}
}

func (r *run) onMessage(i int, kind byte, body []byte) {
	switch s := &r.streams[i]; {
	case !s.begun:
		var began begin
		if kind != kindBegin || json.Unmarshal(body, &began) != nil || began.ID != r.id {
			return
		}
		if s.begun = true; i == stdout {
			r.begin = began
		}
		if r.streams[stdout].begun && r.streams[stderr].begun {
			r.begun <- r.begin
		}
	case s.ended:
	case kind == kindEnd:
		if s.ended = true; i == stdout {
			if r.end = new(end); json.Unmarshal(body, r.end) != nil {
				r.end = &end{Exit: 1}
			}
		}
	case i == stdout && (kind == kindDisplay || kind == kindValue):
		r.gallery.add(body, kind == kindValue)
	}
}

// outcome is called once, after the reader has left.
func (r *run) outcome(started time.Time) Outcome {
	outcome := Outcome{Displays: r.gallery.displays}
	outcome.Wall = time.Since(started)
	cell := &outcome.Cell
	cell.Count, cell.Value, cell.DisplaysDropped, cell.Lost = min(max(r.begin.Count, 0), 1<<30), r.gallery.value, r.gallery.dropped, r.gone

	cpuMS := float64(r.exit.CPU) / float64(time.Millisecond)
	if r.end == nil {
		outcome.ExitCode, outcome.Signal, outcome.Limit = r.exit.ExitCode, r.exit.Signal, r.exit.Limit
		outcome.SandboxEnded, outcome.PeakMemoryBytes = r.exit.SandboxEnded, r.exit.PeakMemoryBytes
	} else {
		outcome.ExitCode, cpuMS = int(r.end.Exit), r.end.CPUMS
		cell.ErrorName, cell.ErrorValue = shorten(r.end.Name, maxErrorNameBytes), shorten(r.end.Value, maxErrorValueBytes)
		cell.TracebackBytes = r.appendTraceback(shorten(r.end.Traceback, maxTracebackBytes))
	}
	// The driver's figure cannot be checked, only kept within what any host could give.
	const mostCPUs = 1024
	outcome.CPU = time.Duration(min(max(cpuMS-r.begin.CPUMS, 0)*float64(time.Millisecond), mostCPUs*float64(outcome.Wall)))
	outcome.Stdout, outcome.Stderr = r.streams[stdout].kept.captured(), r.streams[stderr].kept.captured()
	return outcome
}

// appendTraceback gives how much of it is kept at the end of stderr.
func (r *run) appendTraceback(traceback string) int {
	if traceback == "" {
		return 0
	}
	kept := &r.streams[stderr].kept
	if before := kept.captured().Data; len(before) > 0 && !bytes.HasSuffix(before, []byte("\n")) {
		r.keep(stderr, []byte("\n"))
	}
	if r.keep(stderr, []byte(traceback)); kept.written > int64(kept.limit) {
		return min(len(traceback), kept.limit/2)
	}
	return len(traceback)
}
