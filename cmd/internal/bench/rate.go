package bench

import (
	"context"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// atOnce is the worker's slots, and how many of a baseline run together.
	atOnce = 4
	// inFlight keeps a job waiting for each slot that comes free.
	inFlight = 4 * atOnce
)

var fourSlots = fmt.Sprint("SANDPIT_SLOTS=", atOnce)

func rate(ctx context.Context, s *stack) error {
	work, window := s.main(), s.window(21*time.Second)
	fresh, err := s.sandpitRate(ctx, "Sandpit, fresh sandboxes", work, window)
	if err != nil {
		return err
	}
	reuse, err := s.sandpitRate(ctx, "Sandpit, reuse", work.reusing(), window)
	if err != nil {
		return err
	}
	rates := figures{}
	s.eachBaseline(ctx, work, "", func(b baseline) (err error) {
		rates[b.name], err = s.recordRate(ctx, b.name, atOnce, window/2, b.try)
		return err
	})
	s.record("fresh / no sandbox", fresh/rates.of(noSandboxName), "x", s.on(runtimes.Docker, atLeast(0.75))...)
	s.record("fresh / go-judge", fresh/rates.of(goJudge), "x", s.on(runtimes.Docker, above(1))...)
	s.record("fresh / docker run", fresh/rates.of(dockerRun), "x", s.on(runtimes.GVisor, atLeast(2))...)
	s.record("fresh / runsc run", fresh/rates.of(runscRun), "x")
	s.record("reuse / no sandbox", reuse/rates.of(noSandboxName), "x", s.on(runtimes.Docker, atLeast(1))...)
	s.record("reuse / go-judge", reuse/rates.of(goJudge), "x", s.on(runtimes.Docker, above(1))...)
	s.record("reuse / docker run", reuse/rates.of(dockerRun), "x", s.on(runtimes.GVisor, atLeast(10))...)
	if len(s.Jobs) > 0 {
		return nil
	}
	return s.numpyRate(ctx, window)
}

func (s *stack) numpyRate(ctx context.Context, window time.Duration) error {
	fresh, err := s.sandpitRate(ctx, "numpy: Sandpit, fresh sandboxes", numpyImport, window)
	if err != nil {
		return err
	}
	name, try := "numpy: "+noSandboxName, s.withoutSandpit(numpyImport, noSandbox)
	if _, lacking := try(ctx, 0); lacking != nil {
		if try, err = s.fromImage(ctx, numpyImport); err != nil {
			s.omit(name, fmt.Sprintf("%v, and %v", lacking, err))
			return nil
		}
		name += ", the image's Python"
	}
	bare, err := s.recordRate(ctx, name, atOnce, window/2, try)
	s.record("numpy: fresh / no sandbox", fresh/bare, "x", s.on(runtimes.Docker, atLeast(3))...)
	return err
}

func (s *stack) sandpitRate(ctx context.Context, name string, work workload, window time.Duration) (float64, error) {
	worker, err := s.warmWorker(ctx, work, fourSlots)
	if err != nil {
		return 0, err
	}
	defer worker.stop()
	return s.recordRate(ctx, name, inFlight, window, s.sandpit(work, nil))
}

// recordRate records a sustained rate, and the CPU that the whole host spends for each job in the time that is counted.
func (s *stack) recordRate(ctx context.Context, name string, width int, window time.Duration, try trial) (float64, error) {
	busyCPUs := make(chan float64, 1)
	go func() {
		pause(ctx, uncounted(window))
		began, before := time.Now(), hostCPUSeconds()
		pause(ctx, window-uncounted(window))
		busyCPUs <- (hostCPUSeconds() - before) / time.Since(began).Seconds()
	}()
	perSecond, err := sustained(ctx, width, window, try)
	if err != nil {
		return math.NaN(), err
	}
	s.record(name, perSecond, "jobs/s")
	s.record(name+": the host's CPU for each job", 1000*<-busyCPUs/perSecond, "ms")
	return perSecond, nil
}

func hostCPUSeconds() float64 {
	text, _ := os.ReadFile("/proc/stat")
	return busySeconds(string(text))
}

// busySeconds reads /proc/stat, which counts in hundredths of a second. Time that a hypervisor took is left out.
func busySeconds(stat string) float64 {
	var user, nice, system, idle, waiting, interrupts, softInterrupts float64
	if _, err := fmt.Sscanf(stat, "cpu %f %f %f %f %f %f %f", &user, &nice, &system, &idle, &waiting, &interrupts, &softInterrupts); err != nil {
		return math.NaN()
	}
	return (user + nice + system + interrupts + softInterrupts) / 100
}

var oneCPUSecond = printing("python", "import time\nend = time.process_time() + 1\nwhile time.process_time() < end: sum(range(10000))\nprint(%d)\n")

// timeouts shows whether Sandpit's own work takes CPU from jobs. At the default half CPU, each has half a second to spare.
func timeouts(ctx context.Context, s *stack) error {
	if _, err := s.warmWorker(ctx, pythonPrint); err != nil {
		return err
	}
	const rounds = 3
	count, total := s.count(20), 0.0
	for range rounds {
		late, err := together(ctx, count, count, func(ctx context.Context, number int) (float64, error) {
			program := oneCPUSecond(number)
			program.Job.Limits.TimeoutS = 2.5
			result, err := s.run(ctx, program.Job)
			switch {
			case err != nil:
				return 0, err
			case result.Status == jobs.StatusTimeout:
				return 1, nil
			case result.Status != jobs.StatusSucceeded:
				return 0, fmt.Errorf("a job ended as %s: %s", result.Status, result.Message)
			}
			return 0, program.check(result.Stdout)
		})
		if err != nil {
			return err
		}
		total += late.sum()
		pause(ctx, s.window(3*time.Second))
	}
	var none []target
	if s.Runtime == runtimes.Docker {
		none = append(none, atMost(0))
	}
	s.record(fmt.Sprintf("of %d jobs that need 1 s of CPU, those that ran out of 2.5 s", rounds*count), total, "jobs", none...)
	return nil
}
