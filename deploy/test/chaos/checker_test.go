package chaos

import (
	"fmt"
	"reflect"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

// The ways in which the promise can be broken.
const (
	lost       = "lost"
	twoResults = "with two different results"
	wrong      = "with wrong output"
	blamed     = "blamed for a fault of ours"
	ranTwice   = "commands run twice"
	forgotten  = "commands whose files were lost"
	leftBehind = "spawners, containers, volumes, cgroups, folders, live sandboxes or holders of layers left"
	grown      = "measures of memory that have grown"
)

var breaches = []string{lost, twoResults, wrong, blamed, ranTwice, forgotten, leftBehind, grown}

// verdict lists what was found of each breach, and counts how the jobs fared.
type verdict struct {
	found                map[string][]string
	statuses             map[jobs.Status]int
	retried, republished int
	// closed counts the jobs that a janitor ended, as their messages were deleted with the stream.
	closed int
	// These count the commands of live sandboxes, and the reasons for which those ended.
	commands map[jobs.Status]int
	endings  map[string]int
}

// collect keeps the results that have come since it was last called, so that they outlast their stream.
func (s *chaosRun) collect() {
	s.collected = s.ResultsAfter(s.collected, func(result jobs.Result) { s.results[result.ID] = append(s.results[result.ID], result) })
}

// check stops the fleet in good order, and judges every accepted job by what a user can see.
func (s *chaosRun) check() verdict {
	s.settle(0)
	for _, w := range s.workers {
		w.Drain()
	}
	v := verdict{found: map[string][]string{}, statuses: map[jobs.Status]int{}}
	s.collect()
	history := s.History("true")
	for _, t := range s.tasks {
		results, row := s.results[t.job.ID], history[t.job.ID]
		if s.closedWithStream(results, row) {
			v.closed++
		} else if breach, detail := judge(t, results, row); breach != "" {
			v.found[breach] = append(v.found[breach], t.job.ID+": "+detail)
		}
		v.statuses[row.Status]++
		if row.Attempts > 1 {
			v.retried++
		}
		if len(results) > 1 {
			v.republished++
		}
	}
	s.checkCommands(&v, history)
	return v
}

// judgeRecord requires one result, however often it was published, and a row that says the same.
func judgeRecord(id string, results []jobs.Result, row fleet.Row) (breach, detail string) {
	if len(results) == 0 || !row.Status.Finished() {
		return lost, fmt.Sprintf("%d results, and the row %+v", len(results), row)
	}
	result := results[0]
	for _, again := range results[1:] {
		if !reflect.DeepEqual(again, result) {
			return twoResults, describe(result) + ", then " + describe(again)
		}
	}
	if row != (fleet.Row{ID: id, Status: result.Status, Worker: result.Worker, Attempts: result.Attempts}) {
		return twoResults, fmt.Sprintf("%s, but the row is %+v", describe(result), row)
	}
	return "", ""
}

func judge(t task, results []jobs.Result, row fleet.Row) (breach, detail string) {
	if breach, detail = judgeRecord(t.job.ID, results, row); breach != "" {
		return breach, detail
	}
	switch result := results[0]; {
	case t.cancel && result.Status == jobs.StatusCancelled:
		return "", ""
	case result.Status == jobs.StatusError:
		// It had attempts left, so it was dropped, and only the janitor closed its row.
		return lost, describe(result)
	case result.Status != t.status || result.ExitCode == nil || *result.ExitCode != t.exitCode:
		if result.Status == jobs.StatusSucceeded {
			return wrong, describe(result)
		}
		return blamed, describe(result)
	case result.Stdout != t.stdout:
		return wrong, describe(result)
	}
	return "", ""
}

func describe(r jobs.Result) string {
	return fmt.Sprintf("%s (%s) from %s on attempt %d with output %.40q %.40q", r.Status, r.Message, r.Worker, r.Attempts, r.Stdout, r.Stderr)
}
