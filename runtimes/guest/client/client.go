// Package client is the worker's end of a sandbox's connection. Every runtime starts sandpit-guest in
// its own way, and hands the connection to Connect. Package guest describes the protocol.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	defaultPatience = 15 * time.Second
	// longPatience multiplies it for requests that go through a folder or through the processes, or start
	// an interpreter ahead. The guest waits half as long for that interpreter, so that its own error comes first.
	longPatience = 4
	// filesPatience multiplies it for a live sandbox's files, as one operation may wait for another on a huge tree.
	filesPatience = 40
)

var (
	// ErrLost reports a connection that ended by no choice of ours: the sandbox has died, or is cut off.
	ErrLost = wire.ErrLost
	// ErrSilent reports a guest that let the worker's own deadline pass.
	ErrSilent = errors.New("the guest did not answer in time")
	// ErrIncomplete reports that a path in Config.Expect is absent.
	ErrIncomplete = errors.New("a mount in the sandbox is incomplete")

	errClosed = errors.New("the sandbox was closed")
)

// Config describes the sandbox at the other end of a connection.
type Config struct {
	Kernel wire.Kernel
	// Spec gives the size, and the interpreter to start ahead.
	Spec     runtimes.Spec
	ImageEnv []string
	// Root is the folder that holds an unconfined guest's workspace and tmp.
	Root string
	// Expect lists paths that must exist in the sandbox.
	Expect []string
	// Patience is how long the guest may keep a request waiting, or a command past its timeout.
	// Its start, and the longer requests, may take four times that. The default is 15 s.
	Patience time.Duration
	// Limit, if set, changes the limits around a cell's guest. used is set if the workspace may hold something.
	Limit func(ctx context.Context, size runtimes.Size, used bool) error
	// Forks is set if a cell's guest has a socket to a fork server.
	Forks bool
	// CPUUsed, if set, reads the sandbox's CPU time from outside. gVisor needs it for runtimes.Exec.CPULimit.
	CPUUsed func(ctx context.Context) (time.Duration, error)
	// Starved, if set, has a step watched from outside, and gives how long it has been starved.
	Starved func(ctx context.Context, watch runtimes.Watch) (time.Duration, error)
}

// WholeAhead is the spec's Ahead with its whole environment, or nil.
func (c Config) WholeAhead() *runtimes.Ahead {
	if c.Spec.Ahead == nil {
		return nil
	}
	ahead := *c.Spec.Ahead
	ahead.Env = overlay(c.baseEnv(), ahead.Env)
	return &ahead
}

// Client gives a runtime's Sandbox its Steps, Processes, Files, Dialer and Done, and most of runtimes.Live.
type Client struct {
	files
	// OldGVisor is true if the guest found a gVisor on which ls and stat fail.
	OldGVisor bool
	// HasRoot is true if programs can be root, and so can kill the guest, or on gVisor stop it.
	HasRoot bool

	conn     io.Closer
	session  *wire.Session
	env      []string
	patience time.Duration
	clock    clock
	live     bool
	size     runtimes.Size
	onDisk   bool
	reusable bool
	limit    func(ctx context.Context, size runtimes.Size, used bool) error
	cpuUsed  func(ctx context.Context) (time.Duration, error)
	starved  func(ctx context.Context, watch runtimes.Watch) (time.Duration, error)
	// Each sort of request has its own slots, so that those which last cannot keep out a Kill.
	commands, dialled, proxied, transfers, requests, fileRequests, attached, watches slots
	inputs                                                                           [wire.InputLanes]slots
	// These have one slot each.
	changes, suspensions slots

	// starting is held to start a command, and alone to freeze or thaw. It guards thawed, which is nil unless the sandbox is frozen.
	starting sync.RWMutex
	thawed   chan struct{}

	mutex   sync.Mutex
	lastID  uint32
	running map[uint32]*process
	// lastStep is the command of the latest Exec.
	lastStep *process
	// hadCopy is set once Copy has been called.
	hadCopy bool
	// hadProxy is set once any command has had a proxy. Before that, the guest has no reason to open a stream.
	hadProxy     bool
	sandboxProxy proxy
	// nearMemory is set if the guest of a live sandbox has warned of that limit since the latest Start.
	nearMemory bool

	failOnce sync.Once
	failure  error
	done     chan struct{}
}

