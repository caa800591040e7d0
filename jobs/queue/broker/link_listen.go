package broker

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	linksPerSandbox = 256
	// linksAssured of them do not count against the worker's, so that no sandbox can lock another out.
	linksAssured = 8
	// linkPagesPerSandbox comes on top of the one page that each stream may always have.
	linkPagesPerSandbox = (16 << 20) / linkPageBytes
)

// linkLimits are shared by listeners.
type linkLimits struct {
	links, pages allowance
	// idle is how long a link lasts with no request.
	idle time.Duration
}

var workerLinks = &linkLimits{links: allowance{most: 2048}, pages: allowance{most: (128 << 20) / linkPageBytes}, idle: 30 * time.Second}

// ListenSandbox takes the connections of DialSandbox. While serving is false it says only that a link has broken, and no byte passes either way.
// Beside CloseWrite and Abort, its connections have Gone, whose channel is closed once the dialer has left or the link is broken.
func (b *Broker) ListenSandbox(queue, id string, serving func() bool) (net.Listener, error) {
	return b.listenWithin(queue, id, serving, workerLinks)
}

func (b *Broker) listenWithin(queue, id string, serving func() bool, limits *linkLimits) (net.Listener, error) {
	const pendingRequests, pendingBytes = 8 * linksPerSandbox, 32 << 20
	if err := checkAddress(queue, id); err != nil {
		return nil, err
	}
	l := &linkListener{
		broker: b, address: linkAddr(ioChannel.subject(queue, id)), serving: serving, limits: limits,
		pages: allowance{most: linkPagesPerSandbox, whole: &limits.pages},
		links: map[linkID]*heldLink{}, accepted: make(chan *heldLink, linksPerSandbox), closing: make(chan struct{}),
	}
	var err error
	if l.subscription, err = b.conn.Subscribe(string(l.address), l.handle); err != nil {
		return nil, err
	}
	// A request that is dropped is repeated.
	_ = l.subscription.SetPendingLimits(pendingRequests, pendingBytes)
	if b.conn.IsConnected() {
		// If this fails, the client subscribes again when it has reconnected.
		_ = b.conn.FlushTimeout(callTimeout)
	}
	return l, nil
}

type linkListener struct {
	broker       *Broker
	address      linkAddr
	serving      func() bool
	limits       *linkLimits
	pages        allowance
	subscription *nats.Subscription
	accepted     chan *heldLink
	closing      chan struct{}
	closeOnce    sync.Once

	mu    sync.Mutex
	links map[linkID]*heldLink
	// open also counts links whose dialers have left, until they are closed here.
	open   int
	closed bool
}

func (l *linkListener) Addr() net.Addr { return l.address }

func (l *linkListener) Accept() (net.Conn, error) {
	select {
	case link := <-l.accepted:
		return link, nil
	case <-l.closing:
		return nil, net.ErrClosed
	}
}

// Close breaks the links. It takes a moment to tell their dialers so, and to deliver the rest of those that were closed already.
func (l *linkListener) Close() error {
	const moment = 250 * time.Millisecond
	l.closeOnce.Do(func() {
		l.mu.Lock()
		l.closed = true
		links := slices.Collect(maps.Values(l.links))
		l.mu.Unlock()
		until := time.Now().Add(moment)
		for _, link := range links {
			link.change(func() {
				if link.endBy = until; !link.closed {
					link.fail(ErrLinkBroken)
				}
			})
		}
		close(l.closing)
		for _, link := range links {
			select {
			case <-link.done:
			case <-time.After(time.Until(until)):
			}
		}
		_ = l.subscription.Unsubscribe()
		for {
			select {
			case link := <-l.accepted:
				link.Abort()
			default:
				return
			}
		}
	})
	return nil
}

// handle never waits for a link, so that none holds up another.
func (l *linkListener) handle(msg *nats.Msg) {
	request, ok := decodeLinkMessage(msg.Data)
	if !ok || forbiddenReply(msg) || !l.serving() {
		return
	}
	reply := linkMessage{id: request.id}
	l.mu.Lock()
	link, closed := l.links[request.id], l.closed
	if link == nil && !closed {
		if request.code != opOpen || msg.Reply == "" {
			reply.code = flagBroken
		} else if !l.admit(request.id) {
			reply.code = flagTooMany
		}
	}
	l.mu.Unlock()
	switch {
	case link != nil && request.code != opOpen:
		link.change(func() { link.take(request, msg.Reply) })
	case !closed:
		l.reply(msg.Reply, reply.encode(nil, 0))
	}
}

func (l *linkListener) reply(subject string, reply []byte) {
	if subject != "" && l.broker.conn.IsConnected() {
		// The dialer asks again if this is lost.
		_ = l.broker.conn.Publish(subject, reply)
	}
}

// admit needs mu.
func (l *linkListener) admit(id linkID) bool {
	if l.open == linksPerSandbox || (l.open >= linksAssured && !l.limits.links.take()) {
		return false
	}
	link := &heldLink{
		linkEnd:  linkEnd{address: l.address, id: id, serving: l.serving, in: linkBuffer{budget: &l.pages}, out: linkBuffer{budget: &l.pages}},
		listener: l, heard: time.Now(), gone: make(chan struct{}), done: make(chan struct{}),
	}
	link.changed.L = &link.mu
	l.open++
	l.links[id] = link
	l.accepted <- link
	go l.run(link)
	return true
}

