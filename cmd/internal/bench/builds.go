package bench

import (
	"context"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// solution is in the style of a programming contest, whole standard library included.
const solution = `#include <bits/stdc++.h>
int main() {
	long long n;
	std::cin >> n;
	std::vector<long long> numbers(n);
	std::iota(numbers.begin(), numbers.end(), 1);
	std::cout << std::accumulate(numbers.begin(), numbers.end(), 0LL) << "\n";
}
`

func summing(job jobs.Job) workload {
	return func(number int) Program {
		input := job
		input.Stdin = fmt.Sprint(number)
		return Program{input, new(fmt.Sprintln(number * (number + 1) / 2))}
	}
}

// builds compares compiling a program for every input with compiling it once.
func builds(ctx context.Context, s *stack) error {
	compiling := summing(jobs.Job{Language: "cpp", Code: solution}).unshared()
	if _, err := s.warmWorker(ctx, compiling, fourSlots, "SANDPIT_WARM=none"); err != nil {
		return err
	}
	inputs := s.count(50)
	everyTime, err := elapsed(ctx, inputs, atOnce, s.sandpit(compiling, nil))
	if err != nil {
		return err
	}
	began := time.Now()
	built, err := s.succeed(ctx, jobs.Job{Language: "cpp", Code: solution, BuildOnly: true, KeepWorkspace: true})
	if err != nil {
		return err
	}
	if _, err := together(ctx, inputs, atOnce, s.sandpit(summing(jobs.Job{Language: "cpp", From: built.ID}), nil)); err != nil {
		return err
	}
	once := time.Since(began).Seconds()
	s.record(fmt.Sprintf("%d inputs, compiled each time", inputs), everyTime, "s")
	s.record(fmt.Sprintf("%d inputs, compiled once, through from", inputs), once, "s")
	s.record("each time / once", everyTime/once, "x", atLeast(5))
	return nil
}
