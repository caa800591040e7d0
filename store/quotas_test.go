package store_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// race makes the calls at once, and gives what those have won that were not refused.
func race[Won any](t *testing.T, count int, refusal error, call func(i int) (Won, error)) (winners []Won) {
	var mutex sync.Mutex
	var group sync.WaitGroup
	for i := range count {
		group.Go(func() {
			won, err := call(i)
			mutex.Lock()
			defer mutex.Unlock()
			if err == nil {
				winners = append(winners, won)
			} else if !errors.Is(err, refusal) {
				t.Error(err)
			}
		})
	}
	group.Wait()
	return winners
}

func TestClaimsNeverPassMaxRunning(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	claim := func(id string, lease time.Duration) (store.Claim, error) {
		asked := request(id, lease)
		asked.MaxRunning = 3
		return s.Claim(ctx, asked)
	}
	command, foreign := request("command", time.Hour), request("foreign", time.Hour)
	command.Sandbox, foreign.Queue = "box", "other"
	for _, asked := range []store.ClaimRequest{command, foreign} {
		_, err := s.Claim(ctx, asked)
		must.Succeed(t, err)
	}
	var running []store.Claim
	for round := range 20 {
		for _, done := range running {
			must.Succeed(t, s.Commit(ctx, done, finished(done.ID, ""), ""))
		}
		running = race(t, 8, store.ErrNoPlace, func(i int) (store.Claim, error) { return claim(fmt.Sprint(round, "-", i), time.Hour) })
		if len(running) != 3 {
			t.Fatalf("%d claims won in round %d", len(running), round)
		}
	}
	if rows := ask(t, s, `SELECT count(*) FROM sandpit_jobs`); rows != "62" {
		t.Errorf("%s rows: a job that waits must leave none", rows)
	}
	if _, err := claim(ask(t, s, `SELECT min(id) FROM sandpit_jobs WHERE finished_at IS NOT NULL`), time.Hour); !errors.Is(err, store.ErrFinished) {
		t.Errorf("a repeat in a full queue: %v", err)
	}
	if _, err := claim(running[0].ID, time.Hour); !errors.Is(err, store.ErrHeld) {
		t.Errorf("a job that runs: %v", err)
	}
	if use, err := s.QuotaUse(ctx, []string{"q", "idle"}); err != nil || use[0].Running != 3 || use[1] != (store.QuotaUse{Queue: "idle"}) {
		t.Errorf("use: %+v, %v", use, err)
	}

	must.Succeed(t, s.Renew(ctx, running[0], -time.Hour))
	_, err := claim("after-lapse", time.Millisecond)
	must.Succeed(t, err)
	ask(t, s, `UPDATE sandpit_jobs SET lease_until = now() + interval '1 hour' WHERE id = 'after-lapse'`)
	if _, err := claim(running[0].ID, time.Millisecond); !errors.Is(err, store.ErrNoPlace) {
		t.Errorf("a takeover in a full queue: %v", err)
	}
}

func TestClaimsNeverPassMaxSandboxes(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	_, err := s.SaveQueueSettings(ctx, store.QueueSettings{Queue: "q", MaxSandboxes: 2})
	must.Succeed(t, err)
	frozen := runSandbox(t, s, queuedSandbox(t, s, "q", "frozen"))
	_, err = s.PauseSandbox(ctx, frozen, store.PausedSandbox{InPlace: true})
	must.Succeed(t, err)
	queuedSandbox(t, s, "other", "free")

	var started []store.ClaimedSandbox
	for round := range 10 {
		for _, done := range started {
			_, _, err := s.EndSandbox(ctx, "q", done.ID, -1, jobs.ReasonEnded, "")
			must.Succeed(t, err)
		}
		var rows []store.Sandbox
		for i := range 6 {
			rows = append(rows, queuedSandbox(t, s, "q", fmt.Sprint(round, "-", i)))
		}
		started = race(t, len(rows), store.ErrHeld, func(i int) (store.ClaimedSandbox, error) { return s.ClaimSandbox(ctx, rows[i], "w", time.Hour) })
		if len(started) != 2 || started[0].Message != "" {
			t.Fatalf("round %d started %+v", round, started)
		}
	}
	if row := queuedSandbox(t, s, "q", "late"); !strings.Contains(row.Message, "max_sandboxes, 2") {
		t.Errorf("one that waits says %q", row.Message)
	}
	if wanted, err := s.WantedSandboxes(ctx, []string{"q", "other"}, "w", nil, 10); err != nil || len(wanted) != 1 || wanted[0].ID != "free" {
		t.Errorf("wanted: %+v, %v", wanted, err)
	}
	if taken, err := s.TakeSandboxPlace(ctx, frozen); taken || err != nil {
		t.Errorf("a thaw in a full queue: %v, %v", taken, err)
	}
	_, _, err = s.EndSandbox(ctx, "q", started[0].ID, -1, jobs.ReasonEnded, "")
	must.Succeed(t, err)
	for range 2 {
		if taken, err := s.TakeSandboxPlace(ctx, frozen); !taken || err != nil {
			t.Errorf("a thaw with a free place: %v, %v", taken, err)
		}
	}
	if use, err := s.QuotaUse(ctx, []string{"q"}); err != nil || use[0].Sandboxes != 2 {
		t.Errorf("use: %+v, %v", use, err)
	}
}
