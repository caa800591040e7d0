package sandboxio

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"github.com/sandpit-run/sandpit/jobs"
)

// FromNow is the offset for Attach that replays nothing.
const FromNow = -1

func (s Selector) path(action string) string {
	return "/processes/" + url.PathEscape(string(s)) + action
}

// Start returns once the process runs.
func (c Client) Start(ctx context.Context, process jobs.Process) (jobs.ProcessState, error) {
	if err := process.Validate(); err != nil {
		return jobs.ProcessState{}, &Error{KindInvalid, err.Error()}
	}
	return ask[jobs.ProcessState](ctx, c, http.MethodPost, "/processes", nil, process)
}

// StartAttached is Start and Attach in one, so that no output is lost between them.
func (c Client) StartAttached(ctx context.Context, process jobs.Process) (*Output, error) {
	if err := process.Validate(); err != nil {
		return nil, &Error{KindInvalid, err.Error()}
	}
	return c.output(ctx, http.MethodPost, "/processes", url.Values{"attach": {"true"}}, process)
}

// Attach gives a process's output from an offset on, or from the oldest that is kept. The process waits for a reader that is slow.
func (c Client) Attach(ctx context.Context, process Selector, from int64) (*Output, error) {
	offset := strconv.FormatInt(from, 10)
	if from == FromNow {
		offset = "now"
	}
	return c.output(ctx, http.MethodGet, process.path("/output"), url.Values{"from": {offset}}, nil)
}

func (c Client) output(ctx context.Context, method, path string, query url.Values, body any) (*Output, error) {
	stream, first, err := c.openFrames(ctx, method, path, query, body, func(frame Frame) bool { return frame.Process != nil })
	if err != nil {
		return nil, err
	}
	return &Output{Process: *first.Process, frames: stream}, nil
}

// Processes lists those that run and some that have ended lately, oldest first. With contexts, their interpreters are among them.
func (c Client) Processes(ctx context.Context, contexts bool) ([]jobs.ProcessState, error) {
	list, err := ask[ProcessList](ctx, c, http.MethodGet, "/processes", url.Values{"contexts": {strconv.FormatBool(contexts)}}, nil)
	return list.Processes, err
}

// Process describes one, which may have ended.
func (c Client) Process(ctx context.Context, process Selector) (jobs.ProcessState, error) {
	return ask[jobs.ProcessState](ctx, c, http.MethodGet, process.path(""), nil, nil)
}

// Input copies to a process's stdin or terminal, which stays open. Each read is sent at once, so one call can carry a keyboard.
// A read of from that is under way may outlast the call.
func (c Client) Input(ctx context.Context, process Selector, from io.Reader) error {
	return c.tell(ctx, http.MethodPost, process.path("/input"), nil, from)
}

// CloseInput ends stdin. On a terminal it types Ctrl-D.
func (c Client) CloseInput(ctx context.Context, process Selector) error {
	return c.tell(ctx, http.MethodPost, process.path("/input"), url.Values{"close": {"true"}}, nil)
}

// Resize changes the size of a process's terminal.
func (c Client) Resize(ctx context.Context, process Selector, size jobs.Terminal) error {
	return c.tell(ctx, http.MethodPost, process.path("/resize"), nil, size)
}

// Signal sends a signal, named as in SIGINT, to a process's group.
func (c Client) Signal(ctx context.Context, process Selector, name string) error {
	return c.tell(ctx, http.MethodPost, process.path("/signal"), nil, SignalRequest{name})
}

// Kill returns once a process and all that it started are dead. It is no error if it has ended lately.
func (c Client) Kill(ctx context.Context, process Selector) error {
	return c.tell(ctx, http.MethodDelete, process.path(""), nil, nil)
}

// Output is what a process writes, and then how it ended.
type Output struct {
	// Process is as it stood when the stream began.
	Process jobs.ProcessState
	// Exit is set once Next has given io.EOF.
	Exit   *jobs.ProcessExit
	frames frames
}

// Next waits for output. It gives io.EOF only once the process has ended.
func (o *Output) Next() (jobs.ProcessOutput, error) {
	if o.Exit == nil {
		frame, err := o.frames.next(func(frame Frame) bool { return frame.Output != nil || frame.Exit != nil })
		if err != nil {
			return jobs.ProcessOutput{}, err
		}
		if frame.Output != nil {
			return *frame.Output, nil
		}
		o.Exit = frame.Exit
	}
	return jobs.ProcessOutput{}, io.EOF
}

// Copy writes the rest of the output, and returns how the process ended.
func (o *Output) Copy(stdout, stderr io.Writer) (jobs.ProcessExit, error) {
	for {
		piece, err := o.Next()
		switch {
		case o.Exit != nil:
			return *o.Exit, nil
		case err != nil:
		case piece.Stderr:
			_, err = stderr.Write(piece.Data)
		default:
			_, err = stdout.Write(piece.Data)
		}
		if err != nil {
			return jobs.ProcessExit{}, err
		}
	}
}

// Close leaves the process running. It may be called while Next waits.
func (o *Output) Close() error { return o.frames.body.Close() }
