package chaos

import (
	"fmt"
	"math/rand/v2"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
)

// chaosRun is a fleet under faults, and the tasks that it has accepted.
type chaosRun struct {
	*fleet.Fleet
	t       *testing.T
	workers []*fleet.Worker
	tasks   []task
	liveWork
}

func newChaosRun(t *testing.T, config fleet.Config, workers int) *chaosRun {
	s := &chaosRun{Fleet: fleet.New(t, config), t: t}
	for place := range workers {
		s.workers = append(s.workers, s.startAt(place))
	}
	s.awaitReady()
	return s
}

// startAt starts a worker. The one in the second place reaches its cells through Docker, and the others directly.
func (s *chaosRun) startAt(place int, env ...string) *fleet.Worker {
	if place == 1 {
		env = append(env, fleet.Tunnelled)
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

// faults each break something, and return what repairs it, or nil if it needs no repair and so does not last.
var faults = map[string]func(*chaosRun, plannedFault) (repair func()){
	"kill a worker": func(s *chaosRun, f plannedFault) func() {
		s.workers[f.worker].Kill()
		return func() { s.workers[f.worker] = s.startAt(f.worker) }
	},
	"drain a worker": func(s *chaosRun, f plannedFault) func() {
		s.workers[f.worker].Drain()
		s.workers[f.worker] = s.startAt(f.worker)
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
		s.workers[f.worker].Kill()
		doomed := s.startAt(f.worker, "SANDPIT_FAULT=die:"+window)
		return func() {
			// The others may have taken every job so far.
			testenv.Eventually(s.t, "the worker dies when "+window, func() bool {
				if !doomed.Exited() && s.Unacked() == 0 {
					s.submit(newTask(fmt.Sprint("extra-", len(s.tasks)), 6, 7, ""))
				}
				return doomed.Exited()
			})
			s.workers[f.worker] = s.startAt(f.worker)
		}
	}
}

// plan deals the named faults in a random order, and again, until there are that many.
func plan(random *rand.Rand, names []string, count int) (planned []plannedFault) {
	for len(planned) < count {
		for _, i := range random.Perm(len(names)) {
			// Some end within a lease, and most outlast it.
			lasts := time.Duration((0.25 + 2*random.Float64()) * float64(fleet.Lease))
			planned = append(planned, plannedFault{names[i], random.IntN(3), random.IntN(3), lasts.Round(time.Millisecond)})
		}
	}
	return planned[:count]
}

// settle waits until the queue is that short, for as long as it keeps shrinking.
func (s *chaosRun) settle(atMost int) {
	for left, since := s.Unacked(), time.Now(); left > atMost && time.Since(since) < testenv.Patience; time.Sleep(100 * time.Millisecond) {
		if now := s.Unacked(); now < left {
			left, since = now, time.Now()
		}
	}
}
