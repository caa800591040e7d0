package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

const (
	openSandboxes = 3
	// tally has every command count its runs inside the sandbox, and print the ids that have run twice there.
	tally = "echo %s >>runs; sort runs | uniq -d"
)

// liveWork is what a run has asked of live sandboxes.
type liveWork struct {
	// live has every sandbox, and open those that are not known to have ended.
	live, open []string
	forks      int
	commands   []task
}

// fillSandboxes replaces those that have ended, and waits until none is queued, so that the next fault finds some to strike.
func (s *chaosRun) fillSandboxes(random *rand.Rand) {
	history := s.SandboxHistory()
	s.open = slices.DeleteFunc(s.open, func(id string) bool { return history[id].State == jobs.SandboxEnded })
	for len(s.open) < openSandboxes {
		s.createSandbox("", random.IntN(4) == 0)
	}
	testenv.Eventually(s.t, "no sandbox is queued", func() bool {
		history := s.SandboxHistory()
		return !slices.ContainsFunc(s.open, func(id string) bool { return history[id].State == "" || history[id].State == jobs.SandboxQueued })
	})
}

func (s *chaosRun) createSandbox(from string, twice bool) {
	sandbox := fleet.SmallSandbox(fmt.Sprint("sandbox-", len(s.live)))
	sandbox.From = from
	if s.CreateSandbox(sandbox); twice {
		s.CreateSandbox(sandbox)
	}
	s.live, s.open = append(s.live, sandbox.ID), append(s.open, sandbox.ID)
}

// commandSandboxes sends each a command. Some go to a lasting shell, and some are sent twice.
func (s *chaosRun) commandSandboxes(random *rand.Rand, rest string) {
	for _, sandbox := range s.open {
		id, a, b := fmt.Sprint("command-", len(s.commands)), random.IntN(1e6), random.IntN(1e6)
		t := newTask(id, a, b, "")
		t.job.Sandbox, t.job.MaxAttempts, t.job.Stdin = sandbox, 0, ""
		t.job.Code = fmt.Sprintf(tally+`; echo $((%d * %d)); echo "$SRANDOM$SRANDOM" >&2; %s`, id, a, b, rest)
		if random.IntN(3) == 0 {
			t.job.Context = "shell"
		}
		if s.Submit(t.job); random.IntN(3) == 0 {
			s.Submit(t.job)
		}
		s.commands = append(s.commands, t)
	}
}

// changeSandbox begins to pause, fork or end one, which the fault may well make fail. It returns what waits for that.
func (s *chaosRun) changeSandbox(round int, random *rand.Rand) (wait func()) {
	i := random.IntN(len(s.open))
	id, snapshot, done := s.open[i], "", make(chan struct{})
	if round%3 == 2 || len(s.open) > openSandboxes {
		s.EndSandbox(id)
		s.open = slices.Delete(s.open, i, i+1)
		return func() {}
	}
	ctx, cancel := context.WithCancel(s.t.Context())
	go func() {
		defer close(done)
		if round%3 == 0 {
			_, _ = s.Control.Pause(ctx, jobs.DefaultQueue, id, round%2 == 0)
		} else if taken, err := s.Control.Snapshot(ctx, jobs.DefaultQueue, id, ""); err == nil {
			snapshot = taken.ID
		}
	}()
	return func() {
		// A request that went to a process that then died has no answer.
		defer time.AfterFunc(fleet.Lease, cancel).Stop()
		defer cancel()
		if <-done; snapshot != "" {
			s.createSandbox(snapshot, false)
			s.forks++
		}
	}
}

func auditOf(sandbox string) string { return "audit-" + sandbox }

// finishSandboxes has each that is left list its runs, and then ends them all and removes the snapshots.
func (s *chaosRun) finishSandboxes() {
	s.settle(0)
	for _, id := range s.open {
		s.Submit(jobs.Job{ID: auditOf(id), Sandbox: id, Command: jobs.Command{Shell: "touch runs; cat runs"}, Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()}})
	}
	s.settle(0)
	for _, id := range s.open {
		s.EndSandbox(id)
	}
	testenv.Eventually(s.t, "the sandboxes have ended, and the snapshots are removed", func() bool {
		history := s.SandboxHistory()
		snapshots, err := s.Control.Snapshots(s.t.Context(), jobs.DefaultQueue, "")
		for _, snapshot := range snapshots {
			_ = s.Control.RemoveSnapshot(s.t.Context(), jobs.DefaultQueue, snapshot.ID) // The next listing tells.
		}
		return err == nil && len(snapshots) == 0 && !slices.ContainsFunc(s.live, func(id string) bool { return history[id].State != jobs.SandboxEnded })
	})
}

