package store_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func open(t *testing.T, url string) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), url)
	must.Succeed(t, err)
	t.Cleanup(s.Close)
	return s
}

func migrated(t *testing.T) *store.Store {
	t.Helper()
	s := open(t, testenv.Postgres(t))
	_, err := s.Migrate(t.Context())
	must.Succeed(t, err)
	return s
}

func request(id string, lease time.Duration) store.ClaimRequest {
	return store.ClaimRequest{
		Queue: "q", ID: id, Fingerprint: []byte("one"), Seq: rand.Uint64N(1 << 40), Submitted: time.Now(), Body: []byte("{}"),
		Language: "python", Worker: "w", Token: rand.Int64(), Lease: lease, Attempt: true,
	}
}

func finished(id, stdout string) jobs.Result {
	return jobs.Result{Queue: "q", ID: id, Status: jobs.StatusSucceeded, Attempts: 1, Output: jobs.Output{Stdout: stdout}}
}

func TestOneOfManyClaimsWins(t *testing.T) {
	s := migrated(t)
	var won atomic.Int32
	var group sync.WaitGroup
	for range 16 {
		group.Go(func() {
			if _, err := s.Claim(t.Context(), request("a", time.Hour)); err == nil {
				won.Add(1)
			} else if !errors.Is(err, store.ErrHeld) {
				t.Error(err)
			}
		})
	}
	group.Wait()
	if won.Load() != 1 {
		t.Fatalf("%d claims won", won.Load())
	}
}

func TestALostClaimCanWriteNothing(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	old, err := s.Claim(ctx, request("a", time.Microsecond))
	must.Succeed(t, err)

	sparing := request("a", time.Microsecond)
	sparing.SpareHolders = true
	if _, err := s.Claim(ctx, sparing); !errors.Is(err, store.ErrHeld) {
		t.Fatalf("a claim that spares holders: %v", err)
	}
	if _, err := s.Claim(ctx, request("a", time.Hour)); !errors.Is(err, store.ErrHeld) {
		t.Fatalf("a takeover within a lease of the database's start: %v", err)
	}
	newer, err := s.Claim(ctx, request("a", time.Microsecond))
	must.Succeed(t, err)
	if newer.Epoch != 2 || newer.Attempts != 2 || !newer.Tried || newer.LastFault.Reason != jobs.ReasonWorkerLost {
		t.Fatalf("takeover: %+v", newer)
	}

	must.Succeed(t, s.Release(ctx, old, store.Fault{Reason: "late"}, true))
	for _, err := range []error{s.Renew(ctx, old, time.Hour), s.Commit(ctx, old, finished("a", "old"), "")} {
		if !errors.Is(err, store.ErrFenced) {
			t.Fatalf("the old claim: %v", err)
		}
	}
	if record, _ := s.Record(ctx, "q", "a"); record.Result.Status != jobs.StatusRunning || record.Result.Attempts != 2 {
		t.Fatalf("the old claim changed the row: %+v", record.Result)
	}
	// Its lease has lapsed too, which does not matter while nobody has taken over.
	must.Succeed(t, s.Commit(ctx, newer, finished("a", "new"), ""))
	must.Succeed(t, s.Commit(ctx, newer, finished("a", "new"), ""))
	if record, _ := s.Record(ctx, "q", "a"); record.Result.Stdout != "new" {
		t.Fatalf("recorded %+v", record.Result)
	}
}

func TestARepeatedRequestIsTheSameClaim(t *testing.T) {
	s, asked := migrated(t), request("a", time.Hour)
	first, err := s.Claim(t.Context(), asked)
	must.Succeed(t, err)
	again, err := s.Claim(t.Context(), asked)
	if err != nil || again != first {
		t.Fatalf("got %+v, %v; want %+v", again, err, first)
	}
}

func TestOnlyFaultsCostAttempts(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	for _, step := range []struct {
		fault        store.Fault
		refund       bool
		wantAttempts int
		wantTried    bool
	}{
		{store.Fault{}, true, 1, false},
		{store.Fault{Reason: "worker_lost"}, true, 1, false},
		{store.Fault{Reason: "sandbox_lost"}, false, 1, true},
		{store.Fault{}, true, 2, true},
	} {
		claim, err := s.Claim(ctx, request("a", time.Hour))
		must.Succeed(t, err)
		if claim.Attempts != step.wantAttempts || claim.Tried != step.wantTried {
			t.Fatalf("before %+v: %+v", step, claim)
		}
		must.Succeed(t, s.Release(ctx, claim, step.fault, step.refund))
		must.Succeed(t, s.Release(ctx, claim, step.fault, step.refund))
	}
}

func TestAFinishedIDTellsRepeatsFromConflicts(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	first, other := request("a", time.Hour), request("a", time.Hour)
	other.Fingerprint = []byte("two")
	claim, err := s.Claim(ctx, first)
	must.Succeed(t, err)
	must.Succeed(t, s.Release(ctx, claim, store.Fault{}, true))
	if _, err := s.Claim(ctx, other); !errors.Is(err, store.ErrHeld) {
		t.Fatalf("another job took an unfinished id: %v", err)
	}
	claim, err = s.Claim(ctx, request("a", time.Hour))
	must.Succeed(t, err)
	must.Succeed(t, s.Commit(ctx, claim, finished("a", ""), ""))
	if _, err := s.Claim(ctx, first); !errors.Is(err, store.ErrFinished) {
		t.Fatalf("the same job: %v", err)
	}
	if _, err := s.Claim(ctx, other); !errors.Is(err, store.ErrConflict) {
		t.Fatalf("another job: %v", err)
	}
}

func TestAnyTextIsRecorded(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	random := rand.New(rand.NewPCG(1, 2))
	rowReader := []string{"\x00", `\`, `\u0000`, "\xff", "\xed\xa0\x80", `"`, "é", "u0000", "'"}
	for i := range 60 {
		var text strings.Builder
		for range 6 {
			text.WriteString(rowReader[random.IntN(len(rowReader))])
		}
		odd, id := text.String(), string(rune('A'+i))
		asked := request(id, time.Hour)
		asked.Language, asked.Labels, asked.Body = odd, map[string]string{odd: odd}, []byte(odd)
		claim, err := s.Claim(ctx, asked)
		must.Succeed(t, err)
		result := finished(id, "a\x00b")
		result.Message, result.Labels, result.StderrBase64 = odd, asked.Labels, []byte(odd)
		result.Steps, result.Egress = []jobs.StepResult{{Name: odd}}, []jobs.Egress{{Host: odd}}
		must.Succeed(t, s.Commit(ctx, claim, result, ""))

		record, err := s.Record(ctx, "q", id)
		must.Succeed(t, err)
		body, err := s.JobBody(ctx, "q", id)
		must.Succeed(t, err)
		found, err := s.History(ctx, store.Filter{Labels: asked.Labels})
		must.Succeed(t, err)
		if record.Result.Stdout != "a\x00b" || string(record.Result.StderrBase64) != odd || string(body) != odd || len(found) == 0 {
			t.Fatalf("%q came back as %+v and %q, found %d times", odd, record.Result, body, len(found))
		}
	}
}
