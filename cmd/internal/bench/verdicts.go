package bench

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	busyPerCore = 4
	// nearShare is how much of its time limit the slowest correct program takes on an idle host.
	nearShare = 0.7
)

// knownProgram is Python that is to print its number, with the verdict that it must get.
type knownProgram struct{ kind, code, verdict string }

// fixedWork counts rounds, and not CPU time, as gVisor's clock for that also runs while a program waits.
// Its numbers are among those that Python keeps ready. Making larger ones takes 1.6 times as long in one of every 509 states of the heap.
func fixedWork(rounds int) string {
	return fmt.Sprintf("for _ in range(%d): sum(range(256))\n", rounds)
}

func knownPrograms(timeoutS float64, rounds int) []knownProgram {
	return []knownProgram{
		{"right", "print(n)", "right"},
		{"wrong", "print(n + 1)", "wrong"},
		{"endless", "while True: pass", jobs.ReasonTimeLimit},
		{"sleeping", fmt.Sprintf("import time\ntime.sleep(%g)\nprint(n)", 2*timeoutS), jobs.ReasonTimeLimit},
		{"near", fixedWork(rounds) + "print(n)", "right"},
	}
}

// verdicts runs the same programs on an idle host and on a busy one.
func verdicts(ctx context.Context, s *stack) error {
	if _, err := s.warmWorker(ctx, pythonPrint); err != nil {
		return err
	}
	// A longer limit would be easier to hold. These leave room for what a trivial program takes, which on gVisor varies by 0.2 s.
	timeoutS := 0.4
	if s.Runtime != runtimes.Docker {
		timeoutS = 2
	}
	rounds, err := s.roundsTaking(ctx, nearShare*timeoutS*1000)
	if err != nil {
		return err
	}
	programs := knownPrograms(timeoutS, rounds)
	if err := s.judgeAll(ctx, "idle", programs, timeoutS); err != nil {
		return err
	}
	stop, err := keepBusy(busyPerCore * runtime.NumCPU())
	defer stop()
	if err != nil {
		return err
	}
	return s.judgeAll(ctx, "busy", programs, timeoutS)
}

// roundsTaking finds the work that takes so long alone, by the wall clock.
func (s *stack) roundsTaking(ctx context.Context, ms float64) (int, error) {
	rounds := 40000
	for range 4 {
		times, err := together(ctx, 5, 1, func(ctx context.Context, _ int) (float64, error) {
			result, err := s.succeed(ctx, jobs.Job{Language: "python", Code: fixedWork(rounds)})
			return result.RunMS, err
		})
		if err != nil {
			return 0, err
		}
		// Short work fits in one period's quota, so it is no guide to much longer work.
		rounds = int(math.Ceil(float64(rounds) * min(ms/times.median(), 2)))
	}
	return rounds, nil
}

func (s *stack) judgeAll(ctx context.Context, host string, programs []knownProgram, timeoutS float64) error {
	var mutex sync.Mutex
	var wrong, retried float64
	var nearWall, nearOwn, sleepersStarved sample
	count, stopControl := cmp.Or(s.Samples, s.count(500)), startControl(ctx)
	seconds, err := elapsed(ctx, count, inFlight, func(ctx context.Context, number int) (float64, error) {
		program := programs[number%len(programs)]
		result, err := s.run(ctx, jobs.Job{Language: "python", Code: fmt.Sprintf("n = %d\n%s\n", number, program.code), Limits: jobs.Limits{TimeoutS: timeoutS}})
		if err != nil {
			return 0, err
		}
		verdict, step := result.Reason, jobs.StepResult{}
		if result.Status == jobs.StatusSucceeded {
			verdict = map[bool]string{true: "right", false: "wrong"}[result.Stdout == fmt.Sprintln(number)]
		}
		if len(result.Steps) > 0 {
			step = result.Steps[0]
		}
		mutex.Lock()
		defer mutex.Unlock()
		if retried += float64(max(result.Attempts-1, 0)); verdict != program.verdict {
			if wrong++; s.Progress != nil {
				s.Progress(fmt.Sprintf("%s: %s: a program of the kind %s got %s, after %g ms, of which %g starved", s.suite, host, program.kind, verdict, step.WallMS, step.StarvedMS))
			}
		}
		switch limitMS := 1000 * timeoutS; program.kind {
		case "near":
			nearWall, nearOwn = append(nearWall, step.WallMS/limitMS), append(nearOwn, (step.WallMS-step.StarvedMS)/limitMS)
		case "sleeping":
			sleepersStarved = append(sleepersStarved, step.StarvedMS)
		}
		return 0, nil
	})
	control := stopControl()
	if err != nil {
		return err
	}
	s.record(fmt.Sprintf("%s: of %d programs with %g s each, those with another verdict than their own", host, count, timeoutS), wrong, "programs", atMost(0))
	s.record(host+": tries that were repeated", retried, "tries")
	s.record(host+": near the limit: wall time / limit, median", nearWall.median(), "x")
	s.record(host+": near the limit: less starved time, median", nearOwn.median(), "x")
	s.record(host+": near the limit: less starved time, most", nearOwn.quantile(1), "x")
	s.record(host+": CPU time of fixed work in no sandbox: slowest second / median", control.quantile(1)/control.median(), "x")
	s.record(host+": a sleeper's starved time, median", sleepersStarved.median(), "ms")
	s.record(host+": all of them", seconds, "s")
	return nil
}

// startControl does a little fixed work ten times a second, and gives the CPU time that it took in each second. Where that varies, as on
// a shared host, so does what a program needs, which no clock can make up for.
func startControl(ctx context.Context) (stop func() sample) {
	ctx, cancel := context.WithCancel(ctx)
	taken := make(chan sample)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		threadNS := func() float64 {
			var now unix.Timespec
			_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // Linux has this clock.
			return float64(now.Nano())
		}
		var seconds sample
		numbers, source := make([]int, 8192), rand.New(rand.NewPCG(1, 1))
		for ctx.Err() == nil {
			var tenths sample
			for range 10 {
				began := threadNS()
				for i := range numbers {
					numbers[i] = source.Int()
				}
				slices.Sort(numbers)
				tenths = append(tenths, threadNS()-began)
				pause(ctx, time.Second/10)
			}
			seconds = append(seconds, tenths.median())
		}
		taken <- seconds
	}()
	return func() sample {
		cancel()
		return <-taken
	}
}

// keepBusy starts processes that spin. stop must be called also after an error.
func keepBusy(count int) (stop func(), err error) {
	var started []*exec.Cmd
	for len(started) < count && err == nil {
		spinner := exec.Command("sh", "-c", "while :; do :; done")
		spinner.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		if err = spinner.Start(); err == nil {
			started = append(started, spinner)
		}
	}
	return func() {
		for _, spinner := range started {
			_ = spinner.Process.Kill() // Ctrl-C may have ended it.
			_ = spinner.Wait()
		}
	}, err
}
