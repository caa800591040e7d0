package bench

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// plainSolution is quick to compile, so what its tests cost weighs more.
const plainSolution = `#include <iostream>
int main() {
	long long n;
	std::cin >> n;
	std::cout << n * (n + 1) / 2 << "\n";
}
`

// judging compares a job with tests to one compile and as many runs, one after the other, with no sandbox.
func judging(ctx context.Context, s *stack) error {
	if _, err := s.warmWorker(ctx, summing(jobs.Job{Language: "cpp", Code: solution}), "SANDPIT_WARM=cpp"); err != nil {
		return err
	}
	tests := make([]jobs.Test, s.count(50))
	for i := range tests {
		tests[i] = jobs.Test{Stdin: fmt.Sprint(i), Expect: new(fmt.Sprintln(i * (i + 1) / 2))}
	}
	for _, program := range []struct{ header, code string }{{"bits/stdc++.h", solution}, {"iostream", plainSolution}} {
		var sandboxed, bare sample
		name := fmt.Sprintf("C++ with %s on %d inputs", program.header, len(tests))
		for round := range s.count(7) {
			// Each round has a program of its own, so that no build is shared.
			job := jobs.Job{Language: "cpp", Code: fmt.Sprintf("%s// %d\n", program.code, round), Tests: tests}
			pause(ctx, s.window(time.Second))
			began := time.Now()
			if _, err := s.succeed(ctx, job); err != nil {
				return err
			}
			sandboxed = append(sandboxed, millisecondsSince(began))
			// Removals end, and the pool fills.
			pause(ctx, s.window(time.Second))
			if ms, err := s.testWithoutSandpit(ctx, job); err == nil {
				bare = append(bare, ms)
			} else if round == 0 {
				s.omit(name+", no sandbox", err)
			}
		}
		s.record(name, sandboxed.median(), "ms")
		if len(bare) > 0 {
			s.record(name+", no sandbox", bare.median(), "ms")
			s.record(name+" / no sandbox", sandboxed.median()/bare.median(), "x", atMost(1.5))
		}
	}
	return nil
}

// testWithoutSandpit builds a job once with the host's tools, and runs its tests in that one folder.
func (s *stack) testWithoutSandpit(ctx context.Context, job jobs.Job) (ms float64, err error) {
	made, err := s.plan(Program{Job: job})
	if err != nil {
		return 0, err
	}
	dir, err := writeFiles(s.programsDir(), made.Files)
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	build, err := noSandbox(ctx, made, made.Steps[0], dir)
	if err != nil {
		return 0, err
	}
	began := time.Now()
	if _, err := output(build); err != nil {
		return 0, err
	}
	for _, test := range made.Tests {
		run, err := noSandbox(ctx, made, made.TestStep(test), dir)
		if err != nil {
			return 0, err
		}
		run.Stdin = bytes.NewReader(test.Stdin)
		stdout, err := output(run)
		if err != nil {
			return 0, err
		}
		if stdout != string(test.Expect) {
			return 0, fmt.Errorf("%s printed %.100q, not %q", test.Name, stdout, test.Expect)
		}
	}
	return millisecondsSince(began), nil
}
