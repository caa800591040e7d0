package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// testsOutputBytes bounds the output that a result keeps of all its tests together. Each stream gets an equal share.
const testsOutputBytes = 16 << 20

// Room lends memory beyond a job's own reservation, so that more of its tests can run at once.
type Room interface {
	// TryReserve never waits: jobs that hold memory and wait for more could wait for each other.
	TryReserve(mb int) (release func(), ok bool)
}

// cpuTally sums the CPU limits of the tests that a worker runs just now.
type cpuTally struct {
	mutex sync.Mutex
	// used counts thousandths, as fractions that are added and taken away would drift.
	used int
}

// take reports false if the host has no CPU left for the test, unless it must run.
func (t *cpuTally) take(cpus float64, hostCPUs int, must bool) (release func(), ok bool) {
	// Starting a sandbox takes CPU too, however low its limit.
	const least = 250
	share := max(int(cpus*1000), least)
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if !must && t.used+share > hostCPUs*1000 {
		return nil, false
	}
	t.used += share
	return func() {
		t.mutex.Lock()
		defer t.mutex.Unlock()
		t.used -= share
	}, true
}

// stepsBeforeTests are those that run once: all, unless tests take the place of the last.
func (r Request) stepsBeforeTests() []plan.Step {
	if len(r.Tests) > 0 {
		return r.Steps[:len(r.Steps)-1]
	}
	return r.Steps
}

// onlyTests reports whether the tests can start from the job's files, with no sandbox before theirs.
func (r Request) onlyTests() bool {
	return len(r.stepsBeforeTests()) == 0 && r.Origin == nil && len(r.Artifacts) == 0 && !r.KeepWorkspace
}

// testMB is the memory that a test can hold in its sandbox, and that its output can take in the worker.
func (r Request) testMB(test plan.Test, carriedMB int) int {
	// Each of two streams is read as a head and half as much of a tail, into buffers that grow by a quarter.
	// What output_bytes keeps of each is held as bytes, and as text of up to twice their size.
	outputBytes := 4*comparedBytes(test) + 6*test.Limits.OutputBytes
	return r.filesMB(carriedMB, test.Limits.DiskMB) + test.Limits.MemoryMB + len(test.Stdin)>>20 + outputBytes>>20
}

// comparedBytes is how much of a test's output the worker reads. Whatever output_bytes says, it leaves room for more
// white space and longer numbers than expected. The guest is told the figure, so it is rounded to say little of the answer.
func comparedBytes(test plan.Test) int {
	const least, large = 1 << 20, 16 << 20
	if test.Expect == nil {
		return test.Limits.OutputBytes
	}
	room := least
	for room < min(8*len(test.Expect), large) || room < 2*len(test.Expect) {
		room *= 2
	}
	return max(room, test.Limits.OutputBytes)
}

// listTests enters every test as skipped, so that a result names them all however the job ends.
func (r *Run) listTests() {
	if len(r.request.Tests) == 0 {
		return
	}
	r.result.Tests, r.result.TestsPassed = make([]jobs.TestResult, len(r.request.Tests)), new(0)
	for i, test := range r.request.Tests {
		r.result.Tests[i] = skipped(test)
	}
}

func skipped(test plan.Test) jobs.TestResult {
	return jobs.TestResult{Name: test.Name, Status: jobs.StatusCancelled, Reason: jobs.ReasonSkipped}
}

// runTests runs each test as a small run of its own, from a copy of what the steps have left.
func (r *Run) runTests(ctx context.Context) error {
	if len(r.request.Tests) == 0 || !r.reachedTests() {
		return nil
	}
	suite := &suite{run: r, decisive: testEnd{index: -1}, ended: make(chan testEnd), stops: map[int]context.CancelFunc{}}
	defer suite.built.Close()
	if r.sandbox != nil {
		if err := r.saveBuilt(ctx, &suite.built); errors.Is(err, errUnmovable) {
			r.conclude(verdict{jobs.StatusFailed, jobs.ReasonDiskFull, fmt.Sprintf("Before the tests %v.", err)})
			return nil
		} else if err != nil {
			return err
		}
		r.releaseSandbox(r.request.ReuseKey != "" && !r.hitLimit)
		r.request.OnStage("load")
	}
	if r.egress == nil && r.request.Steps[len(r.request.Steps)-1].Online() {
		// The limits on traffic are for the whole job.
		r.egress = r.runner.Proxy.Session(r.request.OperatorAllow)
	}
	err := suite.runAll(ctx)
	r.request.OnStage("exec")
	suite.conclude()
	return err
}

// reachedTests reports whether the steps before the tests have ended so that the job goes on.
func (r *Run) reachedTests() bool {
	steps := r.request.stepsBeforeTests()
	if len(steps) == 0 {
		return true
	}
	last := len(steps) - 1
	return r.sandbox != nil && len(r.result.Steps) == len(steps) && (r.result.Steps[last].Status == jobs.StatusSucceeded || steps[last].ContinueOnFailure)
}

