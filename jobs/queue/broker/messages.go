package broker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/internal/strictjson"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

// Message is a job as it lies in its queue. All of it but Seq and Submitted comes from the publisher, and is not trusted.
type Message struct {
	Queue, ID string
	// Body is the job, or a pointer to it: see Broker.ReadJob.
	Body []byte
	// Large stands in for Body in a new message whose JSON is too long to hold. Publish encodes it as it goes.
	Large       *jobs.Job
	TraceParent string
	// Signature says which token sent the job. Publish makes its own, with the key of its context: see package sender.
	Signature string
	// ForSandbox is set if the publisher has said that the job names a live sandbox.
	ForSandbox bool
	Seq        uint64
	Submitted  time.Time
}

const traceHeader = "traceparent"

func traceParent(header nats.Header) string {
	if value := header.Get(traceHeader); value != "" {
		return value
	}
	return header.Get("Traceparent")
}

func storedMessage(raw *jetstream.RawStreamMsg) Message {
	queue, id := parseSubject(raw.Subject)
	return Message{
		Queue: queue, ID: id, Body: raw.Data, TraceParent: traceParent(raw.Header), ForSandbox: raw.Header.Get(sandboxHeader) != "",
		Signature: raw.Header.Get(sender.Header), Seq: raw.Sequence, Submitted: raw.Time,
	}
}

// CheckAddress gives a *jobs.InvalidError if a body names another queue or id than its subject does.
func (m Message) CheckAddress(queue, id string) error {
	for _, field := range []struct{ name, inBody, inSubject string }{{"id", id, m.ID}, {"queue", queue, m.Queue}} {
		if field.inBody != "" && field.inBody != field.inSubject {
			return &jobs.InvalidError{Field: field.name, Problem: fmt.Sprintf("is %q, but the subject says %q", field.inBody, field.inSubject)}
		}
	}
	return nil
}

func checkAddress(queue, id string) error {
	if err := jobs.CheckQueue(queue); err != nil {
		return err
	}
	return jobs.CheckID(id)
}

// NewMessage validates a job and makes it ready to publish, with its id and queue filled in.
func NewMessage(job jobs.Job) (Message, error) {
	if job.ID == "" {
		job.ID = jobs.NewID()
	}
	if job.Queue == "" {
		job.Queue = jobs.DefaultQueue
	}
	if err := job.Validate(); err != nil {
		return Message{}, err
	}
	const maxBufferedBytes = 1 << 20
	body, _, err := jsonstream.Measure(job, maxBufferedBytes)
	message := Message{Queue: job.Queue, ID: job.ID, Body: body, ForSandbox: job.Sandbox != ""}
	if body == nil {
		message.Large = &job
	}
	return message, err
}

// Publish queues a job, through the object store if it is large. The body need not be valid: a worker answers it anyway.
func (b *Broker) Publish(ctx context.Context, message Message) (seq uint64, err error) {
	if err := checkAddress(message.Queue, message.ID); err != nil {
		return 0, err
	}
	body, size := message.Body, int64(len(message.Body))
	content := func(to io.Writer) error {
		_, err := to.Write(message.Body)
		return err
	}
	if message.Large != nil {
		content = jsonOf(message.Large)
		if body, size, err = jsonstream.Measure(message.Large, b.maxBodyBytes()); err != nil {
			return 0, err
		}
	}
	if size > jobs.MaxJSONBytes {
		return 0, &jobs.InvalidError{Problem: fmt.Sprintf("the job is larger than %d MiB", jobs.MaxJSONBytes>>20)}
	}
	msg := &nats.Msg{Subject: jobsChannel.subject(message.Queue, message.ID), Data: body, Header: nats.Header{}}
	if message.ForSandbox {
		msg.Header.Set(sandboxHeader, "1")
	}
	if size > int64(b.maxBodyBytes()) {
		name, err := b.putDocument(ctx, ObjectJob, message.Queue, message.ID, content, size)
		if errors.Is(err, ErrBucketFull) {
			return 0, fmt.Errorf("%w: %w", ErrQueueFull, err)
		}
		if err != nil {
			return 0, err
		}
		if msg.Data, err = json.Marshal(map[string]string{"object": name}); err != nil {
			return 0, err
		}
	}
	const longestTraceParent = 256
	if message.TraceParent != "" && len(message.TraceParent) <= longestTraceParent {
		msg.Header.Set(traceHeader, message.TraceParent)
	}
	if signature := sender.Sign(ctx, sender.Job(message.Queue, message.ID)); signature != "" {
		msg.Header.Set(sender.Header, signature)
	}
	seq, err = b.store(ctx, msg)
	return seq, publishError(message.Queue, err)
}

