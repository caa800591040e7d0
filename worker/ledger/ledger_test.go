package ledger_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

const queue = jobs.DefaultQueue

func TestMain(m *testing.M) { testenv.Main(m) }

func job(id string) jobs.Job { return jobs.Job{ID: id, Language: "bash", Code: "true"} }

func wantStatus(t *testing.T, r *rig.Rig, id string, want jobs.Status) {
	t.Helper()
	if got, err := r.Ledger.Get(t.Context(), queue, id); err != nil || got.Status != want {
		t.Fatalf("%s is %q (%v), want %q", id, got.Status, err, want)
	}
}

// hold claims a queued job as a worker would.
func hold(t *testing.T, r *rig.Rig, id string, lease time.Duration) (broker.Message, store.Claim) {
	t.Helper()
	message, err := r.Broker.Queued(t.Context(), queue, id)
	must.Succeed(t, err)
	submission, err := r.Ledger.Read(t.Context(), message)
	must.Succeed(t, err)
	request := r.Ledger.ClaimRequest(submission)
	request.Attempt, request.Lease = true, lease
	claim, err := r.Store.Claim(t.Context(), request)
	must.Succeed(t, err)
	return message, claim
}

func TestCancelsAndExpiryNeedNoWorker(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	late, labelled := job("late"), job("labelled")
	late.StartWithinS, labelled.Labels = 0.01, map[string]string{"batch": "7", "more": "x"}
	answers := map[jobs.Status][]func() jobs.Result{
		jobs.StatusExpired:   {r.Start(t, late)},
		jobs.StatusCancelled: {r.Start(t, job("named")), r.Start(t, labelled)},
	}
	r.Start(t, job("left"))
	must.Succeed(t, r.Broker.Cancel(t.Context(), queue, "named"))
	if ids, err := r.Ledger.CancelLabelled(t.Context(), queue, map[string]string{"batch": "7"}); err != nil || fmt.Sprint(ids) != "[labelled]" {
		t.Fatalf("cancelled %v, %v", ids, err)
	}
	// A wildcard must cancel nothing.
	must.Succeed(t, r.Conn.Publish("sandpit.cancel.default.*", nil))

	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- r.Ledger.Run(ctx, nil, nil) }()
	for want, waits := range answers {
		for _, wait := range waits {
			if got := wait(); got.Status != want || got.Attempts != 0 || got.Message == "" {
				t.Errorf("got %+v, want %s", got, want)
			}
		}
	}
	testenv.Eventually(t, "queue_status shows the one job left", func() bool {
		queues, err := r.Store.Queues(ctx)
		return err == nil && len(queues) == 1 && queues[0].Backlog == 1
	})
	if state, err := r.Broker.Get(ctx, queue, "left"); err != nil || state.Status != jobs.StatusQueued {
		t.Errorf("get: %+v, %v", state, err)
	}
	if _, err := r.Broker.Get(ctx, queue, "unknown"); !errors.Is(err, broker.ErrNotFound) {
		t.Errorf("get of an unknown job: %v", err)
	}
	stop()
	must.Succeed(t, <-ended)
}

func TestACancelStaysWhileItsJobRuns(t *testing.T) {
	t.Parallel()
	r, ctx := rig.New(t), t.Context()
	r.Start(t, job("a"))
	_, claim := hold(t, r, "a", time.Hour)
	must.Succeed(t, r.Broker.Cancel(ctx, queue, "a"))
	if settled, err := r.Ledger.SettleCancels(ctx, queue); err != nil || len(settled) != 0 {
		t.Fatalf("settled %v, %v", settled, err)
	}
	must.Succeed(t, r.Store.Release(ctx, claim, store.Fault{Reason: "sandbox_lost"}, false))
	testenv.Eventually(t, "the cancel is applied", func() bool {
		settled, err := r.Ledger.SettleCancels(ctx, queue)
		return err == nil && len(settled) == 1
	})
	wantStatus(t, r, "a", jobs.StatusCancelled)
}

