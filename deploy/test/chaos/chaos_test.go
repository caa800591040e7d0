package chaos

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"runtime"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

var (
	jobCount = flag.Int("jobs", 204, "how many jobs TestChaos sends")
	passes   = flag.Int("faults", 0, "how often each fault strikes; with 0, one of each kind does")
	reuse    = flag.Int("reuse", 20, "the percentage of jobs that may reuse a sandbox")
	only     = flag.String("only", "", "an expression for the names of the faults to deal")
	seed     = flag.Uint64("seed", 1, "decides the jobs and the faults")
	release  = flag.String("release", "", "the sandpit of an earlier release, on which the fleet starts, and from which it is upgraded")
)

// The tunnelled worker has one slot, as its jobs cost most, and each of the others has three.
const workerCount, workerSlots, slots = 3, 3, 2*workerSlots + 1

func TestMain(m *testing.M) { testenv.Main(m) }

func TestChaos(t *testing.T) {
	t.Parallel()
	random, total := rand.New(rand.NewPCG(*seed, 0)), *jobCount
	planned := plan(random, *passes, regexp.MustCompile(*only))
	s := newChaosRun(t, fleet.Config{NATSNodes: 3, Disks: true, Release: *release, Env: []string{fmt.Sprint("SANDPIT_SLOTS=", workerSlots)}}, workerCount)
	if *release != "" {
		s.upgrade(random, total)
	}
	memory := watchMemory(t, s.workers[0])
	// Live sandboxes draw from a stream of their own, as what is done with them depends on which have survived.
	liveRandom := rand.New(rand.NewPCG(*seed, 1))
	for round, f := range planned {
		// The first jobs of a round fill every slot, and the rest arrive during the fault.
		tasks := s.draw(random, (total-s.drawn)/(len(planned)-round), slots)
		early := max(len(tasks)/2, min(len(tasks), slots))
		s.fillSandboxes(liveRandom)
		s.submit(tasks[:early]...)
		s.settle(early + slots)
		s.commandSandboxes(liveRandom, "sleep 1")
		changed := s.changeSandbox(round, liveRandom)
		time.Sleep(300 * time.Millisecond)
		s.report("fault %d of %d: %s", round+1, len(planned), f.name)
		repair, until := faults[f.name](s, f), time.After(f.lasts)
		s.submit(tasks[early:]...)
		s.commandSandboxes(liveRandom, "")
		if repair != nil {
			<-until
			repair()
		}
		s.awaitReady()
		changed()
		// What is left keeps the workers busy until the next round's jobs have come.
		s.settle(max(slots, len(tasks)/10))
	}

	s.finishSandboxes()
	samples, took := memory(), time.Since(s.began).Seconds()
	v := s.check()
	remains := s.Sweep()
	// A janitor on a schedule would get to the layers only within a minute.
	s.Start(nil, "janitor").Wait()
	v.found[leftBehind] = append(remains, s.SandboxRemains()...)
	t.Logf("method: seed %d; %d workers with %d slots in all on runtime docker, %d NATS nodes and Postgres, all on one host of %d CPUs, with the servers' data on tmpfs; a lease of %s",
		*seed, workerCount, slots, len(s.NATS), runtime.NumCPU(), fleet.Lease)
	t.Logf("%d jobs in %.0f s, %.1f a second, each a short bash program with a known output: %s", len(s.tasks), took, float64(len(s.tasks))/took, describeMix(s.tasks))
	t.Logf("%d faults, evenly spread over the jobs: %s", len(planned), describePlan(planned))
	if *release != "" {
		t.Logf("before those, a rolling upgrade, in which workers of the earlier release gave %d results", s.byRelease)
	}
	t.Logf("the jobs ended as %v; %d were run again, and %d results were published again", v.statuses, v.retried, v.republished)
	t.Logf("what a deleted stream held is gone, so the publisher sent again, by id, %d jobs that had no result and %d whose result was gone; a janitor had closed %d as lost",
		s.resent[fleet.JobsStream], s.resent[fleet.ResultsStream], v.closed)
	t.Logf("%d live sandboxes, of which %d were forks, ended as %v; their %d commands as %v", len(s.live), s.forks, v.endings, len(s.commands), v.commands)
	summary, growth := judgeMemory(samples)
	t.Log(summary)
	v.found[grown] = growth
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

// report prints the progress.
func (s *chaosRun) report(format string, args ...any) {
	s.t.Helper()
	s.collect()
	s.t.Logf("%4.0f s, %6d sent, %6d answered: %s", time.Since(s.began).Seconds(), len(s.tasks)+len(s.commands), len(s.results), fmt.Sprintf(format, args...))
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
