package client

import (
	"fmt"
	"slices"
	"sync"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

var limits = []runtimes.Limit{"", runtimes.LimitTime, runtimes.LimitCPU, runtimes.LimitMemory, runtimes.LimitDisk, runtimes.LimitProcesses}

// petabyte is more than a guest can have of anything.
const petabyte = 1 << 50

// output gathers a command's stdout and stderr, and holds the guest to their cap.
type output struct {
	limit    int
	uncapped bool

	mutex   sync.Mutex
	deliver func(stderr bool, data []byte)
	// heads are each stream's first bytes up to the cap, and tails its last ones past the cap.
	heads, tails [2][]byte
}

func (o *output) add(frame wire.Frame) error {
	if len(frame.Payload) < 2 || frame.Payload[0] > wire.Stderr || (o.uncapped && frame.Kind == wire.KindTail) {
		return frame.Unexpected()
	}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	stream, data := frame.Payload[0], frame.Payload[1:]
	if !o.uncapped {
		kept, limit := &o.heads[stream], o.limit
		if frame.Kind == wire.KindTail {
			kept, limit = &o.tails[stream], wire.TailBytes(limit)
		}
		if len(*kept)+len(data) > limit {
			return fmt.Errorf("%w: output past its cap", wire.ErrProtocol)
		}
		*kept = append(*kept, data...)
	}
	if frame.Kind == wire.KindOutput && o.deliver != nil {
		o.deliver(stream == wire.Stderr, data)
	}
	return nil
}

// soFar is the outcome of a command that gave none. No output is delivered after it.
func (o *output) soFar() (outcome runtimes.Outcome) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.deliver = nil
	outcome.Stdout.Data, outcome.Stderr.Data = slices.Clone(o.heads[wire.Stdout]), slices.Clone(o.heads[wire.Stderr])
	return outcome
}

// outcome checks the guest's report against the output that came.
func (o *output) outcome(reported *wire.Outcome) (runtimes.Outcome, error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if reported == nil || !o.plausible(reported) {
		return runtimes.Outcome{}, impossible("outcome")
	}
	return runtimes.Outcome{
		ExitCode: reported.ExitCode, Signal: signalName(reported.Signal), Limit: reported.Limit,
		Stdout: o.captured(wire.Stdout, reported.Written[wire.Stdout]), Stderr: o.captured(wire.Stderr, reported.Written[wire.Stderr]),
		Wall: reported.Wall, CPU: reported.CPU, Throttled: reported.Throttled,
		PeakMemoryBytes: reported.PeakMemoryBytes, WorkspaceBytes: reported.WorkspaceBytes, WorkspaceEntries: reported.WorkspaceEntries,
	}, nil
}

func (o *output) plausible(r *wire.Outcome) bool {
	limit := int64(o.limit)
	for stream, written := range r.Written {
		head, tail := min(written, limit), min(max(0, written-limit), int64(wire.TailBytes(o.limit)))
		if !o.uncapped && (int64(len(o.heads[stream])) != head || int64(len(o.tails[stream])) != tail) {
			return false
		}
	}
	return r.ExitCode >= 0 && r.ExitCode <= 255 && r.Signal >= 0 && r.Signal <= lastSignal && slices.Contains(limits, r.Limit) &&
		min(r.Wall, r.CPU, r.Throttled) >= 0 && min(r.PeakMemoryBytes, r.WorkspaceBytes) >= 0 && max(r.PeakMemoryBytes, r.WorkspaceBytes) < petabyte &&
		r.WorkspaceEntries >= 0 && r.WorkspaceEntries < 1<<30
}

// captured cuts the middle out of a stream that passed its cap.
func (o *output) captured(stream int, written int64) runtimes.Captured {
	if o.uncapped {
		return runtimes.Captured{}
	}
	head, tail := o.heads[stream], o.tails[stream]
	middle := len(head) - wire.TailBytes(o.limit)
	if len(tail) > 0 {
		head = append(slices.Delete(head, middle, middle+len(tail)), tail...)
	}
	return runtimes.Captured{Data: head, Dropped: written - int64(len(head))}
}

const lastSignal = 64

// signalNames go by Linux's numbers, whatever system the worker runs on.
var signalNames = []string{
	"", "SIGHUP", "SIGINT", "SIGQUIT", "SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGUSR1",
	"SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM", "SIGSTKFLT", "SIGCHLD", "SIGCONT", "SIGSTOP", "SIGTSTP",
	"SIGTTIN", "SIGTTOU", "SIGURG", "SIGXCPU", "SIGXFSZ", "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO", "SIGPWR", "SIGSYS",
}

func signalName(number int) string {
	const firstRealTime = 34
	if number < len(signalNames) {
		return signalNames[number]
	}
	return fmt.Sprintf("SIGRTMIN%+d", number-firstRealTime)
}