func (s *chaosRun) checkCommands(v *verdict, history map[string]fleet.Row) {
	v.commands, v.endings = map[jobs.Status]int{}, map[string]int{}
	sandboxes, runs := s.SandboxHistory(), map[string][]string{}
	for _, id := range s.live {
		row := sandboxes[id]
		if v.endings[row.Reason]++; !slices.Contains([]string{jobs.ReasonEnded, jobs.ReasonWorkerLost, jobs.ReasonSandboxLost}, row.Reason) {
			v.found[blamed] = append(v.found[blamed], fmt.Sprintf("%+v", row))
		}
	}
	for _, id := range s.open {
		if audit := s.results[auditOf(id)]; len(audit) == 0 {
			v.found[lost] = append(v.found[lost], auditOf(id))
		} else if audit[0].Status == jobs.StatusSucceeded {
			runs[id] = append([]string{}, strings.Fields(audit[0].Stdout)...)
		}
	}
	for _, t := range s.commands {
		row := history[t.job.ID]
		if breach, detail := judgeCommand(t, s.results[t.job.ID], row, runs[t.job.Sandbox]); breach != "" {
			v.found[breach] = append(v.found[breach], fmt.Sprintf("%s in %+v: %s", t.job.ID, sandboxes[t.job.Sandbox], detail))
		}
		v.commands[row.Status]++
	}
}

// judgeCommand is given the runs that the command's sandbox had counted at the end, or nil if it did not last that long.
func judgeCommand(t task, results []jobs.Result, row fleet.Row, runs []string) (breach, detail string) {
	if breach, detail = judgeRecord(t.job.ID, results, row); breach != "" {
		return breach, detail
	}
	result, count := results[0], 0
	for _, id := range runs {
		if id == t.job.ID {
			count++
		}
	}
	switch ours := result.Reason == jobs.ReasonWorkerLost || result.Reason == jobs.ReasonSandboxLost; {
	case count > 1 || result.Attempts > 1 || strings.HasPrefix(result.Stdout, "command-"):
		return ranTwice, fmt.Sprintf("%s, and %d runs", describe(result), count)
	case runs != nil && count == 0 && result.Status == jobs.StatusSucceeded:
		return forgotten, describe(result)
	// A command is never tried again, so it may end with a fault of ours, or with its sandbox.
	case ours && result.Status == jobs.StatusError, result.Reason == jobs.ReasonSandboxEnded && runs == nil:
		return "", ""
	}
	return judge(t, results, row)
}

func TestTheCheckerSeesFalseCommands(t *testing.T) {
	right := jobs.Result{Status: jobs.StatusSucceeded, ExitCode: new(0), Output: jobs.Output{Stdout: "42\n"}}
	told := right
	told.Stdout = "command-0\n42\n"
	ended := jobs.Result{Status: jobs.StatusRejected, Reason: jobs.ReasonSandboxEnded}
	for name, c := range map[string]struct {
		result jobs.Result
		runs   []string
		breach string
	}{
		"right":                    {right, []string{"command-0"}, ""},
		"lost with its worker":     {jobs.Result{Status: jobs.StatusError, Reason: jobs.ReasonWorkerLost}, nil, ""},
		"too late":                 {ended, nil, ""},
		"refused by one that runs": {ended, []string{}, blamed},
		"counted twice":            {right, []string{"command-0", "command-0"}, ranTwice},
		"seen twice by a command":  {told, nil, ranTwice},
		"not counted":              {right, []string{}, forgotten},
		"still running":            {jobs.Result{Status: jobs.StatusRunning}, nil, lost},
	} {
		row := fleet.Row{ID: "command-0", Status: c.result.Status}
		if breach, _ := judgeCommand(newTask(row.ID, 6, 7, ""), []jobs.Result{c.result}, row, c.runs); breach != c.breach {
			t.Errorf("%s: got %q, want %q", name, breach, c.breach)
		}
	}
}
