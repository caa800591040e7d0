// Package batch runs a file of jobs, and writes a result for each in the order of the file.
package batch

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/printer"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Batch says how to run a file. Every field is required.
type Batch struct {
	Broker *broker.Broker
	// InFlight is how many jobs may be queued or running at once.
	InFlight int
	// Amend changes each job before it is submitted.
	Amend func(*jobs.Job)
	// Encode makes a result's line.
	Encode func(jobs.Result) ([]byte, error)
	// Finished hears of each result as it comes, with its jobfile.Entry.Number. It is called concurrently.
	Finished func(number int, result jobs.Result)
	// Waiting hears why a job cannot be submitted yet, unless the cause is the same as the last time.
	Waiting func(cause error)
}

// run is one use of a Batch.
type run struct {
	Batch
	order   *order
	slots   chan struct{}
	awaited sync.WaitGroup
	// unfinished holds a channel for each job in flight, by address, which is closed at its end.
	unfinished sync.Map
	stops      *stops
	// reached holds the queues that have taken a job.
	reached   map[string]bool
	waitedFor string
}

type address struct{ queue, id string }

// Run returns once every job that it submitted has its line in out. If ctx ends, or out fails,
// it submits no more, and cancels those in flight.
func (b Batch) Run(ctx context.Context, input *jobfile.Reader, out io.Writer) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	r := &run{Batch: b, order: newOrder(maxHeldBytes), slots: make(chan struct{}, b.InFlight), stops: newStops(b.Broker), reached: map[string]bool{}}
	defer r.stops.close()
	written := make(chan error, 1)
	go func() {
		err := r.order.writeTo(out)
		if err != nil {
			stop(err)
		}
		written <- err
	}()
	count, err := r.submitAll(ctx, input)
	r.order.close(count)
	r.awaited.Wait()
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
		r.order.awaitRoom(count)
		select {
		case r.slots <- struct{}{}:
		case <-ctx.Done():
		}
		entry, err := next(ctx, input)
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

// next stops waiting for a pipe when ctx ends. The read itself cannot be stopped.
func next(ctx context.Context, input *jobfile.Reader) (jobfile.Entry, error) {
	if ctx.Err() != nil {
		return jobfile.Entry{}, context.Cause(ctx)
	}
	var entry jobfile.Entry
	read := make(chan error, 1)
	go func() {
		var err error
		entry, err = input.Next()
		read <- err
	}()
	select {
	case err := <-read:
		return entry, err
	case <-ctx.Done():
		return jobfile.Entry{}, context.Cause(ctx)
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
	r.awaited.Go(func() {
		defer close(done)
		defer r.unfinished.CompareAndDelete(own, done)
		defer pending.Close()
		r.finish(index, number, printer.Await(ctx, r.Broker, pending, own.queue, own.id))
	})
	return nil
}

func (r *run) finish(index, number int, result jobs.Result) {
	r.Finished(number, result)
	line, err := r.Encode(result)
	r.order.put(index, line, err)
	<-r.slots
}
