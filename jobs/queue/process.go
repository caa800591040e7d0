package queue

import (
	"context"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// ProcessStream gives a process's output with Next or Copy, and then its Exit. It must be closed, which leaves the process running.
type ProcessStream = sandboxio.Output

// FromNow is the offset for Attach that replays nothing.
const FromNow = sandboxio.FromNow

// Process is the handle of a background process in a live sandbox, and holds nothing open.
type Process struct {
	io sandboxio.Client
	id uint32
}

// Start returns once the process runs. It goes on until it ends, is killed, or its sandbox ends.
func (s *Sandbox) Start(ctx context.Context, process jobs.Process) (*Process, error) {
	state, err := s.io.Start(ctx, process)
	if err != nil {
		return nil, err
	}
	return s.Process(state.ID), nil
}

// StartAttached is Start and Attach in one, so that no output is lost between them.
func (s *Sandbox) StartAttached(ctx context.Context, process jobs.Process) (*Process, *ProcessStream, error) {
	stream, err := s.io.StartAttached(ctx, process)
	if err != nil {
		return nil, nil, err
	}
	return s.Process(stream.Process.ID), stream, nil
}

// Processes lists those that run and some that have ended lately, oldest first.
func (s *Sandbox) Processes(ctx context.Context) ([]jobs.ProcessState, error) {
	return s.io.Processes(ctx, false)
}

// Process gives the handle of a process, without looking whether there is one.
func (s *Sandbox) Process(id uint32) *Process { return &Process{s.io, id} }

// ID is never used again in its sandbox.
func (p *Process) ID() uint32 { return p.id }

// State describes it as it stands.
func (p *Process) State(ctx context.Context) (jobs.ProcessState, error) {
	return p.io.Process(ctx, sandboxio.ByID(p.id))
}

// Attach gives its output from an offset on, or from the oldest that is kept. The stream lasts no longer than ctx, and breaks at a pause.
func (p *Process) Attach(ctx context.Context, from int64) (*ProcessStream, error) {
	return p.io.Attach(ctx, sandboxio.ByID(p.id), from)
}

// Wait returns once it has ended. If ctx ends first, it goes on.
func (p *Process) Wait(ctx context.Context) (jobs.ProcessExit, error) {
	stream, err := p.Attach(ctx, FromNow)
	if err != nil {
		return jobs.ProcessExit{}, err
	}
	defer func() { _ = stream.Close() }()
	return stream.Copy(io.Discard, io.Discard)
}

// Input copies to its stdin or terminal, which stays open. A read of from that is under way may outlast the call.
func (p *Process) Input(ctx context.Context, from io.Reader) error {
	return p.io.Input(ctx, sandboxio.ByID(p.id), from)
}

// CloseInput ends stdin. On a terminal it types Ctrl-D.
func (p *Process) CloseInput(ctx context.Context) error {
	return p.io.CloseInput(ctx, sandboxio.ByID(p.id))
}

// Resize changes the size of its terminal.
func (p *Process) Resize(ctx context.Context, size jobs.Terminal) error {
	return p.io.Resize(ctx, sandboxio.ByID(p.id), size)
}

// Signal sends a signal, named as in SIGINT, to its process group.
func (p *Process) Signal(ctx context.Context, name string) error {
	return p.io.Signal(ctx, sandboxio.ByID(p.id), name)
}

// Kill returns once it and all that it started are dead.
func (p *Process) Kill(ctx context.Context) error { return p.io.Kill(ctx, sandboxio.ByID(p.id)) }
