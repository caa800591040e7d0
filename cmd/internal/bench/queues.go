package bench

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// manyQueues compares a worker that serves one queue with the same worker once it has been given hundreds more.
func manyQueues(ctx context.Context, s *stack) error {
	worker, err := s.warmWorker(ctx, pythonPrint, "SANDPIT_QUEUES=*", "SANDPIT_WARM=python,bash")
	if err != nil {
		return err
	}
	// Each job to an idle queue takes another one, and the pace leaves most of them idle.
	queues, few, slowly := s.count(500), s.count(40), time.Second/4
	s.idleCPU(ctx, worker, "1 queue", s.window(10*time.Second))
	one, err := paced(ctx, s.count(250), time.Second/20, s.sandpit(pythonPrint, nil))
	if err != nil {
		return err
	}
	oneBash, err := paced(ctx, few, slowly, s.sandpit(bashEcho, nil))
	if err != nil {
		return err
	}

	if err := s.addQueues(ctx, worker, queues-1); err != nil {
		return err
	}
	// A queue is active for ten seconds or so after it is made, and after each job.
	const untilIdle = 13 * time.Second
	pause(ctx, untilIdle)
	firstBash, err := paced(ctx, few, slowly, s.sandpit(bashEcho.inQueues(0), nil))
	if err != nil {
		return err
	}
	pause(ctx, untilIdle)
	label := fmt.Sprint(queues, " queues")
	s.idleCPU(ctx, worker, label, s.window(30*time.Second), atMost(2))
	s.record(label+": worker's memory", worker.residentMB(), "MB")
	many, err := paced(ctx, s.count(250), time.Second/20, s.sandpit(pythonPrint, nil))
	if err != nil {
		return err
	}
	s.record("Python, 1 queue: p50", one.median(), "ms")
	s.record("Python, "+label+": p50", many.median(), "ms")
	s.record("Python, "+label+" / 1", many.median()/one.median(), "x", atMost(1.2))

	idleBash, err := paced(ctx, few, slowly, s.sandpit(bashEcho.inQueues(0), nil))
	if err != nil {
		return err
	}
	s.record("bash, 1 queue: p50", oneBash.median(), "ms")
	s.record("bash, a queue's first job ever: p50", firstBash.median(), "ms")
	s.record("bash, a long idle queue: p50", idleBash.median(), "ms")
	s.record("bash, a long idle queue / 1 queue", idleBash.median()/oneBash.median(), "x", atMost(1.2))
	idlePython, err := paced(ctx, s.count(10), 2*slowly, s.sandpit(pythonPrint.inQueues(few), nil))
	s.record("Python, a long idle queue, which has no fork server: p50", idlePython.median(), "ms")
	return err
}

func tenantQueue(number int) string { return fmt.Sprint("tenant-", number) }

// inQueues sends each of the workload's jobs to a queue of its own, from the first on.
func (w workload) inQueues(first int) workload {
	return func(number int) Program {
		program := w(number)
		program.Job.Queue = tenantQueue(first + number)
		return program
	}
}

// addQueues returns once the worker serves them all.
func (s *stack) addQueues(ctx context.Context, worker *process, count int) error {
	seconds, err := elapsed(ctx, count, 4, func(ctx context.Context, number int) (float64, error) {
		return 0, s.broker.Ensure(ctx, tenantQueue(number), broker.Topology{Small: true})
	})
	if err != nil {
		return err
	}
	s.record(fmt.Sprintf("making %d queues", count), seconds, "s")
	series := regexp.MustCompile(`(?m)^sandpit_jobs_total\{queue="tenant-`)
	return worker.await(ctx, func() bool {
		metrics, _ := s.request(ctx, http.MethodGet, worker.url+"/metrics", nil)
		return len(series.FindAllIndex(metrics, -1)) == count
	})
}

// idleCPU records what the worker, with its janitor, and the servers take while no job comes. The targets are the worker's.
func (s *stack) idleCPU(ctx context.Context, worker *process, label string, window time.Duration, targets ...target) {
	dev, children := s.processes[0].cmd.Process.Pid, childrenByParent()
	postgres := children[dev]
	for i := 0; i < len(postgres); i++ {
		postgres = append(postgres, children[postgres[i]]...)
	}
	parts := []struct {
		name    string
		pids    []int
		targets []target
		before  float64
	}{
		{name: "worker", pids: []int{worker.cmd.Process.Pid}, targets: targets},
		{name: "NATS, with a gateway and a janitor", pids: []int{dev}},
		{name: "Postgres", pids: postgres},
	}
	for i := range parts {
		parts[i].before = cpuSeconds(parts[i].pids)
	}
	pause(ctx, window)
	for _, part := range parts {
		s.record(label+": idle "+part.name, 100*(cpuSeconds(part.pids)-part.before)/window.Seconds(), "% of a core", part.targets...)
	}
}
