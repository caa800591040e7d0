// Package broker is Sandpit's use of NATS JetStream: the streams of each queue, and both the
// publisher's and the worker's side of them.
package broker

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Callers test for these errors with errors.Is.
var (
	ErrNotFound     = errors.New("not found")
	ErrQueueFull    = errors.New("the queue is full")
	ErrOverQuota    = errors.New("the queue is over its quota")
	ErrUnknownQueue = errors.New("no such queue")
	ErrDisconnected = errors.New("NATS is not connected")
)

// callTimeout bounds one request to NATS, whatever the caller's own deadline.
const callTimeout = 10 * time.Second

// Broker is safe for concurrent use.
type Broker struct {
	conn *nats.Conn
	js   jetstream.JetStream

	// These hold handles by name, as each costs a request to open.
	streams, buckets, consumers sync.Map
}

// Dial connects at once or fails, and from then on reconnects for ever.
func Dial(url string, options ...nats.Option) (*nats.Conn, error) {
	defaults := []nats.Option{
		nats.Name("sandpit"),
		nats.MaxReconnects(-1),
		nats.ReconnectWait(250 * time.Millisecond),
		nats.IgnoreAuthErrorAbort(),
		nats.Timeout(5 * time.Second),
		// A dead link must show within a lease.
		nats.PingInterval(3 * time.Second),
		nats.MaxPingsOutstanding(3),
	}
	conn, err := nats.Connect(url, append(defaults, options...)...)
	if err != nil {
		return nil, fmt.Errorf("cannot reach NATS: %w", err)
	}
	return conn, nil
}

// New wraps a connection, which stays the caller's to close.
func New(conn *nats.Conn) (*Broker, error) {
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(callTimeout))
	if err != nil {
		return nil, err
	}
	return &Broker{conn: conn, js: js}, nil
}

// JetStream gives the client, for packages that keep buckets of their own.
func (b *Broker) JetStream() jetstream.JetStream { return b.js }

// Check fails while the connection is down. It costs nothing.
func (b *Broker) Check() error {
	if !b.conn.IsConnected() {
		return ErrDisconnected
	}
	return nil
}

// channel is one of the kinds of subject that each queue has.
type channel string

const (
	jobsChannel    channel = "jobs"
	resultsChannel channel = "results"
	outputChannel  channel = "output"
	cancelChannel  channel = "cancel"
	getChannel     channel = "get"
	releaseChannel channel = "release"
)

func (c channel) subject(queue, id string) string {
	return "sandpit." + string(c) + "." + queue + "." + id
}

func (c channel) stream(queue string) string {
	return "SANDPIT_" + strings.ToUpper(string(c)) + "_" + queue
}

// parseSubject reads the queue and id from a subject of any channel.
func parseSubject(subject string) (queue, id string) {
	parts := strings.SplitN(subject, ".", 4)
	if len(parts) < 4 {
		return "", ""
	}
	return parts[2], parts[3]
}

func unknownQueue(queue string) error {
	return fmt.Errorf("%w: %q; make it with `sandpit queue create`, or name it in a worker's SANDPIT_QUEUES", ErrUnknownQueue, queue)
}

func (b *Broker) stream(ctx context.Context, c channel, queue string) (jetstream.Stream, error) {
	return b.streamNamed(ctx, c.stream(queue), queue)
}

func (b *Broker) streamNamed(ctx context.Context, name, queue string) (jetstream.Stream, error) {
	if known, ok := b.streams.Load(name); ok {
		return known.(jetstream.Stream), nil
	}
	return b.lookUpStream(ctx, name, queue)
}

func (b *Broker) lookUpStream(ctx context.Context, name, queue string) (jetstream.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stream, err := b.js.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, unknownQueue(queue)
	}
	if err != nil {
		return nil, err
	}
	b.streams.Store(name, stream)
	return stream, nil
}

// store publishes to a stream, and returns once the message is stored.
func (b *Broker) store(ctx context.Context, msg *nats.Msg) (seq uint64, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	ack, err := b.js.PublishMsg(ctx, msg, jetstream.WithRetryAttempts(0))
	if err != nil {
		return 0, err
	}
	return ack.Sequence, nil
}

// maxBodyBytes is the largest body that fits one message beside its headers.
func (b *Broker) maxBodyBytes() int {
	const headerBytes = 1024
	return int(b.conn.MaxPayload()) - headerBytes
}
