// Package queue is the Go client of Sandpit. It needs only NATS.
//
// This package and jobs are the only Go packages offered to users.
package queue

import (
	"cmp"
	"context"
	"io"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Errors to test for with errors.Is. An invalid job gives a *jobs.InvalidError.
var (
	ErrNotFound     = broker.ErrNotFound
	ErrQueueFull    = broker.ErrQueueFull
	ErrUnknownQueue = broker.ErrUnknownQueue
	// ErrOverQuota is given for live sandboxes. A job gets a result instead, with jobs.ReasonQuotaExceeded.
	ErrOverQuota = broker.ErrOverQuota
)

// jobBroker is the publisher's side of the broker.
type jobBroker interface {
	Publish(ctx context.Context, message broker.Message) (seq uint64, err error)
	Run(ctx context.Context, message broker.Message) (jobs.Result, error)
	Get(ctx context.Context, queue, id string) (jobs.Result, error)
	Wait(ctx context.Context, queue, id string, lookup broker.Lookup) (jobs.Result, error)
	Follow(ctx context.Context, queue, id string, after uint64, lookup broker.Lookup, each func(jobs.Frame) error) error
	Cancel(ctx context.Context, queue, id string) error
	Release(ctx context.Context, queue, id string) (jobs.Result, error)
	OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error)
}

// Client submits jobs, reads their results, and keeps live sandboxes. It is safe for concurrent use.
// As in a job, an empty queue name means jobs.DefaultQueue.
type Client struct {
	conn   *nats.Conn
	broker jobBroker
	live   sandboxBroker
}

// Connect connects to NATS, and from then on reconnects by itself until Close.
func Connect(url string, options ...nats.Option) (*Client, error) {
	conn, err := broker.Dial(url, options...)
	if err != nil {
		return nil, err
	}
	b, err := broker.New(conn)
	if err != nil {
		conn.Close()
		return nil, err
	}
	return &Client{conn: conn, broker: b, live: b}, nil
}

// Close closes the connection. Submitted jobs run on.
func (c *Client) Close() { c.conn.Close() }

// Run submits a job and waits for its result. What the program does is a result, never an error.
// If ctx ends first the job runs on; give it an ID to be able to find it again.
func (c *Client) Run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	message, err := broker.NewMessage(job)
	if err != nil {
		return jobs.Result{}, err
	}
	return c.broker.Run(ctx, message)
}

// Submit returns once the job is stored in its queue. After a timeout it is safe to submit the
// same job again under the id returned.
func (c *Client) Submit(ctx context.Context, job jobs.Job) (id string, err error) {
	message, err := broker.NewMessage(job)
	if err != nil {
		return "", err
	}
	_, err = c.broker.Publish(ctx, message)
	return message.ID, err
}

// Get returns a job's result, or its state if it is queued or running.
func (c *Client) Get(ctx context.Context, queue, id string) (jobs.Result, error) {
	return c.broker.Get(ctx, orDefault(queue), id)
}

// Wait returns a submitted job's result, once there is one.
func (c *Client) Wait(ctx context.Context, queue, id string) (jobs.Result, error) {
	return c.broker.Wait(ctx, orDefault(queue), id, c.broker.Get)
}

// Cancel stops a queued or running job. A finished job stays as it is.
func (c *Client) Cancel(ctx context.Context, queue, id string) error {
	return c.broker.Cancel(ctx, orDefault(queue), id)
}

// Output calls each with a job's output as it is written, until the "end" frame or an error from each.
// To resume, pass the last Seq seen as after; 0 starts at the beginning.
func (c *Client) Output(ctx context.Context, queue, id string, after uint64, each func(jobs.Frame) error) error {
	return c.broker.Follow(ctx, orDefault(queue), id, after, c.broker.Get, each)
}

// Artifact opens one of a result's artifacts, large or small.
func (c *Client) Artifact(ctx context.Context, result jobs.Result, path string) (io.ReadCloser, error) {
	content, _, err := c.broker.OpenArtifact(ctx, result, path)
	return content, err
}

// Release gives up the workspace that a job kept. Jobs already submitted can still start from it.
func (c *Client) Release(ctx context.Context, queue, id string) error {
	_, err := c.broker.Release(ctx, orDefault(queue), id)
	return err
}

func orDefault(queue string) string { return cmp.Or(queue, jobs.DefaultQueue) }
