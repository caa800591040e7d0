package bench

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

var pythonTrue = workload(func(int) Program {
	return Program{Job: jobs.Job{Language: "python", Command: jobs.Command{Argv: []string{"true"}}}}
})

// inSandbox runs a job in a live sandbox, and checks its output.
func (s *stack) inSandbox(ctx context.Context, id string, job jobs.Job, stdout string) error {
	job.Sandbox = id
	result, err := s.succeed(ctx, job)
	if err != nil {
		return err
	}
	return Program{Stdout: &stdout}.check(result.Stdout)
}

// createAndRun times a new sandbox up to its first job's result.
func (s *stack) createAndRun(ctx context.Context, sandbox jobs.Sandbox, job jobs.Job, stdout string) (id string, ms float64, err error) {
	began := time.Now()
	state, err := s.broker.Sandboxes().Create(ctx, sandbox)
	if err == nil {
		err = s.inSandbox(ctx, state.ID, job, stdout)
	}
	return state.ID, millisecondsSince(began), err
}

// briefly is a trial of createAndRun, whose sandbox then ends.
func (s *stack) briefly(sandbox jobs.Sandbox, job jobs.Job, stdout string) trial {
	return func(ctx context.Context, _ int) (float64, error) {
		id, ms, err := s.createAndRun(ctx, sandbox, job, stdout)
		if err == nil {
			_, err = s.broker.Sandboxes().End(ctx, jobs.DefaultQueue, id)
		}
		return ms, err
	}
}

// apart runs trials one after the other, with time between them for the pool to fill.
func (s *stack) apart(ctx context.Context, count int, try trial) (sample, error) {
	return together(ctx, s.count(count), 1, func(ctx context.Context, number int) (float64, error) {
		pause(ctx, 2*s.interval())
		return try(ctx, number)
	})
}

// liveCosts compares a live sandbox's start and its commands with Docker's.
func liveCosts(ctx context.Context, s *stack) error {
	worker, err := s.warmWorker(ctx, pythonTrue)
	if err != nil {
		return err
	}
	python, doNothing := jobs.Sandbox{Language: "python"}, pythonTrue(0).Job
	// The pool keeps a kind of sandbox ready from its third use on.
	if _, err := s.apart(ctx, 4, s.briefly(python, doNothing, "")); err != nil {
		return err
	}
	created, err := s.apart(ctx, 30, s.briefly(python, doNothing, ""))
	if err != nil {
		return err
	}
	run, err := together(ctx, s.count(10), 1, s.withoutSandpit(pythonTrue, s.dockerRun))
	if err != nil {
		return err
	}
	s.record("create, to the first command's result", created.median(), "ms")
	s.record(dockerRun, run.median(), "ms")
	s.record("create / docker run", created.median()/run.median(), "x", atMost(0.1))

	id, _, err := s.createAndRun(ctx, python, doNothing, "")
	if err != nil {
		return err
	}
	commands, err := paced(ctx, s.count(100), s.interval()/2, func(ctx context.Context, _ int) (float64, error) {
		began := time.Now()
		err := s.inSandbox(ctx, id, doNothing, "")
		return millisecondsSince(began), err
	})
	if err != nil {
		return err
	}
	launch, stop, err := s.dockerExec(ctx, pythonTrue)
	if err != nil {
		return err
	}
	execs, err := together(ctx, s.count(20), 1, s.withoutSandpit(pythonTrue, launch))
	if stop(); err != nil {
		return err
	}
	s.record("true in a live sandbox, recorded", commands.median(), "ms")
	s.record("docker exec", execs.median(), "ms")
	s.record("command / docker exec", commands.median()/execs.median(), "x", atMost(0.2))

	if s.Runtime == runtimes.GVisor {
		if err := s.forkCosts(ctx, id, run.median()); err != nil {
			return err
		}
	}
	return s.largeFile(ctx, id, worker)
}

// forkCosts times a resume and a fork up to the result of a cell that needs the memory.
func (s *stack) forkCosts(ctx context.Context, id string, dockerRunMS float64) error {
	control := s.broker.Sandboxes()
	cell := func(code string) jobs.Job { return jobs.Job{Context: "main", Code: code} }
	if err := s.inSandbox(ctx, id, cell("import numpy\nx = numpy.arange(10)"), ""); err != nil {
		return err
	}
	var pauses sample
	resumes, err := s.apart(ctx, 7, func(ctx context.Context, _ int) (float64, error) {
		began := time.Now()
		if _, err := control.Pause(ctx, jobs.DefaultQueue, id, false); err != nil {
			return 0, err
		}
		pauses = append(pauses, millisecondsSince(began))
		pause(ctx, 2*s.interval())
		began = time.Now()
		err := s.inSandbox(ctx, id, cell("print(x.sum())"), "45\n")
		return millisecondsSince(began), err
	})
	if err != nil {
		return err
	}
	snapshot, err := control.Snapshot(ctx, jobs.DefaultQueue, id, "")
	if err != nil {
		return err
	}
	forks, err := s.apart(ctx, 7, s.briefly(jobs.Sandbox{From: snapshot.ID}, cell("print(x.sum())"), "45\n"))
	s.record("pause, with numpy loaded", pauses.median(), "ms")
	s.record("resume, to a cell's result", resumes.median(), "ms")
	s.record("resume / docker run", resumes.median()/dockerRunMS, "x", atMost(1))
	s.record("fork, to a cell's result", forks.median(), "ms")
	s.record("fork / docker run", forks.median()/dockerRunMS, "x", atMost(1))
	return err
}

