package guest

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

var limits = []runtimes.Limit{"", runtimes.LimitTime, runtimes.LimitMemory, runtimes.LimitDisk, runtimes.LimitProcesses}

// Exec runs a command to its end. With an error, the outcome still has the output and the time so far.
func (c *Client) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	request := wire.Message(wire.KindExec, wire.Exec{
		Argv: exec.Argv, Env: overlay(c.env, exec.Env), Timeout: exec.Timeout, OutputBytes: exec.OutputBytes,
		HasStdin: len(exec.Stdin) > 0, Proxy: exec.Proxy != nil,
	})
	c.pressed = map[runtimes.Limit]bool{}
	run := &execution{client: c, exec: exec, channels: wire.NewChannels(c.writer)}
	started := time.Now()
	var outcome runtimes.Outcome
	err := c.request(ctx, exec.Timeout+c.patience, func(call *call) (err error) {
		if outcome, err = run.converse(call, request); err != nil {
			err = c.fail(err) // Now, so that no channel stays blocked on the stream.
		}
		defer call.waiting()()
		run.channels.Close()
		return err
	})
	if err != nil {
		outcome = runtimes.Outcome{Wall: time.Since(started)}
		outcome.Stdout.Data, outcome.Stderr.Data = run.heads[wire.Stdout], run.heads[wire.Stderr]
	}
	return outcome, err
}

// Pressed reports whether the last command was seen to use over half of its memory, or all of its processes.
func (c *Client) Pressed(limit runtimes.Limit) bool { return c.pressed[limit] }

type execution struct {
	client   *Client
	exec     runtimes.Exec
	channels *wire.Channels
	// heads are each stream's first bytes up to the cap, and tails its last ones past the cap.
	heads, tails [2][]byte
}

func (e *execution) converse(call *call, request wire.Frame) (none runtimes.Outcome, err error) {
	frames, budget := []wire.Frame{request}, call.budget
	if len(e.exec.Stdin) > 0 {
		frames = slices.Concat(frames, wire.BodyFrames(e.exec.Stdin), []wire.Frame{endOfBody})
	}
	if err := call.send(frames...); err != nil {
		return none, err
	}
	// The command's time starts once its input is there.
	call.budget = budget
	for deadline := time.Now().Add(call.budget); ; call.budget = time.Until(deadline) {
		frame, err := call.next()
		switch {
		case err != nil:
		case frame.Kind == wire.KindOutput || frame.Kind == wire.KindTail:
			err = e.addOutput(frame)
		case frame.Kind == wire.KindPressure && slices.Contains(limits, runtimes.Limit(frame.Payload)):
			e.client.pressed[runtimes.Limit(frame.Payload)] = true
		case frame.Kind == wire.KindOpen && e.exec.Proxy != nil:
			err = openTunnel(e.channels, frame, e.exec.Proxy)
		case frame.Kind != wire.KindOpen && frame.IsChannel():
			err = e.channels.Deliver(frame)
		default:
			return e.outcome(frame)
		}
		if err != nil {
			return none, err
		}
	}
}

func (e *execution) addOutput(frame wire.Frame) error {
	if len(frame.Payload) < 2 || frame.Payload[0] > wire.Stderr {
		return frame.Unexpected()
	}
	stream, data := frame.Payload[0], frame.Payload[1:]
	kept, limit := &e.heads[stream], e.exec.OutputBytes
	if frame.Kind == wire.KindTail {
		kept, limit = &e.tails[stream], wire.TailBytes(limit)
	}
	if len(*kept)+len(data) > limit {
		return fmt.Errorf("%w: output past its cap", wire.ErrProtocol)
	}
	*kept = append(*kept, data...)
	if frame.Kind == wire.KindOutput && e.exec.OnOutput != nil {
		e.exec.OnOutput(stream == wire.Stderr, data)
	}
	return nil
}

func (e *execution) outcome(frame wire.Frame) (none runtimes.Outcome, err error) {
	reply, err := decodeReply(frame)
	if err != nil {
		return none, err
	}
	reported := reply.Outcome
	if reported == nil || !e.plausible(reported) {
		return none, fmt.Errorf("%w: an impossible outcome", wire.ErrProtocol)
	}
	return runtimes.Outcome{
		ExitCode: reported.ExitCode, Signal: signalName(reported.Signal), Limit: reported.Limit,
		Stdout: e.captured(wire.Stdout, reported.Written[wire.Stdout]), Stderr: e.captured(wire.Stderr, reported.Written[wire.Stderr]),
		Wall: reported.Wall, CPU: reported.CPU, Throttled: reported.Throttled,
		PeakMemoryBytes: reported.PeakMemoryBytes, WorkspaceBytes: reported.WorkspaceBytes,
	}, nil
}

func (e *execution) plausible(o *wire.Outcome) bool {
	limit := int64(e.exec.OutputBytes)
	for stream, written := range o.Written {
		if int64(len(e.heads[stream])) != min(written, limit) || int64(len(e.tails[stream])) != min(max(0, written-limit), int64(wire.TailBytes(e.exec.OutputBytes))) {
			return false
		}
	}
	const petabyte = 1 << 50
	return o.ExitCode >= 0 && o.ExitCode <= 255 && o.Signal >= 0 && o.Signal <= lastSignal && slices.Contains(limits, o.Limit) &&
		min(o.Wall, o.CPU, o.Throttled) >= 0 && min(o.PeakMemoryBytes, o.WorkspaceBytes) >= 0 && max(o.PeakMemoryBytes, o.WorkspaceBytes) < petabyte
}

// captured cuts the middle out of a stream that passed its cap.
func (e *execution) captured(stream int, written int64) runtimes.Captured {
	head, tail := e.heads[stream], e.tails[stream]
	middle := len(head) - wire.TailBytes(e.exec.OutputBytes)
	if len(tail) > 0 {
		head = append(slices.Delete(head, middle, middle+len(tail)), tail...)
	}
	return runtimes.Captured{Data: head, Dropped: written - int64(len(head))}
}

const lastSignal = 64

// signalName goes by Linux's numbers, whatever system the worker runs on.
func signalName(number int) string {
	const firstRealTime = 34
	names := [...]string{
		"", "SIGHUP", "SIGINT", "SIGQUIT", "SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGUSR1",
		"SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM", "SIGSTKFLT", "SIGCHLD", "SIGCONT", "SIGSTOP", "SIGTSTP",
		"SIGTTIN", "SIGTTOU", "SIGURG", "SIGXCPU", "SIGXFSZ", "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO", "SIGPWR", "SIGSYS",
	}
	if number < len(names) {
		return names[number]
	}
	return fmt.Sprintf("SIGRTMIN%+d", number-firstRealTime)
}
