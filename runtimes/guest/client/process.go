package client

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// killWait is how long a cancelled Exec waits to hear that its processes are dead. The kill goes on without it.
const killWait = time.Second

// process is a runtimes.Process. One goroutine follows its stream from the request to the reply.
type process struct {
	handle
	request wire.Start
	output  output
	// cancel has the guest kill the command's tree. It works before the command has started, too.
	cancel context.CancelFunc

	// The client's mutex guards these. nearLimits are those that the guest has warned of.
	nearLimits map[runtimes.Limit]bool
	proxy      proxy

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
	p, err := c.begin(ctx, runtimes.Command{Exec: exec}, true)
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
// Of a live sandbox, it tells whether that much memory was in use while a command from Start ran, since the latest one.
func (c *Client) NearLimit(limit runtimes.Limit) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.live && limit == runtimes.LimitMemory {
		return c.nearMemory
	}
	return c.lastStep != nil && c.lastStep.nearLimits[limit]
}

// checkCommand is for all but steps.
func (c *Client) checkCommand(command runtimes.Command) error {
	switch {
	case len(command.Argv) == 0:
		return refuse("the command is empty")
	case command.Timeout < 0 || command.OutputBytes < 0 || command.CPULimit < 0:
		return refuse("a command's time limits and output cap cannot be negative")
	case command.CPULimit != 0 && !c.live:
		return refuse("only a step's CPU time can be limited")
	case len(command.Stdin) > 0 && (command.OpenStdin || command.Terminal != nil):
		return refuse("a command with an open stdin or a terminal takes its input from Input, not from Stdin")
	}
	// JSON takes at most six bytes for one, and the guest refuses a longer frame as a breach.
	total := 0
	for _, text := range slices.Concat(command.Argv, command.Env, []string{command.Dir}) {
		total += len(text) + 1
	}
	if most := wire.MaxFromHost / 8; total > most {
		return refuseAs(runtimes.ErrTooLarge, "a command's arguments and variables may have at most %d bytes together", most)
	}
	return checkUser(command.User)
}

func checkUser(user string) error {
	if len(user) > wire.MaxUserBytes {
		return &runtimes.UserError{Problem: fmt.Sprintf("a user's name may have at most %d bytes", wire.MaxUserBytes)}
	}
	return nil
}

// startRequest lacks the command's number.
func (c *Client) startRequest(command runtimes.Command) wire.Start {
	env := c.env
	if command.User != "" { // Only the guest knows that user's.
		env = without(env, "HOME", "USER", "LOGNAME")
	}
	if command.Terminal != nil {
		env = overlay(env, []string{"TERM=xterm-256color"})
	}
	return wire.Start{
		Argv: command.Argv, Env: overlay(env, command.Env), Dir: command.Dir, User: command.User,
		Timeout: command.Timeout, CPULimit: command.CPULimit, OutputBytes: command.OutputBytes, Uncapped: command.Uncapped,
		HasStdin: len(command.Stdin) > 0, OpenStdin: command.OpenStdin, Terminal: command.Terminal, Proxy: command.Proxy != nil,
	}
}