// Connect returns once the guest is ready. It owns the connection, whose Close must end blocked reads
// and writes, and closes it if it fails. With Spec.Memory, the guest is a copy of one that was suspended, and has its size and its files.
func Connect(ctx context.Context, conn io.ReadWriteCloser, config Config) (*Client, error) {
	storage := config.Spec.Storage
	if storage.Layered() && config.Limit == nil {
		return nil, errors.Join(fmt.Errorf("%w: only a cell has layers or a disk", runtimes.ErrNoStorage), conn.Close())
	}
	if config.Spec.Memory != nil {
		if err := wire.TakeOver(conn); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
	}
	c := &Client{
		conn: conn, session: wire.WorkerEnd(conn), env: config.baseEnv(), size: config.Spec.Size, limit: config.Limit,
		patience: cmp.Or(config.Patience, defaultPatience), running: map[uint32]*process{}, done: make(chan struct{}),
		cpuUsed: config.CPUUsed, starved: config.Starved, onDisk: storage.OnDisk, reusable: config.Spec.Reusable(),
		commands: make(slots, wire.MaxCommands), dialled: make(slots, wire.MaxDialled),
		transfers: make(slots, wire.MaxTransfers), requests: make(slots, wire.MaxRequests),
		fileRequests: make(slots, wire.MaxRequests),
		// The guest may finish with a connection, and open the next, before we have.
		proxied: make(slots, 2*wire.MaxProxied),
		live:    config.Spec.Live, attached: make(slots, wire.MaxAttached), watches: make(slots, wire.MaxWatches), changes: make(slots, 1), suspensions: make(slots, 1),
	}
	for lane := range c.inputs {
		c.inputs[lane] = make(slots, wire.InputsPerLane)
	}
	c.files, c.sandboxProxy.open = files{client: c}, map[net.Conn]bool{}
	setup := wire.Setup{
		Version: wire.Version, Kernel: config.Kernel, Size: config.Spec.Size, Root: config.Root,
		MemoryCap: c.memoryCap(), Expect: config.Expect, AheadWait: longPatience * c.patience / 2,
		Ahead: config.WholeAhead(), Cell: config.Limit != nil, Forks: config.Forks,
		User: config.Spec.User, Layered: storage.Layered(), WritableRoot: storage.WritableRoot, RootTmp: storage.RootTmp, OnDisk: storage.OnDisk,
		Live: c.live,
	}
	go func() { _ = c.fail(c.acceptProxied()) }()
	err := c.stepRequest(ctx, longPatience*c.patience, func(call *call) error {
		if config.Spec.Memory != nil {
			return c.adopt(call)
		}
		reply, err := call.exchange(wire.Message(wire.KindSetup, setup))
		c.OldGVisor, c.HasRoot = reply.OldGVisor, reply.Root
		switch {
		case err == nil && reply.Incomplete:
			return ErrIncomplete
		case err == nil && reply.Refusal != "":
			return &runtimes.UserError{Problem: reply.Refusal}
		}
		return err
	})
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("start the guest: %w", err)
	}
	return c, nil
}

func (c *Client) memoryCap() int64 { return guest.MemoryCap(guest.InMemory(c.size, c.onDisk)) }

// fail ends the connection. The first cause stands, and is returned.
func (c *Client) fail(cause error) error {
	c.failOnce.Do(func() {
		c.failure = cause
		close(c.done)
		_ = c.conn.Close()
	})
	return c.failure
}

// expect ends the connection unless the event comes within the client's patience.
func (c *Client) expect(event <-chan struct{}) {
	defer c.silentAfter(c.patience)()
	select {
	case <-event:
	case <-c.done:
	}
}

// Done is closed once the connection has ended, for whatever reason.
func (c *Client) Done() <-chan struct{} { return c.done }

// Close ends the connection, and with it the guest. It is idempotent, and safe during any other method.
func (c *Client) Close() {
	_ = c.fail(errClosed)
	c.session.Close()
}
