package runner

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	goruntime "runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// scripted is a runtime whose programs read from stdin how long to take and what to print. It is also the Room.
type scripted struct {
	runtimes.Runtime
	mutex                    sync.Mutex
	running, most, lendingMB int
}

func (*scripted) Name() string                                   { return runtimes.Docker }
func (*scripted) SandboxStarted(string, runtimes.Spec)           {}
func (*scripted) FindOutage(context.Context, string, bool) error { return nil }

func (s *scripted) Start(context.Context, runtimes.Spec) (runtimes.Sandbox, error) {
	return &scriptedSandbox{runtime: s}, nil
}

func (s *scripted) change(change func()) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	change()
	s.most = max(s.most, s.running)
}

func (s *scripted) TryReserve(mb int) (release func(), ok bool) {
	s.change(func() {
		if ok = mb <= s.lendingMB; ok {
			s.lendingMB -= mb
		}
	})
	return func() { s.change(func() { s.lendingMB += mb }) }, ok
}

type scriptedSandbox struct {
	recorded
	runtime *scripted
	used    bool
}

func (*scriptedSandbox) Load(context.Context, runtimes.Load) error   { return nil }
func (*scriptedSandbox) Resize(context.Context, runtimes.Size) error { return nil }

func (s *scriptedSandbox) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	var ms int
	var printed string
	if _, err := fmt.Sscan(string(exec.Stdin), &ms, &printed); err != nil || s.used || printed == "lost" {
		return runtimes.Outcome{}, errors.New("this sandbox cannot run that")
	}
	s.used = true
	if printed == "flood" {
		full := func() runtimes.Captured {
			return runtimes.Captured{Data: bytes.Repeat([]byte("a\xff"), exec.OutputBytes/2)}
		}
		return runtimes.Outcome{Stdout: full(), Stderr: full()}, nil
	}
	s.runtime.change(func() { s.runtime.running++ })
	defer s.runtime.change(func() { s.runtime.running-- })
	select {
	case <-ctx.Done():
		return runtimes.Outcome{}, ctx.Err()
	case <-time.After(time.Duration(ms) * time.Millisecond):
		return runtimes.Outcome{Stdout: runtimes.Captured{Data: []byte(printed)}, Wall: time.Duration(ms) * time.Millisecond}, nil
	}
}

// scriptedTestMB is what each test of runScripts needs.
const scriptedTestMB = 104

// runScripts must be called in a bubble. Every test expects "right".
func runScripts(ctx context.Context, runtime *scripted, cpus int, stop bool, scripts []string) (result jobs.Result, err error) {
	runner := Runner{Pool: pool.New(pool.Config{Runtimes: []runtimes.Runtime{runtime}}), Health: runtime, Slots: 1, CapacityMB: 4096, Room: runtime, CPUs: cpus}
	poolCtx, stopPool := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = runner.Pool.Run(poolCtx) })
	defer running.Wait()
	defer stopPool()
	step := plan.Step{Kind: jobs.KindRun, Limits: jobs.Limits{MemoryMB: 90, DiskMB: 10, CPUs: 0.5, OutputBytes: 100}}
	made := plan.Plan{Runtime: runtimes.Docker, Steps: []plan.Step{step}, StopOnFailure: stop}
	for i, script := range scripts {
		made.Tests = append(made.Tests, plan.Test{Name: fmt.Sprint(i), Limits: step.Limits, Stdin: []byte(script), Expect: []byte("right")})
	}
	run, err := runner.Run(ctx, Request{Plan: made, OnStart: func() {}, OnStage: func(string) {}}, &result)
	run.Close()
	return result, err
}

func reasons(result jobs.Result) string {
	var all []string
	for _, test := range result.Tests {
		all = append(all, test.Reason)
	}
	return strings.Join(all, ",")
}