// Start is part of runtimes.Processes.
func (c *Client) Start(ctx context.Context, command runtimes.Command) (runtimes.Process, error) {
	if err := c.checkCommand(command); err != nil {
		return nil, err
	}
	release, err := c.holdThawed(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	p, err := c.begin(ctx, command, false)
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

// begin enters a command in the table, and returns without waiting for the guest.
func (c *Client) begin(ctx context.Context, command runtimes.Command, step bool) (*process, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if !c.commands.tryTake() {
		return nil, refuseAs(syscall.EAGAIN, "a sandbox runs at most %d commands at a time", wire.MaxCommands)
	}
	cancelled, cancel := context.WithCancel(context.Background())
	p := &process{
		handle: handle{client: c}, request: c.startRequest(command), cancel: cancel, started: make(chan struct{}), ended: make(chan struct{}),
		nearLimits: map[runtimes.Limit]bool{}, proxy: proxy{command.Proxy, map[net.Conn]bool{}},
		output: output{limit: command.OutputBytes, uncapped: command.Uncapped, deliver: command.OnOutput},
	}
	if p.request.Step = step; step && c.cpuUsed != nil {
		p.request.CPULimit = 0
	}
	if step && c.starved != nil {
		p.request.Grace, p.progress = command.MostStarved, make(chan progress, 1)
	}
	c.mutex.Lock()
	c.lastID++
	p.id, p.request.ID, c.running[c.lastID], c.nearMemory = c.lastID, c.lastID, p, false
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
		} else if c.live { // It may wait for many others to start, on a CPU that programs keep busy.
			start.budget *= longPatience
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
	budget, launched, grace, now := call.budget, time.Now(), p.request.Grace, p.client.clock.now
	if err := call.send(request...); err != nil {
		return err
	}
	defer context.AfterFunc(cancelled, func() {
		go call.stream.Close()
		p.client.expect(p.ended)
	})()
	// The command's time starts once its input is there.
	for deadline := now().Add(budget); ; {
		call.budget = deadline.Sub(now())
		frame, err := call.next()
		if err != nil {
			return err
		}
		running := p.request.Step || isClosed(p.started)
		switch {
		case frame.Kind == wire.KindStarted && !running:
			close(p.started)
			if deadline = now().Add(forever); p.request.HasTimeout() {
				deadline = now().Add(min(p.request.Timeout, forever) + budget)
			}
		case (frame.Kind == wire.KindOutput || frame.Kind == wire.KindTail) && running:
			from := now()
			if err := p.output.add(frame); err != nil {
				return p.client.fail(err)
			}
			if p.request.Uncapped { // The caller kept the guest waiting.
				deadline = deadline.Add(now().Sub(from))
			}
		case frame.Kind == wire.KindProgress && p.request.Grace > 0:
			if err := p.report(frame, launched); err != nil {
				return err
			}
			deadline, grace = deadline.Add(grace), 0
		case frame.Kind == wire.KindNearLimit && slices.Contains(limits, runtimes.Limit(frame.Payload)):
			p.client.mutex.Lock()
			p.nearLimits[runtimes.Limit(frame.Payload)] = true
			p.client.nearMemory = p.client.nearMemory || p.nearLimits[runtimes.LimitMemory]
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
	p.proxy.closeAll()
}

func (p *process) Wait(ctx context.Context) (runtimes.Outcome, error) {
	select {
	case <-p.ended:
		return p.outcome, p.err
	case <-ctx.Done():
		return runtimes.Outcome{}, ctx.Err()
	}
}

// handle has the methods of a runtimes.Process that need only its number.
type handle struct {
	client *Client
	id     uint32
}

func (p handle) ID() uint32 { return p.id }

func (p handle) Input(ctx context.Context, from io.Reader) error {
	return p.client.request(ctx, p.client.inputs[p.id%wire.InputLanes], forever, func(call *call) error {
		return call.upload(wire.Message(wire.KindInput, wire.Control{ID: p.ID()}), from)
	})
}

func (p handle) CloseInput(ctx context.Context) error {
	return p.control(ctx, wire.KindCloseInput, wire.Control{})
}

func (p handle) Signal(ctx context.Context, name string) error {
	for number := 1; number <= lastSignal; number++ {
		if signalName(number) == name {
			return p.control(ctx, wire.KindSignal, wire.Control{Signal: number})
		}
	}
	return refuse("%.40q is not the name of a signal, such as SIGINT", name)
}

func (p handle) Resize(ctx context.Context, size runtimes.TerminalSize) error {
	return p.control(ctx, wire.KindResize, wire.Control{Size: size})
}

func (p handle) Kill(ctx context.Context) error {
	return p.control(ctx, wire.KindKill, wire.Control{})
}

func (p handle) control(ctx context.Context, kind wire.Kind, request wire.Control) error {
	if request.ID = p.id; p.id == 0 { // To the guest, that is the tree of a step.
		return refuseAs(os.ErrProcessDone, "no command has the number 0")
	}
	_, err := p.client.ask(ctx, kind, request)
	return err
}
