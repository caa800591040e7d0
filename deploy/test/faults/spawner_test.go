package faults

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestTheJanitorKillsTheOverdueCellOfAFrozenWorker(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease}})
	worker := s.StartWorker()
	s.Submit(gated("in-time"))
	spared := s.awaitStart()
	spawner := s.spawnerOf(spared)
	// A spawner holds a cell's storage by descriptors. It opens others for a moment to watch a step.
	const listHeld = `cat /proc/1/mountinfo; readlink /proc/1/fd/* | grep -vE '^socket|/task|/cgroup.threads|/cpu[^/]*$' | sort`
	held := s.docker("exec", "--user=0", spawner, "sh", "-c", listHeld)
	job := gated("overdue")
	// This has the least bound on starved time, which the deadline allows for. The worker shows the deadline during the pause.
	job.Code, job.Limits.TimeoutS = "sleep 0.5; "+job.Code, 3
	s.Submit(job)
	testenv.Eventually(t, "the program starts", func() bool { return s.announced.Load() > 1 })
	worker.Freeze()
	var overdue runtimes.Resource
	testenv.Eventually(t, "a cell shows the job's deadline", func() bool {
		return slices.ContainsFunc(s.Sandboxes(), func(r runtimes.Resource) bool { overdue = r; return time.Until(r.Deadline) < time.Minute })
	})
	if len(testenv.Cgroups(overdue.ID)) == 0 {
		t.Fatal("the cell has no cgroup that testenv can find, so none would be found left")
	}

	janitor := s.Start(nil, "janitor", "--schedule", "@every 1s")
	testenv.Eventually(t, "the janitor names the cell", func() bool { return strings.Contains(janitor.Log(), overdue.Name) })
	if early := time.Until(overdue.Deadline); early > 0 || !strings.Contains(janitor.Log(), `"reason":"overdue"`) {
		t.Errorf("with %s to go, the janitor said:\n%s", early, janitor.Log())
	}
	if left := s.Sandboxes(); len(left) != 1 || left[0].ID != spared || s.spawnerOf(overdue.ID) != spawner {
		t.Errorf("the sandboxes are %+v, want only %s, in the spawner %s", left, spared, spawner)
	}
	if left := testenv.Cgroups(overdue.ID); len(left) > 0 {
		t.Errorf("the cell has left %s", left)
	}
	if now := s.docker("exec", "--user=0", spawner, "sh", "-c", listHeld); now != held {
		t.Errorf("before the cell, its spawner held:\n%s\nand after it:\n%s", held, now)
	}
	janitor.Kill()
	worker.Kill()
	s.wantSwept()
}

func TestALostSpawnerCostsOneRetry(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease, pooled}})
	worker := s.StartWorker()
	for id, lose := range map[string]func(spawner string){
		"killed": func(spawner string) { s.docker("kill", spawner) },
		// A janitor removes the whole container of one that does not answer.
		"frozen": func(spawner string) { s.docker("pause", spawner); s.Run("janitor") },
	} {
		s.Submit(withAttempts(2, gated(id)))
		first := s.awaitStart()
		lose(s.spawnerOf(first))
		s.finish(s.awaitStart(), "second")
		s.want(id, printed("second", 2))
		s.awaitGone(s.spawnerOf(first))
	}
	worker.Drain()
	s.wantNothingLeft()
}

func TestWithCellsOffEachSandboxIsAContainer(t *testing.T) {
	s := newScenario(t, fleet.Config{Env: []string{patientLease, "SANDPIT_CELLS=off"}})
	worker := s.StartWorker()
	s.Submit(withAttempts(3, gated("job")))
	first := s.awaitStart()
	if spawners := s.Spawners(); len(spawners) > 0 || strings.Contains(first, "/") {
		t.Fatalf("the sandbox is %s, and the spawners are %s", first, spawners)
	}
	s.docker("kill", first)
	s.docker("stop", "-t", "1", s.awaitStart())
	s.finish(s.awaitStart(), "third")
	s.want("job", printed("third", 3))

	s.Submit(gated("abandoned"))
	abandoned := s.awaitStart()
	worker.Kill()
	s.awaitGone(abandoned)
	s.wantSwept()
}
