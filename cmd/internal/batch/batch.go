// Package batch runs a file of jobs, and writes a result for each in the order of the file.
package batch

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/printer"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

// Broker publishes and cancels jobs, and carries the notices of Stop.
type Broker interface {
	printer.Canceller
	Start(ctx context.Context, message broker.Message) (*broker.Pending, error)
	Backlog(ctx context.Context, queue string) (broker.Backlog, error)
	JetStream() jetstream.JetStream
	Flush(ctx context.Context) error
}

// Batch says how to run a file. Every field is required.
type Batch struct {
	Broker Broker
	// InFlight is how many jobs may be queued or running at once.
	InFlight int
	// Amend changes each job before it is submitted.
	Amend    func(*jobs.Job)
	Progress *Progress
}

// run is one use of a Batch.
type run struct {
	Batch
	order    *order
	slots    chan struct{}
	watchers sync.WaitGroup
	// unfinished holds a channel for each job in flight, by its address. It is closed when the job finishes.
	unfinished sync.Map
	stops      *stops
	// reached holds the queues that have taken a job.
	reached map[string]bool
	// lastCause is the last reason for waiting that the user was told.
	lastCause string
}

type address struct{ queue, id string }

// Run returns once every job that it submitted has its line on stdout. If ctx ends, or stdout fails,
// it submits no more, and cancels those in flight.
func (b Batch) Run(ctx context.Context, input *jobfile.Reader) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	r := &run{Batch: b, order: newOrder(maxHeldBytes), slots: make(chan struct{}, b.InFlight), stops: newStops(b.Broker), reached: map[string]bool{}}
	defer r.stops.close()
	written := make(chan error, 1)
	go func() {
		err := r.order.writeTo(b.Progress.output())
		if err != nil {
			stop(err)
		}
		written <- err
	}()
	count, err := r.submitAll(ctx, input)
	r.order.close(count)
	r.watchers.Wait()
	if err := <-written; err != nil {
		return err
	}
	if err == nil {
		err = context.Cause(ctx)
	}
	return err
}

func (r *run) submitAll(ctx context.Context, input *jobfile.Reader) (count int, err error) {
	for ; ; count++ {
		r.order.awaitCapacity(count)
		select {
		case r.slots <- struct{}{}:
		case <-ctx.Done():
		}
		entry, err := terminal.Interruptible(ctx, input.Next)
		if errors.Is(err, io.EOF) {
			return count, nil
		}
		if err == nil {
			err = r.submit(ctx, count, entry)
		}
		if err != nil {
			return count, err
		}
	}
}

func (r *run) submit(ctx context.Context, index int, entry jobfile.Entry) error {
	submission := jobfile.Parse(entry.Text, r.Amend)
	number, own := entry.Number, address{submission.Queue, submission.ID}
	// A job can start only from the workspace of one that has finished.
	if parent, inFlight := r.unfinished.Load(address{own.queue, submission.Job.From}); inFlight {
		<-parent.(chan struct{})
	}
	pending, err := r.publish(ctx, submission)
	if refusal := (refusal{}); errors.As(err, &refusal) {
		r.finish(index, number, submission.Refused(refusal.error))
		return nil
	}
	if err != nil {
		return err
	}
	done := make(chan struct{})
	r.unfinished.LoadOrStore(own, done)
	r.watchers.Go(func() {
		defer close(done)
		defer r.unfinished.CompareAndDelete(own, done)
		defer pending.Close()
		r.finish(index, number, printer.Await(ctx, r.Broker, pending, own.queue, own.id))
	})
	return nil
}

func (r *run) finish(index, number int, result jobs.Result) {
	r.Progress.add(number, result)
	line, err := terminal.EncodeJSON(result, "")
	r.order.put(index, line, err)
	<-r.slots
}

// refusal is an error that keeps one job from ever being queued, and does not affect the others.
type refusal struct{ error }

