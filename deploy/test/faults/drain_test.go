package faults

import (
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestDrainLetsJobsFinishAndTakesNoMore(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease, pooled}})
	worker := s.StartWorker("SANDPIT_DRAIN=1h")
	s.Submit(gated("running"))
	sandbox := s.awaitStart()
	worker.Signal(syscall.SIGTERM)
	worker.AwaitNotReady()
	s.Submit(withAttempts(1, echo("late")))
	s.finish(sandbox, "finished")
	if code := worker.Wait(); code != 0 {
		t.Errorf("it exited with %d", code)
	}
	s.want("running", printed("finished", 1))
	s.wantNothingLeft()
	if unacked, row := s.Unacked(), s.Row("late"); unacked != 1 || row.Attempts != 0 {
		t.Errorf("%d jobs are queued, and the late one has the row %+v", unacked, row)
	}
}

func TestDrainHandsBackWhatOutlastsTheGrace(t *testing.T) {
	// With so long a lease, only a hand-back gets the job to another worker.
	s := newScenario(t, fleet.Config{Env: []string{"SANDPIT_LEASE=" + (2 * testenv.Patience).String()}})
	worker := s.StartWorker("SANDPIT_DRAIN=200ms")
	s.Submit(gated("handed-back"))
	s.Submit(withAttempts(1, gated("once")))
	s.awaitStart()
	s.awaitStart()
	worker.Drain()
	s.wantNothingLeft()
	s.want("once", outcome{jobs.StatusError, "", 1})
	if row := s.Row("handed-back"); row.Status != jobs.StatusQueued || row.Attempts != 0 {
		t.Errorf("the row is %+v", row)
	}
	s.StartWorker()
	s.finish(s.awaitStart(), "second")
	s.want("handed-back", printed("second", 1))
}

func TestASecondSignalStopsAtOnce(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	worker := s.StartWorker("SANDPIT_DRAIN=1h")
	s.Submit(gated("job"))
	sandbox := s.awaitStart()
	worker.Signal(syscall.SIGTERM)
	worker.AwaitNotReady()
	worker.Signal(syscall.SIGINT)
	if code := worker.Wait(); code != 130 {
		t.Errorf("it exited with %d", code)
	}
	s.awaitGone(sandbox)
	s.StartWorker()
	s.finish(s.awaitStart(), "second")
	s.want("job", printed("second", s.Row("job").Attempts))
}

func TestDrainEndsThoughEveryServerIsAway(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{pooled}})
	worker := s.StartWorker("SANDPIT_DRAIN=200ms")
	s.Submit(gated("job"))
	sandbox := s.awaitStart()
	worker.NATS.Cut()
	worker.Postgres.Cut()
	s.finish(sandbox, "unrecorded")
	worker.Signal(syscall.SIGTERM)
	worker.Wait()
	s.wantNothingLeft()
	s.StartWorker()
	s.finish(s.awaitStart(), "second")
	s.want("job", printed("second", 2))
}
