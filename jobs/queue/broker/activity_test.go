package broker_test

import (
	"maps"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestEachKindOfWorkIsToldOfAndSeenUntilItIsAcked(t *testing.T) {
	b, _ := connect(t, "q")
	request := func(queue string, wait time.Duration) (*broker.Delivery, error) {
		pulled, err := b.PullSandboxRequest(queue, wait)
		if pulled == nil {
			return nil, err
		}
		return pulled.Delivery, nil
	}
	hasWork := func() bool {
		found, err := b.HasWork(t.Context(), "q")
		must.Succeed(t, err)
		return found
	}
	awaitNews := func(what string, do func() error) {
		told := make(chan struct{})
		stop, err := b.OnWork("q", sync.OnceFunc(func() { close(told) }))
		must.Succeed(t, err)
		defer stop()
		must.Succeed(t, do())
		select {
		case <-told:
		case <-time.After(testenv.Patience):
			t.Fatalf("%s: nobody was told", what)
		}
	}
	for kind, pull := range map[string]func(string, time.Duration) (*broker.Delivery, error){
		"jobs": b.PullJob, "cancel": b.PullCancel, "sandboxes": request, "end": request,
	} {
		awaitNews(kind, func() error {
			_, err := b.JetStream().Publish(t.Context(), "sandpit."+kind+".q.a", []byte("{}"))
			return err
		})
		waiting := hasWork()
		delivery, err := pull("q", testenv.Patience)
		must.Succeed(t, err)
		if taken := hasWork(); !waiting || !taken {
			t.Fatalf("%s: seen while it waits: %t; while it is taken: %t", kind, waiting, taken)
		}
		delivery.Ack()
		testenv.Eventually(t, "the queue has no work", func() bool { return !hasWork() })
	}
	awaitNews("a deletion", func() error { return b.JetStream().DeleteStream(t.Context(), "SANDPIT_JOBS_q") })
}

func TestASmallQueueReservesLittleAndCanGrow(t *testing.T) {
	b, _ := connect(t, "old")
	ctx := t.Context()
	reservedMB := func(queue string) (sum int64) {
		for info := range b.JetStream().ListStreams(ctx).Info() {
			if strings.HasSuffix(info.Config.Name, "_"+queue) {
				sum += info.Config.MaxBytes >> 20
			}
		}
		return sum
	}
	for _, step := range []struct {
		queue    string
		topology broker.Topology
		wantMB   int64
	}{
		{"old", broker.Topology{Small: true}, 1344},
		{"new", broker.Topology{Small: true}, 44},
		{"new", broker.Topology{}, 44},
		{"new", broker.Topology{ReserveBytes: broker.DefaultReserveBytes}, 1344},
	} {
		must.Succeed(t, b.Ensure(ctx, step.queue, step.topology))
		if got := reservedMB(step.queue); got != step.wantMB {
			t.Errorf("after %+v, %s reserves %d MiB, want %d", step.topology, step.queue, got, step.wantMB)
		}
	}
	must.Succeed(t, b.JetStream().DeleteStream(ctx, "SANDPIT_STATES_old"))
	if whole, err := b.WholeQueues(ctx); err != nil || !maps.Equal(whole, map[string]bool{"old": false, "new": true}) {
		t.Errorf("whole: %v, %v", whole, err)
	}
}
