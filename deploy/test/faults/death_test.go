package faults

import (
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestWorkerDiesInEachWindow(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	for _, window := range []struct {
		name     string
		attempts int
		// firstStands is set if the dead worker had recorded the result, so that the job must not run again.
		firstStands bool
		// published counts the results that the dead worker got out.
		published int
	}{
		{"pulled", 1, false, 0},
		{"claimed", 2, false, 0},
		{"committed", 1, true, 0},
		{"published", 1, true, 1},
	} {
		doomed := s.StartWorker("SANDPIT_FAULT=die:" + window.name)
		s.Submit(echo(window.name))
		doomed.Wait()
		if unacked, published := s.Unacked(), len(s.Published(window.name)); unacked != 1 || published != window.published {
			t.Fatalf("death when %s left %d jobs queued and %d results", window.name, unacked, published)
		}
		heir := s.StartWorker()
		s.AwaitEmptyQueue()
		result := s.want(window.name, printed(window.name, window.attempts))
		if (result.Worker == doomed.ID) != window.firstStands {
			t.Errorf("death when %s: the result is from %s", window.name, result.Worker)
		}
		heir.Drain()
	}
}

func TestWorkerDiesMidRun(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	doomed := s.StartWorker()
	s.Submit(gated("retried"))
	first := s.awaitStart()
	s.Submit(withAttempts(1, gated("once")))
	only := s.awaitStart()
	doomed.Kill()
	// Nobody is there to stop them: they must stop by themselves.
	s.awaitGone(first)
	s.awaitGone(only)

	s.StartWorker()
	if result := s.want("once", outcome{jobs.StatusError, "", 1}); result.Reason != jobs.ReasonWorkerLost {
		t.Errorf("the reason is %q", result.Reason)
	}
	s.finish(s.awaitStart(), "second")
	s.want("retried", printed("second", 2))
}

func TestAJobThatKillsWorkersEndsAndBlocksNothing(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{"SANDPIT_SLOTS=1"}})
	s.Submit(withAttempts(2, echo("poison")))
	for range 2 {
		s.StartWorker("SANDPIT_FAULT=die:claimed").Wait()
	}
	s.Submit(echo("behind"))
	s.StartWorker()
	s.want("behind", printed("behind", 1))
	result := s.want("poison", outcome{jobs.StatusError, "", 2})
	if result.Reason != jobs.ReasonWorkerLost || !strings.Contains(result.Message, "worker-2") {
		t.Errorf("the cause is %s: %s", result.Reason, result.Message)
	}
	s.AwaitEmptyQueue()
}

func TestALostSandboxIsOurFault(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease}})
	s.StartWorker()
	s.Submit(withAttempts(2, gated("lost")))
	// The first is what the host's OOM killer does, the second what a daemon that shuts down does.
	must.Succeed(t, beside(s.awaitStart(), "kill -9 $first").Run())
	s.docker("stop", "-t", "1", s.spawnerOf(s.awaitStart()))
	if result := s.want("lost", outcome{jobs.StatusError, "", 2}); result.Reason != jobs.ReasonSandboxLost {
		t.Errorf("the cause is %s: %s", result.Reason, result.Message)
	}
}

func TestAWokenWorkerKillsItsSandbox(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	sleeper := s.StartWorker()
	s.Submit(gated("job"))
	stale := s.awaitStart()
	sleeper.Freeze()
	s.StartWorker()
	current := s.awaitStart()
	sleeper.Thaw()
	s.awaitGone(stale)
	s.finish(current, "second")
	s.want("job", printed("second", 2))
}

// Its job is delivered to it again as it wakes, with the lease lapsed.
func TestAWokenWorkerKeepsAJobThatNobodyTook(t *testing.T) {
	s := newScenario(t, fleet.Config{})
	sleeper := s.StartWorker()
	s.Submit(withAttempts(1, gated("job")))
	sandbox := s.awaitStart()
	sleeper.Freeze()
	outlastLeases()
	sleeper.Thaw()
	outlastLeases()
	s.finish(sandbox, "kept")
	s.want("job", printed("kept", 1))
}

func TestAWokenWorkerCannotOverwrite(t *testing.T) {
	for name, wakesFirst := range map[string]bool{"a running attempt": true, "a result": false} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, fleet.Config{})
			sleeper := s.StartWorker()
			s.Submit(gated("job"))
			stale := s.awaitStart()
			sleeper.Freeze()
			// Its result now waits for it, to be read the moment that it wakes.
			s.finish(stale, "first")
			s.StartWorker()
			current := s.awaitStart()
			if !wakesFirst {
				s.finish(current, "second")
				s.AwaitEmptyQueue()
			}
			sleeper.Thaw()
			sleeper.Drain()
			if wakesFirst {
				if s.Unacked() != 1 {
					t.Error("the woken worker acked a job that is no longer its own")
				}
				s.finish(current, "second")
			}
			s.want("job", printed("second", 2))
		})
	}
}

// The program ends well within its limit, but the worker does not learn of it until long after.
func TestTimeThatTheWorkerLostIsNoTimeout(t *testing.T) {
	const limit = 12 * time.Second
	for name, delay := range map[string]func(*fleet.Worker) (end func()){
		"frozen":         func(w *fleet.Worker) func() { w.Freeze(); return w.Thaw },
		"stalled Docker": func(w *fleet.Worker) func() { w.Docker.Stall(); return w.Docker.Restore },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, fleet.Config{})
			worker := s.StartWorker(fleet.Tunnelled)
			job := echo("job")
			job.Code, job.Limits.TimeoutS = "echo at the gate >&2; sleep 2; echo job", limit.Seconds()
			s.Submit(job)
			testenv.Eventually(t, "the program starts", func() bool { return s.announced.Load() > 0 })
			end := delay(worker)
			time.Sleep(2 * limit)
			end()
			s.AwaitEmptyQueue()
			// It may be run again, but only that.
			s.want("job", printed("job", s.Row("job").Attempts))
		})
	}
}
