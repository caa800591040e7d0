//go:build linux

// Package agent is the guest's end of the stream: the first process of a sandbox, which lays out
// files, runs commands, watches their limits and cleans up after them.
package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

type agent struct {
	reader *wire.Reader
	writer *wire.Writer

	setup    wire.Setup
	children *children
	storage  *storage
	meter    meter
	// sockets is the state of the network before the job.
	sockets string
	// waiting is the interpreter that was started ahead, if there is one.
	waiting         *interpreter
	forkServer      *forkServer
	triedForkServer bool
	// stdinBytes is the size of the latest command's input.
	stdinBytes int64
	// running is the latest Exec. While it lasts, it alone uses the fields above.
	running *execution
}

// Serve answers requests until the stream closes. It takes over the process: its children, its
// capabilities and its limits. It leaves no child behind.
func Serve(stream io.ReadWriter) error {
	ctx, cancel := context.WithCancel(context.Background())
	a := &agent{reader: wire.NewReader(stream, wire.MaxFromHost), writer: wire.NewWriter(stream)}
	defer a.finish()
	defer cancel()
	for {
		frame, err := a.reader.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = a.handle(ctx, frame)
		}
		if err != nil {
			return err
		}
	}
}

func (a *agent) finish() {
	// PID 1 takes everything with it, and need not wait for any of it.
	if a.setup.Kernel != wire.Unconfined || a.storage == nil {
		return
	}
	if a.running != nil {
		<-a.running.done
	}
	_ = tree.RemoveAll(a.setup.Root) // The worker does so too, if it is still there.
}

func (a *agent) handle(ctx context.Context, frame wire.Frame) error {
	if a.running != nil {
		if frame.IsChannel() {
			return a.running.channels.Deliver(frame)
		}
		<-a.running.done
		a.running = nil
	}
	if (frame.Kind == wire.KindSetup) != (a.storage == nil) {
		return frame.Unexpected()
	}
	var reply wire.Reply
	var err error
	switch frame.Kind {
	case wire.KindSetup:
		reply, err = answer(frame, a.prepare)
	case wire.KindLoad:
		reply, err = answer(frame, a.load)
	case wire.KindCollect:
		reply, err = answer(frame, a.collect)
	case wire.KindExport:
		reply, err = answer(frame, a.export)
	case wire.KindScrub:
		err = a.scrub()
	case wire.KindExec:
		// This goroutine goes on reading, for the command's channels and for the stream's end.
		if reply, err = answer(frame, func(request wire.Exec) (wire.Reply, error) { return wire.Reply{}, a.startExec(ctx, request) }); err == nil {
			return nil
		}
	default:
		return frame.Unexpected()
	}
	return a.writer.Send(replyFrame(reply, err))
}

func answer[Request any](frame wire.Frame, serve func(Request) (wire.Reply, error)) (wire.Reply, error) {
	var request Request
	if err := frame.Decode(&request); err != nil {
		return wire.Reply{}, err
	}
	return serve(request)
}

func replyFrame(reply wire.Reply, fault error) wire.Frame {
	if fault != nil {
		reply = wire.Reply{Fault: fmt.Sprintf("%.1000s", fault)}
	}
	return wire.Message(wire.KindReply, reply)
}

func (a *agent) prepare(setup wire.Setup) (reply wire.Reply, err error) {
	if setup.Version != wire.Version {
		return reply, errors.New("sandpit-guest is from another release than sandpit: install the two together")
	}
	for _, path := range setup.Expect {
		if _, err := os.Lstat(path); err != nil {
			return wire.Reply{Incomplete: true}, nil
		}
	}
	a.setup = setup
	if a.children, err = adoptChildren(setup); err != nil {
		return reply, err
	}
	if a.meter, err = openMeter(setup); err != nil {
		return reply, err
	}
	if a.storage, err = openStorage(setup); err != nil {
		return reply, err
	}
	reply.OldGVisor = setup.Kernel == wire.GVisor && refusesNoAutomount()
	rehearse()
	return reply, a.awaitJob()
}

// awaitJob is the last step of a start and of a scrub.
func (a *agent) awaitJob() error {
	err := a.startAhead()
	a.sockets = socketState(a.setup.Kernel)
	return err
}

// rehearse has encoding/json study the messages now, rather than while a job waits.
func rehearse() {
	for _, message := range []any{&wire.Load{Files: []wire.File{{}}}, &wire.Exec{}, &wire.Reply{Outcome: &wire.Outcome{}}} {
		_ = wire.Message(wire.KindReply, message).Decode(message)
	}
}

// Stdio is the process's standard input and output as one stream that blocks no thread.
func Stdio() (io.ReadWriter, error) {
	if err := errors.Join(syscall.SetNonblock(0, true), syscall.SetNonblock(1, true)); err != nil {
		return nil, fmt.Errorf("prepare the standard streams: %w", err)
	}
	return struct {
		io.Reader
		io.Writer
	}{os.NewFile(0, "stdin"), os.NewFile(1, "stdout")}, nil
}
