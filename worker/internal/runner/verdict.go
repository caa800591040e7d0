package runner

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// verdict is how a step ended.
type verdict struct {
	status          jobs.Status
	reason, message string
}

// judge says whose fault a step's end was.
func judge(step plan.Step, outcome runtimes.Outcome, oneOfSeveral bool) verdict {
	// Of a step that builds and also runs, nobody can tell which part ended it.
	subject, onlyBuilds := "The program", step.Kind == jobs.KindBuild && !step.AlsoRuns
	if oneOfSeveral {
		subject = fmt.Sprintf("Step %q", step.Name)
	} else if onlyBuilds {
		subject = "The build"
	}
	ending := fmt.Sprintf("exited with code %d", outcome.ExitCode)
	if outcome.Signal != "" {
		ending = "was killed by " + outcome.Signal
	}
	ended := func(status jobs.Status, reason, format string, values ...any) verdict {
		return verdict{status: status, reason: reason, message: subject + " " + fmt.Sprintf(format, values...) + "."}
	}
	atLimit := func(status jobs.Status, reason, format string, values ...any) verdict {
		if onlyBuilds {
			// Otherwise the reader raises the job's limits, to no effect.
			format += ". A build is under build_limits, unless its step has limits of its own"
		}
		return ended(status, reason, format, values...)
	}
	limits := step.Limits
	switch {
	case outcome.Limit == runtimes.LimitTime:
		return atLimit(jobs.StatusTimeout, jobs.ReasonTimeLimit, "ran past its time limit, timeout_s, of %g s", limits.TimeoutS)
	case outcome.Limit == runtimes.LimitCPU:
		return atLimit(jobs.StatusTimeout, jobs.ReasonCPULimit, "used more than its CPU time, cpu_s, of %g s", limits.CPUS)
	case outcome.Limit == runtimes.LimitMemory:
		return atLimit(jobs.StatusOutOfMemory, jobs.ReasonMemoryLimit, "needed more than its memory limit, memory_mb, of %d MB", limits.MemoryMB)
	case outcome.Signal == "" && outcome.ExitCode == 0:
		return verdict{status: jobs.StatusSucceeded}
	case outcome.Limit == runtimes.LimitDisk:
		return atLimit(jobs.StatusFailed, jobs.ReasonDiskFull, "filled its disk limit, disk_mb, of %d MB, and %s", limits.DiskMB, ending)
	case outcome.Limit == runtimes.LimitProcesses:
		return atLimit(jobs.StatusFailed, jobs.ReasonProcessLimit, "reached its limit of %d processes and threads, pids, and %s", limits.Pids, ending)
	case onlyBuilds:
		return ended(jobs.StatusFailed, jobs.ReasonBuildFailed, "failed: it %s", ending)
	case outcome.Signal != "":
		return ended(jobs.StatusFailed, jobs.ReasonSignal, "%s", ending)
	}
	return ended(jobs.StatusFailed, jobs.ReasonExit, "%s", ending)
}

// addStep makes a step the result's last. The output of the one before moves into its own entry.
func addStep(result *jobs.Result, step plan.Step, outcome runtimes.Outcome, verdict verdict) {
	if count := len(result.Steps); count > 0 {
		result.Steps[count-1].Output = earlierOutput(result)
	}
	entry := jobs.StepResult{
		Name: step.Name, Kind: step.Kind, Rule: step.Rule, Status: verdict.status, Reason: verdict.reason, Limits: step.Limits,
		WallMS: milliseconds(outcome.Wall), CPUMS: milliseconds(outcome.CPU), ThrottledMS: milliseconds(outcome.Throttled),
		StarvedMS: milliseconds(outcome.Starved), PeakMemoryMB: math.Round(float64(outcome.PeakMemoryBytes)/(1<<20)*10) / 10,
	}
	if outcome.Signal != "" {
		entry.Signal = &outcome.Signal
	} else {
		entry.ExitCode = &outcome.ExitCode
	}
	result.Steps = append(result.Steps, entry)
	result.ExitCode, result.Signal, result.Output = entry.ExitCode, entry.Signal, newOutput(outcome.Stdout, outcome.Stderr)
	result.RunMS = math.Round((result.RunMS+entry.WallMS)*1000) / 1000
	result.CPUMS = math.Round((result.CPUMS+entry.CPUMS)*1000) / 1000
	result.PeakMemoryMB = max(result.PeakMemoryMB, entry.PeakMemoryMB)
}

func milliseconds(duration time.Duration) float64 { return float64(duration.Microseconds()) / 1000 }

// earlierOutputBytes bounds the output of all the steps before the last, together.
const earlierOutputBytes = 16 << 20

// earlierOutput is as much of the last step's output as its own entry may hold, once another follows it.
func earlierOutput(result *jobs.Result) jobs.Output {
	room := earlierOutputBytes
	for _, earlier := range result.Steps {
		stdout, stderr := captures(earlier.Output)
		room -= len(stdout.Data) + len(stderr.Data)
	}
	return fitOutput(result.Output, room)
}

func newOutput(stdout, stderr runtimes.Captured) jobs.Output {
	output := jobs.Output{StdoutDropped: stdout.Dropped, StderrDropped: stderr.Dropped}
	output.Stdout, output.StdoutBase64 = asText(stdout.Data)
	output.Stderr, output.StderrBase64 = asText(stderr.Data)
	return output
}

func asText(data []byte) (text string, exact []byte) {
	if utf8.Valid(data) {
		return string(data), nil
	}
	return strings.ToValidUTF8(string(data), "\ufffd"), data
}

func captures(output jobs.Output) (stdout, stderr runtimes.Captured) {
	exact := func(text string, data []byte) []byte {
		if data != nil {
			return data
		}
		return []byte(text)
	}
	return runtimes.Captured{Data: exact(output.Stdout, output.StdoutBase64), Dropped: output.StdoutDropped},
		runtimes.Captured{Data: exact(output.Stderr, output.StderrBase64), Dropped: output.StderrDropped}
}

// fitOutput cuts the middle out of streams that together exceed room.
func fitOutput(output jobs.Output, room int) jobs.Output {
	stdout, stderr := captures(output)
	if len(stdout.Data)+len(stderr.Data) <= room {
		return output
	}
	stderr = clip(stderr, max(room/2, room-len(stdout.Data)))
	return newOutput(clip(stdout, room-len(stderr.Data)), stderr)
}

func clip(stream runtimes.Captured, room int) runtimes.Captured {
	excess := len(stream.Data) - room
	if excess <= 0 {
		return stream
	}
	return runtimes.Captured{
		Data: slices.Concat(stream.Data[:room/2], stream.Data[room/2+excess:]), Dropped: stream.Dropped + int64(excess),
	}
}
