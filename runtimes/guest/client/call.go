package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	// timePerBodyByte is what moving files adds to a request's budget. It gives 4 ms to the header of an
	// empty file, which takes a dozen system calls, and those are slow on gVisor.
	timePerBodyByte = 8 * time.Microsecond
	// forever is the budget for waiting on a program rather than on the guest. It can be added to.
	forever = time.Duration(math.MaxInt64 / 4)
)

// slots counts the requests of one sort that are under way.
type slots chan struct{}

func (s slots) take(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s slots) tryTake() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

func (s slots) release() { <-s }

// call is one request on its own stream. Whatever the guest does wrong there ends the whole sandbox.
type call struct {
	client *Client
	ctx    context.Context
	stream *wire.Stream
	// budget is how much longer the guest may keep us waiting. It does not run during the caller's own I/O.
	budget  time.Duration
	replied bool
	// onStream is full while the call waits for the guest, and empty during the caller's own I/O.
	onStream chan struct{}
}

// request runs one conversation. If ctx ends or the caller's own I/O fails, only this request is given up.
func (c *Client) request(ctx context.Context, slots slots, budget time.Duration, converse func(*call) error) error {
	if err := slots.take(ctx); err != nil {
		return err
	}
	call := &call{client: c, ctx: ctx, budget: budget}
	err := call.run(converse)
	go call.close(slots)
	return err
}

// lastingRequest is one that waits for programs. No slot may ever come free for it, so it is refused if there is none.
func (c *Client) lastingRequest(ctx context.Context, slots slots, what string, converse func(*call) error) error {
	if !slots.tryTake() {
		return tooMany(slots, what)
	}
	call := &call{client: c, ctx: ctx, budget: forever}
	err := call.run(converse)
	call.budget = filesPatience * c.patience
	go call.close(slots)
	return err
}

// stepRequest is a request that cannot be given up halfway, so any failure ends the sandbox.
func (c *Client) stepRequest(ctx context.Context, budget time.Duration, converse func(*call) error) error {
	if err := ctx.Err(); err != nil {
		return c.fail(err)
	}
	defer context.AfterFunc(ctx, func() { _ = c.fail(ctx.Err()) })()
	if err := c.request(context.WithoutCancel(ctx), c.requests, budget, converse); err != nil {
		return c.fail(err)
	}
	return nil
}

// ask makes a request that has nothing but a reply.
func (c *Client) ask(ctx context.Context, kind wire.Kind, message any) (reply wire.Reply, err error) {
	err = c.request(ctx, c.requests, longPatience*c.patience, func(call *call) (err error) {
		reply, err = call.exchange(wire.Message(kind, message))
		return err
	})
	if err != nil {
		return reply, err
	}
	return reply, refusal(reply)
}

// run opens the stream, and interrupts the conversation if the context ends.
func (c *call) run(converse func(*call) error) (err error) {
	c.onStream = make(chan struct{}, 1)
	stop := c.waiting()
	c.stream, err = c.client.session.Open()
	if stop(); err != nil {
		return c.client.fail(err)
	}
	interrupted := make(chan struct{})
	unwatch := context.AfterFunc(c.ctx, func() {
		c.stream.Interrupt()
		close(interrupted)
		// Nothing interrupts a write to a guest that has stopped reading, so that must end in time.
		defer c.client.silentAfter(c.client.patience)()
		c.onStream <- struct{}{}
		<-c.onStream
	})
	err = converse(c)
	if !unwatch() {
		<-interrupted
	}
	return err
}

// close ends the stream, which cancels the request if it has had no reply, and frees its slot.
func (c *call) close(slots slots) {
	switch {
	case c.stream == nil:
		slots.release()
	case c.replied:
		c.stream.CloseLater()
		slots.release()
		if frame, err := c.stream.Next(); err == nil {
			_ = c.client.fail(frame.Unexpected())
		} else if errors.Is(err, wire.ErrProtocol) {
			_ = c.client.fail(err)
		}
	default:
		c.stream.Close()
		// The guest has what is left of the budget to give the request up.
		stop := c.client.silentAfter(max(c.budget, c.client.patience))
		<-c.stream.Discard()
		stop()
		slots.release()
	}
}

// waiting starts the clock, and returns what stops it.
func (c *call) waiting() (stop func()) {
	c.onStream <- struct{}{}
	from, stopTimer := c.client.clock.now(), c.client.silentAfter(c.budget)
	return func() {
		stopTimer()
		c.budget -= c.client.clock.now().Sub(from)
		<-c.onStream
	}
}

