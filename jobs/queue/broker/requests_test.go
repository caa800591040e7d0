package broker_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// largeRecords knows every job, with a result that passes for 100 MB.
type largeRecords struct {
	loading    atomic.Int64
	overlapped atomic.Bool
}

func (r *largeRecords) GetWithin(_ context.Context, queue, id string, maxBytes int64) (jobs.Result, int64, error) {
	const size = 100 << 20
	result := broker.NewResult(queue, id, jobs.StatusSucceeded, nil)
	if maxBytes < size {
		return result, size, nil
	}
	if r.loading.Add(1) > 1 {
		r.overlapped.Store(true)
	}
	defer r.loading.Add(-1)
	time.Sleep(10 * time.Millisecond)
	result.Stdout = "whole"
	return result, 0, nil
}

func (*largeRecords) ReleaseWorkspace(context.Context, string, string) error { return nil }

func serve(t *testing.T, b *broker.Broker, records broker.Records) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	subscribed, served := make(chan struct{}), make(chan error)
	go func() { served <- b.Serve(ctx, records, func() { close(subscribed) }) }()
	<-subscribed
	return func() {
		cancel()
		must.Succeed(t, <-served)
	}
}

func getMany(t *testing.T, b *broker.Broker) {
	var askers sync.WaitGroup
	for range 20 {
		askers.Go(func() {
			if result, err := b.Get(t.Context(), "mine", "a"); err != nil || result.Stdout != "whole" {
				t.Errorf("get: %+v, %v", result, err)
			}
		})
	}
	askers.Wait()
}

func TestLargeResultsAreLoadedOneAtATime(t *testing.T) {
	b, _ := connect(t, "mine")
	records := &largeRecords{}
	defer serve(t, b, records)()
	if getMany(t, b); records.overlapped.Load() {
		t.Error("two were loaded at once")
	}
}

func TestAReplyNeverLandsInAQueue(t *testing.T) {
	b, conn := connect(t, "mine", "theirs")
	stop := serve(t, b, &largeRecords{})
	must.Succeed(t, conn.PublishRequest("sandpit.get.mine.a", "sandpit.cancel.theirs.b", nil))
	getMany(t, b)
	stop()
	if cancelled, err := b.Cancelled(t.Context(), "theirs", "b"); err != nil || cancelled {
		t.Fatalf("cancelled: %v, %v", cancelled, err)
	}
}
