package broker_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func connect(t *testing.T, queues ...string) (*broker.Broker, *nats.Conn) {
	t.Helper()
	t.Parallel()
	conn, err := broker.Dial(testenv.NATS(t))
	must.Succeed(t, err)
	t.Cleanup(conn.Close)
	b, err := broker.New(conn)
	must.Succeed(t, err)
	for _, queue := range queues {
		must.Succeed(t, b.Ensure(t.Context(), queue, broker.Topology{}))
	}
	return b, conn
}

func message(queue, id string) broker.Message {
	return broker.Message{Queue: queue, ID: id, Body: []byte(`{"language":"bash","code":"true"}`)}
}

func TestAFullQueueRefusesAndKeepsWhatItHas(t *testing.T) {
	b, _ := connect(t, "other")
	ctx := t.Context()
	for queue, topology := range map[string]broker.Topology{"few": {MaxJobs: 3}, "small": {MaxBytes: 400}} {
		must.Succeed(t, b.Ensure(ctx, queue, topology))
		// A replica without the setting must not lift the limit.
		must.Succeed(t, b.Ensure(ctx, queue, broker.Topology{}))
		accepted := 0
		for ; accepted < 100; accepted++ {
			if _, err := b.Publish(ctx, message(queue, fmt.Sprint(accepted))); errors.Is(err, broker.ErrQueueFull) {
				break
			}
		}
		if _, err := b.Queued(ctx, queue, "0"); err != nil || accepted > 5 {
			t.Fatalf("%s accepted %d; its first job: %v", queue, accepted, err)
		}
		// A consumer gets a message a moment after the stream has acknowledged it.
		testenv.Eventually(t, "the backlog counts every accepted job", func() bool {
			backlog, err := b.Backlog(ctx, queue)
			return err == nil && backlog.Waiting == int64(accepted) && !backlog.Oldest.IsZero()
		})
	}
	_, err := b.Publish(ctx, message("other", "a"))
	must.Succeed(t, err)
	if _, err := b.Publish(ctx, message("missing", "a")); !errors.Is(err, broker.ErrUnknownQueue) {
		t.Fatalf("an unknown queue: %v", err)
	}
}