// extendBudget allows for the time that a frame's bytes take to move.
func (c *call) extendBudget(frame wire.Frame) {
	if frame.Kind == wire.KindBody || frame.Kind == wire.KindLoad || frame.Kind == wire.KindEntries {
		c.budget += time.Duration(len(frame.Payload)) * timePerBodyByte
	}
}

// streamFailed blames the guest for an error of the stream, unless we interrupted it ourselves.
func (c *call) streamFailed(err error) error {
	switch {
	case errors.Is(err, wire.ErrProtocol), errors.Is(err, ErrLost):
		return c.client.fail(err)
	case c.ctx.Err() != nil:
		return c.ctx.Err()
	}
	return c.client.fail(fmt.Errorf("%w: a stream ended before its reply (%s)", wire.ErrProtocol, err.Error()))
}

func (c *call) send(frames ...wire.Frame) error {
	for _, frame := range frames {
		c.extendBudget(frame)
	}
	defer c.waiting()()
	if err := c.ctx.Err(); err != nil {
		return err
	}
	if err := c.stream.Send(frames...); err != nil {
		return c.streamFailed(err)
	}
	return nil
}

func (c *call) next() (wire.Frame, error) { return c.receive(c.stream.Next) }

func (c *call) receive(next func() (wire.Frame, error)) (wire.Frame, error) {
	if err := c.ctx.Err(); err != nil {
		return wire.Frame{}, err
	}
	if c.budget <= 0 {
		return wire.Frame{}, c.client.fail(ErrSilent)
	}
	defer c.waiting()()
	frame, err := next()
	if err != nil {
		return frame, c.streamFailed(err)
	}
	c.extendBudget(frame)
	return frame, nil
}

// exchange sends the rest of a request, and waits for its reply.
func (c *call) exchange(frames ...wire.Frame) (wire.Reply, error) {
	if err := c.send(frames...); err != nil {
		return wire.Reply{}, err
	}
	frame, err := c.next()
	if err != nil {
		return wire.Reply{}, err
	}
	return c.decodeReply(frame)
}

// upload sends a request and its body, and stops early if the guest refuses it.
func (c *call) upload(request wire.Frame, body io.Reader) error {
	if err := c.send(request); err != nil {
		return err
	}
	var answer wire.Frame
	var answerErr error
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		answer, answerErr = c.stream.Next()
	}()
	errAnswered := errors.New("the guest has answered")
	err := wire.CopyBody(func(frames ...wire.Frame) error {
		select {
		case <-answered:
			return errAnswered
		default:
			return c.send(frames...)
		}
	}, body)
	if err == nil {
		err = c.send(wire.EndOfBody)
	}
	var frame wire.Frame
	if err == nil || errors.Is(err, errAnswered) {
		frame, err = c.receive(func() (wire.Frame, error) { <-answered; return answer, answerErr })
	}
	if err != nil {
		// A stream must never have two readers, and closing the call starts another.
		c.stream.Interrupt()
		<-answered
		return err
	}
	return c.conclude(frame)
}

// conclude takes the frame that must be the reply, and makes an error of a refusal.
func (c *call) conclude(frame wire.Frame) error {
	reply, err := c.decodeReply(frame)
	if err != nil {
		return err
	}
	return refusal(reply)
}

func (c *call) decodeReply(frame wire.Frame) (reply wire.Reply, err error) {
	if frame.Kind != wire.KindReply {
		return reply, c.client.fail(frame.Unexpected())
	}
	if err := frame.Decode(&reply); err != nil {
		return reply, c.client.fail(err)
	}
	if reply.Fault != "" {
		return reply, c.client.fail(fmt.Errorf("the guest failed: %s", Printable(reply.Fault)))
	}
	c.replied, reply.Refusal = true, Printable(reply.Refusal)
	return reply, nil
}

func refusal(reply wire.Reply) error {
	switch {
	case reply.Refusal == "":
		return nil
	case reply.RefusalKind == wire.UnknownUser:
		return &runtimes.UserError{Problem: reply.Refusal}
	}
	return &runtimes.RefusedError{Problem: reply.Refusal, Kind: wire.RefusalKinds[reply.RefusalKind]}
}

func refuse(format string, args ...any) error { return refuseAs(nil, format, args...) }

func refuseAs(kind error, format string, args ...any) error {
	return &runtimes.RefusedError{Problem: fmt.Sprintf(format, args...), Kind: kind}
}

func tooMany(slots slots, what string) error {
	return refuseAs(syscall.EAGAIN, "a sandbox takes at most %d %s at a time", cap(slots), what)
}

func impossible(what string) error { return fmt.Errorf("%w: an impossible %s", wire.ErrProtocol, what) }

// Printable makes text from a sandbox fit for one line of a log or a message.
func Printable(text string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, fmt.Sprintf("%.500s", text)))
}
