package client

import (
	"context"
	"io"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// killWait is how long a cancelled Exec waits to hear that its processes are dead. The kill goes on without it.
const killWait = time.Second

// process is a runtimes.Process. One goroutine follows its stream from the request to the reply.
type process struct {
	client  *Client
	request wire.Start
	output  output
	proxy   func(net.Conn)
	// cancel has the guest kill the command's tree. It works before the command has started, too.
	cancel context.CancelFunc

	// The client's mutex guards these. nearLimits are those that the guest has warned of.
	nearLimits map[runtimes.Limit]bool
	proxied    map[net.Conn]bool

	// progress holds the guest's latest report on a step, for its referee.
	progress chan progress

	started, ended chan struct{}
	// These are set once ended is closed.
	outcome runtimes.Outcome
	err     error
}

// Exec runs a job's step. With an error, the outcome still has the output and the time so far.
func (c *Client) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	r, err := c.newReferee(ctx, exec)
	if err != nil {
		return runtimes.Outcome{}, err
	}
	began := time.Now()
	p, err := c.launch(ctx, runtimes.Command{Exec: exec}, true)
	if err != nil {
		return runtimes.Outcome{}, err
	}
	outcome, err := r.follow(ctx, p)
	if err == nil {
		return outcome, nil
	}
	outcome = p.output.soFar()
	outcome.Wall, outcome.Starved, outcome.Limit = time.Since(began), r.starved, r.reached
	p.cancel()
	select {
	case <-p.ended:
	case <-time.After(killWait):
	}
	return outcome, err
}

// NearLimit reports whether the latest Exec was seen to use over half of its memory, or all of its processes.
func (c *Client) NearLimit(limit runtimes.Limit) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.lastStep != nil && c.lastStep.nearLimits[limit]
}

// Start is part of runtimes.Processes.
func (c *Client) Start(ctx context.Context, command runtimes.Command) (runtimes.Process, error) {
	switch {
	case len(command.Argv) == 0:
		return nil, refuse("the command is empty")
	case command.Timeout < 0 || command.OutputBytes < 0:
		return nil, refuse("a command's timeout and output cap cannot be negative")
	case command.CPULimit != 0:
		return nil, refuse("only a step's CPU time can be limited")
	case len(command.Stdin) > 0 && (command.OpenStdin || command.Terminal != nil):
		return nil, refuse("a command with an open stdin or a terminal takes its input from Input, not from Stdin")
	case command.Terminal != nil:
		command.Env = overlay([]string{"TERM=xterm-256color"}, command.Env)
	}
	p, err := c.launch(ctx, command, false)
	if err != nil {
		return nil, err
	}
	select {
	case <-p.started:
	case <-p.ended:
		if !isClosed(p.started) {
			return nil, p.err
		}
	case <-ctx.Done():
		p.cancel()
		return nil, ctx.Err()
	}
	return p, nil
}

// Running is part of runtimes.Processes.
func (c *Client) Running() (running []runtimes.Process) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for _, id := range slices.Sorted(maps.Keys(c.running)) {
		if p := c.running[id]; isClosed(p.started) {
			running = append(running, p)
		}
	}
	return running
}

func isClosed(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}

// launch enters a command in the table, and returns without waiting for the guest.
func (c *Client) launch(ctx context.Context, command runtimes.Command, step bool) (*process, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if !c.commands.tryTake() {
		return nil, refuse("a sandbox runs at most %d commands at a time", wire.MaxCommands)
	}
	cancelled, cancel := context.WithCancel(context.Background())
	p := &process{
		client: c, proxy: command.Proxy, cancel: cancel, started: make(chan struct{}), ended: make(chan struct{}),
		nearLimits: map[runtimes.Limit]bool{}, proxied: map[net.Conn]bool{},
		output: output{limit: command.OutputBytes, uncapped: command.Uncapped, deliver: command.OnOutput},
		request: wire.Start{
			Step: step, Argv: command.Argv, Env: overlay(c.env, command.Env), Dir: command.Dir,
			Timeout: command.Timeout, OutputBytes: command.OutputBytes, Uncapped: command.Uncapped,
			HasStdin: len(command.Stdin) > 0, OpenStdin: command.OpenStdin, Terminal: command.Terminal, Proxy: command.Proxy != nil,
		},
	}
	if c.cpuUsed == nil {
		p.request.CPULimit = command.CPULimit
	}
	if step && c.starved != nil {
		p.request.Grace, p.progress = command.MostStarved, make(chan progress, 1)
	}
	c.mutex.Lock()
	c.lastID++
	p.request.ID, c.running[c.lastID] = c.lastID, p
	c.hadProxy = c.hadProxy || p.request.Proxy
	if step {
		c.lastStep = p
	}
	c.mutex.Unlock()

	frames := []wire.Frame{wire.Message(wire.KindStart, p.request)}
	if p.request.HasStdin {
		frames = slices.Concat(frames, wire.BodyFrames(command.Stdin), []wire.Frame{wire.EndOfBody})
	}
	go func() {
		start := &call{client: c, ctx: context.Background(), budget: c.patience}
		if step {
			start.budget += command.Timeout
		}
		p.err = start.run(func(call *call) error { return p.follow(cancelled, call, frames) })
		p.leaveTable()
		close(p.ended)
		start.close(c.commands)
	}()
	return p, nil
}

