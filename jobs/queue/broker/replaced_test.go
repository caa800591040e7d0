package broker

import (
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func connected(t *testing.T) *Broker {
	t.Helper()
	conn, err := Dial(testenv.NATS(t))
	must.Succeed(t, err)
	t.Cleanup(conn.Close)
	b, err := New(conn)
	must.Succeed(t, err)
	return b
}

func TestAJobOfADeletedStreamTakesNoLaterJobWithIt(t *testing.T) {
	t.Parallel()
	b, ctx := connected(t), t.Context()
	takeFirst := func(id string) *Delivery {
		must.Succeed(t, b.Ensure(ctx, "q", Topology{}))
		_, err := b.js.Publish(ctx, jobsChannel.subject("q", id), []byte("{}"))
		must.Succeed(t, err)
		delivery, err := b.PullJob("q", testenv.Patience)
		must.Succeed(t, err)
		return delivery
	}
	old := takeFirst("old")
	must.Succeed(t, b.js.DeleteStream(ctx, jobsChannel.stream("q")))
	later := takeFirst("later")
	time.Sleep(shortJob)
	old.Ack()
	b.Direct(old.Message).Ack()
	// Acks are taken in order, so the job comes again only if it has outlasted those.
	later.HandBack(0)
	again, err := b.PullJob("q", 20*time.Second)
	if err != nil || again == nil || again.ID != "later" || again.Seq != old.Seq {
		t.Fatalf("got %+v, %v", again, err)
	}
	time.Sleep(shortJob)
	again.Ack()
	testenv.Eventually(t, "its own ack removes it", func() bool { _, err := b.QueuedAt(ctx, "q", again.Seq); return err != nil })
}

func TestASmallerCapDropsNoJob(t *testing.T) {
	t.Parallel()
	b, ctx := connected(t), t.Context()
	must.Succeed(t, b.Ensure(ctx, "q", Topology{}))
	for _, id := range []string{"a", "b", "c", "d"} {
		_, err := b.js.Publish(ctx, jobsChannel.subject("q", id), make([]byte, 900<<10))
		must.Succeed(t, err)
	}
	for _, smaller := range []Topology{{MaxJobs: 2}, {MaxBytes: 2 << 20}, {ReserveBytes: 1}} {
		must.Succeed(t, b.Ensure(ctx, "q", smaller))
		if found, err := b.Footprint(ctx, "q"); err != nil || found.Unfinished != 4 {
			t.Errorf("%+v left %d jobs (%v)", smaller, found.Unfinished, err)
		}
	}
}