// largeFile writes a file and reads it back, first a tenth of it, to show that the worker's memory does not grow with it.
func (s *stack) largeFile(ctx context.Context, id string, worker *process) error {
	files := s.broker.SandboxIO(jobs.DefaultQueue, id).Files("")
	var peaks sample
	for _, megabytes := range []int{s.count(100), s.count(1000)} {
		sent, received, began := sha256.New(), sha256.New(), time.Now()
		if _, err := files.Write(ctx, "large", 0, io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), int64(megabytes)<<20), sent)); err != nil {
			return err
		}
		s.record(fmt.Sprintf("writing %d MB", megabytes), float64(megabytes)/time.Since(began).Seconds(), "MB/s")
		began = time.Now()
		content, err := files.Read(ctx, "large")
		if err != nil {
			return err
		}
		_, err = io.Copy(received, content)
		if err = errors.Join(err, content.Close()); err != nil {
			return err
		}
		if !bytes.Equal(sent.Sum(nil), received.Sum(nil)) {
			return errors.New("a file came back changed")
		}
		s.record(fmt.Sprintf("reading %d MB", megabytes), float64(megabytes)/time.Since(began).Seconds(), "MB/s")
		peaks = append(peaks, worker.peakMB())
	}
	s.record("the worker's peak", peaks[1], "MB")
	s.record("that / its peak after a tenth", peaks[1]/peaks[0], "x", atMost(1.25))
	return nil
}

// idleSandboxes measures what live sandboxes cost while each has a shell that waits.
func idleSandboxes(ctx context.Context, s *stack) error {
	worker, err := s.warmWorker(ctx, pythonPrint, fourSlots, "SANDPIT_SANDBOX_OVERCOMMIT=100")
	if err != nil {
		return err
	}
	// The rate is taken before and after too, so that a change in the machine's speed meets both sides.
	jobRate := func() (float64, error) {
		return sustained(ctx, inFlight, s.window(12*time.Second), s.sandpit(pythonPrint, nil))
	}
	before, err := jobRate()
	if err != nil {
		return err
	}
	pause(ctx, s.window(5*time.Second))
	first, err := s.spawnerProcesses(ctx)
	if err != nil {
		return err
	}
	memoryMB := func(pids []int) float64 { return totalMB(pids, "Pss:") + worker.residentMB() + kernelMB() }
	ids, emptyMB := make([]string, s.count(200)), memoryMB(first.all)
	if _, err := together(ctx, len(ids), 2, func(ctx context.Context, number int) (ms float64, err error) {
		ids[number], ms, err = s.createAndRun(ctx, jobs.Sandbox{Language: "python"}, jobs.Job{Language: "bash", Context: "shell", Code: fmt.Sprint("n=", number)}, "")
		return ms, err
	}); err != nil {
		return err
	}
	pause(ctx, s.window(15*time.Second))
	full, err := s.spawnerProcesses(ctx)
	if err != nil {
		return err
	}
	pids, window := append(full.all, worker.cmd.Process.Pid), s.window(20*time.Second)
	cpuBefore := cpuSeconds(pids)
	pause(ctx, window)
	s.record(fmt.Sprintf("%d idle sandboxes, with their worker and spawner", len(ids)), 100*(cpuSeconds(pids)-cpuBefore)/window.Seconds(), "% of a core", s.on(runtimes.Docker, atMost(5))...)
	s.record("each, with the worker's and the kernel's part", (memoryMB(full.all)-emptyMB)/float64(len(ids)), "MB", s.on(runtimes.Docker, atMost(10))...)
	beside, err := jobRate()
	if err != nil {
		return err
	}
	// A sandbox that has lost its shell would look small.
	for number, id := range ids {
		if err := s.inSandbox(ctx, id, jobs.Job{Language: "bash", Context: "shell", Code: "echo $n"}, fmt.Sprintln(number)); err != nil {
			return err
		}
		if _, err := s.broker.Sandboxes().End(ctx, jobs.DefaultQueue, id); err != nil {
			return err
		}
	}
	pause(ctx, s.window(5*time.Second))
	after, err := jobRate()
	s.record("jobs beside them", beside, "jobs/s")
	s.record("that / the rate before and after", 2*beside/(before+after), "x", s.on(runtimes.Docker, atLeast(0.9))...)
	return err
}

// cpuSeconds sums the time that the processes' threads have run for.
func cpuSeconds(pids []int) (total float64) {
	for _, pid := range pids {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid)) // One that has gone counts for nothing.
		for _, thread := range threads {
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name()))
			first, _, _ := bytes.Cut(text, []byte(" "))
			nanoseconds, _ := strconv.ParseFloat(string(first), 64)
			total += nanoseconds / 1e9
		}
	}
	if total == 0 {
		return math.NaN() // The kernel keeps no such figures.
	}
	return total
}