func TestOnlyJobsThatNeverStartedExpire(t *testing.T) {
	t.Parallel()
	r, ctx := rig.New(t), t.Context()
	for id, within := range map[string]float64{"retried": 0.001, "running": 0.001, "overdue": 0.001, "patient": 3600} {
		timed := job(id)
		timed.StartWithinS = within
		r.Start(t, timed)
	}
	_, claim := hold(t, r, "retried", time.Hour)
	must.Succeed(t, r.Store.Release(ctx, claim, store.Fault{Reason: "sandbox_lost"}, false))
	// Its lease has lapsed, as after an outage.
	r.Ledger.Lease = time.Microsecond
	_, running := hold(t, r, "running", time.Microsecond)
	time.Sleep(2 * time.Millisecond)
	for _, dryRun := range []bool{true, false} {
		wantStatus(t, r, "overdue", jobs.StatusQueued)
		if expired, err := r.Ledger.ExpireOverdue(ctx, queue, time.Hour, dryRun); err != nil || fmt.Sprint(expired) != "[overdue]" {
			t.Fatalf("dry run %v: expired %v, %v", dryRun, expired, err)
		}
	}
	wantStatus(t, r, "overdue", jobs.StatusExpired)
	wantStatus(t, r, "retried", jobs.StatusQueued)
	must.Succeed(t, r.Store.Renew(ctx, running, time.Hour))
}

func TestARowWhoseMessageIsGoneEndsAsAnError(t *testing.T) {
	t.Parallel()
	r, ctx := rig.New(t), t.Context()
	r.Ledger.Lease = time.Microsecond
	wait := r.Start(t, job("gone"))
	r.Start(t, job("redelivered"))
	r.Start(t, job("alive"))
	hold(t, r, "redelivered", time.Microsecond)
	for id, lease := range map[string]time.Duration{"gone": time.Microsecond, "alive": time.Hour} {
		message, _ := hold(t, r, id, lease)
		must.Succeed(t, r.Broker.Remove(ctx, message))
	}
	if lost, err := r.Ledger.SettleLost(ctx, queue, false); err != nil || fmt.Sprint(lost) != "[gone]" {
		t.Fatalf("lost %v, %v", lost, err)
	}
	if result := wait(); result.Status != jobs.StatusError || result.Reason != jobs.ReasonWorkerLost || result.Attempts != 1 {
		t.Fatalf("got %+v", result)
	}
}

func TestTheSameJobIsKnownInAnyLayout(t *testing.T) {
	t.Parallel()
	r, ctx := rig.New(t), t.Context()
	first := broker.Message{Queue: queue, ID: "a", Body: []byte(`{"language":"bash","code":"true","env":{"A":"1","B":"2"}}`)}
	r.StartMessage(t, first)
	for body, want := range map[string]bool{
		"\ufeff{\r\n \"env\": {\"B\":\"2\",\"A\":\"1\"}, \"id\":\"a\", \"code\":\"true\", \"language\":\"bash\"}": false,
		`{"language":"bash","code":"true","env":{"A":"1","B":"3"}}`:                                               true,
		`not JSON`: true,
	} {
		if got, err := r.Ledger.Conflicts(ctx, broker.Message{Queue: queue, ID: "a", Body: []byte(body)}); err != nil || got != want {
			t.Errorf("%q conflicts: %v, %v", body, got, err)
		}
	}
	// Fingerprints are stored: were this one to change, a repeat of an old job would become a conflict.
	submission, err := r.Ledger.Read(ctx, first)
	must.Succeed(t, err)
	if got := hex.EncodeToString(submission.Fingerprint); got != "2c794886a62bb367eca8443452e12bc4b3ef725632cbeac044cdde44d0d21781" {
		t.Fatalf("the fingerprint is %s", got)
	}
}
