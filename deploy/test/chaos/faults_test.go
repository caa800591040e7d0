package chaos

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/jobs"
)

// chaosRun is a fleet under faults, and the tasks that it has accepted.
type chaosRun struct {
	*fleet.Fleet
	t       *testing.T
	workers []*fleet.Worker
	began   time.Time
	// tasks has the drawn ones that have been sent, and any that a fault needed.
	tasks []task
	drawn int
	// results has all that were published up to the sequence collected, by id.
	results   map[string][]jobs.Result
	collected uint64
	// byRelease counts the results from workers of the earlier release.
	byRelease int
	liveWork
	deletions
}

func newChaosRun(t *testing.T, config fleet.Config, workers int) *chaosRun {
	s := &chaosRun{Fleet: fleet.New(t, config), t: t, results: map[string][]jobs.Result{}, deletions: deletions{map[string]bool{}, map[string]int{}}}
	if config.Release != "" {
		keepImages(t)
	}
	for place := range workers {
		if config.Release != "" {
			s.workers = append(s.workers, s.StartWorkerOf(config.Release))
		} else {
			s.workers = append(s.workers, s.startAt(place))
		}
	}
	s.awaitReady()
	s.began = time.Now()
	return s
}

// startAt starts a worker. The one in the second place reaches its cells through Docker, and the others directly.
func (s *chaosRun) startAt(place int, env ...string) *fleet.Worker {
	// Only the migration is told the number, and a deleted stream must still come back with it.
	env = append(env, "SANDPIT_NATS_REPLICAS=")
	if place == 1 {
		env = append(env, fleet.Tunnelled, "SANDPIT_SLOTS=1")
	}
	return s.StartWorker(env...)
}

func (s *chaosRun) awaitReady() {
	for _, w := range s.workers {
		w.AwaitReady()
	}
}

func (s *chaosRun) submit(tasks ...task) {
	for _, t := range tasks {
		s.Submit(t.job)
		if t.repeated {
			s.Submit(t.job)
		}
		if t.cancel {
			s.Cancel(t.job.ID)
		}
		s.tasks = append(s.tasks, t)
	}
}

// plannedFault is one fault with its random choices made, so that a seed gives the same plan whatever the timing.
type plannedFault struct {
	name         string
	worker, node int
	lasts        time.Duration
}

// mortal is the place of the worker to end. The first lasts the whole run, so that it can show a leak.
func (f plannedFault) mortal() int { return 1 + (f.worker+f.node)%(workerCount-1) }

// faults each break something, and return what repairs it, or nil if it needs no repair and so does not last.
var faults = map[string]func(*chaosRun, plannedFault) (repair func()){
	"kill a worker": func(s *chaosRun, f plannedFault) func() {
		s.workers[f.mortal()].Kill()
		return func() { s.workers[f.mortal()] = s.startAt(f.mortal()) }
	},
	"drain a worker": func(s *chaosRun, f plannedFault) func() {
		s.workers[f.mortal()].Drain()
		s.workers[f.mortal()] = s.startAt(f.mortal())
		return nil
	},
	"kill a spawner": func(s *chaosRun, f plannedFault) func() {
		s.signalSpawner(f, "KILL")
		return nil
	},
	"freeze a spawner": func(s *chaosRun, f plannedFault) func() {
		// A docker pause that meets a janitor's docker exec leaves Docker stuck on that container for good.
		frozen := s.signalSpawner(f, "STOP")
		// A janitor may have removed it by then. One that stays frozen is found among the remains.
		return func() { _ = exec.Command("docker", "kill", "--signal", "CONT", frozen).Run() }
	},
	"freeze a worker": func(s *chaosRun, f plannedFault) func() {
		s.workers[f.worker].Freeze()
		return s.workers[f.worker].Thaw
	},
	"die after a pull":   dieWhen("pulled"),
	"die after a claim":  dieWhen("claimed"),
	"die after a commit": dieWhen("committed"),
	"die before an ack":  dieWhen("published"),
	"cut off NATS":       onLink(func(w *fleet.Worker) fleet.Breakable { return w.NATS }, fleet.Breakable.Cut),
	"stall NATS":         onLink(func(w *fleet.Worker) fleet.Breakable { return w.NATS }, fleet.Breakable.Stall),
	"cut off Postgres":   onLink(func(w *fleet.Worker) fleet.Breakable { return w.Postgres }, fleet.Breakable.Cut),
	"stall Postgres":     onLink(func(w *fleet.Worker) fleet.Breakable { return w.Postgres }, fleet.Breakable.Stall),
	"cut off Docker":     onLink(func(w *fleet.Worker) fleet.Breakable { return w.Docker }, fleet.Breakable.Cut),
	"stall Docker":       onLink(func(w *fleet.Worker) fleet.Breakable { return w.Docker }, fleet.Breakable.Stall),
	"restart Docker":     func(s *chaosRun, _ plannedFault) func() { return s.RestartDocker(s.workers...) },
	"crash Postgres":     func(s *chaosRun, _ plannedFault) func() { s.Postgres.Crash(); return s.Postgres.Start },
	"kill a NATS node": func(s *chaosRun, f plannedFault) func() {
		node := s.NATS[f.node]
		node.Kill()
		return func() { node.Start(); node.AwaitHealthy() }
	},
	"freeze a NATS node": func(s *chaosRun, f plannedFault) func() {
		node := s.NATS[f.node]
		node.Freeze()
		return func() { node.Thaw(); node.AwaitHealthy() }
	},
	"fill the disk of Postgres":    (*chaosRun).fillPostgres,
	"fill the disk of a NATS node": (*chaosRun).fillNATS,
	"delete the stream of jobs":    deleting(fleet.JobsStream),
	"delete the stream of results": deleting(fleet.ResultsStream),
	"delete the stream of output":  deleting(fleet.OutputStream),
}

