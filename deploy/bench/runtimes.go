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

// compareRuntimes drives each runtime directly, with no queue and no pool.
func compareRuntimes(ctx context.Context, l *lab) error {
	fileTimes := figures{}
	for _, candidate := range l.Runtimes {
		name, first := candidate.Name(), len(l.report.Figures)
		made, err := l.plan(pythonPrint(0))
		if err != nil {
			return err
		}
		bench := runtimeBench{lab: l, runtime: candidate, step: made.Steps[0], spec: made.Spec(made.Steps[0], 0)}
		if err := bench.startAndStop(ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if err := bench.memory(ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if fileTimes[name], err = bench.files(ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		l.record(name+": file access", fileTimes[name], "ms")
		l.record(name+": file overhead", 100*(fileTimes[name]/fileTimes.of(runtimes.Native)-1), "%")
		for i := first; i < len(l.report.Figures); i++ {
			l.report.Figures[i].Note += candidate.Caveat
		}
	}
	return nil
}

type runtimeBench struct {
	*lab
	runtime Candidate
	step    plan.Step
	spec    runtimes.Spec
}

func (b runtimeBench) python(ctx context.Context, sandbox runtimes.Sandbox, code string) (string, error) {
	if err := sandbox.Load(ctx, runtimes.Load{Files: []runtimes.File{{Path: "main.py", Content: []byte(code)}}}); err != nil {
		return "", err
	}
	outcome, err := sandbox.Exec(ctx, runtimes.Exec{Argv: b.step.Argv, Env: b.step.Env, Timeout: 2 * time.Minute, OutputBytes: 4096})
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

// settle lets a sandbox finish starting its interpreter, as it would while it waits in the pool.
func (b runtimeBench) settle(ctx context.Context, startMS float64) {
	pause(ctx, time.Duration(max(startMS, 150)*float64(time.Millisecond)))
}

func (b runtimeBench) startAndStop(ctx context.Context) error {
	loops := b.count(20)
	if b.runtime.Caveat != "" {
		loops = b.count(4)
	}
	var cold, warm, teardown sample
	// The first loop prepares volumes and disks, and is not counted.
	for loop := range cmp.Or(b.Loops, loops) + 1 {
		began := time.Now()
		sandbox, err := b.runtime.Start(ctx, b.spec)
		if err != nil {
			return err
		}
		cold = append(cold, millisecondsSince(began))
		b.settle(ctx, min(cold[loop], 3000))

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
	b.record(b.runtime.Name()+": warm start, to the program's end", warm[1:].median(), "ms")
	b.record(b.runtime.Name()+": teardown, off the job's path", teardown[1:].median(), "ms")
	return nil
}

func (b runtimeBench) memory(ctx context.Context) (err error) {
	count, before := min(b.count(8), 8), processIDs()
	var startMS float64
	for range count {
		began := time.Now()
		sandbox, startErr := b.runtime.Start(ctx, b.spec)
		if startErr != nil {
			return startErr
		}
		startMS = millisecondsSince(began)
		defer func() { err = errors.Join(err, destroy(ctx, sandbox)) }()
	}
	b.settle(ctx, 2*startMS)
	var bound []target
	if b.runtime.Name() == runtimes.Docker {
		bound = []target{atMost(25)}
	}
	b.record(b.runtime.Name()+": idle sandbox", newProcessesMB(before)/float64(count), "MB", bound...)
	return nil
}

func (b runtimeBench) files(ctx context.Context) (float64, error) {
	// With half a CPU, throttling would pass for the cost of files.
	b.spec.Size.CPUs = 1
	times, err := together(ctx, b.count(3), 1, func(ctx context.Context, _ int) (float64, error) {
		sandbox, err := b.runtime.Start(ctx, b.spec)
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
