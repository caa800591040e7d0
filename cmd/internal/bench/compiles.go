package bench

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// compiles measures what shared builds and the precompiled header save, against the host's own g++.
func compiles(ctx context.Context, s *stack) error {
	gateway, err := s.service(ctx, "serve")
	if err != nil {
		return err
	}
	if _, err := s.warmWorker(ctx, summing(jobs.Job{Language: "cpp", Code: solution}), "SANDPIT_WARM=none"); err != nil {
		return err
	}
	if err := s.precompiledHeader(ctx); err != nil {
		return err
	}
	return s.concurrentCalls(ctx, gateway.url)
}

// precompiledHeader times whole jobs that only build, each of a new program.
func (s *stack) precompiledHeader(ctx context.Context) error {
	building := func(code string) workload {
		return workload(func(int) Program { return Program{Job: jobs.Job{Language: "cpp", Code: code, BuildOnly: true}} }).unshared()
	}
	rounds := s.count(5)
	precompiled, err := together(ctx, rounds, 1, s.sandpit(building(solution), nil))
	if err != nil {
		return err
	}
	s.record("compiling with bits/stdc++.h", precompiled.median(), "ms")
	// The host's g++ may be of another version, so the image's is timed too. Code above the header has it read as usual.
	parsed, err := together(ctx, rounds, 1, s.sandpit(building("static_assert(true);\n"+solution), nil))
	if err != nil {
		return err
	}
	s.record("the same, not precompiled", parsed.median(), "ms")
	plain, err := together(ctx, rounds, 1, s.withoutSandpit(building(solution), noSandbox))
	if err != nil {
		s.omit("plain g++", err)
		return nil
	}
	s.record("plain g++", plain.median(), "ms")
	s.record("compiling / plain g++", precompiled.median()/plain.median(), "x", atMost(0.5))
	return nil
}

// concurrentCalls sends all the inputs of one new program to /run_code at once, as a trainer does.
func (s *stack) concurrentCalls(ctx context.Context, url string) error {
	work, calls := summing(jobs.Job{Language: "cpp", Code: solution}), s.count(50)
	var times, counts sample
	for range s.count(3) {
		code := work.unshared()(0).Job.Code
		var compiled atomic.Int64
		seconds, err := elapsed(ctx, calls, calls, func(ctx context.Context, number int) (float64, error) {
			program := work(number)
			var answer fusion.RunCodeResponse
			request := fusion.RunCodeRequest{Language: "cpp", Code: &code, Stdin: program.Job.Stdin}
			if err := s.exchange(ctx, http.MethodPost, url+"/run_code", request, &answer); err != nil {
				return 0, err
			}
			if answer.CompileResult == nil || answer.RunResult == nil {
				return 0, fmt.Errorf("/run_code gave %s: %s", answer.Status, answer.Message)
			}
			// A shared build takes no time.
			if answer.CompileResult.ExecutionTime > 0 {
				compiled.Add(1)
			}
			return 0, program.check(answer.RunResult.Stdout)
		})
		if err != nil {
			return err
		}
		times, counts = append(times, seconds), append(counts, float64(compiled.Load()))
	}
	name, bareName := fmt.Sprintf("%d concurrent /run_code calls", calls), fmt.Sprintf("one compile and %d runs, no sandbox", calls)
	s.record(name, times.median(), "s")
	s.record(name+", most compiles", counts.quantile(1), "", atMost(1))
	bare, err := together(ctx, s.count(3), 1, func(ctx context.Context, _ int) (float64, error) { return s.compileOnceAndRun(ctx, work, calls) })
	if err != nil {
		s.omit(bareName, err)
		return nil
	}
	s.record(bareName, bare.median(), "s")
	s.record("/run_code / no sandbox", times.median()/bare.median(), "x", atMost(3))
	return nil
}

// compileOnceAndRun gives the seconds that the host's tools take, with SandboxFusion's flags, and one input after the other.
func (s *stack) compileOnceAndRun(ctx context.Context, work workload, inputs int) (seconds float64, err error) {
	dir, err := writeFiles(s.programsDir(), []runtimes.File{{Path: "main.cpp", Content: []byte(work(0).Job.Code)}})
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	run := func(program Program, argv ...string) error {
		command, err := noSandbox(ctx, plan.Plan{}, plan.Step{Argv: argv}, dir)
		if err != nil {
			return err
		}
		command.Stdin = strings.NewReader(program.Job.Stdin)
		stdout, err := output(command)
		if err != nil {
			return err
		}
		return program.check(stdout)
	}
	began := time.Now()
	err = run(Program{}, "g++", "-std=c++17", "main.cpp", "-o", "main")
	for number := 0; number < inputs && err == nil; number++ {
		err = run(work(number), "./main")
	}
	return time.Since(began).Seconds(), err
}
