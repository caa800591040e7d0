package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

const (
	// A link outlasts linkPatience of silence, and linkAbsence in which NATS knows of no holder.
	// That is enough for a holder whose first try to reconnect times out. One that pauses or moves says so itself.
	linkPatience = 20 * time.Second
	linkAbsence  = 8 * time.Second
	// linkLinger is how long a closed link tries to deliver what was written.
	linkLinger = 10 * time.Second
)

// dialedPages bounds what all the links of one process buffer, as a gateway dials for any number of slow callers.
var dialedPages = &allowance{most: (128 << 20) / linkPageBytes}

// DialSandbox connects to whoever listens for a sandbox, or gives ErrNoHolder. The connection outlives ctx.
// It also has CloseWrite, and Abort, which closes it so that the other side reads an error.
func (b *Broker) DialSandbox(ctx context.Context, queue, id string) (net.Conn, error) {
	return b.dialWithin(ctx, queue, id, linkPatience, linkAbsence)
}

func (b *Broker) dialWithin(ctx context.Context, queue, id string, patience, absence time.Duration) (net.Conn, error) {
	if err := checkAddress(queue, id); err != nil {
		return nil, err
	}
	link := &dialedLink{broker: b, patience: patience, absence: absence, linkEnd: linkEnd{
		address: linkAddr(ioChannel.subject(queue, id)), serving: func() bool { return true },
		in: linkBuffer{budget: dialedPages}, out: linkBuffer{budget: dialedPages},
	}}
	link.changed.L = &link.mu
	_, _ = rand.Read(link.id[:])
	link.ctx, link.cancel = context.WithCancel(context.Background())
	if err := link.open(ctx); err != nil {
		link.leave(opAbort)
		return nil, fmt.Errorf("sandbox %q: %w", id, err)
	}
	go link.send()
	go link.receive()
	return link, nil
}

// DialRunning is DialSandbox, but has control resume a paused sandbox, and waits for one that is queued or moving.
func (b *Broker) DialRunning(ctx context.Context, control SandboxControl, queue, id string) (net.Conn, error) {
	for pause := time.Duration(0); ; pause = min(2*pause+10*time.Millisecond, time.Second/2) {
		conn, err := b.DialSandbox(ctx, queue, id)
		if !errors.Is(err, ErrNoHolder) {
			return conn, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
		if _, err := control.Resume(ctx, queue, id); err != nil {
			return nil, err
		}
	}
}

// SandboxIO gives the client of a sandbox's files, processes and ports. Its calls go through DialRunning.
func (b *Broker) SandboxIO(queue, id string) sandboxio.Client {
	return sandboxio.Client{Dial: func(ctx context.Context) (net.Conn, error) { return b.DialRunning(ctx, b.Sandboxes(), queue, id) }}
}

// dialedLink makes all the requests, until it leaves.
type dialedLink struct {
	linkEnd
	broker  *Broker
	ctx     context.Context
	cancel  context.CancelFunc
	leaving sync.Once

	patience, absence time.Duration
}

func (l *dialedLink) open(ctx context.Context) error {
	// The second try soon finds out if the first went to a listener that was closing.
	for _, timeout := range []time.Duration{500 * time.Millisecond, 1500 * time.Millisecond} {
		reply, err := l.ask(ctx, timeout, linkMessage{code: opOpen, id: l.id}.encode(nil, 0))
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, context.DeadlineExceeded):
			continue
		case errors.Is(err, nats.ErrNoResponders):
			return ErrNoHolder
		case err == nil && reply.code&flagTooMany != 0:
			return &sandboxio.Error{Kind: sandboxio.KindTooMany, Message: fmt.Sprintf(
				"too many connections are open; a sandbox may have %d, or as few as %d on a busy worker", linksPerSandbox, linksAssured)}
		}
		return err
	}
	if err := l.broker.Check(); err != nil {
		return err
	}
	return ErrNoHolder
}

func (l *dialedLink) ask(ctx context.Context, timeout time.Duration, request []byte) (linkMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	msg, err := l.broker.conn.RequestWithContext(ctx, string(l.address), request)
	if err != nil {
		return linkMessage{}, err
	}
	reply, ok := decodeLinkMessage(msg.Data)
	if !ok || reply.id != l.id || reply.code&flagBroken != 0 {
		return linkMessage{}, ErrLinkBroken
	}
	return reply, nil
}