// follow sends the request, and takes what the guest says of the command up to the reply.
func (p *process) follow(cancelled context.Context, call *call, request []wire.Frame) error {
	budget, launched, grace := call.budget, time.Now(), p.request.Grace
	if err := call.send(request...); err != nil {
		return err
	}
	defer context.AfterFunc(cancelled, func() {
		go call.stream.Close()
		p.client.expect(p.ended)
	})()
	// The command's time starts once its input is there.
	for deadline := time.Now().Add(budget); ; {
		call.budget = time.Until(deadline)
		frame, err := call.next()
		if err != nil {
			return err
		}
		running := p.request.Step || isClosed(p.started)
		switch {
		case frame.Kind == wire.KindStarted && !running:
			close(p.started)
			if deadline = time.Now().Add(forever); p.request.HasTimeout() {
				deadline = time.Now().Add(min(p.request.Timeout, forever) + p.client.patience)
			}
		case (frame.Kind == wire.KindOutput || frame.Kind == wire.KindTail) && running:
			from := time.Now()
			if err := p.output.add(frame); err != nil {
				return p.client.fail(err)
			}
			if p.request.Uncapped { // The caller kept the guest waiting.
				deadline = deadline.Add(time.Since(from))
			}
		case frame.Kind == wire.KindProgress && p.request.Grace > 0:
			if err := p.report(frame, launched); err != nil {
				return err
			}
			deadline, grace = deadline.Add(grace), 0
		case frame.Kind == wire.KindNearLimit && slices.Contains(limits, runtimes.Limit(frame.Payload)):
			p.client.mutex.Lock()
			p.nearLimits[runtimes.Limit(frame.Payload)] = true
			p.client.mutex.Unlock()
		default:
			return p.conclude(call, frame, running)
		}
	}
}

func (p *process) conclude(call *call, frame wire.Frame, running bool) error {
	reply, err := call.decodeReply(frame)
	switch {
	case err != nil:
		return err
	case !running && reply.Refusal != "":
		return refusal(reply)
	case !running:
		return p.client.fail(frame.Unexpected())
	}
	if p.outcome, err = p.output.outcome(reply.Outcome); err != nil {
		return p.client.fail(err)
	}
	return nil
}

// leaveTable also closes the command's connections to the proxy.
func (p *process) leaveTable() {
	p.client.mutex.Lock()
	defer p.client.mutex.Unlock()
	delete(p.client.running, p.request.ID)
	for conn := range p.proxied {
		_ = conn.Close()
	}
}

func (p *process) ID() uint32 { return p.request.ID }

func (p *process) Wait(ctx context.Context) (runtimes.Outcome, error) {
	select {
	case <-p.ended:
		return p.outcome, p.err
	case <-ctx.Done():
		return runtimes.Outcome{}, ctx.Err()
	}
}

func (p *process) Input(ctx context.Context, from io.Reader) error {
	return p.client.request(ctx, p.client.inputs, forever, func(call *call) error {
		return call.upload(wire.Message(wire.KindInput, wire.Control{ID: p.ID()}), from)
	})
}

func (p *process) CloseInput(ctx context.Context) error {
	return p.control(ctx, wire.KindCloseInput, wire.Control{})
}

func (p *process) Signal(ctx context.Context, name string) error {
	for number := 1; number <= lastSignal; number++ {
		if signalName(number) == name {
			return p.control(ctx, wire.KindSignal, wire.Control{Signal: number})
		}
	}
	return refuse("%.40q is not the name of a signal, such as SIGINT", name)
}

func (p *process) Resize(ctx context.Context, size runtimes.TerminalSize) error {
	return p.control(ctx, wire.KindResize, wire.Control{Size: size})
}

func (p *process) Kill(ctx context.Context) error {
	return p.control(ctx, wire.KindKill, wire.Control{})
}

func (p *process) control(ctx context.Context, kind wire.Kind, request wire.Control) error {
	request.ID = p.ID()
	_, err := p.client.ask(ctx, kind, request)
	return err
}
