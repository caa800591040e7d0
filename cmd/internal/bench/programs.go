package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// Program is a job, with the output that it must give. Where Stdout is nil, it must only succeed.
type Program struct {
	Job    jobs.Job
	Stdout *string
}

// workload gives a different program for each number, so that nothing could be cached.
type workload func(number int) Program

func printing(language, format string) workload {
	return func(number int) Program {
		return Program{jobs.Job{Language: language, Code: fmt.Sprintf(format, number)}, new(fmt.Sprintln(number))}
	}
}

var (
	pythonPrint = printing("python", "print(%d)\n")
	bashEcho    = printing("bash", "echo %d\n")
	numpyImport = printing("python", "import numpy\nprint(numpy.array([%d]).sum())\n")
	cppCompile  = printing("cpp", "#include <iostream>\nint main() { std::cout << %d << std::endl; }\n").unshared()
)

// unshared ends each C++ program with a comment of its own, so that one with the same number is still compiled anew.
func (w workload) unshared() workload {
	return func(number int) Program {
		program := w(number)
		program.Job.Code += "// " + rand.Text() + "\n"
		return program
	}
}

// reusing lets the workload's jobs follow each other in a sandbox with a whole CPU.
func (w workload) reusing() workload {
	return func(number int) Program {
		program := w(number)
		program.Job.Reuse, program.Job.Limits.CPUs = "bench", 1
		return program
	}
}

// main is the workload of the latency and rate suites.
func (s *stack) main() workload {
	if len(s.Jobs) == 0 {
		return pythonPrint
	}
	return func(number int) Program {
		program := s.Jobs[number%len(s.Jobs)]
		// Under its own id, a repeat would be answered from history.
		program.Job.ID, program.Job.Queue = "", ""
		return program
	}
}

func (p Program) check(stdout string) error {
	if p.Stdout != nil && stdout != *p.Stdout {
		return fmt.Errorf("wrong output: got %.100q, want %.100q", stdout, *p.Stdout)
	}
	return nil
}

// stageTimes collects the time of each stage from Sandpit's results, and counts the cold starts.
type stageTimes struct {
	mutex  sync.Mutex
	stages map[string]sample
	cold   int
}

// afterStages is the time outside the stages that a result can know of.
const afterStages = "commit and publish"

func (t *stageTimes) add(result jobs.Result, totalMS float64) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if t.stages == nil {
		t.stages = map[string]sample{}
	}
	for name, ms := range result.StageMS {
		t.stages[name] = append(t.stages[name], ms)
		totalMS -= ms
	}
	t.stages[afterStages] = append(t.stages[afterStages], totalMS)
	if !result.Warm {
		t.cold++
	}
}

// sandpit times a job from its publication to its committed result. It adds the result to stages, unless that is nil.
func (s *stack) sandpit(work workload, stages *stageTimes) trial {
	return func(ctx context.Context, number int) (float64, error) {
		program, began := work(number), time.Now()
		result, err := s.succeed(ctx, program.Job)
		ms := millisecondsSince(began)
		if err != nil {
			return 0, err
		}
		if stages != nil {
			stages.add(result, ms)
		}
		return ms, program.check(result.Stdout)
	}
}
