package store_test

import (
	"errors"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// runningSandbox records a sandbox, claims it and has it run.
func runningSandbox(t *testing.T, s *store.Store, id, onTTL string) store.SandboxClaim {
	t.Helper()
	request := jobs.Sandbox{Queue: "q", ID: id, Language: "bash", TTLS: 3600, OnTTL: onTTL}
	row, _, err := s.CreateSandbox(t.Context(), store.NewSandbox{Request: request, Fingerprint: []byte(id)})
	must.Succeed(t, err)
	claimed, err := s.ClaimSandbox(t.Context(), row, "w", time.Hour)
	must.Succeed(t, err)
	if _, err := s.ClaimSandbox(t.Context(), row, "other", time.Hour); !errors.Is(err, store.ErrHeld) {
		t.Fatalf("a second claim gave %v", err)
	}
	claim := store.SandboxClaim{Queue: "q", ID: id, Epoch: claimed.Epoch}
	_, _, err = s.SandboxRuns(t.Context(), claim, store.StartedSandbox{Request: request, PausedLife: time.Hour})
	must.Succeed(t, err)
	return claim
}

func TestASweepLosesOnlyWhatWasRunning(t *testing.T) {
	t.Parallel()
	address, admin := administered(t)
	s, ctx := open(t, address), t.Context()
	const lapsed, overdue = "lease_until = now() - interval '1 hour'", "expires_at = now() - interval '1 hour'"
	cases := map[string]struct {
		onTTL         string
		pause         *store.PausedSandbox
		set           string
		state, reason string
		held          bool
	}{
		"well":            {jobs.OnTTLEnd, nil, "epoch = epoch", jobs.SandboxRunning, "", true},
		"lost":            {jobs.OnTTLPause, nil, lapsed, jobs.SandboxEnded, jobs.ReasonWorkerLost, false},
		"released":        {jobs.OnTTLPause, nil, "lease_until = NULL", jobs.SandboxEnded, jobs.ReasonWorkerLost, false},
		"overdue":         {jobs.OnTTLEnd, nil, overdue, jobs.SandboxEnded, jobs.ReasonExpired, false},
		"to-be-paused":    {jobs.OnTTLPause, nil, overdue, jobs.SandboxRunning, "", true},
		"frozen-lost":     {jobs.OnTTLEnd, &store.PausedSandbox{Reason: jobs.ReasonPaused, InPlace: true}, lapsed, jobs.SandboxPaused, jobs.ReasonPaused, false},
		"drained-end":     {jobs.OnTTLEnd, &store.PausedSandbox{Reason: jobs.ReasonDrained}, overdue, jobs.SandboxEnded, jobs.ReasonExpired, false},
		"drained-pause":   {jobs.OnTTLPause, &store.PausedSandbox{Reason: jobs.ReasonDrained}, overdue, jobs.SandboxPaused, jobs.ReasonExpired, false},
		"paused-too-long": {jobs.OnTTLPause, &store.PausedSandbox{Reason: jobs.ReasonPaused, StopClock: true}, overdue, jobs.SandboxEnded, jobs.ReasonExpired, false},
	}
	claims := map[string]store.SandboxClaim{}
	for id, c := range cases {
		if claims[id] = runningSandbox(t, s, id, c.onTTL); c.pause != nil {
			_, err := s.PauseSandbox(ctx, claims[id], *c.pause)
			must.Succeed(t, err)
		}
		execute(t, admin, "UPDATE sandpit_sandboxes SET "+c.set+" WHERE id = '"+id+"'")
	}
	for _, gentle := range []store.SandboxSweep{{DryRun: true}, {SpareHolders: true}} {
		_, err := s.SweepSandboxes(ctx, gentle)
		if row, _ := s.Sandbox(ctx, "q", "lost"); err != nil || row.State != jobs.SandboxRunning {
			t.Errorf("after %+v it is %s: %v", gentle, row.State, err)
		}
	}
	_, err := s.SweepSandboxes(ctx, store.SandboxSweep{})
	must.Succeed(t, err)
	for id, c := range cases {
		if row, err := s.Sandbox(ctx, "q", id); err != nil || row.State != c.state || row.Reason != c.reason || row.Held != c.held {
			t.Errorf("%s is %s (%s), held %t: %v", id, row.State, row.Reason, row.Held, err)
		}
	}
	for _, id := range []string{"lost", "frozen-lost"} {
		if _, _, err := s.SandboxRuns(ctx, claims[id], store.StartedSandbox{}); !errors.Is(err, store.ErrFenced) {
			t.Errorf("the old holder of %s got %v", id, err)
		}
	}
}

func TestLayersLastAsLongAsASnapshotOrItsFork(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	saved := store.SavedSandbox{Files: store.Workspace{Layers: looseLayer(t, s, "a", 1)}, Memory: &looseLayer(t, s, "b", 1)[0]}
	looseLayer(t, s, "c", 1)
	snapshot, err := s.AddSnapshot(ctx, "snap", jobs.Sandbox{Queue: "q", ID: "source"}, saved, time.Hour)
	if must.Succeed(t, err); snapshot.Kept != jobs.KeptMemory {
		t.Errorf("it kept %q", snapshot.Kept)
	}
	sweep := func(left ...string) {
		t.Helper()
		_, err := s.DeleteOlder(ctx, store.AgingSandboxHolders, 0, 100)
		must.Succeed(t, err)
		wantLayersLeft(t, s, left...)
	}
	sweep("a", "b")
	fork := store.NewSandbox{Request: jobs.Sandbox{Queue: "q", ID: "fork", TTLS: 60}, Fingerprint: []byte{1}, Saved: &store.SavedSandbox{Files: saved.Files}}
	_, _, err = s.CreateSandbox(ctx, fork)
	must.Succeed(t, errors.Join(err, s.RemoveSnapshot(ctx, "q", "snap")))
	sweep("a")
	_, _, err = s.EndSandbox(ctx, "q", "fork", -1, jobs.ReasonEnded, "")
	must.Succeed(t, err)
	sweep()
}