func (l *linkListener) run(link *heldLink) {
	for subject, reply := link.nextReply(); reply != nil; subject, reply = link.nextReply() {
		// Otherwise a dialer would learn of a pause only when its request timed out.
		if l.serving() || reply[0] == flagBroken {
			l.reply(subject, reply)
		}
	}
	l.mu.Lock()
	delete(l.links, link.id)
	l.mu.Unlock()
	close(link.done)

	link.mu.Lock()
	for !link.closed {
		link.wait(time.Time{})
	}
	link.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open--; l.open >= linksAssured {
		l.limits.links.give()
	}
}

// heldLink is the holder's end.
type heldLink struct {
	linkEnd
	listener *linkListener
	// done is closed once it answers no more.
	gone, done chan struct{}

	// Each way has one request that waits for its reply. A later one takes its place.
	read, write heldRequest
	heard       time.Time
	// endBy is set once the listener is closing.
	endBy time.Time
	// left says that the dialer will ask no more.
	left bool
}

type heldRequest struct {
	replyTo string
	until   time.Time
	room    int
}

// take needs mu. It keeps no part of the message, so that only the buffers take memory.
func (l *heldLink) take(request linkMessage, replyTo string) {
	if l.left {
		return
	}
	l.heard = time.Now()
	held := heldRequest{replyTo: replyTo, until: l.heard.Add(linkHold), room: request.room}
	switch request.code {
	case opRead:
		if l.broken == nil && request.offset < l.out.start {
			// A later request has overtaken it.
			return
		}
		if request.offset > l.out.end() {
			l.fail(ErrLinkBroken)
		} else if l.broken == nil {
			l.out.drop(int(request.offset - l.out.start))
		}
		l.read = held
	case opWrite, opWriteLast:
		if known := l.in.end() - request.offset; !l.closed && known < 0 {
			l.fail(ErrLinkBroken)
		} else if !l.closed && !l.inEnded && l.broken == nil && known <= int64(len(request.data)) {
			fresh := request.data[known:]
			l.inEnded = l.in.add(fresh) == len(fresh) && request.code == opWriteLast
		}
		if len(request.data) > 0 || l.inEnded {
			held.until = l.heard
		}
		l.write = held
	case opClose:
		if l.left = true; l.broken == nil {
			l.inEnded, l.peerClosed = true, true
			l.out.clear()
			close(l.gone)
		}
	default:
		l.fail(ErrLinkBroken)
		l.left = true
	}
}

// nextReply waits until one is due. It gives nil once the link is over.
func (l *heldLink) nextReply() (subject string, reply []byte) {
	most := l.listener.broker.maxBodyBytes()
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.left {
		message := linkMessage{id: l.id}
		if l.closed {
			message.code = flagClosed
		}
		endBy := earliest(l.endBy, l.heard.Add(l.listener.limits.idle))
		switch {
		case l.broken != nil && (l.read.replyTo != "" || l.write.replyTo != ""):
			message.code, l.left = flagBroken, true
			if subject = l.read.replyTo; subject == "" {
				subject = l.write.replyTo
			}
			return subject, message.encode(nil, 0)
		case passed(endBy):
			l.fail(fmt.Errorf("%w, as its caller has stopped asking", ErrLinkBroken))
			l.left = true
		case l.write.replyTo != "" && (l.closed || l.in.room() > 0 || passed(l.write.until)):
			message.offset, message.room = l.in.end(), l.in.room()
			subject, l.write = l.write.replyTo, heldRequest{}
			return subject, message.encode(nil, 0)
		case l.read.replyTo != "" && (l.out.size > 0 || l.outEnded || l.read.room == 0 || passed(l.read.until)):
			n := min(l.out.size, l.read.room, most)
			if message.offset = l.out.start; l.outEnded && n == l.out.size {
				message.code |= flagLast
			}
			subject, l.read = l.read.replyTo, heldRequest{}
			return subject, message.encode(&l.out, n)
		default:
			for _, held := range []heldRequest{l.read, l.write} {
				if held.replyTo != "" {
					endBy = earliest(endBy, held.until)
				}
			}
			l.wait(endBy)
		}
	}
	return "", nil
}

// fail needs mu. It drops what has not been read, and with that the stream's end.
func (l *heldLink) fail(err error) {
	if l.broken != nil || l.peerClosed {
		return
	}
	l.broken, l.inEnded = err, false
	l.in.clear()
	l.out.clear()
	close(l.gone)
	l.changed.Broadcast()
}

// Close leaves what was written for the dialer to fetch.
func (l *heldLink) Close() error {
	l.change(l.shut)
	return nil
}

func (l *heldLink) Abort() {
	l.change(func() {
		l.fail(ErrLinkBroken)
		l.shut()
	})
}

func (l *heldLink) Gone() <-chan struct{} { return l.gone }
