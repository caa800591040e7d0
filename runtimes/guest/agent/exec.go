//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// execution is one Exec request.
type execution struct {
	request  wire.Exec
	process  *process
	watch    *watch
	started  time.Time
	channels *wire.Channels
	// stopProxy closes the listener, if there is one.
	stopProxy func()
	done      chan struct{}
}

// startExec leaves the reply to a goroutine, unless it fails.
func (a *agent) startExec(ctx context.Context, request wire.Exec) (err error) {
	e := &execution{request: request, channels: wire.NewChannels(a.writer), stopProxy: func() {}, done: make(chan struct{})}
	waiting, err := a.takeAhead(request)
	if err != nil {
		return err
	}
	if request.Proxy {
		if e.stopProxy, err = a.listenForProxy(e); err != nil {
			return err
		}
	}
	if e.watch, err = a.startWatch(); err != nil {
		return err
	}
	e.started = time.Now()
	if waiting != nil {
		a.children.reaped.cpu = -waiting.startCPU
		e.process, err = waiting.release(e.request.Env)
	} else {
		e.process, err = a.startProcess(request.Argv, e.request.Env)
	}
	if err != nil {
		return err
	}
	if request.HasStdin {
		err = e.channels.Attach(wire.StdinChannel, stdinEndpoint{e.process.stdin})
	} else {
		err = e.process.stdin.Close()
	}
	if err != nil {
		return err
	}
	a.running = e
	go func() {
		defer close(e.done)
		_ = a.writer.Send(a.runToEnd(ctx, e)...) // If the stream is broken, Serve is ending too.
	}()
	return nil
}

// runToEnd returns the last frames: the output not yet sent, and the reply.
func (a *agent) runToEnd(ctx context.Context, e *execution) []wire.Frame {
	output := captureOutput(a.writer, e.process.outputs, e.request.OutputBytes)
	outcome, err := a.awaitEnd(ctx, e, output)
	outcome.Wall = time.Since(e.started)
	if outcome.Limit == "" && a.children.anyLeft() { // What the leftovers hold is evidence, and goes with them.
		err = errors.Join(err, e.watch.sample())
	}
	if outcome.Limit == runtimes.LimitTime {
		a.lastCall(e.request.Env, output)
	}
	err = errors.Join(err, a.children.killAll())
	e.stopProxy()
	e.channels.Close()
	frames, written := output.finish()
	e.process.close()
	outcome.Written = written
	if err == nil {
		err = e.watch.conclude(&outcome, a.children.reaped)
	}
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
		for number := uint32(wire.StdinChannel + 1); ; number++ {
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

// stdinEndpoint is a channel's end that only receives.
type stdinEndpoint struct{ *os.File }

func (stdinEndpoint) Read([]byte) (int, error) { return 0, io.EOF }
func (s stdinEndpoint) CloseWrite() error      { return s.Close() }