// saveBuilt copies the workspace out. It stays uncompressed, as every test reads it.
// Of an overlaid sandbox it copies nothing: each test gets its changes as layers, under a private one of its own.
func (r *Run) saveBuilt(ctx context.Context, to *spool.Spool) error {
	last := r.request.Steps[max(len(r.request.Steps)-2, 0)]
	limit := r.moveLimit(last)
	ctx, cancel := r.beginTransfer(ctx)
	defer cancel()
	if r.request.overlaid() {
		return r.handOn(ctx, limit)
	}
	if err := r.sandbox.Export(ctx, to, limit); err != nil {
		return explainExport(err, limit)
	}
	r.request.CarriedEntries = countEntries(to.Section(0))
	next := r.request.Steps[len(r.request.Steps)-1]
	for _, test := range r.request.Tests {
		next.Limits = test.Limits
		if err := r.checkRoomToCarry(last, next); err != nil {
			return err
		}
	}
	return nil
}

// suite is the tests of one run. Only runAll's goroutine changes it.
type suite struct {
	run *Run
	// built is the workspace that each test starts from. If it is empty, that is the request's layers and files.
	built spool.Spool
	// spareMB is the part of the job's own reservation that no test holds.
	spareMB int
	// stops has an entry for each test that runs.
	stops map[int]context.CancelFunc
	ended chan testEnd
	// decisive is the first test that did not pass, or else the last that did. The job's status and output are its.
	decisive testEnd
}

// testEnd is what became of one test. Its result has one step, unless an error came first.
type testEnd struct {
	index   int
	result  jobs.Result
	started bool
	err     error
	// ownMB is what it held of the job's reservation.
	ownMB int
}

func (e testEnd) failed() bool { return e.index >= 0 && e.result.Status != jobs.StatusSucceeded }

// runAll starts the tests in order, as many at a time as there is room for. It returns once none runs.
func (s *suite) runAll(ctx context.Context) (err error) {
	r := s.run
	ctx, stopAll := context.WithCancel(ctx)
	defer stopAll()
	s.spareMB = min(r.request.PeakMB(), r.runner.CapacityMB)
	for next := 0; ; {
		for err == nil && next < s.wanted() && s.start(ctx, next) {
			next++
		}
		if len(s.stops) == 0 {
			return err
		}
		end := <-s.ended
		s.stops[end.index]()
		delete(s.stops, end.index)
		s.spareMB, r.Started = s.spareMB+end.ownMB, r.Started || end.started
		if end.index >= s.wanted() {
			continue
		}
		if end.err != nil && err == nil {
			err = end.err
			stopAll()
		}
		s.record(end)
		for index, stop := range s.stops {
			if index >= s.wanted() {
				stop()
			}
		}
	}
}

// wanted is how many of the tests still count.
func (s *suite) wanted() int {
	if s.run.request.StopOnFailure && s.decisive.failed() {
		return s.decisive.index + 1
	}
	return len(s.run.request.Tests)
}

// start reports false if the test has no room just now. One that would run alone always has, as the job reserved for that.
func (s *suite) start(ctx context.Context, index int) bool {
	r := s.run
	test, alone := r.request.Tests[index], len(s.stops) == 0
	releaseCPU, ok := r.runner.testCPUs.take(test.Limits.CPUs, r.runner.CPUs, alone)
	if !ok {
		return false
	}
	needMB := r.request.testMB(test, int((r.workspaceBytes+int64(r.request.CarriedEntries)*runtimes.EntryBytes)>>20))
	ownMB, releaseMemory := min(needMB, s.spareMB), func() {}
	if ownMB < needMB && !alone {
		if releaseMemory, ok = r.runner.Room.TryReserve(needMB - ownMB); !ok {
			releaseCPU()
			return false
		}
	}
	s.spareMB -= ownMB
	ctx, s.stops[index] = context.WithCancel(ctx)
	own := s.newRun(test)
	go func() {
		err := s.runTest(ctx, own, test)
		releaseMemory()
		releaseCPU()
		s.ended <- testEnd{index: index, result: *own.result, started: own.Started, err: err, ownMB: ownMB}
	}()
	return true
}

// newRun gives a run whose one step is the test's. It knows nothing of what is expected, and has no live output.
func (s *suite) newRun(test plan.Test) *Run {
	r, step := s.run, s.run.request.TestStep(test)
	step.Limits.OutputBytes = comparedBytes(test)
	request := r.request
	request.Steps, request.Tests = []plan.Step{step}, nil
	request.OnStage, request.OnOutput = func(string) {}, func(int, bool, []byte) {}
	return &Run{runner: r.runner, request: request, result: &jobs.Result{}, egress: r.egress, workspaceBytes: r.workspaceBytes}
}

