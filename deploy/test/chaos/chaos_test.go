package chaos

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

var (
	jobCount = flag.Int("jobs", 204, "how many jobs TestChaos sends, with a fault for every 75 and at least one of each kind")
	seed     = flag.Uint64("seed", 1, "decides the jobs and the faults")
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestChaos(t *testing.T) {
	t.Parallel()
	const slots, jobsPerFault = 2, 75
	random := rand.New(rand.NewPCG(*seed, 0))
	kinds, total := slices.Sorted(maps.Keys(faults)), *jobCount
	planned := plan(random, kinds, max(len(kinds), total/jobsPerFault))
	s := newChaosRun(t, fleet.Config{NATSNodes: 3, OwnPostgres: true, Env: []string{fmt.Sprint("SANDPIT_SLOTS=", slots)}}, 3)
	// Live sandboxes draw from a stream of their own, as what is done with them depends on which have survived.
	liveRandom := rand.New(rand.NewPCG(*seed, 1))
	began := time.Now()
	for round, f := range planned {
		// The first jobs of a round fill every slot, and the rest arrive during the fault.
		var tasks []task
		for n := round * total / len(planned); n < (round+1)*total/len(planned); n++ {
			tasks = append(tasks, randomTask(random, fmt.Sprint("job-", n), len(tasks) < slots*len(s.workers)))
		}
		early := max(len(tasks)/2, min(len(tasks), slots*len(s.workers)))
		s.fillSandboxes(liveRandom)
		s.submit(tasks[:early]...)
		s.commandSandboxes(liveRandom, "sleep 1")
		changed := s.changeSandbox(round, liveRandom)
		time.Sleep(300 * time.Millisecond)
		t.Logf("%4.0f s, %4d sent: %s, for %s", time.Since(began).Seconds(), len(s.tasks), f.name, f.lasts)
		repair, until := faults[f.name](s, f), time.After(f.lasts)
		s.submit(tasks[early:]...)
		s.commandSandboxes(liveRandom, "")
		if repair != nil {
			<-until
			repair()
		}
		s.awaitReady()
		changed()
		s.settle(slots * len(s.workers))
	}

	s.finishSandboxes()
	v := s.check()
	v.found[leftBehind] = append(s.Sweep(), s.SandboxRemains()...)
	t.Logf("seed %d: %d jobs and %d faults in %.0f s; %v; %d were run again, and %d results were published again",
		*seed, len(s.tasks), len(planned), time.Since(began).Seconds(), v.statuses, v.retried, v.republished)
	t.Logf("%d live sandboxes, of which %d were forks, ended as %v; their %d commands as %v", len(s.live), s.forks, v.endings, len(s.commands), v.commands)
	for _, breach := range breaches {
		found := v.found[breach]
		t.Logf("%d %s", len(found), breach)
		for _, detail := range found[:min(len(found), 10)] {
			t.Error(breach, "-", detail)
		}
	}
	if v.retried == 0 {
		t.Error("no fault struck a running job, so the run shows nothing")
	}
	if v.commands[jobs.StatusSucceeded] == 0 || v.endings[jobs.ReasonEnded] == len(s.live) {
		t.Error("no command succeeded, or no fault struck a sandbox, so the run shows nothing of live sandboxes")
	}
}

// breakOnPurpose has a worker with that defect start a job, and then injects a fault.
func breakOnPurpose(t *testing.T, defect, program string, inject func(*chaosRun, *fleet.Worker)) verdict {
	t.Parallel()
	s := newChaosRun(t, fleet.Config{Env: []string{"SANDPIT_FAULT=break:" + defect}}, 1)
	s.submit(newTask("job", 6, 7, program))
	testenv.Eventually(t, "the job runs", func() bool { return s.Row("job").Status == jobs.StatusRunning })
	time.Sleep(time.Second)
	inject(s, s.workers[0])
	return s.check()
}

func TestTheCheckerSeesBrokenFencing(t *testing.T) {
	v := breakOnPurpose(t, "fencing", "sleep 5", func(s *chaosRun, w *fleet.Worker) {
		w.Freeze()
		s.workers = append(s.workers, s.StartWorker())
		s.settle(0)
		w.Thaw()
	})
	if len(v.found[twoResults]) != 1 {
		t.Errorf("the checker found %v", v.found)
	}
}

func TestTheCheckerSeesABrokenAckOrder(t *testing.T) {
	v := breakOnPurpose(t, "ack-order", "sleep infinity", func(s *chaosRun, w *fleet.Worker) {
		s.settle(0)
		w.Kill()
		s.workers[0] = s.StartWorker().AwaitReady()
	})
	if len(v.found[lost]) != 1 {
		t.Errorf("the checker found %v", v.found)
	}
}

func TestTheCheckerSeesFalseVerdicts(t *testing.T) {
	zero, killed := 0, 137
	for name, c := range map[string]struct {
		result jobs.Result
		breach string
	}{
		"right":          {jobs.Result{Status: jobs.StatusSucceeded, ExitCode: &zero, Output: jobs.Output{Stdout: "42\n"}}, ""},
		"cut short":      {jobs.Result{Status: jobs.StatusSucceeded, ExitCode: &zero, Output: jobs.Output{Stdout: "4"}}, wrong},
		"killed":         {jobs.Result{Status: jobs.StatusFailed, ExitCode: &killed, Output: jobs.Output{Stdout: "42\n"}}, blamed},
		"timed out":      {jobs.Result{Status: jobs.StatusTimeout}, blamed},
		"out of memory":  {jobs.Result{Status: jobs.StatusOutOfMemory}, blamed},
		"cancel unasked": {jobs.Result{Status: jobs.StatusCancelled}, blamed},
		"given up":       {jobs.Result{Status: jobs.StatusError}, lost},
	} {
		if breach, _ := judge(newTask("job", 6, 7, ""), []jobs.Result{c.result}, fleet.Row{ID: "job", Status: c.result.Status}); breach != c.breach {
			t.Errorf("%s: got %q, want %q", name, breach, c.breach)
		}
	}
}
