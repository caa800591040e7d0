package bench

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/jobs"
)

// scoreCase sends one case of a Python program to /run_code, with the limits that verl sends, and gives what it printed.
func (s *stack) scoreCase(ctx context.Context, gateway *process, code, stdin string, timeoutS float64) (string, error) {
	var answer fusion.RunCodeResponse
	request := fusion.RunCodeRequest{Language: "python", Code: &code, Stdin: stdin, CompileTimeout: timeoutS, RunTimeout: timeoutS, MemoryLimitMB: 1024}
	if err := s.exchange(ctx, http.MethodPost, gateway.url+"/run_code", request, &answer); err != nil {
		return "", err
	}
	if answer.Status != "Success" {
		return "", fmt.Errorf("/run_code gave %s: %s", answer.Status, answer.Message)
	}
	return answer.RunResult.Stdout, nil
}

// besideSleepers times a correct solution's 20 cases, sent at once, alone and beside 40 cases that sleep.
func besideSleepers(ctx context.Context, s *stack) error {
	const cases, sleepers = 20, 40
	gateway, err := s.service(ctx, "serve")
	if err != nil {
		return err
	}
	// The worker has its default slots, as a number that is set would let no job rest.
	if _, err := s.warmWorker(ctx, pythonPrint); err != nil {
		return err
	}
	score := func(ctx context.Context, round int) (float64, error) {
		// The pool refills meanwhile, as it does between a trainer's solutions.
		pause(ctx, 500*time.Millisecond)
		code := fmt.Sprintf("print(sum(map(int, input().split())))  # %d", round)
		seconds, err := elapsed(ctx, cases, cases, func(ctx context.Context, number int) (float64, error) {
			stdout, err := s.scoreCase(ctx, gateway, code, fmt.Sprintln(number, round), 10)
			if err == nil && stdout != fmt.Sprintln(number+round) {
				err = fmt.Errorf("%d + %d gave %.100q", number, round, stdout)
			}
			return 0, err
		})
		return seconds * 1000, err
	}
	if _, err := score(ctx, 0); err != nil {
		return err
	}
	alone, err := together(ctx, s.count(9), 1, score)
	if err != nil {
		return err
	}

	var group sync.WaitGroup
	defer group.Wait()
	ctx, wake := context.WithCancelCause(ctx)
	defer wake(nil)
	for number := range sleepers {
		group.Go(func() {
			_, err := s.scoreCase(ctx, gateway, fmt.Sprintf("import time; time.sleep(%d)", 1000+number%2), "", 600)
			wake(fmt.Errorf("a sleeper ended: %w", cmp.Or(err, context.Canceled)))
		})
	}
	// The first round meets the sleepers while they start.
	beside, err := together(ctx, s.count(9), 1, score)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	backlog, err := s.broker.Backlog(ctx, jobs.DefaultQueue)
	if err != nil {
		return err
	}
	s.record("20 cases alone, p50", alone.median(), "ms")
	s.record("beside 40 that sleep, p50", beside.median(), "ms")
	s.record("beside them, the slowest round", beside.quantile(1), "ms")
	s.record("sleepers that workers had taken", float64(backlog.Taken), "jobs")
	s.record("beside / alone, every case passed", beside.median()/alone.median(), "x", atMost(2))
	return nil
}
