package runner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// killTimeout bounds the wait for a cancelled command's end.
const killTimeout = 15 * time.Second

// Run is Runner.Run for a job in this sandbox. Of the request it takes the artifacts, the workspaces to start from and to keep, and the hooks.
func (l *Live) Run(ctx context.Context, command plan.Command, request Request, result *jobs.Result) (*Run, error) {
	run := &Run{runner: l.opened.runner, request: request, result: result}
	result.Warm, result.Image = true, l.ImageDigest()
	if l.egress != nil {
		before, dropped := l.egress.Records()
		defer l.addEgress(result, before, dropped)
	}
	var err error
	if request.ReplacesWorkspace {
		err = l.takeWorkspace(ctx, run)
	}
	if err == nil {
		err = l.writeFiles(ctx, command.Files)
	}
	if request.OnStage("load"); err == nil {
		request.OnStart()
		err = l.runSteps(ctx, run, command)
	}
	if command.Private != "" {
		removeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), killTimeout)
		_ = l.Remove(removeCtx, command.Private) // The program may have removed it, or the sandbox be gone.
		cancel()
	}
	if err == nil && request.KeepWorkspace && l.alive() {
		l.readToKeep(ctx, run)
	}
	if err != nil || len(request.Artifacts) == 0 {
		return run, err
	}
	if !l.alive() {
		result.ArtifactsOmitted = "the limit ended the whole sandbox, and the workspace with it"
		return run, nil
	}
	ctx, cancel := context.WithTimeout(ctx, TransferTimeout)
	defer cancel()
	if err := run.readArtifacts(ctx, l); err != nil {
		return run, fmt.Errorf("the artifacts could not be read: %w", err)
	}
	return run, nil
}

func (l *Live) runSteps(ctx context.Context, run *Run, command plan.Command) error {
	for i, step := range command.Steps {
		if err := l.runStep(ctx, run, command, i); err != nil {
			return err
		}
		if run.result.Status != jobs.StatusSucceeded && !step.ContinueOnFailure {
			break
		}
	}
	return nil
}

func (l *Live) runStep(ctx context.Context, run *Run, command plan.Command, index int) (err error) {
	step, user := command.Steps[index], command.User
	if own := l.opened.request.User; user == own {
		user = ""
	} else if user == "" {
		user = guest.UserName
	}
	if step.Kind == jobs.KindBuild {
		var lower func()
		if step.Limits, lower, err = l.raise(ctx, step.Limits); err != nil {
			return fmt.Errorf("the sandbox could not be given the build's limits: %w", err)
		}
		defer lower()
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	exec := runtimes.Exec{
		Argv: step.Argv, Dir: step.Dir, Env: l.env(step), Stdin: step.Stdin,
		Timeout: time.Duration(step.Limits.TimeoutS * float64(time.Second)), OutputBytes: step.Limits.OutputBytes,
		OnOutput: func(stderr bool, data []byte) { run.request.OnOutput(index, stderr, data) },
	}
	run.Started = true
	began := time.Now()
	var outcome runtimes.Outcome
	if command.Context != "" {
		outcome, err = l.runCell(ctx, command, exec, user, run.result)
	} else {
		outcome, err = l.exec(ctx, runtimes.Command{Exec: exec, User: user})
	}
	run.request.OnStage("exec")
	_, invalid := errors.AsType[*jobs.InvalidError](err)
	switch unknown, badUser := errors.AsType[*runtimes.UserError](err); {
	case err == nil:
	case invalid:
		return err
	case badUser:
		return &jobs.InvalidError{Field: "user", Problem: unknown.Problem}
	case ctx.Err() != nil:
		// A cancelled job still shows what it had printed.
		outcome.Signal, outcome.Wall = "SIGKILL", time.Since(began)
		addStep(run.result, step, outcome, verdict{status: jobs.StatusCancelled, reason: jobs.ReasonCancelled})
		return context.Cause(ctx)
	case l.outOfMemory():
		outcome.Signal, outcome.Limit, outcome.Wall = "SIGKILL", runtimes.LimitMemory, time.Since(began)
	default:
		return fmt.Errorf("the sandbox was lost: %w", err)
	}
	verdict := judge(step, outcome, len(command.Steps) > 1)
	addStep(run.result, step, outcome, verdict)
	run.conclude(verdict)
	return nil
}

func (l *Live) outOfMemory() bool {
	select {
	case <-l.Done():
		return l.Fatal() == runtimes.LimitMemory
	case <-time.After(time.Second):
		return false
	}
}

// exec runs a command until its first process ends, and leaves the rest running. If ctx ends first, it kills them all.
func (l *Live) exec(ctx context.Context, command runtimes.Command) (runtimes.Outcome, error) {
	// A start that was given up halfway could leave a command that nobody can kill.
	lasting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(killTimeout, cancel) })()
	process, err := l.Start(lasting, command)
	if refused, ok := errors.AsType[*runtimes.RefusedError](err); ok {
		problem := []byte(refused.Problem + "\n")
		command.OnOutput(true, problem)
		return runtimes.Outcome{ExitCode: 126, Stderr: runtimes.Captured{Data: problem}}, nil
	} else if err != nil {
		return runtimes.Outcome{}, err
	}
	outcome, err := process.Wait(ctx)
	if err != nil && ctx.Err() != nil && process.Kill(lasting) == nil {
		outcome, _ = process.Wait(lasting) // Only its output counts.
	}
	return outcome, err
}

func (l *Live) runCell(ctx context.Context, command plan.Command, exec runtimes.Exec, user string, result *jobs.Result) (runtimes.Outcome, error) {
	_, dir := l.Defaults()
	outcome, err := l.Kernels.Run(ctx, kernels.Cell{
		Language: command.Language, Context: command.Context, Code: command.Code, BaseEnv: exec.Env, BaseDir: dir, Env: command.CellEnv,
		Dir: command.Cwd, User: user, Stdin: exec.Stdin, Timeout: exec.Timeout, OutputBytes: exec.OutputBytes, OnOutput: exec.OnOutput,
	})
	if err == nil || ctx.Err() != nil {
		result.Displays, result.Cell = outcome.Displays, &outcome.Cell
	}
	return outcome.Outcome, err
}

// addEgress gives a result the exchanges that have ended since the records were read. Any of the sandbox's programs may have made them.
func (l *Live) addEgress(result *jobs.Result, before []jobs.Egress, droppedBefore int) {
	records, dropped := l.egress.Records()
	for i, earlier := range before {
		records[i].Count -= earlier.Count
		records[i].BytesSent -= earlier.BytesSent
		records[i].BytesReceived -= earlier.BytesReceived
	}
	result.Egress = append(result.Egress, slices.DeleteFunc(records, func(record jobs.Egress) bool { return record.Count == 0 })...)
	result.EgressDropped = dropped - droppedBefore
}

// Describe writes the end of a process that no job started into a result.
func (l *Live) Describe(outcome runtimes.Outcome, result *jobs.Result) {
	step := plan.Step{Name: "process", Kind: jobs.KindRun, Limits: l.opened.request.Steps[0].Limits}
	step.Limits.TimeoutS, step.Limits.OutputBytes = 0, 0
	verdict := judge(step, outcome, false)
	if outcome.Limit == runtimes.LimitTime {
		verdict.message = "The program ran past its time limit."
	}
	addStep(result, step, outcome, verdict)
	result.Status, result.Reason, result.Message = verdict.status, verdict.reason, verdict.message
	result.Warm, result.Image, result.Template = true, l.ImageDigest(), l.Environment().Template
}