func TestAsManyTestsRunAtOnceAsThereIsRoomFor(t *testing.T) {
	for _, c := range []struct{ lendingMB, cpus, most int }{
		{0, 8, 1}, {scriptedTestMB - 1, 8, 1}, {2 * scriptedTestMB, 8, 3}, {4000, 2, 4}, {4000, 0, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			runtime := &scripted{lendingMB: c.lendingMB}
			result, err := runScripts(t.Context(), runtime, c.cpus, false, strings.Split(strings.Repeat(",1000 right", 20)[1:], ","))
			if err != nil || *result.TestsPassed != 20 || result.RunMS != 20_000 || runtime.most != c.most || runtime.lendingMB != c.lendingMB {
				t.Errorf("%+v: %d ran at once, %d passed, and %d MB are left to lend: %v", c, runtime.most, *result.TestsPassed, runtime.lendingMB, err)
			}
		})
	}
}

func TestTheResultDoesNotDependOnWhichTestEndsFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 200 {
		var scripts, want []string
		stop, first, passed := round%2 == 0, -1, 0
		for i := range 1 + random.IntN(9) {
			printed, reason := "right", ""
			if random.IntN(4) == 0 {
				printed, reason = fmt.Sprint("wrong", i), jobs.ReasonWrongAnswer
			}
			switch {
			case stop && first >= 0:
				reason = jobs.ReasonSkipped
			case reason == "":
				passed++
			case first < 0:
				first = i
			}
			scripts, want = append(scripts, fmt.Sprint(1+random.IntN(50), " ", printed)), append(want, reason)
		}
		status, stdout := jobs.StatusSucceeded, "right"
		if first >= 0 {
			status, stdout = jobs.StatusFailed, fmt.Sprint("wrong", first)
		}
		synctest.Test(t, func(t *testing.T) {
			got, err := runScripts(t.Context(), &scripted{lendingMB: 4000}, 2, stop, scripts)
			if err != nil || reasons(got) != strings.Join(want, ",") || *got.TestsPassed != passed || got.Status != status || got.Stdout != stdout || len(got.Steps) != 1 {
				t.Fatalf("%q, stop %v: %v, with %+v", scripts, stop, err, got)
			}
		})
	}
}

func TestAFailureStopsLaterTestsAndAFaultStopsAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		got, err := runScripts(t.Context(), &scripted{lendingMB: 4000}, 2, true, []string{"20 right", "10 wrong", "900000 right"})
		if err != nil || reasons(got) != ",wrong_answer,skipped" || time.Since(began) > time.Minute {
			t.Errorf("after a failure: %s in %v: %v", reasons(got), time.Since(began), err)
		}
		runtime := &scripted{lendingMB: 4000}
		if _, err = runScripts(t.Context(), runtime, 2, false, []string{"900000 right", "1 lost"}); err == nil || time.Since(began) > time.Minute || runtime.lendingMB != 4000 {
			t.Errorf("after a fault: %d MB to lend in %v: %v", runtime.lendingMB, time.Since(began), err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if got, err = runScripts(ctx, &scripted{}, 2, false, []string{"1 right", "900000 right", "1 right"}); err == nil || reasons(got) != ",cancelled,skipped" || *got.TestsPassed != 1 {
			t.Errorf("after a cancel: %s: %v", reasons(got), err)
		}
	})
}

func TestATestsOutputFitsWhatIsReservedForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var before, after goruntime.MemStats
		goruntime.ReadMemStats(&before)
		got, err := runScripts(t.Context(), &scripted{}, 1, false, []string{"1 flood"})
		goruntime.ReadMemStats(&after)
		// A real sandbox holds the streams' tails too.
		const reserved, tails = (scriptedTestMB - 100) << 20, 1 << 20
		if took := after.TotalAlloc - before.TotalAlloc; err != nil || took+tails > reserved {
			t.Errorf("it took %d bytes of %d: %v", took+tails, reserved, err)
		}
		if got.Reason != jobs.ReasonWrongAnswer || len(got.StdoutBase64) != 100 || got.StderrDropped != 1<<20-100 {
			t.Errorf("%s, with %d bytes kept and %d dropped", got.Reason, len(got.StdoutBase64), got.StderrDropped)
		}
	})
}
