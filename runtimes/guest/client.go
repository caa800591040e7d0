package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	defaultPatience = 15 * time.Second
	// startPatience multiplies it for requests that search the workspace, or start an interpreter, which gets half of that time.
	startPatience = 4
)

var (
	// ErrLost reports a stream that ended by no choice of ours: the sandbox has died, or is cut off.
	ErrLost = errors.New("the sandbox was lost")
	// ErrSilent reports a guest that let the worker's own deadline pass.
	ErrSilent = errors.New("the guest did not answer in time")
	// ErrIncomplete reports that a path in Config.Expect is absent.
	ErrIncomplete = errors.New("a mount in the sandbox is incomplete")

	errClosed = errors.New("the sandbox was closed")
)

// Config describes the sandbox at the other end of a stream.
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
	// Its start may take four times that. The default is 15 s.
	Patience time.Duration
}

// Client gives a runtime's Sandbox its Load, Exec, Collect, Export, Scrub and Done.
type Client struct {
	// OldGVisor is true if the guest found a gVisor on which ls and stat fail.
	OldGVisor bool

	stream   io.Closer
	writer   *wire.Writer
	env      []string
	patience time.Duration

	frames chan wire.Frame
	// asked is true from a request to its reply. At other times the guest has nothing to say.
	asked atomic.Bool
	// pressed belongs to Exec.
	pressed map[runtimes.Limit]bool

	failOnce sync.Once
	failure  error
	done     chan struct{}
	reading  sync.WaitGroup
}

// Connect returns once the guest is ready. It owns the stream, whose Close must end blocked reads
// and writes, and closes it if it fails.
func Connect(ctx context.Context, stream io.ReadWriteCloser, config Config) (*Client, error) {
	c := &Client{
		stream: stream, writer: wire.NewWriter(stream), env: baseEnv(config.ImageEnv, config.Root),
		patience: cmp.Or(config.Patience, defaultPatience), frames: make(chan wire.Frame), done: make(chan struct{}),
	}
	setup := wire.Setup{
		Version: wire.Version, Kernel: config.Kernel, Size: config.Spec.Size, Root: config.Root,
		MemoryCap: MemoryCap(config.Spec.Size), Expect: config.Expect, AheadWait: startPatience * c.patience / 2,
	}
	if config.Spec.Ahead != nil {
		setup.Ahead = new(*config.Spec.Ahead)
		setup.Ahead.Env = overlay(c.env, setup.Ahead.Env)
	}
	c.asked.Store(true)
	c.reading.Go(func() { _ = c.fail(c.read(wire.NewReader(stream, wire.MaxFromGuest))) })
	err := c.request(ctx, startPatience*c.patience, func(call *call) error {
		reply, err := call.exchange(wire.Message(wire.KindSetup, setup))
		c.OldGVisor = reply.OldGVisor
		if err == nil && reply.Incomplete {
			return ErrIncomplete
		}
		return err
	})
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("start the guest: %w", err)
	}
	return c, nil
}

func (c *Client) read(reader *wire.Reader) error {
	for {
		frame, err := reader.Next()
		switch {
		case errors.Is(err, wire.ErrProtocol):
			return err
		case err != nil:
			return lost(err)
		case !c.asked.Load():
			return frame.Unexpected()
		case frame.Kind == wire.KindReply:
			c.asked.Store(false)
		}
		select {
		case c.frames <- frame:
		case <-c.done:
			return errClosed
		}
	}
}

// lost does not wrap the cause, as an io.EOF in there would pass for the end of a body.
func lost(cause error) error { return fmt.Errorf("%w: its stream ended (%s)", ErrLost, cause.Error()) }

// fail ends the conversation. The first cause stands, and is returned.
func (c *Client) fail(cause error) error {
	c.failOnce.Do(func() {
		c.failure = cause
		close(c.done)
		_ = c.stream.Close()
	})
	return c.failure
}

// Done is closed once the stream has ended, for whatever reason.
func (c *Client) Done() <-chan struct{} { return c.done }

// Close ends the stream, and with it the guest. It is idempotent, and safe during any other method.
func (c *Client) Close() {
	_ = c.fail(errClosed)
	c.reading.Wait()
}

// Scrub removes every trace of the last job, checks that, and starts the interpreter ahead again.
func (c *Client) Scrub(ctx context.Context) error {
	return c.request(ctx, startPatience*c.patience, func(call *call) error {
		_, err := call.exchange(wire.Frame{Kind: wire.KindScrub})
		return err
	})
}