// exchange repeats a request until it is answered, or else breaks the link. It calls build with mu held.
// The pace is the most data for one message. It follows the network, so that a slow one does not time out for ever.
func (l *dialedLink) exchange(pace *int, build func(most int) []byte) (linkMessage, bool) {
	const timeout, pause, leastPace = 2 * linkHold, 50 * time.Millisecond, 4 << 10
	giveUp, absentUntil := time.Now().Add(l.patience), time.Time{}
	for {
		var reply linkMessage
		// Requests would only fill the client's buffer while it reconnects.
		err, began := l.broker.Check(), time.Now()
		if err == nil {
			most := min(*pace, l.broker.maxBodyBytes())
			l.mu.Lock()
			request := build(most)
			l.mu.Unlock()
			reply, err = l.ask(l.ctx, timeout, request)
			if err == nil && max(len(request), len(reply.data)) >= most && time.Since(began) < timeout/8 {
				*pace = min(*pace*2, linkChunkBytes)
			}
		}
		switch {
		case l.ctx.Err() != nil:
			return reply, false
		case err == nil:
			return reply, true
		case errors.Is(err, ErrLinkBroken):
			l.fail(err)
			return reply, false
		case errors.Is(err, nats.ErrNoResponders):
			absentUntil = earliest(absentUntil, began.Add(l.absence))
		case errors.Is(err, context.DeadlineExceeded):
			*pace, absentUntil = max(*pace/4, leastPace), time.Time{}
		default:
			absentUntil = time.Time{}
		}
		if passed(earliest(giveUp, absentUntil)) || l.broker.conn.IsClosed() {
			// The cause is left as text, lest it pass for the end of the caller's own context.
			l.fail(fmt.Errorf("%w, as its worker does not answer (%s)", ErrLinkBroken, err.Error()))
			return reply, false
		}
		time.Sleep(pause)
	}
}

func (l *dialedLink) send() {
	pace, room := linkPageBytes, linkPageBytes
	for sentAll := false; !sentAll; {
		l.mu.Lock()
		for l.out.size == 0 && !l.outEnded && l.ctx.Err() == nil {
			l.wait(time.Time{})
		}
		l.mu.Unlock()
		var last bool
		reply, ok := l.exchange(&pace, func(most int) []byte {
			request, n := linkMessage{code: opWrite, id: l.id, offset: l.out.start}, min(l.out.size, room, most)
			if last = l.outEnded && n == l.out.size; last {
				request.code = opWriteLast
			}
			return request.encode(&l.out, n)
		})
		if !ok {
			return
		}
		var leave bool
		l.change(func() {
			l.peerClosed = l.peerClosed || reply.code&flagClosed != 0
			if l.peerClosed {
				l.out.clear()
			} else if ok = reply.offset >= l.out.start && reply.offset <= l.out.end(); ok {
				l.out.drop(int(reply.offset - l.out.start))
			}
			room, sentAll, leave = reply.room, l.peerClosed || (last && l.out.size == 0), l.closed && l.out.size == 0
		})
		if !ok {
			l.fail(ErrLinkBroken)
		} else if leave {
			l.leave(opClose)
		}
	}
}

// receive goes on asking when it has no room or has had all, so that the holder knows that the link is in use.
func (l *dialedLink) receive() {
	pace := linkPageBytes
	for {
		l.mu.Lock()
		for until := time.Now().Add(linkHold); (l.in.room() == 0 || l.inEnded) && !passed(until) && l.ctx.Err() == nil; {
			l.wait(until)
		}
		l.mu.Unlock()
		reply, ok := l.exchange(&pace, func(most int) []byte {
			request := linkMessage{code: opRead, id: l.id, offset: l.in.end()}
			if !l.inEnded {
				request.room = min(l.in.room(), most)
			}
			return request.encode(nil, 0)
		})
		if !ok {
			return
		}
		var finished bool
		l.change(func() {
			// What does not fit is asked for again.
			if ok = reply.offset == l.in.end(); ok && !l.inEnded {
				l.inEnded = l.in.add(reply.data) == len(reply.data) && reply.code&flagLast != 0
			}
			if l.peerClosed = l.peerClosed || reply.code&flagClosed != 0; l.peerClosed {
				l.out.clear()
			}
			if l.closed {
				l.in.clear()
			}
			finished = l.peerClosed && (l.inEnded || l.closed)
		})
		if !ok {
			l.fail(ErrLinkBroken)
		} else if finished {
			l.leave(opClose)
		}
	}
}

// Close delivers what was written in the background.
func (l *dialedLink) Close() error {
	var first, delivered bool
	l.change(func() {
		first, delivered = !l.closed, l.out.size == 0
		l.shut()
	})
	if delivered {
		l.leave(opClose)
	} else if first {
		linger := time.AfterFunc(linkLinger, l.Abort)
		context.AfterFunc(l.ctx, func() { linger.Stop() })
	}
	return nil
}

func (l *dialedLink) Abort() {
	// The holder is told first, as a closed end would otherwise finish its stream.
	l.fail(ErrLinkBroken)
	l.change(l.shut)
}

// fail leaves what has arrived to be read.
func (l *dialedLink) fail(err error) {
	l.leave(opAbort)
	l.change(func() {
		if l.broken == nil {
			l.broken = err
		}
		l.out.clear()
	})
}

// leave ends the requests. If the last one is lost, the holder finds the link idle.
func (l *dialedLink) leave(op byte) {
	l.leaving.Do(func() {
		l.change(l.cancel)
		_ = l.broker.conn.Publish(string(l.address), linkMessage{code: op, id: l.id}.encode(nil, 0))
	})
}
