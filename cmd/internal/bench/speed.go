package bench

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// figures gives NaN for a name that was not measured, so that no ratio is recorded against it.
type figures map[string]float64

func (f figures) of(name string) float64 {
	if value, ok := f[name]; ok {
		return value
	}
	return math.NaN()
}

// on gives the target only for Python's print on the named runtime at the usual pace, which is what it was set for.
func (s *stack) on(runtime string, bound target) []target {
	if s.Runtime != runtime || len(s.Jobs) > 0 || s.Interval > 0 {
		return nil
	}
	return []target{bound}
}

// warmWorker starts a worker, runs the workload once, and lets the pool fill.
func (s *stack) warmWorker(ctx context.Context, work workload, env ...string) (*process, error) {
	worker, err := s.service(ctx, "worker", env...)
	if err == nil {
		_, err = s.sandpit(work, nil)(ctx, 0)
	}
	pause(ctx, s.window(3*time.Second))
	return worker, err
}

// interval spaces arrivals so that the pool's refill runs beside them.
func (s *stack) interval() time.Duration {
	if s.Interval > 0 {
		return s.Interval
	}
	if s.Runtime == runtimes.Docker {
		return time.Second / 4
	}
	return time.Second / 2
}

func latency(ctx context.Context, s *stack) error {
	work, seen := s.main(), &stageTimes{}
	worker, err := s.warmWorker(ctx, work)
	if err != nil {
		return err
	}
	s.record("idle worker", worker.residentMB(), "MB", atMost(60))
	count := cmp.Or(s.Samples, s.count(500))
	interval := s.interval()
	if s.Runtime == runtimes.Docker {
		interval = cmp.Or(s.Interval, time.Second/20)
	}
	times, err := paced(ctx, count, interval, s.sandpit(work, seen))
	if err != nil {
		return err
	}
	s.record("Sandpit p50", times.median(), "ms")
	s.record("Sandpit p99", times.quantile(0.99), "ms")
	s.record(fmt.Sprintf("pool misses in %d jobs", count), float64(seen.cold), "jobs")
	for _, stage := range []string{"queue", "admit", "claim", "sandbox", "load", "exec", "collect", afterStages} {
		s.record("stage: "+stage, seen.stages[stage].median(), "ms")
	}
	s.record("worker afterwards", worker.residentMB(), "MB")
	worker.stop()

	medians := figures{}
	s.eachBaseline(ctx, work, "", func(b baseline) error {
		measure := func() (sample, error) { return paced(ctx, max(count/5, 2), interval, b.try) }
		if b.slow {
			// These run one at a time, as at this pace they would queue behind each other.
			measure = func() (sample, error) { return together(ctx, max(count/16, 2), 1, b.try) }
		}
		times, err := measure()
		medians[b.name] = times.median()
		s.record(b.name+" p50", times.median(), "ms")
		s.record(b.name+" p99", times.quantile(0.99), "ms")
		return err
	})
	s.record("p50 / no sandbox", times.median()/medians.of(noSandboxName), "x", s.on(runtimes.Docker, atMost(0.5))...)
	s.record("docker run / p50", medians.of(dockerRun)/times.median(), "x",
		append(s.on(runtimes.Docker, atLeast(20)), s.on(runtimes.GVisor, atLeast(15))...)...)
	s.record("runsc run / p50", medians.of(runscRun)/times.median(), "x")
	s.record("p99 / p50", times.quantile(0.99)/times.median(), "x", s.on(runtimes.Docker, atMost(3))...)
	return nil
}

func workloads(ctx context.Context, s *stack) error {
	s.Jobs = nil
	for _, each := range []struct {
		name  string
		work  workload
		count int
	}{{"bash echo", bashEcho, 20}, {"numpy import", numpyImport, 10}, {"C++ compile", cppCompile, 5}} {
		worker, err := s.warmWorker(ctx, each.work, "SANDPIT_WARM=none")
		if err != nil {
			return err
		}
		var times sample
		for number := range s.count(each.count) {
			ms, err := s.sandpit(each.work, nil)(ctx, number)
			if err != nil {
				return err
			}
			times = append(times, ms)
			pause(ctx, 2*s.interval())
		}
		s.record(each.name+": Sandpit", times.median(), "ms")
		worker.stop()
		s.eachBaseline(ctx, each.work, each.name+": ", func(b baseline) error {
			times, err := together(ctx, s.count(each.count), 1, b.try)
			s.record(each.name+": "+b.name, times.median(), "ms")
			return err
		})
	}
	return nil
}

// growth checks that ten times the work takes about ten times as long.
func growth(ctx context.Context, s *stack) error {
	work := pythonPrint.reusing()
	if _, err := s.warmWorker(ctx, work, fourSlots); err != nil {
		return err
	}
	few := s.count(300)
	var seconds [3]float64
	// The first round only warms up.
	for round, count := range []int{few, few, 10 * few} {
		var err error
		if seconds[round], err = elapsed(ctx, count, inFlight, s.sandpit(work, nil)); err != nil {
			return err
		}
	}
	s.record(fmt.Sprintf("%d jobs", few), seconds[1], "s")
	s.record("ten times the jobs", seconds[2]/seconds[1], "x", atMost(11))

	var medians [2]float64
	small := min(s.count(3<<20), 6<<20)
	for round, size := range []int{small, 10 * small} {
		job := jobs.Job{Language: "bash", Code: "wc -c < data", Reuse: "bench", Files: []jobs.File{{Path: "data", Base64: make([]byte, size)}}}
		times, err := together(ctx, 7, 1, s.sandpit(func(int) Program { return Program{job, new(fmt.Sprintln(size))} }, nil))
		if err != nil {
			return err
		}
		medians[round] = times.median()
	}
	s.record(fmt.Sprintf("a job with %.3g MiB of files", float64(small)/(1<<20)), medians[0], "ms")
	s.record("ten times the bytes", medians[1]/medians[0], "x", atMost(11))
	return nil
}
