package client

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// Launch is part of runtimes.Background. If ctx ends first, the command is killed.
func (c *Client) Launch(ctx context.Context, command runtimes.Command, tag string) (none runtimes.Launched, err error) {
	command.Stdin, command.OutputBytes, command.Proxy, command.Uncapped = nil, 0, nil, false
	if len(tag) > wire.MaxTagBytes {
		return none, refuse("a tag may have at most %d bytes", wire.MaxTagBytes)
	}
	if err := c.checkCommand(command); err != nil {
		return none, err
	}
	release, err := c.holdThawed(ctx)
	if err != nil {
		return none, err
	}
	request := c.startRequest(command)
	c.mutex.Lock()
	c.lastID++
	request.ID, request.Tag = c.lastID, []byte(tag)
	c.mutex.Unlock()

	var launched runtimes.Launched
	answered, lasting := make(chan error), context.WithoutCancel(ctx)
	go func() {
		reply, err := c.ask(lasting, wire.KindLaunch, request)
		if release(); err == nil {
			launched, err = c.checkLaunched(reply.Launched, request.ID, request.ID)
		}
		select {
		case answered <- err:
		case <-ctx.Done():
			_ = c.Process(request.ID).Kill(lasting)
		}
	}()
	select {
	case err := <-answered:
		return launched, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// Launched is part of runtimes.Background.
func (c *Client) Launched(ctx context.Context) ([]runtimes.Launched, error) {
	var listed []runtimes.Launched
	err := c.request(ctx, c.requests, longPatience*c.patience, func(call *call) error {
		if err := call.send(wire.Frame{Kind: wire.KindLaunched}); err != nil {
			return err
		}
		for previous := uint32(0); ; {
			frame, err := call.next()
			if err != nil {
				return err
			}
			if frame.Kind != wire.KindEntries {
				return call.conclude(frame)
			}
			var told wire.Launched
			if frame.Decode(&told) != nil || len(listed) == wire.MaxLaunched+wire.MaxEnded {
				return c.fail(frame.Unexpected())
			}
			c.mutex.Lock()
			last := c.lastID
			c.mutex.Unlock()
			launched, err := c.checkLaunched(&told, previous+1, last)
			if err != nil {
				return err
			}
			listed, previous = append(listed, launched), launched.ID
		}
	})
	if err != nil {
		return nil, err
	}
	return listed, nil
}

func (c *Client) checkLaunched(told *wire.Launched, lowestID, highestID uint32) (runtimes.Launched, error) {
	if told == nil || told.ID < lowestID || told.ID > highestID || told.PID < 0 || told.Written < 0 ||
		len(told.Tag) > wire.MaxTagBytes || len(told.User) > wire.MaxUserBytes || len(told.Argv) == 0 || len(told.Argv) > wire.MaxShownArgs {
		return runtimes.Launched{}, c.fail(impossible("command"))
	}
	launched := runtimes.Launched{
		ID: told.ID, PID: told.PID, Tag: string(told.Tag), Dir: string(told.Dir), User: string(told.User),
		Terminal: told.Terminal, Started: time.UnixMilli(told.Started), Written: told.Written, Ended: told.Ended,
	}
	for _, arg := range told.Argv {
		launched.Argv = append(launched.Argv, string(arg))
	}
	return launched, nil
}

// Attach is part of runtimes.Background.
func (c *Client) Attach(ctx context.Context, id uint32, from int64, each func(runtimes.Chunk) error) (outcome runtimes.Outcome, err error) {
	from = max(0, from)
	err = c.lastingRequest(ctx, c.attached, "readers of its commands", func(call *call) error {
		if err := call.send(wire.Message(wire.KindAttach, wire.Attach{ID: id, From: from})); err != nil {
			return err
		}
		for {
			frame, err := call.next()
			if err != nil {
				return err
			}
			if frame.Kind != wire.KindChunk {
				outcome, err = call.concludeLaunched(frame)
				return err
			}
			offset, stream, data, err := frame.Chunk()
			if err != nil || offset < from || offset >= petabyte {
				return c.fail(frame.Unexpected())
			}
			from = offset + int64(len(data))
			if err := each(runtimes.Chunk{Offset: offset, Stderr: stream == wire.Stderr, Data: data}); err != nil {
				return err
			}
		}
	})
	return outcome, err
}

func (c *call) concludeLaunched(frame wire.Frame) (outcome runtimes.Outcome, err error) {
	reply, err := c.decodeReply(frame)
	if err != nil {
		return outcome, err
	}
	if reply.Refusal != "" {
		return outcome, refusal(reply)
	}
	if outcome, err = (&output{uncapped: true}).outcome(reply.Outcome); err != nil {
		return outcome, c.client.fail(err)
	}
	return outcome, nil
}

// Process is part of runtimes.Background.
func (c *Client) Process(id uint32) runtimes.Process { return launchedProcess{handle{c, id}} }

type launchedProcess struct{ handle }

func (p launchedProcess) Wait(ctx context.Context) (runtimes.Outcome, error) {
	return p.client.Attach(ctx, p.id, wire.NoOutput, nil)
}
