//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

type agent struct {
	// session changes when a copy of the guest gets a new worker.
	session atomic.Pointer[wire.Session]

	// These are fixed once Setup has been served, apart from the size. That changes while nothing else is served, or under measuring.
	setup    wire.Setup
	children *children
	storage  *storage
	meter    meter
	monitor  *monitor

	commands     commandTable
	journals     journals
	notifiers    notifiers
	sandboxProxy sandboxProxy
	// stdinBytes is the memory that the input files of running commands take.
	stdinBytes atomic.Int64

	// turn lets Load, Collect, Export, Scrub and a job's step run only one at a time.
	turn sync.Mutex
	// measuring guards the meter.
	measuring sync.Mutex
	// fileCalls keeps file operations to one thread between them, as the guest's threads are limited.
	fileCalls sync.Mutex
	// startCalls does the same for the start of commands, which must not wait for a file operation.
	startCalls sync.Mutex
	// launching lets no launch come between another's check and its start.
	launching sync.Mutex

	// exclusive is held to keep the sandbox from becoming shared, and guards the fields below it.
	exclusive sync.Mutex
	// cleanSockets is the state of the network before the job.
	cleanSockets string
	// ahead is the interpreter that was started ahead, if there is one.
	ahead           *interpreter
	forkServer      *forkServer
	triedForkServer bool
	// aheadMemoryMB is the limit under which those two were started, and by which they size their stacks.
	aheadMemoryMB int
}

// Serve answers requests until the connection closes. It takes over the process: its children, its
// capabilities and its limits. It leaves no child behind.
func Serve(conn io.ReadWriteCloser) error {
	a := &agent{journals: journals{tick: time.Second, byID: map[uint32]*journal{}}}
	a.session.Store(wire.GuestEnd(conn))
	defer a.cleanUp()
	for {
		session := a.session.Load()
		stream, err := session.Accept()
		switch {
		case errors.Is(err, wire.ErrReplaced):
			a.session.Store(session.Successor())
		case errors.Is(err, wire.ErrLost):
			return nil
		case err != nil:
			return err
		case a.monitor == nil:
			a.serve(session, stream)
		default:
			go a.serve(session, stream)
		}
	}
}

func (a *agent) cleanUp() {
	// PID 1 takes everything with it, and need not wait for any of it.
	if a.setup.Kernel != wire.Unconfined || a.monitor == nil {
		return
	}
	a.children.closed.Store(true)
	_ = a.children.kill(everyTree)
	_ = tree.RemoveAll(a.setup.Root) // The worker does so too, if it is still there.
}

// request is one of the worker's, with its stream.
type request struct {
	*wire.Stream
	session *wire.Session
	first   wire.Frame
	// last are frames that leave in one write with the reply.
	last []wire.Frame
	// socket, if set, is joined to the stream after the reply.
	socket wire.Socket
}

// isCancelled is for a request of which no more is to be read.
func (r *request) isCancelled() bool {
	select {
	case <-r.Discard():
		return true
	default:
		return false
	}
}

// stepKinds are on a job's path, where the end of a stream is not worth a write of its own.
var stepKinds = []wire.Kind{wire.KindSetup, wire.KindLoad, wire.KindCopy, wire.KindStart, wire.KindCollect, wire.KindExport, wire.KindScrub, wire.KindClear, wire.KindSetSize}

// serve answers one request. It ignores a failed send, as Serve is then ending too.
func (a *agent) serve(session *wire.Session, stream *wire.Stream) {
	r := &request{Stream: stream, session: session}
	var reply wire.Reply
	var err error
	if r.first, err = stream.Next(); err == nil {
		reply, err = a.handle(r)
	}
	if err != nil {
		reply = failure(err)
		stream.Discard() // The worker may be sending a body, and reads the reply only after that.
	}
	_ = stream.Send(append(r.last, wire.Message(wire.KindReply, reply))...)
	switch {
	case r.socket != nil:
		_ = stream.Splice(r.socket)
	case slices.Contains(stepKinds, r.first.Kind) && !a.setup.Live: // There a request may be given up, and its end is awaited.
		stream.CloseLater()
	default:
		stream.Close()
	}
}

func (a *agent) handle(r *request) (wire.Reply, error) {
	if (r.first.Kind == wire.KindSetup) != (a.monitor == nil) {
		return wire.Reply{}, r.first.Unexpected()
	}
	switch r.first.Kind {
	case wire.KindSetup:
		return decodeFor(r, a.prepare)
	case wire.KindLoad:
		return decodeFor(r, a.load)
	case wire.KindCopy:
		return decodeFor(r, a.copyIn)
	case wire.KindCollect:
		return decodeFor(r, a.collect)
	case wire.KindExport:
		return decodeFor(r, a.export)
	case wire.KindScrub:
		return wire.Reply{}, a.scrub()
	case wire.KindClear:
		return wire.Reply{}, a.clear()
	case wire.KindSetSize:
		return decodeFor(r, a.setSize)
	case wire.KindStart:
		return decodeFor(r, a.runCommand)
	case wire.KindInput, wire.KindCloseInput, wire.KindSignal, wire.KindResize, wire.KindKill:
		return decodeFor(r, a.control)
	case wire.KindStop:
		return decodeFor(r, a.stop)
	case wire.KindPace:
		return decodeFor(r, a.pace)
	case wire.KindReadFile, wire.KindWriteFile, wire.KindStat, wire.KindList, wire.KindMakeFolder, wire.KindMove, wire.KindRemove:
		return decodeFor(r, a.fileOperation)
	case wire.KindDial:
		return decodeFor(r, a.dial)
	}
	if r.first.Kind >= wire.KindAdopt && r.first.Kind <= wire.KindSetAttributes {
		return a.handleLive(r)
	}
	return wire.Reply{}, r.first.Unexpected()
}

