package worker

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// earlierOutputBytes bounds the output of all the steps before the last, together.
const earlierOutputBytes = 16 << 20

// judge says whose fault a step's end was.
func judge(step plan.Step, outcome runtimes.Outcome, oneOfSeveral bool) ledger.Verdict {
	subject := "The program"
	if oneOfSeveral {
		subject = fmt.Sprintf("Step %q", step.Name)
	} else if step.Kind == jobs.KindBuild {
		subject = "The build"
	}
	ending := fmt.Sprintf("exited with code %d", outcome.ExitCode)
	if outcome.Signal != "" {
		ending = "was killed by " + outcome.Signal
	}
	verdict := func(status jobs.Status, reason, format string, values ...any) ledger.Verdict {
		return ledger.Verdict{Status: status, Reason: reason, Message: subject + " " + fmt.Sprintf(format, values...) + "."}
	}
	limits := step.Limits
	switch {
	case outcome.Limit == runtimes.LimitTime:
		return verdict(jobs.StatusTimeout, jobs.ReasonTimeLimit, "ran past its time limit, timeout_s, of %g s", limits.TimeoutS)
	case outcome.Limit == runtimes.LimitMemory:
		return verdict(jobs.StatusOutOfMemory, jobs.ReasonMemoryLimit, "needed more than its memory limit, memory_mb, of %d MB", limits.MemoryMB)
	case outcome.Signal == "" && outcome.ExitCode == 0:
		return ledger.Verdict{Status: jobs.StatusSucceeded}
	case outcome.Limit == runtimes.LimitDisk:
		return verdict(jobs.StatusFailed, jobs.ReasonDiskFull, "filled its disk limit, disk_mb, of %d MB, and %s", limits.DiskMB, ending)
	case outcome.Limit == runtimes.LimitProcesses:
		return verdict(jobs.StatusFailed, jobs.ReasonProcessLimit, "reached its limit of %d processes and threads, pids, and %s", limits.Pids, ending)
	case step.Kind == jobs.KindBuild && !step.AlsoRuns:
		return verdict(jobs.StatusFailed, jobs.ReasonBuildFailed, "failed: it %s", ending)
	case outcome.Signal != "":
		return verdict(jobs.StatusFailed, jobs.ReasonSignal, "%s", ending)
	}
	return verdict(jobs.StatusFailed, jobs.ReasonExit, "%s", ending)
}

// addStep makes a step the result's last. The output of the one before moves into its own entry.
func addStep(result *jobs.Result, step plan.Step, outcome runtimes.Outcome, verdict ledger.Verdict) {
	if count := len(result.Steps); count > 0 {
		room := earlierOutputBytes
		for _, earlier := range result.Steps {
			stdout, stderr := captures(earlier.Output)
			room -= len(stdout.Data) + len(stderr.Data)
		}
		result.Steps[count-1].Output = fitOutput(result.Output, room)
	}
	entry := jobs.StepResult{
		Name: step.Name, Kind: step.Kind, Rule: step.Rule, Status: verdict.Status, Reason: verdict.Reason, Limits: step.Limits,
		WallMS: milliseconds(outcome.Wall), CPUMS: milliseconds(outcome.CPU), ThrottledMS: milliseconds(outcome.Throttled),
		PeakMemoryMB: math.Round(float64(outcome.PeakMemoryBytes)/(1<<20)*10) / 10,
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

// isLarge reports more output than the default limits allow.
func isLarge(result jobs.Result) bool {
	size := len(result.Stdout) + len(result.Stderr)
	for _, step := range result.Steps {
		size += len(step.Stdout) + len(step.Stderr)
	}
	return size > 4<<20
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

func milliseconds(duration time.Duration) float64 { return float64(duration.Microseconds()) / 1000 }
