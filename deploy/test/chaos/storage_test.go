package chaos

import (
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

// awaitFull returns what waits until one of the processes has logged, since this call, that a write found no room.
func (s *chaosRun) awaitFull(processes ...*fleet.Process) (wait func()) {
	count := func() (total int) {
		for _, process := range processes {
			total += strings.Count(strings.ToLower(process.Log()), "no space left")
		}
		return total
	}
	before := count()
	return func() { s.workUntil("a write finds the disk full", func() bool { return count() > before }) }
}

func (s *chaosRun) fillPostgres(plannedFault) (repair func()) {
	var workers []*fleet.Process
	for _, w := range s.workers {
		workers = append(workers, w.Process)
	}
	wait := s.awaitFull(workers...)
	s.Postgres.Disk.Fill()
	return func() {
		wait()
		s.Postgres.Disk.Free()
		testenv.Eventually(s.t, "Postgres answers", func() bool {
			// It stops if it cannot write its log.
			if !s.Postgres.Running() {
				s.Postgres.Stop()
				s.Postgres.Start()
			}
			return s.DB.Ping(s.t.Context()) == nil
		})
	}
}

func (s *chaosRun) fillNATS(f plannedFault) (repair func()) {
	node := s.NATS[f.node]
	wait := s.awaitFull(node.Process)
	node.Disk.Fill()
	return func() {
		wait()
		// After a failed write it needs a restart, as the runbook says.
		node.Disk.Free()
		node.Kill()
		node.Start()
		node.AwaitHealthy()
	}
}

// deletions is what deleted streams have cost.
type deletions struct {
	// deleted has the jobs that were in the stream of jobs when it went.
	deleted map[string]bool
	// resent counts, by stream, the jobs that were sent again for it.
	resent map[string]int
}

// deleting deletes a stream. Sandpit makes it again, but what it held is gone, and it is for a publisher to send again, by id, the jobs
// that it then has no result for. This one sends only those that were still queued just before, so it makes up for no other loss.
func deleting(stream string) func(*chaosRun, plannedFault) func() {
	return func(s *chaosRun, _ plannedFault) func() {
		queued := map[string]bool{}
		for _, id := range s.Queued() {
			queued[id], s.deleted[id] = true, s.deleted[id] || stream == fleet.JobsStream
		}
		s.collect()
		s.DeleteStream(stream)
		var finished map[string]fleet.Row
		if stream == fleet.ResultsStream {
			s.collected, finished = 0, s.History("finished_at IS NOT NULL")
		}
		s.collect()
		for _, t := range slices.Concat(s.tasks, s.commands) {
			if id := t.job.ID; queued[id] && len(s.results[id]) == 0 && (stream == fleet.JobsStream || finished[id].ID != "") {
				s.Submit(t.job)
				s.resent[stream]++
			}
		}
		return nil
	}
}

// closedWithStream reports the one error that a deleted stream may cause: a job that had been started waited for another try,
// and a janitor found its message gone before the publisher had sent it again.
func (s *chaosRun) closedWithStream(results []jobs.Result, row fleet.Row) bool {
	breach, _ := judgeRecord(row.ID, results, row)
	return breach == "" && s.deleted[row.ID] && row.Status == jobs.StatusError && strings.Contains(results[0].Message, "its message is gone")
}
