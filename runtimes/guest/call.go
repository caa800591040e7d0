package guest

import (
	"context"
	"fmt"
	"strings"
	"time"
	"unicode"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// timePerBodyByte is what moving files adds to a request's budget. It gives 4 ms to the header of an
// empty file, which takes a dozen system calls, and those are slow on gVisor.
const timePerBodyByte = 8 * time.Microsecond

// call is one request. Its budget runs only while it waits for the guest, not for the caller's own I/O.
type call struct {
	client *Client
	budget time.Duration
}

// request runs one conversation. If that fails, the stream is closed: nobody knows what is left in it.
func (c *Client) request(ctx context.Context, budget time.Duration, converse func(*call) error) error {
	if err := ctx.Err(); err != nil {
		return c.fail(err)
	}
	defer context.AfterFunc(ctx, func() { _ = c.fail(ctx.Err()) })()
	c.asked.Store(true)
	if err := converse(&call{c, budget}); err != nil {
		return c.fail(err)
	}
	return nil
}

// waiting starts the clock, and returns what stops it.
func (c *call) waiting() (stop func()) {
	from := time.Now()
	timer := time.AfterFunc(c.budget, func() { _ = c.client.fail(ErrSilent) })
	return func() {
		timer.Stop()
		c.budget -= time.Since(from)
	}
}

func (c *call) earn(frame wire.Frame) {
	if frame.Kind == wire.KindBody || frame.Kind == wire.KindLoad {
		c.budget += time.Duration(len(frame.Payload)) * timePerBodyByte
	}
}

func (c *call) send(frames ...wire.Frame) error {
	for _, frame := range frames {
		c.earn(frame)
	}
	defer c.waiting()()
	if err := c.client.writer.Send(frames...); err != nil {
		return c.client.fail(lost(err))
	}
	return nil
}

func (c *call) next() (wire.Frame, error) {
	if c.budget <= 0 {
		return wire.Frame{}, ErrSilent
	}
	defer c.waiting()()
	select {
	case frame := <-c.client.frames:
		c.earn(frame)
		return frame, nil
	case <-c.client.done:
		return wire.Frame{}, c.client.failure
	}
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
	return decodeReply(frame)
}

func decodeReply(frame wire.Frame) (reply wire.Reply, err error) {
	if frame.Kind != wire.KindReply {
		return reply, frame.Unexpected()
	}
	if err := frame.Decode(&reply); err != nil {
		return reply, err
	}
	if reply.Fault != "" {
		return reply, fmt.Errorf("the guest failed: %s", Printable(reply.Fault))
	}
	reply.Refusal = Printable(reply.Refusal)
	return reply, nil
}

// Printable makes text from a sandbox fit for one line of a log or a message.
func Printable(text string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, fmt.Sprintf("%.500s", text)))
}