// signalSpawner sends a signal to the spawner of one of the cells, and gives its id.
func (s *chaosRun) signalSpawner(f plannedFault, signal string) (id string) {
	testenv.Eventually(s.t, signal+" reaches a spawner", func() (isCell bool) {
		if sandboxes := s.Sandboxes(); len(sandboxes) > 0 {
			id, _, isCell = strings.Cut(sandboxes[f.worker%len(sandboxes)].ID, "/")
		}
		return isCell && exec.Command("docker", "kill", "--signal", signal, id).Run() == nil
	})
	return id
}

func onLink(link func(*fleet.Worker) fleet.Breakable, fail func(fleet.Breakable)) func(*chaosRun, plannedFault) func() {
	return func(s *chaosRun, f plannedFault) func() {
		fail(link(s.workers[f.worker]))
		return link(s.workers[f.worker]).Restore
	}
}

// dieWhen replaces a worker with one that kills itself in that window of its first job.
func dieWhen(window string) func(*chaosRun, plannedFault) func() {
	return func(s *chaosRun, f plannedFault) func() {
		s.workers[f.mortal()].Kill()
		doomed := s.startAt(f.mortal(), "SANDPIT_FAULT=die:"+window)
		return func() {
			s.workUntil("the worker dies when "+window, doomed.Exited)
			s.workers[f.mortal()] = s.startAt(f.mortal())
		}
	}
}

// workUntil sends more jobs if the queue runs dry before a fault has shown.
func (s *chaosRun) workUntil(what string, shown func() bool) {
	testenv.Eventually(s.t, what, func() bool {
		if !shown() && s.Unacked() == 0 {
			// The comment is larger than the room in any page, even once compressed.
			s.submit(newTask(fmt.Sprint("extra-", len(s.tasks)), 6, 7, fmt.Sprint("# ", rand.Perm(3000))))
		}
		return shown()
	})
}

// spared are left out of a run that has only one fault of each kind.
var spared = []string{"die after a pull", "die after a claim", "die before an ack", "delete the stream of results", "delete the stream of output"}

// plan deals the faults in a random order, once for each pass.
func plan(random *rand.Rand, passes int, only *regexp.Regexp) (planned []plannedFault) {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(faults)), func(name string) bool {
		return !only.MatchString(name) || passes == 0 && slices.Contains(spared, name)
	})
	for range max(passes, 1) {
		for _, i := range random.Perm(len(names)) {
			// Some end within a lease, and most outlast it.
			lasts := time.Duration((0.25 + 2*random.Float64()) * float64(fleet.Lease))
			planned = append(planned, plannedFault{names[i], random.IntN(workerCount), random.IntN(3), lasts.Round(time.Millisecond)})
		}
	}
	return planned
}

func describePlan(planned []plannedFault) string {
	var names []string
	for _, f := range planned {
		names = append(names, f.name)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	return fmt.Sprintf("%d each of: %s", len(planned)/len(names), strings.Join(names, ", "))
}

// settle waits until the queue is that short, for as long as it keeps shrinking.
func (s *chaosRun) settle(atMost int) {
	for left, since := s.Unacked(), time.Now(); left > atMost && time.Since(since) < testenv.Patience; time.Sleep(100 * time.Millisecond) {
		if now := s.Unacked(); now < left {
			left, since = now, time.Now()
		}
	}
}