// publish waits out a full queue, and an outage of a queue that has worked. To publish again is safe, as the id stays the same.
func (r *run) publish(ctx context.Context, submission jobfile.Submission) (*broker.Pending, error) {
	pauses := &backoff.ExponentialBackOff{InitialInterval: 5 * time.Millisecond, Multiplier: 2, MaxInterval: time.Second}
	waitedLong, wasEmpty := false, false
	pending, err := backoff.Retry(ctx, func() (*broker.Pending, error) {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		// A publish that is given up halfway may still be stored, and would then run unwatched.
		pending, err := r.publishOnce(context.WithoutCancel(ctx), submission)
		switch {
		case err == nil:
			r.reached[submission.Queue] = true
		case errors.As(err, new(*jobs.InvalidError)):
			err = backoff.Permanent(refusal{err})
		case errors.Is(err, broker.ErrQueueFull) && wasEmpty:
			err = backoff.Permanent(refusal{errors.New("the job does not fit its queue, although no other is in it")})
		case errors.Is(err, broker.ErrQueueFull):
			backlog, backlogErr := r.Broker.Backlog(ctx, submission.Queue)
			wasEmpty = waitedLong && backlogErr == nil && backlog.Waiting+backlog.Taken == 0
		case r.reached[submission.Queue]:
		case errors.Is(err, broker.ErrUnknownQueue) && (submission.Invalid != nil || submission.Queue != r.defaultQueue()):
			err = backoff.Permanent(refusal{err})
		default:
			err = backoff.Permanent(err)
		}
		return pending, err
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(0), backoff.WithNotify(func(cause error, pause time.Duration) {
		if waitedLong = 2*pause >= pauses.MaxInterval; r.lastCause != cause.Error() {
			r.lastCause = cause.Error()
			r.Progress.note("waiting, as %v", cause)
		}
	}))
	if errors.Is(err, backoff.ErrPermanent) {
		return nil, backoff.AsRetryError(err).LastErr
	}
	if err != nil {
		return nil, context.Cause(ctx)
	}
	return pending, nil
}

// defaultQueue returns where a job that names no queue goes. If that queue is missing, the whole batch fails.
func (r *run) defaultQueue() string {
	job := jobs.Job{Queue: jobs.DefaultQueue}
	r.Amend(&job)
	return job.Queue
}

func (r *run) publishOnce(ctx context.Context, submission jobfile.Submission) (*broker.Pending, error) {
	stopped, err := r.stops.match(submission.Queue, submission.Job.Labels)
	if err == nil && stopped {
		// Sent ahead of its job, the cancel keeps it from starting, and the job still gets its row.
		err = r.Broker.Cancel(ctx, submission.Queue, submission.ID)
	}
	if err != nil {
		return nil, err
	}
	return r.Broker.Start(ctx, submission.Message)
}

func stopSubject(queue string) string { return "sandpit.stop." + queue + ".labels" }

// Stop tells the running batches to cancel the jobs with these labels that they have yet to submit to a queue.
func Stop(ctx context.Context, b Broker, queue string, labels map[string]string) error {
	notice, err := json.Marshal(labels)
	if err == nil {
		err = b.JetStream().Conn().Publish(stopSubject(queue), notice)
	}
	if err != nil {
		return err
	}
	return b.Flush(ctx)
}

// stops collects the labels that Stop has published, for each queue that the batch uses.
type stops struct {
	conn          *nats.Conn
	subscriptions map[string]*nats.Subscription

	mutex  sync.Mutex
	labels map[string][]map[string]string
}

func newStops(b Broker) *stops {
	return &stops{conn: b.JetStream().Conn(), subscriptions: map[string]*nats.Subscription{}, labels: map[string][]map[string]string{}}
}

// match reports whether a job is to be cancelled. It subscribes to a queue's notices at its first job with labels.
func (s *stops) match(queue string, labels map[string]string) (bool, error) {
	if len(labels) > 0 && s.subscriptions[queue] == nil {
		subscription, err := s.conn.Subscribe(stopSubject(queue), func(notice *nats.Msg) { s.record(queue, notice.Data) })
		if err != nil {
			return false, err
		}
		s.subscriptions[queue] = subscription
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.ContainsFunc(s.labels[queue], func(wanted map[string]string) bool { return ledger.HasLabels(labels, wanted) }), nil
}

func (s *stops) record(queue string, notice []byte) {
	var labels map[string]string
	if json.Unmarshal(notice, &labels) != nil || len(labels) == 0 {
		return
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.labels[queue] = append(s.labels[queue], labels)
}

func (s *stops) close() {
	for _, subscription := range s.subscriptions {
		_ = subscription.Unsubscribe() // it fails only if the connection is closed
	}
}