func (s *suite) runTest(ctx context.Context, own *Run, test plan.Test) (err error) {
	var problem string
	// The whole output is compared and cut at once, so that only what is kept is ever copied.
	own.onOutcome = func(outcome *runtimes.Outcome) {
		problem = wrongOutput(own.request.Check, outcome.Stdout, test.Expect)
		outcome.Stdout, outcome.Stderr = clip(outcome.Stdout, test.Limits.OutputBytes), clip(outcome.Stderr, test.Limits.OutputBytes)
	}
	if s.built.Size() == 0 {
		err = own.loadInput(ctx, own.request.Steps[0])
	} else {
		own.sandbox, err = own.openSandbox(ctx, own.request.Steps[0], func(ctx context.Context, sandbox *pool.Lease) error {
			own.result.Reused = sandbox.Reused
			return loadBuilt(ctx, sandbox, s.built.Section(0))
		})
	}
	if err == nil {
		err = own.runStep(ctx, 0, own.request.Steps[0])
	}
	// A sandbox that cannot be reused goes at once, as the next test takes its memory.
	own.releaseSandbox(err == nil && !own.hitLimit && own.request.ReuseKey != "")

	result := own.result
	if len(result.Steps) == 0 {
		return err
	}
	step := &result.Steps[0]
	if step.Status == jobs.StatusSucceeded && problem != "" {
		step.Status, step.Reason, result.Message = jobs.StatusFailed, jobs.ReasonWrongAnswer, "The output is wrong: "+problem+"."
	}
	step.Limits = test.Limits
	result.Status, result.Reason = step.Status, step.Reason
	return err
}

// wrongOutput is empty if the output is as expected, or if any will do.
func wrongOutput(check jobs.Check, stdout runtimes.Captured, expect []byte) string {
	switch {
	case expect == nil:
		return ""
	case stdout.Dropped > 0:
		return fmt.Sprintf("at %d bytes, it is far longer than expected", int64(len(stdout.Data))+stdout.Dropped)
	}
	return difference(check, stdout.Data, expect)
}

func loadBuilt(ctx context.Context, sandbox *pool.Lease, archive io.Reader) error {
	err := sandbox.Load(ctx, runtimes.Load{Archive: archive})
	if refused, ok := errors.AsType[*runtimes.LoadError](err); ok {
		return final{&jobs.InvalidError{Field: "tests", Problem: fmt.Sprintf("the workspace cannot be copied for them: %.300s", refused.Problem)}}
	}
	return err
}

// record enters a test in the job's result.
func (s *suite) record(end testEnd) {
	if len(end.result.Steps) == 0 {
		return
	}
	job, step := s.run.result, end.result.Steps[0]
	stdout, stderr := captures(end.result.Output)
	share := testsOutputBytes / 2 / len(job.Tests)
	job.Tests[end.index] = jobs.TestResult{
		Name: job.Tests[end.index].Name, Passed: step.Status == jobs.StatusSucceeded, Status: step.Status, Reason: step.Reason, Message: end.result.Message,
		ExitCode: step.ExitCode, Signal: step.Signal, Output: newOutput(clip(stdout, share), clip(stderr, share)),
		WallMS: step.WallMS, CPUMS: step.CPUMS, StarvedMS: step.StarvedMS, PeakMemoryMB: step.PeakMemoryMB,
	}
	if job.Reused = job.Reused || end.result.Reused; end.index == 0 && job.Image == "" {
		job.Warm, job.Image = end.result.Warm, end.result.Image
	}
	switch before := s.decisive; {
	case end.failed() && (!before.failed() || end.index < before.index), !before.failed() && end.index > before.index:
		s.decisive = end
	}
}

// conclude sums the tests up, and makes the decisive one the job's last step.
func (s *suite) conclude() {
	job, tests := s.run.result, s.run.request.Tests
	// What later tests had done by the time of a failure is left out, so that the result does not depend on timing.
	for i := s.wanted(); i < len(tests); i++ {
		job.Tests[i] = skipped(tests[i])
	}
	if s.decisive.index < 0 {
		return
	}
	decisive := s.decisive.result
	if count := len(job.Steps); count > 0 {
		job.Steps[count-1].Output = earlierOutput(job)
	}
	job.Steps = slices.Concat(job.Steps, decisive.Steps)
	job.Status, job.Reason, job.Message = decisive.Status, decisive.Reason, ""
	job.ExitCode, job.Signal, job.Output = decisive.ExitCode, decisive.Signal, decisive.Output
	if s.decisive.failed() {
		job.Message = fmt.Sprintf("Test %q did not pass. %s", tests[s.decisive.index].Name, decisive.Message)
	}
	for _, test := range job.Tests {
		if test.Passed {
			*job.TestsPassed++
		}
		job.RunMS, job.CPUMS, job.PeakMemoryMB = job.RunMS+test.WallMS, job.CPUMS+test.CPUMS, max(job.PeakMemoryMB, test.PeakMemoryMB)
	}
	job.RunMS, job.CPUMS = math.Round(job.RunMS*1000)/1000, math.Round(job.CPUMS*1000)/1000
}