func decodeFor[Message any](r *request, handle func(*request, Message) (wire.Reply, error)) (wire.Reply, error) {
	var message Message
	if err := r.first.Decode(&message); err != nil {
		return wire.Reply{}, err
	}
	return handle(r, message)
}

// refused marks an error as the request's. Any other is a fault, at which the worker ends the sandbox.
func refused(err error) error {
	if err == nil {
		return nil
	}
	return &runtimes.RefusedError{Problem: err.Error(), Kind: err}
}

func failure(err error) wire.Reply {
	text := fmt.Sprintf("%.1000s", err)
	if _, isRefusal := errors.AsType[*runtimes.RefusedError](err); !isRefusal {
		return wire.Reply{Fault: text}
	}
	reply := wire.Reply{Refusal: text}
	for name, kind := range wire.RefusalKinds {
		if errors.Is(err, kind) {
			reply.RefusalKind = name
		}
	}
	if _, blamesUser := errors.AsType[*runtimes.UserError](err); blamesUser {
		reply.RefusalKind = wire.UnknownUser
	}
	return reply
}

var errOtherRelease = errors.New("sandpit-guest is from another release than sandpit: install the two together")

func (a *agent) prepare(_ *request, setup wire.Setup) (reply wire.Reply, err error) {
	if setup.Version != wire.Version {
		return reply, errOtherRelease
	}
	for _, path := range setup.Expect {
		// A cell's guest may not look into every folder. Docker would make a lost volume anew, and open to all.
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			return wire.Reply{Incomplete: true}, nil
		}
	}
	user, err := chooseAccount(setup)
	if err != nil {
		return reply, refused(err)
	}
	if setup.Ahead != nil {
		setup.Ahead.Env = user.addTo(setup.Ahead.Env)
	}
	a.setup = setup
	if setup.Forks {
		if a.forkServer, err = sharedForkServer(); err != nil {
			return reply, err
		}
	}
	if a.children, err = adoptChildren(setup, user); err != nil {
		return reply, err
	}
	if a.meter, err = openMeter(setup); err != nil {
		return reply, err
	}
	if a.storage, err = openStorage(setup, user.owner(), a.children.hasRoot); err != nil {
		return reply, err
	}
	a.monitor = &monitor{agent: a, woken: make(chan struct{}, 1)}
	go a.monitor.run()
	// Not sooner, as it would take the process that holds a forked interpreter's group open.
	defer func() { go a.children.reapForever() }()
	reply.Root = a.children.hasRoot
	reply.OldGVisor = setup.Kernel == wire.GVisor && refusesNoAutomount()
	warmUpJSON()
	return reply, a.readyForJob()
}

// readyForJob is the last step of a start and of a scrub.
func (a *agent) readyForJob() error {
	err := a.startAhead()
	a.cleanSockets = socketState(a.setup.Kernel)
	return err
}

// share prepares the sandbox for programs that run beside other requests.
func (a *agent) share() error {
	if a.children.shared.Load() {
		return nil
	}
	a.exclusive.Lock()
	defer a.exclusive.Unlock()
	// No step may ever come for the interpreter, and it would hold memory meanwhile.
	if err := errors.Join(a.dropAhead(), a.monitor.begin()); err != nil {
		return err
	}
	a.children.shared.Store(true)
	defer a.monitor.wake()
	// What earlier steps have left above a limit must not be blamed on the next command.
	_, _, err := a.monitor.look()
	return err
}

// warmUpJSON has encoding/json study the messages now, rather than while a job waits.
func warmUpJSON() {
	for _, message := range []any{&wire.Load{Files: []wire.File{{}}}, &wire.Start{}, &wire.Reply{Outcome: &wire.Outcome{}}} {
		_ = wire.Message(wire.KindReply, message).Decode(message)
	}
}

// Stdio is the process's standard input and output as one connection that blocks no thread.
func Stdio() (io.ReadWriteCloser, error) {
	in, inErr := polled(os.Stdin, 0)
	out, outErr := polled(os.Stdout, 1)
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, fmt.Errorf("prepare the standard streams: %w", err)
	}
	return stdio{in, out}, nil
}

// polled gives a file for fd that waits in Go's poller. If it came non-blocking, the standard one does, and no second one could.
// gVisor makes one of the two so, at random, when they are the same socket.
func polled(standard *os.File, fd int) (*os.File, error) {
	if standard.SetDeadline(time.Time{}) == nil {
		return standard, nil
	}
	if err := syscall.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), standard.Name()), nil
}

type stdio struct{ in, out *os.File }

func (s stdio) Read(into []byte) (int, error)  { return s.in.Read(into) }
func (s stdio) Write(data []byte) (int, error) { return s.out.Write(data) }

// Close ends what waits, but keeps the descriptors, so that no other file gets their numbers.
func (s stdio) Close() error {
	return errors.Join(s.in.SetDeadline(time.Now()), s.out.SetDeadline(time.Now()))
}
