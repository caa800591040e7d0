package faults

import (
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

// steadyLease is for a holder that must not lose its sandboxes, however loaded the machine. A lapse would end them for good.
const steadyLease = "SANDPIT_LEASE=60s"

func command(sandbox, id, code string) jobs.Job {
	job := echo(id)
	job.Sandbox, job.Code = sandbox, code
	return job
}

func inShell(job jobs.Job) jobs.Job {
	job.Context = "shell"
	return job
}

// say runs a command that must print the word.
func (s *scenario) say(word string, job jobs.Job) jobs.Result {
	s.t.Helper()
	s.Submit(job)
	return s.want(job.ID, printed(word, 1))
}

// wantEnded waits for a job that got no verdict of its own.
func (s *scenario) wantEnded(id string, want outcome, reason string) {
	s.t.Helper()
	if result := s.want(id, want); result.Reason != reason {
		s.t.Errorf("%s has the reason %q (%s), want %s", id, result.Reason, result.Message, reason)
	}
}

func (s *scenario) wantSandbox(id, state, reason string) {
	s.t.Helper()
	if row := s.AwaitSandbox(id, state); row.Reason != reason {
		s.t.Errorf("got %+v, want the reason %s", row, reason)
	}
}

// killHolder also lets the worker's leases lapse, which spares the wait for that.
func (s *scenario) killHolder(doomed *fleet.Worker) {
	s.t.Helper()
	doomed.Kill()
	for _, table := range []string{"sandpit_sandboxes", "sandpit_jobs"} {
		_, err := s.DB.Exec(s.t.Context(), "UPDATE "+table+" SET lease_until = now() WHERE worker = $1 AND lease_until IS NOT NULL", doomed.ID)
		must.Succeed(s.t, err)
	}
}

func TestAHolderDies(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{steadyLease}})
	doomed := s.StartWorker()
	s.CreateSandbox(fleet.SmallSandbox("box"))
	s.say("saved", command("box", "write", "echo saved | tee file"))
	snapshot, err := s.Control.Snapshot(t.Context(), jobs.DefaultQueue, "box", "")
	must.Succeed(t, err)
	s.Submit(inShell(command("box", "running", gated("").Code)))
	cell := s.awaitStart()
	s.Submit(inShell(command("box", "waiting", "echo at the gate")))
	s.StartWorker().AwaitReady()
	s.killHolder(doomed)
	s.Start(nil, "janitor", "--schedule", "@every 1s")

	s.wantSandbox("box", jobs.SandboxEnded, jobs.ReasonWorkerLost)
	s.wantEnded("running", outcome{jobs.StatusError, "", 1}, jobs.ReasonWorkerLost)
	s.wantEnded("waiting", outcome{jobs.StatusError, "", 0}, jobs.ReasonWorkerLost)
	s.awaitGone(cell)
	s.Submit(command("box", "late", "echo at the gate"))
	s.wantEnded("late", outcome{status: jobs.StatusRejected}, jobs.ReasonSandboxEnded)

	s.CreateSandbox(jobs.Sandbox{ID: "fork", From: snapshot.ID})
	s.say("saved", command("fork", "read", "cat file"))
	s.AwaitEmptyQueue()
	if runs := s.announced.Load(); runs != 1 {
		t.Errorf("%d commands began, want only the one that was running", runs)
	}
}

// One of its sandboxes ends while it sleeps, and one that lay paused in place moves.
// The whole lease must pass, as the sleeper goes by its own clock too.
func TestAWokenHolderServesNothing(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{steadyLease}})
	sleeper := s.StartWorker()
	for _, id := range []string{"lost", "moved"} {
		s.CreateSandbox(fleet.SmallSandbox(id))
		s.say("before", command(id, "first-"+id, "echo before | tee runs"))
	}
	_, err := s.Control.Pause(t.Context(), jobs.DefaultQueue, "moved", false)
	must.Succeed(t, err)
	stale := s.Sandboxes()
	heir := s.StartWorker().AwaitReady()
	sleeper.Freeze()

	// These wait in the sleeper's connection too, to be read the moment that it wakes.
	s.Submit(command("lost", "unheard", "echo at the gate"))
	s.Submit(command("moved", "heard", "echo after | tee -a runs"))
	s.wantSandbox("lost", jobs.SandboxEnded, jobs.ReasonWorkerLost)
	s.want("heard", printed("after", 1))
	sleeper.Thaw()
	s.Submit(command("lost", "late", "echo at the gate"))
	if result := s.say("before\nafter", command("moved", "count", "cat runs")); result.Worker != heir.ID {
		t.Errorf("%s served a sandbox that has moved", result.Worker)
	}
	s.wantEnded("late", outcome{status: jobs.StatusRejected}, jobs.ReasonSandboxEnded)
	for _, cell := range stale {
		s.awaitGone(cell.ID)
	}
	s.AwaitEmptyQueue()
	if row := s.Row("unheard"); row.Attempts != 0 || !row.Status.Finished() || s.announced.Load() != 0 {
		t.Errorf("%d commands began in the sandbox that had ended, and the first has the row %+v", s.announced.Load(), row)
	}
	s.wantSandbox("lost", jobs.SandboxEnded, jobs.ReasonWorkerLost)
}

func TestADrainKeepsFilesAndTheJanitorKeepsTime(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{steadyLease}})
	first := s.StartWorker()
	for id, onTTL := range map[string]string{"ending": jobs.OnTTLEnd, "pausing": jobs.OnTTLPause} {
		sandbox := fleet.SmallSandbox(id)
		sandbox.OnTTL = onTTL
		s.CreateSandbox(sandbox)
		s.say(id, inShell(command(id, "write-"+id, "variable=set; echo "+id+" | tee file")))
	}
	first.Drain()
	s.wantNothingLeft()
	s.wantSandbox("ending", jobs.SandboxPaused, jobs.ReasonDrained)

	_, err := s.DB.Exec(t.Context(), "UPDATE sandpit_sandboxes SET expires_at = now()")
	must.Succeed(t, err)
	s.Run("janitor")
	s.wantSandbox("ending", jobs.SandboxEnded, jobs.ReasonExpired)
	s.wantSandbox("pausing", jobs.SandboxPaused, jobs.ReasonExpired)

	s.StartWorker()
	s.say("pausing unset", inShell(command("pausing", "read", `echo "$(cat file) ${variable-unset}"`)))
}

func TestTheJanitorEndsTheSandboxOfADeadHolder(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{steadyLease}})
	doomed := s.StartWorker()
	s.CreateSandbox(fleet.SmallSandbox("box"))
	s.Submit(command("box", "running", gated("").Code))
	s.awaitStart()
	s.killHolder(doomed)
	s.wantSwept()
	s.wantSandbox("box", jobs.SandboxEnded, jobs.ReasonWorkerLost)
	s.wantEnded("running", outcome{jobs.StatusError, "", 1}, jobs.ReasonWorkerLost)
	if left := s.SandboxRemains(); len(left) > 0 {
		t.Errorf("the janitor left %s", left)
	}
}
