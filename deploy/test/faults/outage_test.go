package faults

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

// outage takes a server from the worker, and returns what brings it back.
type outage func(*scenario, *fleet.Worker) (end func())

func natsOf(w *fleet.Worker) fleet.Breakable     { return w.NATS }
func postgresOf(w *fleet.Worker) fleet.Breakable { return w.Postgres }
func dockerOf(w *fleet.Worker) fleet.Breakable   { return w.Docker }

func cut(link func(*fleet.Worker) fleet.Breakable) outage {
	return func(_ *scenario, w *fleet.Worker) func() { link(w).Cut(); return link(w).Restore }
}

func stall(link func(*fleet.Worker) fleet.Breakable) outage {
	return func(_ *scenario, w *fleet.Worker) func() { link(w).Stall(); return link(w).Restore }
}

func restartNATS(s *scenario, _ *fleet.Worker) func() { s.NATS[0].Kill(); return s.NATS[0].Start }
func restartPostgres(s *scenario, _ *fleet.Worker) func() {
	s.Postgres.Crash()
	return s.Postgres.Start
}
func restartDocker(s *scenario, w *fleet.Worker) func() { return s.RestartDocker(w) }

// One job finishes during the outage, and another waits through it with a single attempt to spend.
func TestOutage(t *testing.T) {
	for name, c := range map[string]struct {
		begin                                             outage
		ownPostgres, refusesJobs, losesSandbox, tunnelled bool
	}{
		"NATS cut":                      {begin: cut(natsOf)},
		"NATS stalled":                  {begin: stall(natsOf)},
		"NATS restarted":                {begin: restartNATS, refusesJobs: true},
		"Postgres cut":                  {begin: cut(postgresOf)},
		"Postgres stalled":              {begin: stall(postgresOf)},
		"Postgres restarted":            {begin: restartPostgres, ownPostgres: true},
		"Docker cut":                    {begin: cut(dockerOf), losesSandbox: true},
		"Docker stalled":                {begin: stall(dockerOf)},
		"Docker and its tunnel stalled": {begin: stall(dockerOf), tunnelled: true},
		"Docker restarted":              {begin: restartDocker, losesSandbox: true},
	} {
		t.Run(name, func(t *testing.T) {
			config := fleet.Config{OwnPostgres: c.ownPostgres}
			ofDocker := strings.HasPrefix(name, "Docker")
			if ofDocker {
				config.Env = []string{pooled}
			}
			if c.tunnelled {
				config.Env = append(config.Env, fleet.Tunnelled)
			}
			s := newScenario(t, config)
			worker := s.StartWorker().AwaitReady()
			s.Submit(gated("running"))
			sandbox := s.awaitStart()

			end := c.begin(s, worker)
			waiting := withAttempts(1, echo("waiting"))
			if !c.refusesJobs {
				// The worker may not have noticed yet, and so may pull it.
				s.Submit(waiting)
			}
			worker.AwaitNotReady()
			if !c.losesSandbox {
				s.finish(sandbox, "kept")
			}
			outlastLeases()
			end()
			if c.refusesJobs {
				s.Submit(waiting)
			}

			worker.AwaitReady()
			s.want("waiting", printed("waiting", 1))
			if c.losesSandbox {
				s.finish(s.awaitStart(), "again")
				s.want("running", printed("again", 2))
			} else {
				s.want("running", printed("kept", 1))
			}
			s.AwaitEmptyQueue()
			worker.Drain()
			if ofDocker {
				s.wantSwept()
			}
		})
	}
}

// Every lease lapses while Postgres is away, but the holder is not to blame and keeps its job.
func TestNobodyStealsAJobAfterAnOutage(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{"SANDPIT_LEASE=" + (2 * fleet.Lease).String()}})
	holder := s.StartWorker()
	s.Submit(withAttempts(1, gated("job")))
	sandbox := s.awaitStart()
	other := s.StartWorker().AwaitReady()
	for _, w := range []*fleet.Worker{holder, other} {
		w.NATS.Cut()
		w.Postgres.Cut()
	}
	outlastLeases()
	for _, w := range []*fleet.Worker{other, holder} {
		w.NATS.Restore()
		w.Postgres.Restore()
		w.AwaitReady()
	}
	outlastLeases()
	s.finish(sandbox, "kept")
	s.want("job", printed("kept", 1))
}

// NATS hands the job to another worker, but Postgres knows that the first is alive.
func TestAWorkerWithoutNATSKeepsItsJob(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{"SANDPIT_LEASE=" + (2 * fleet.Lease).String()}})
	holder := s.StartWorker()
	s.Submit(withAttempts(1, gated("job")))
	sandbox := s.awaitStart()
	s.StartWorker().AwaitReady()
	holder.NATS.Cut()
	outlastLeases()
	if s.Unacked() != 1 {
		t.Error("a job under a live lease was acked")
	}
	s.finish(sandbox, "kept")
	// Only the other worker can publish it.
	if result := s.want("job", printed("kept", 1)); result.Worker != holder.ID {
		t.Errorf("the result is from %s", result.Worker)
	}
}

func TestAWorkerWithoutPostgresLosesItsJob(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	holder := s.StartWorker()
	s.Submit(gated("job"))
	stale := s.awaitStart()
	s.StartWorker().AwaitReady()
	holder.Postgres.Cut()
	s.finish(s.awaitStart(), "second")
	s.want("job", printed("second", 2))
	holder.Postgres.Restore()
	s.awaitGone(stale)
}

func TestAJobExpiresWhileItsClaimWaits(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	worker := s.StartWorker().AwaitReady()
	worker.Postgres.Stall()
	job := echo("job")
	job.StartWithinS = 1
	s.Submit(job)
	outlastLeases()
	worker.Postgres.Restore()
	s.want("job", outcome{status: jobs.StatusExpired})
}

func TestACancelSentDuringAnOutageHolds(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	worker := s.StartWorker()
	s.Submit(gated("job"))
	sandbox := s.awaitStart()
	worker.NATS.Cut()
	s.Cancel("job")
	worker.NATS.Restore()
	s.want("job", outcome{jobs.StatusCancelled, "", 1})
	s.awaitGone(sandbox)
}
