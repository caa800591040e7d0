package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// fileAccess times itself, so that the interpreter's start is left out.
const fileAccess = `import os, time
began, block = time.perf_counter(), b"x" * 16384
for i in range(1000):
    with open(f"f{i}", "wb") as f: f.write(block)
for i in range(1000):
    with open(f"f{i}", "rb") as f: assert f.read() == block
    os.stat(f"f{i}"); os.remove(f"f{i}")
print((time.perf_counter() - began) * 1000)
`

// published are figures for each kind of sandbox on other hardware, which a warm one must stay below.
var published = map[string]struct{ startMS, memoryMB float64 }{
	runtimes.Native: {4, 12}, runtimes.Docker: {180, 45}, runtimes.GVisor: {450, 95}, runtimes.MicroVM: {820, 180},
}

// compareRuntimes drives each runtime directly, with no queue and no pool.
func compareRuntimes(ctx context.Context, s *stack) error {
	fileTimes := figures{}
	for _, candidate := range s.Runtimes {
		name, first := candidate.Runtime.Name(), len(s.report.Figures)
		made, err := s.plan(pythonPrint(0))
		if err != nil {
			return err
		}
		bench := runtimeBench{stack: s, runtime: candidate.Runtime, brief: candidate.Caveat != "", step: made.Steps[0], spec: made.Spec(made.Steps[0], 0)}
		if err := bench.startAndStop(ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if err := bench.idle(ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if fileTimes[name], err = bench.files(ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		s.record(name+": file access", fileTimes[name], "ms")
		s.record(name+": file overhead", 100*(fileTimes[name]/fileTimes.of(runtimes.Native)-1), "%")
		for i := first; i < len(s.report.Figures); i++ {
			s.report.Figures[i].Note += candidate.Caveat
		}
	}
	return nil
}

type runtimeBench struct {
	*stack
	runtime runtimes.Runtime
	// brief is set for a runtime that is too slow for many loops.
	brief bool
	step  plan.Step
	spec  runtimes.Spec
}

// start starts a sandbox as the pool does. Whoever uses it gives it its size first.
func (b runtimeBench) start(ctx context.Context) (runtimes.Sandbox, error) {
	if resizing, resizes := b.runtime.(runtimes.Resizing); resizes {
		b.spec = resizing.Generalize(b.spec)
	}
	return b.runtime.Start(ctx, b.spec)
}

func (b runtimeBench) python(ctx context.Context, sandbox runtimes.Sandbox, code string) (string, error) {
	if err := sandbox.Resize(ctx, b.spec.Size); err != nil {
		return "", err
	}
	if err := sandbox.Load(ctx, runtimes.Load{Files: []runtimes.File{{Path: "main.py", Content: []byte(code)}}}); err != nil {
		return "", err
	}
	return execute(ctx, sandbox, runtimes.Exec{Argv: b.step.Argv, Env: b.step.Env})
}

// execute gives the stdout of a command that must succeed.
func execute(ctx context.Context, sandbox runtimes.Sandbox, exec runtimes.Exec) (string, error) {
	exec.Timeout, exec.OutputBytes = 2*time.Minute, 4096
	outcome, err := sandbox.Exec(ctx, exec)
	if err == nil && (outcome.ExitCode != 0 || outcome.Signal != "") {
		err = fmt.Errorf("the program failed: %s %s", outcome.Signal, lastLine(string(outcome.Stderr.Data)))
	}
	return string(outcome.Stdout.Data), err
}

func destroy(ctx context.Context, sandbox runtimes.Sandbox) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	return sandbox.Destroy(ctx)
}

// awaitInterpreter lets a sandbox finish starting its interpreter, as it would while it waits in the pool.
func (b runtimeBench) awaitInterpreter(ctx context.Context, startMS float64) {
	pause(ctx, time.Duration(max(startMS, 150)*float64(time.Millisecond)))
}

func (b runtimeBench) startAndStop(ctx context.Context) error {
	loops := b.count(20)
	if b.brief {
		loops = b.count(4)
	}
	var cold, warm, teardown sample
	// The first loop prepares volumes and disks, and is not counted.
	for loop := range cmp.Or(b.Loops, loops) + 1 {
		began := time.Now()
		sandbox, err := b.start(ctx)
		if err != nil {
			return err
		}
		cold = append(cold, millisecondsSince(began))
		b.awaitInterpreter(ctx, min(cold[loop], 3000))

		program := pythonPrint(loop)
		began = time.Now()
		stdout, err := b.python(ctx, sandbox, program.Job.Code)
		warm = append(warm, millisecondsSince(began))

		began = time.Now()
		if err := cmp.Or(errors.Join(err, destroy(ctx, sandbox)), program.check(stdout)); err != nil {
			return err
		}
		teardown = append(teardown, millisecondsSince(began))
	}
	b.record(b.runtime.Name()+": cold start", cold[1:].median(), "ms")
	b.record(b.runtime.Name()+": Python's print, warm", warm[1:].median(), "ms")
	b.record(b.runtime.Name()+": teardown, off the job's path", teardown[1:].median(), "ms")
	return nil
}

// idle measures sandboxes that wait as in a pool: their memory, and how soon each then runs a command.
func (b runtimeBench) idle(ctx context.Context) (err error) {
	name, before := b.runtime.Name(), processIDs()
	sandboxes := make([]runtimes.Sandbox, min(b.count(8), 8))
	var startMS float64
	for i := range sandboxes {
		began := time.Now()
		if sandboxes[i], err = b.start(ctx); err != nil {
			return err
		}
		startMS = millisecondsSince(began)
		defer func() { err = errors.Join(err, destroy(ctx, sandboxes[i])) }()
	}
	b.awaitInterpreter(ctx, 2*startMS)
	b.record(name+": idle sandbox", newProcessesMB(before)/float64(len(sandboxes)), "MB", atMost(published[name].memoryMB))

	times, err := together(ctx, len(sandboxes), 1, func(ctx context.Context, i int) (float64, error) {
		began := time.Now()
		if err := sandboxes[i].Resize(ctx, b.spec.Size); err != nil {
			return 0, err
		}
		_, err := execute(ctx, sandboxes[i], runtimes.Exec{Argv: []string{"true"}})
		return millisecondsSince(began), err
	})
	b.record(name+": warm start", times.median(), "ms", atMost(published[name].startMS))
	return err
}

func (b runtimeBench) files(ctx context.Context) (float64, error) {
	// With half a CPU, throttling would pass for the cost of files.
	b.spec.Size.CPUs = 1
	times, err := together(ctx, b.count(3), 1, func(ctx context.Context, _ int) (float64, error) {
		sandbox, err := b.start(ctx)
		if err != nil {
			return 0, err
		}
		stdout, err := b.python(ctx, sandbox, fileAccess)
		if err := errors.Join(err, destroy(ctx, sandbox)); err != nil {
			return 0, err
		}
		return strconv.ParseFloat(strings.TrimSpace(stdout), 64)
	})
	return times.median(), err
}
