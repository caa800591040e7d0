package broker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/semaphore"

	"github.com/sandpit-run/sandpit/jobs"
)

// problem is the reply to a request that has no result to give.
type problem struct {
	Error   string `json:"error"`
	Message string `json:"message"`
}

const (
	problemNotFound    = "not_found"
	problemUnavailable = "unavailable"
)

var errNoResponders = errors.New("no worker, gateway or janitor is answering")

// JobNotFound is the ErrNotFound of a job.
func JobNotFound(queue, id string) error {
	return fmt.Errorf("job %.200q of queue %.200q: %w", id, queue, ErrNotFound)
}

// Get returns a job's state or recorded result. While nobody answers, it reads the streams instead.
func (b *Broker) Get(ctx context.Context, queue, id string) (jobs.Result, error) {
	result, err := b.request(ctx, getChannel, queue, id)
	if !errors.Is(err, errNoResponders) {
		return result, err
	}
	// In this order, a job that finishes in between is found in one of the two.
	_, queuedErr := b.Queued(ctx, queue, id)
	stored, err := b.last(ctx, resultsChannel, queue, id)
	if err == nil {
		if result, err = b.decodeResult(ctx, queue, stored.Data); err != nil || (result.Status.Finished() && result.Reason != jobs.ReasonIDConflict) {
			return result, err
		}
	} else if !errors.Is(err, ErrNotFound) {
		return jobs.Result{}, err
	}
	if errors.Is(queuedErr, ErrNotFound) {
		return jobs.Result{}, JobNotFound(queue, id)
	}
	return NewResult(queue, id, jobs.StatusQueued, nil), queuedErr
}

// Release gives up a job's kept workspace, and returns the job's result as it now stands.
func (b *Broker) Release(ctx context.Context, queue, id string) (jobs.Result, error) {
	return b.request(ctx, releaseChannel, queue, id)
}

// NewResult makes a result whose lists and maps are empty, not null, as readers expect.
func NewResult(queue, id string, status jobs.Status, labels map[string]string) jobs.Result {
	if labels == nil {
		labels = map[string]string{}
	}
	return jobs.Result{
		Queue: queue, ID: id, Status: status, Labels: labels,
		Steps: []jobs.StepResult{}, Artifacts: []jobs.Artifact{}, Egress: []jobs.Egress{}, Caches: map[string]string{},
	}
}

func (b *Broker) request(ctx context.Context, c channel, queue, id string) (jobs.Result, error) {
	if err := checkAddress(queue, id); err != nil {
		return jobs.Result{}, err
	}
	requestCtx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := b.conn.RequestWithContext(requestCtx, c.subject(queue, id), nil)
	if errors.Is(err, nats.ErrNoResponders) || (errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil) {
		return jobs.Result{}, errNoResponders
	}
	if err != nil {
		return jobs.Result{}, err
	}
	var refused problem
	if err := json.Unmarshal(reply.Data, &refused); err != nil {
		return jobs.Result{}, fmt.Errorf("read the reply: %w", err)
	}
	switch refused.Error {
	case "":
		return b.decodeResult(ctx, queue, reply.Data)
	case problemNotFound:
		return jobs.Result{}, JobNotFound(queue, id)
	}
	return jobs.Result{}, fmt.Errorf("%w: %s", errNoResponders, refused.Message)
}

// Records is what Serve answers from.
type Records interface {
	// GetWithin is a Lookup, but of a result above maxBytes it leaves out the output and artifacts, and gives their size.
	GetWithin(ctx context.Context, queue, id string, maxBytes int64) (result jobs.Result, leftOutBytes int64, err error)
	// ReleaseWorkspace ends the lifetime of a job's kept workspace, if it has one.
	ReleaseWorkspace(ctx context.Context, queue, id string) error
}

// Serve answers the get and release requests of every queue, as one of a group, until ctx ends.
// It calls subscribed once requests can reach it.
func (b *Broker) Serve(ctx context.Context, records Records, subscribed func()) error {
	const responders = 8
	requests := make(chan *nats.Msg, 4096)
	for _, c := range []channel{getChannel, releaseChannel} {
		subscription, err := b.conn.ChanQueueSubscribe(c.subject("*", ">"), "sandpit", requests)
		if err != nil {
			return err
		}
		defer func() { _ = subscription.Unsubscribe() }()
	}
	subscribed()
	large := semaphore.NewWeighted(1)
	var group sync.WaitGroup
	for range responders {
		group.Go(func() {
			for {
				select {
				case <-ctx.Done():
					return
				case msg := <-requests:
					b.respond(ctx, msg, records, large)
				}
			}
		})
	}
	group.Wait()
	return nil
}

// forbiddenReply reports a request whose reply, which goes out with our permissions, would land in a queue or in the server's API.
func forbiddenReply(msg *nats.Msg) bool {
	return strings.HasPrefix(msg.Reply, "sandpit.") || strings.HasPrefix(msg.Reply, "$")
}

func (b *Broker) respond(ctx context.Context, msg *nats.Msg, records Records, large *semaphore.Weighted) {
	if forbiddenReply(msg) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	queue, id := parseSubject(msg.Subject)
	var data []byte
	var err error
	if strings.HasPrefix(msg.Subject, "sandpit."+string(releaseChannel)+".") {
		err = records.ReleaseWorkspace(ctx, queue, id)
	}
	if err == nil {
		data, err = b.recordedResult(ctx, records, queue, id, large)
	}
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrUnknownQueue) {
		data, _ = json.Marshal(problem{problemNotFound, JobNotFound(queue, id).Error()})
	} else if err != nil {
		data, _ = json.Marshal(problem{problemUnavailable, "the job's record cannot be read just now"})
	}
	// The asker times out if this is lost.
	_ = msg.Respond(data)
}

// recordedResult has large results take turns, as loading, encoding and storing one takes several times its size.
func (b *Broker) recordedResult(ctx context.Context, records Records, queue, id string, large *semaphore.Weighted) ([]byte, error) {
	const smallBytes = 1 << 20
	result, leftOut, err := records.GetWithin(ctx, queue, id, smallBytes)
	if err == nil && leftOut > 0 {
		if err := large.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer large.Release(1)
		result, _, err = records.GetWithin(ctx, queue, id, math.MaxInt64)
	}
	if err != nil {
		return nil, err
	}
	return b.encodeResult(ctx, result)
}