// publishError turns the two refusals of a stream into ErrUnknownQueue and ErrQueueFull.
func publishError(queue string, err error) error {
	switch {
	case errors.Is(err, jetstream.ErrNoStreamResponse):
		return unknownQueue(queue)
	case isFull(err):
		return fmt.Errorf("%w: %q takes more once jobs have finished", ErrQueueFull, queue)
	}
	return err
}

// DecodeJob is jobs.Decode for a reader, whose own error it passes on.
func DecodeJob(text io.Reader) (job jobs.Job, err error) {
	err = strictjson.Decode(text, &job)
	if fault, ok := errors.AsType[*strictjson.Error](err); ok {
		return job, (*jobs.InvalidError)(fault)
	}
	if err != nil {
		return job, err
	}
	return job, job.Validate()
}

// JobBody returns the whole of what ReadJob reads.
func (b *Broker) JobBody(ctx context.Context, queue string, body []byte) (text []byte, err error) {
	err = b.ReadJob(ctx, queue, body, func(content io.Reader, size int64) error {
		text = make([]byte, size)
		_, err := io.ReadFull(content, text)
		return err
	})
	if err != nil {
		return nil, err
	}
	return text, nil
}

// ReadJob calls read with a job's JSON, from the object store if body points there.
// A pointer that leads nowhere is a *jobs.InvalidError.
func (b *Broker) ReadJob(ctx context.Context, queue string, body []byte, read func(content io.Reader, size int64) error) error {
	name := PointedObject(body)
	if name == "" {
		return read(bytes.NewReader(body), int64(len(body)))
	}
	err := b.readObject(ctx, queue, name, jobs.MaxJSONBytes, read)
	var problem string
	switch {
	case errors.Is(err, ErrNotFound):
		problem = "is not in"
	case errors.Is(err, ErrObjectTooLarge):
		problem = fmt.Sprintf("is larger than %d MiB in", jobs.MaxJSONBytes>>20)
	case errors.Is(err, ErrObjectDamaged):
		problem = "is damaged in"
	default:
		return err
	}
	return &jobs.InvalidError{Field: "object", Problem: fmt.Sprintf("%.200q %s the bucket %s", name, problem, objectsPrefix+queue)}
}

// Queued returns the oldest unfinished message under an id, or ErrNotFound. That one owns the id.
func (b *Broker) Queued(ctx context.Context, queue, id string) (Message, error) {
	if checkAddress(queue, id) != nil {
		return Message{}, ErrNotFound
	}
	raw, err := b.next(ctx, jobsChannel, queue, id, 1)
	if err != nil {
		return Message{}, err
	}
	return storedMessage(raw), nil
}

// Scan calls each for the unfinished messages of a queue from sequence from on, until each returns false.
func (b *Broker) Scan(ctx context.Context, queue string, from uint64, each func(Message) bool) error {
	for {
		raw, err := b.next(ctx, jobsChannel, queue, ">", from)
		if errors.Is(err, ErrNotFound) {
			return nil
		}
		if err != nil {
			return err
		}
		if !each(storedMessage(raw)) {
			return nil
		}
		from = raw.Sequence + 1
	}
}

// Created is when a queue's stream was made. Sequence numbers start over when it changes.
func (b *Broker) Created(ctx context.Context, queue string) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stream, err := b.js.Stream(ctx, jobsChannel.stream(queue))
	if err != nil {
		return time.Time{}, err
	}
	return stream.CachedInfo().Created, nil
}

// replaced reports that a message's sequence now belongs to another job, as the stream has been deleted and made again.
func (b *Broker) replaced(ctx context.Context, message Message) bool {
	now, err := b.QueuedAt(ctx, message.Queue, message.Seq)
	return err == nil && now.ID != message.ID
}

// Remove takes an answered message out of its queue without pulling it.
func (b *Broker) Remove(ctx context.Context, message Message) error {
	stream, err := b.stream(ctx, jobsChannel, message.Queue)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if b.replaced(ctx, message) {
		return nil
	}
	err = stream.DeleteMsg(ctx, message.Seq)
	if err == nil {
		return nil
	}
	// A worker may have acked it meanwhile.
	if _, gone := b.stored(ctx, jobsChannel.stream(message.Queue), message.Queue, selector{Seq: message.Seq}); errors.Is(gone, ErrNotFound) {
		return nil
	}
	return err
}