func TestReplicasCreateAQueueTogether(t *testing.T) {
	b, _ := connect(t)
	var group sync.WaitGroup
	for range 6 {
		group.Go(func() {
			if err := b.Ensure(t.Context(), "q", broker.Topology{}); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	if queues, err := b.Queues(t.Context()); err != nil || fmt.Sprint(queues) != "[q]" {
		t.Fatalf("queues %v, %v", queues, err)
	}
}

func TestLargeJobsAndResultsPassThroughTheBucket(t *testing.T) {
	b, conn := connect(t, "q")
	ctx := t.Context()
	plain, err := conn.SubscribeSync("sandpit.results.q.big")
	must.Succeed(t, err)
	sent := broker.Message{Queue: "q", ID: "big", Body: bytes.Repeat([]byte("j"), 3<<20)}
	pending, err := b.Start(ctx, sent)
	must.Succeed(t, err)
	defer pending.Close()
	queued, err := b.Queued(ctx, "q", "big")
	must.Succeed(t, err)
	if body, err := b.JobBody(ctx, "q", queued.Body); err != nil || !bytes.Equal(body, sent.Body) || broker.PointedObject(queued.Body) == "" {
		t.Fatalf("the job came back as %d bytes, %v", len(body), err)
	}

	result := broker.NewResult("q", "big", jobs.StatusSucceeded, nil)
	result.Stdout, result.Stderr = strings.Repeat("\x00", 1<<20), "short"
	must.Succeed(t, b.PublishResult(ctx, result, queued.Seq))
	if got, err := pending.Result(ctx); err != nil || got.Stdout != result.Stdout || got.Object != "" {
		t.Fatalf("the result came back with %d bytes, %v", len(got.Stdout), err)
	}
	msg, err := plain.NextMsg(testenv.Patience)
	must.Succeed(t, err)
	var small jobs.Result
	must.Succeed(t, json.Unmarshal(msg.Data, &small))
	if small.Status != jobs.StatusSucceeded || small.Stderr != "short" || small.Object == "" {
		t.Fatalf("a plain client sees %s", msg.Data)
	}

	objects, err := b.Objects("q").List(ctx)
	must.Succeed(t, err)
	for _, object := range objects {
		must.Succeed(t, b.DeleteObject(ctx, "q", object.Name))
	}
	stream, err := b.JetStream().Stream(ctx, "OBJ_sandpit-q")
	must.Succeed(t, err)
	if left := stream.CachedInfo().State.Msgs; len(objects) != 2 || objects[0].JobID != "big" || left != 0 {
		t.Fatalf("deleting %+v left %d messages", objects, left)
	}
}

func TestOnlyALargeAnswerComesThroughTheWaitersLookup(t *testing.T) {
	b, _ := connect(t, "q")
	for id, size := range map[string]int{"small": 10, "large": 3 << 20} {
		pending, err := b.Start(t.Context(), broker.Message{Queue: "q", ID: id, Body: []byte("{}")})
		must.Succeed(t, err)
		defer pending.Close()
		pending.LoadLargeWith(func(_ context.Context, queue, id string) (jobs.Result, error) {
			return broker.NewResult(queue, id, jobs.StatusFailed, nil), nil
		})
		queued, err := b.Queued(t.Context(), "q", id)
		must.Succeed(t, err)
		result := broker.NewResult("q", id, jobs.StatusSucceeded, nil)
		result.Stdout = strings.Repeat("x", size)
		must.Succeed(t, b.PublishResult(t.Context(), result, queued.Seq))
		if got, err := pending.Result(t.Context()); err != nil || (got.Status == jobs.StatusFailed) != (id == "large") {
			t.Errorf("the %s answer is %s, %v", id, got.Status, err)
		}
		// The job ends just after the waiter has seen it run.
		status := jobs.StatusRunning
		got, err := b.Wait(t.Context(), "q", id, func(ctx context.Context, queue, id string) (state jobs.Result, err error) {
			if state = broker.NewResult(queue, id, status, nil); status == jobs.StatusRunning {
				status, err = jobs.StatusFailed, b.PublishResult(ctx, result, 0)
			}
			return state, err
		})
		if err != nil || (got.Status == jobs.StatusFailed) != (id == "large") {
			t.Errorf("the %s result that was waited for is %s, %v", id, got.Status, err)
		}
	}
}

func TestAnObjectWithAChunkMissingIsDamaged(t *testing.T) {
	b, _ := connect(t, "q")
	ctx := t.Context()
	must.Succeed(t, b.PutObject(ctx, "q", "torn", bytes.NewReader(make([]byte, 2<<20))))
	stream, err := b.JetStream().Stream(ctx, "OBJ_sandpit-q")
	must.Succeed(t, err)
	must.Succeed(t, stream.DeleteMsg(ctx, 2))
	content, _, err := b.OpenObject(ctx, "q", "torn")
	must.Succeed(t, err)
	if _, err := io.ReadAll(content); !errors.Is(err, broker.ErrObjectDamaged) {
		t.Fatalf("got %v", err)
	}
}

func TestAPointerNeverLeadsToAnotherQueue(t *testing.T) {
	b, _ := connect(t, "mine", "theirs")
	ctx := t.Context()
	must.Succeed(t, b.PutObject(ctx, "theirs", "secret", strings.NewReader("{}")))
	buckets := map[string]jetstream.ObjectStore{}
	for _, queue := range []string{"mine", "theirs"} {
		bucket, err := b.JetStream().ObjectStore(ctx, "sandpit-"+queue)
		must.Succeed(t, err)
		buckets[queue] = bucket
	}
	secret, err := buckets["theirs"].GetInfo(ctx, "secret")
	must.Succeed(t, err)
	_, err = buckets["mine"].AddLink(ctx, "link", secret)
	must.Succeed(t, err)
	for _, name := range []string{"link", "secret"} {
		var invalid *jobs.InvalidError
		if _, err := b.JobBody(ctx, "mine", []byte(`{"object":"`+name+`"}`)); !errors.As(err, &invalid) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

type gatedDialer struct{ closed atomic.Bool }

func (d *gatedDialer) Dial(network, address string) (net.Conn, error) {
	if d.closed.Load() {
		return nil, errors.New("the gate is closed")
	}
	return net.Dial(network, address)
}

func TestAnAnswerMissedInAReconnectIsFound(t *testing.T) {
	b, conn := connect(t, "q")
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	gate := &gatedDialer{}
	away, err := broker.Dial(conn.Opts.Servers[0], nats.SetCustomDialer(gate))
	must.Succeed(t, err)
	defer away.Close()
	publisher, err := broker.New(away)
	must.Succeed(t, err)
	pending, err := publisher.Start(ctx, message("q", "a"))
	must.Succeed(t, err)
	defer pending.Close()
	gate.closed.Store(true)
	must.Succeed(t, away.ForceReconnect())

	queued, err := b.Queued(ctx, "q", "a")
	must.Succeed(t, err)
	must.Succeed(t, b.PublishResult(ctx, broker.NewResult("q", "a", jobs.StatusTimeout, nil), queued.Seq))
	must.Succeed(t, b.PublishResult(ctx, broker.NewResult("q", "a", jobs.StatusRejected, nil), queued.Seq+1))
	must.Succeed(t, b.Remove(ctx, queued))
	gate.closed.Store(false)
	if result, err := pending.Result(ctx); err != nil || result.Status != jobs.StatusTimeout {
		t.Fatalf("got %+v, %v", result, err)
	}
}
