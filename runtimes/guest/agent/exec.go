//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// execution is one Exec request.
type execution struct {
	request  wire.Exec
	stdin    *wire.BodyReader
	process  *process
	watch    *watch
	started  time.Time
	channels *wire.Channels
	// stopProxy closes the listener, if there is one.
	stopProxy func()
	done      chan struct{}
}

// startExec leaves the reply to a goroutine, unless it fails.
func (a *agent) startExec(ctx context.Context, request wire.Exec) error {
	e := &execution{request: request, channels: wire.NewChannels(a.writer), stopProxy: func() {}, done: make(chan struct{})}
	if request.HasStdin {
		e.stdin = &wire.BodyReader{Next: a.reader.Next}
	}
	if err := a.begin(e); err != nil {
		if e.stdin != nil { // The reply must not come in the middle of the request.
			err = errors.Join(err, e.stdin.Finish())
		}
		return err
	}
	a.running = e
	go func() {
		defer close(e.done)
		_ = a.writer.Send(a.runToEnd(ctx, e)...) // If the stream is broken, Serve is ending too.
	}()
	return nil
}

// begin starts the command, and its clock, once all of its input is there.
func (a *agent) begin(e *execution) error {
	waiting, err := a.takeAhead(e.request)
	if err != nil {
		return err
	}
	if waiting != nil {
		e.process = waiting.process
	} else if e.process, err = a.openStreams(); err != nil {
		return err
	}
	a.stdinBytes = 0
	if e.stdin != nil {
		if a.stdinBytes, err = io.Copy(e.process.stdin, e.stdin); err != nil {
			return fmt.Errorf("store stdin: %w", err)
		}
	}
	if e.request.Proxy {
		if e.stopProxy, err = a.listenForProxy(e); err != nil {
			return err
		}
	}
	if e.watch, err = a.startWatch(); err != nil {
		return err
	}
	e.started = time.Now()
	if waiting == nil {
		return a.start(e.process, e.request.Argv, e.request.Env)
	}
	a.children.reaped.cpu = -waiting.startCPU
	return waiting.release(e.request.Env)
}

// runToEnd returns the last frames: the output not yet sent, and the reply.
func (a *agent) runToEnd(ctx context.Context, e *execution) []wire.Frame {
	output := captureOutput(a.writer, e.process.outputs, e.request.OutputBytes)
	outcome, err := a.awaitEnd(ctx, e, output)
	outcome.Wall = time.Since(e.started)
	if err == nil && outcome.Limit == "" {
		err = a.awaitLeftovers(ctx, e, output)
	}
	if outcome.Limit == runtimes.LimitTime {
		a.lastCall(e.request.Env, output)
	}
	err = errors.Join(err, a.children.killAll())
	e.stopProxy()
	e.channels.Close()
	frames, written := output.finish()
	outcome.Written = written
	if err == nil {
		err = e.watch.conclude(&outcome, a.children.reaped)
	}
	e.process.close()
	return append(frames, replyFrame(wire.Reply{Outcome: &outcome}, err))
}

// awaitEnd returns when the first process has ended, or must be killed.
func (a *agent) awaitEnd(ctx context.Context, e *execution, output *output) (wire.Outcome, error) {
	if e.process.pid == 0 {
		return wire.Outcome{ExitCode: e.process.exitCode}, nil
	}
	killed := wire.Outcome{Signal: int(unix.SIGKILL)}
	deadline := e.started.Add(e.request.Timeout)
	tick := time.NewTimer(min(e.watch.interval(), time.Until(deadline)))
	defer tick.Stop()
	for {
		ticked := false
		select {
		case <-ctx.Done():
			return killed, ctx.Err()
		case <-a.children.exited:
		case <-tick.C:
			ticked = true
		}
		switch status, _ := a.children.reap(e.process.pid); {
		case status != nil && status.Signaled():
			return wire.Outcome{Signal: int(status.Signal())}, nil
		case status != nil:
			return wire.Outcome{ExitCode: status.ExitStatus()}, nil
		case !ticked:
			continue
		}
		if !time.Now().Before(deadline) {
			killed.Limit = runtimes.LimitTime
			return killed, nil
		}
		err := e.watch.sample()
		e.watch.eachPressure(output.reportPressure)
		if err != nil || e.watch.exceeded != "" {
			return killed, err
		}
		tick.Reset(min(e.watch.interval(), time.Until(deadline)))
	}
}

// awaitLeftovers lets processes that outlive the first, such as a tee, finish their work. It gives up
// on those that only wait, and on those that do not finish. Running out of time here is no timeout.
func (a *agent) awaitLeftovers(ctx context.Context, e *execution, output *output) error {
	// Looks are counted rather than timed, as a CPU quota can stop the guest together with the programs.
	const lookEvery, idleLooks = 10 * time.Millisecond, 10
	if !a.children.anyLeft() {
		return nil
	}
	// A step that may take long may also leave more to drain.
	longest := min(max(e.request.Timeout/30, 2*time.Second), 10*time.Second)
	deadline := time.Now().Add(min(longest, e.request.Timeout-time.Since(e.started)))
	tick := time.NewTimer(0)
	defer tick.Stop()
	var before map[int]processStatus
	for idle := 0; ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-a.children.exited:
			if !a.children.anyLeft() {
				return nil
			}
			continue
		case <-tick.C:
		}
		// What the leftovers hold is evidence, and goes with them.
		err := e.watch.sample()
		e.watch.eachPressure(output.reportPressure)
		if err != nil || e.watch.exceeded != "" || !time.Now().Before(deadline) {
			return err
		}
		now, running := a.children.survey()
		if idle++; running || !maps.Equal(now, before) {
			idle = 0
		}
		if before = now; idle == idleLooks || !a.children.anyLeft() {
			return nil
		}
		tick.Reset(lookEvery)
	}
}

// listenForProxy opens a channel for each connection to the proxy's address.
func (a *agent) listenForProxy(e *execution) (stop func(), err error) {
	address := runtimes.ProxyAddress
	if !a.children.confined {
		address = "127.0.0.1:0" // The host's ports are shared.
	}
	listener, err := net.Listen("tcp4", address)
	if err != nil {
		return nil, fmt.Errorf("listen for the proxy: %w", err)
	}
	e.request.Env = replaceAll(e.request.Env, runtimes.ProxyAddress, listener.Addr().String())
	slots, stopped := make(chan struct{}, wire.MaxChannels), make(chan struct{})
	var accepting sync.WaitGroup
	accepting.Go(func() {
		for number := uint32(0); ; number++ {
			select {
			case slots <- struct{}{}:
			case <-stopped:
				return
			}
			conn, err := listener.Accept()
			endpoint, accepted := conn.(wire.Endpoint)
			if err != nil || !accepted || e.channels.Open(number, endpoint, func() { <-slots }) != nil {
				return
			}
		}
	})
	return func() {
		close(stopped)
		_ = listener.Close()
		accepting.Wait()
	}, nil
}
