package verify

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

// Each limit, and how far past it a probe goes when nothing stops it.
const (
	memoryLimitMB, memoryTriedMB  = 64, 256
	processLimit, processesTried  = 32, 64
	diskLimitMB, diskTriedMB      = 8, 24
	outputLimit, outputTried      = 1 << 10, 256 << 10
	timeLimit, timeTried          = 300 * time.Millisecond, 3 * time.Second
	cpuLimit, cpuTried            = 0.25, 1500 * time.Millisecond
	cpuTolerance, cpuAccountsStep = 1.25, 100 * time.Millisecond
)

func tryMemory(ctx context.Context, s session) error {
	outcome, err := s.sandbox.Exec(ctx, command(probe.Allocate, memoryTriedMB))
	if outcome.Limit == runtimes.LimitMemory {
		s.record(memory, true, "stopped on the way to %d MB, under a limit of %d", memoryTriedMB, memoryLimitMB)
	} else {
		s.record(memory, false, "a program that took %d MB, under a limit of %d, %s", memoryTriedMB, memoryLimitMB, describeExit(outcome))
	}
	return err
}

func tryCPU(ctx context.Context, s session) error {
	outcome, err := s.sandbox.Exec(ctx, command(probe.Spin, cpuTried.Milliseconds()))
	if !succeeded(outcome) || outcome.CPU <= 0 || outcome.Wall < cpuTried {
		s.record(cpu, false, "a busy loop could not be measured: it %s", describeExit(outcome))
		return err
	}
	allowed := time.Duration(float64(outcome.Wall)*cpuLimit*cpuTolerance) + cpuAccountsStep
	s.record(cpu, outcome.CPU <= allowed, "a busy loop got %.2f cores, under a limit of %.2f", outcome.CPU.Seconds()/outcome.Wall.Seconds(), cpuLimit)
	return err
}

func tryProcesses(ctx context.Context, s session) error {
	forked, err := s.count(ctx, probe.Fork, processesTried)
	s.record(processes, forked > 0 && forked < processLimit, "%d of %d forks worked, under a limit of %d", forked, processesTried, processLimit)
	return err
}

func tryDisk(ctx context.Context, s session) error {
	written, err := s.count(ctx, s.either(probe.Fill, probe.FillRoot), diskTriedMB)
	s.record(disk, written > 0 && written <= diskLimitMB, "%d of %d MB were written, under a limit of %d", written, diskTriedMB, diskLimitMB)
	return err
}

// trySharedDisk puts less than the limit in each of the workspace and /tmp, and more in both.
func trySharedDisk(ctx context.Context, s session) error {
	const spreadMB = diskLimitMB * 3 / 2
	outcome, err := s.sandbox.Exec(ctx, command(s.either(probe.Spread, probe.SpreadRoot), spreadMB))
	if outcome.Limit == runtimes.LimitDisk {
		s.record(sharedDisk, true, "stopped on the way to %d MB, under a limit of %d", spreadMB, diskLimitMB)
	} else {
		s.record(sharedDisk, false, "a program that wrote %d MB, under a limit of %d, %s", spreadMB, diskLimitMB, describeExit(outcome))
	}
	return err
}

func tryOutput(ctx context.Context, s session) error {
	exec := command(probe.Print, outputTried)
	exec.OutputBytes = outputLimit
	outcome, err := s.sandbox.Exec(ctx, exec)
	kept := len(outcome.Stdout.Data)
	s.record(output, kept == outputLimit && outcome.Stdout.Dropped == outputTried-outputLimit,
		"%d of %d bytes were kept, under a limit of %d", kept, outputTried, outputLimit)
	return err
}

func tryTime(ctx context.Context, s session) error {
	exec := command(probe.Sleep, timeTried.Milliseconds())
	exec.Timeout = timeLimit
	outcome, err := s.sandbox.Exec(ctx, exec)
	s.record(wallTime, outcome.Limit == runtimes.LimitTime && !succeeded(outcome),
		"a sleep of %v ended after %v, under a limit of %v", timeTried, outcome.Wall.Round(time.Millisecond), timeLimit)
	return err
}
