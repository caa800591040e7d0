package faults

import (
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

// submitDoomed queues a cancelled job and an expired one, behind one that is neither.
func (s *scenario) submitDoomed() {
	s.Submit(echo("spared"))
	s.Submit(echo("cancelled"))
	s.Cancel("cancelled")
	late := echo("expired")
	late.StartWithinS = 0.05
	s.Submit(late)
	time.Sleep(100 * time.Millisecond)
}

func (s *scenario) wantDoomed() {
	s.t.Helper()
	s.want("cancelled", outcome{status: jobs.StatusCancelled})
	s.want("expired", outcome{status: jobs.StatusExpired})
}

func TestCancelAndExpiryWaitForAWorker(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease}})
	s.submitDoomed()
	// The requests outlast their server too.
	s.NATS[0].Kill()
	s.NATS[0].Start()
	s.NATS[0].AwaitHealthy()
	s.StartWorker()
	s.wantDoomed()
	s.want("spared", printed("spared", 1))
	s.AwaitEmptyQueue()
}

func TestTheJanitorCancelsAndExpiresWithNoWorker(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	s.submitDoomed()
	s.Run("janitor")
	s.wantDoomed()
	if unacked := s.Unacked(); unacked != 1 {
		t.Errorf("%d jobs are queued, want the spared one", unacked)
	}
	if state := s.Run("get", "spared"); !strings.Contains(state, `"queued"`) {
		t.Errorf("get said %s", state)
	}
}

func TestACancelEndsTheJobOfADeadWorker(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	doomed := s.StartWorker()
	s.Submit(gated("job"))
	s.awaitStart()
	doomed.Kill()
	s.Cancel("job")
	s.wantSwept()
	s.want("job", outcome{jobs.StatusCancelled, "", 1})
}

func TestACancelReachesWhicheverReplica(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease, "SANDPIT_SLOTS=1"}})
	sandboxes := map[string]string{}
	for _, id := range []string{"first", "second"} {
		s.StartWorker()
		s.Submit(gated(id))
		sandboxes[id] = s.awaitStart()
	}
	for id, sandbox := range sandboxes {
		s.Cancel(id)
		s.want(id, outcome{jobs.StatusCancelled, "", 1})
		s.awaitGone(sandbox)
	}
}
