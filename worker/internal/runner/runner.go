// Package runner runs a plan's steps in sandboxes, and collects what they leave. It knows no queue and no SQL.
package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/internal/builds"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

const (
	// TransferTimeout bounds the moving of a workspace or of artifacts. Large ones get more.
	TransferTimeout = 5 * time.Minute
	// janitorSlack is how long after a step's own timeout, and the starved time that is allowed for, a janitor may kill its sandbox.
	janitorSlack = 15 * time.Second
)

// ErrOutage marks a fault that every job would meet just now.
var ErrOutage = errors.New("a service is away")

// Health tells a sandbox that fails for one job from a runtime that fails for all.
type Health interface {
	// SandboxStarted reports a spec that works.
	SandboxStarted(runtime string, spec runtimes.Spec)
	// FindOutage is nil if the runtime is well. To be thorough it starts a sandbox.
	FindOutage(ctx context.Context, runtime string, thorough bool) error
}

// Runner is safe for concurrent use.
type Runner struct {
	Pool *pool.Pool
	// Runtimes are the pool's.
	Runtimes []runtimes.Runtime
	Layers   *layers.Store
	Proxy    *egress.Proxy
	Health   Health
	// Slots is how many jobs run at once, and CapacityMB the most memory that one can have.
	Slots, CapacityMB int
	// WorkspaceMB and ArtifactsMB limit what one job may take out of its sandbox.
	WorkspaceMB, ArtifactsMB int
	// ArchiveMB is the largest workspace that is kept as one archive.
	ArchiveMB int
	// Room and the host's CPUs decide how many of a job's tests run at once.
	Room Room
	CPUs int

	testCPUs cpuTally
	prepared preparations
	// digests holds the digest that each runtime last showed for each image that compiles.
	digests sync.Map
}

// Request is a plan, with what goes into its sandbox and what comes out.
type Request struct {
	plan.Plan
	// Base is the stored files to start from: a kept workspace, or a template's. Storage.Root holds its Root already.
	Base store.Workspace
	// Live is set if the request is for a live sandbox, and so for OpenLive.
	Live bool
	// ReplacesWorkspace is set for a job in a live sandbox that starts from Base or Origin.
	ReplacesWorkspace bool
	// CanMount is set if the runtime can mount layers on this host.
	CanMount bool
	// Origin is a workspace that was kept as one archive, in place of Base.Layers, or nil.
	Origin *io.SectionReader
	// Remove lists paths that are taken out of either.
	Remove []string
	// Fill, if set, is called once the input is in the sandbox. A step with no command is then left out.
	Fill func(context.Context, runtimes.Sandbox) error
	// InputBytes is the room that what is loaded takes.
	InputBytes  int64
	CacheMounts []runtimes.Cache
	// CacheEnv, if set, adds to a step's environment what its tools need to find the caches.
	CacheEnv func(allow, own []string) []string
	// OperatorAllow bounds the hosts that a step may ask for.
	OperatorAllow []string
	// Secrets is nil unless the job names some.
	Secrets egress.Secrets
	// ReuseKey, unless empty, allows a scrubbed sandbox that has served only this key.
	ReuseKey      string
	Artifacts     []string
	KeepWorkspace bool
	// KeepArchive keeps it as one archive if it can be, which is all that workers of the first release can read.
	KeepArchive bool
	// KeepOnlySuccess spares the reading of a workspace whose last step has failed.
	KeepOnlySuccess bool
	// KeepMB, unless 0, replaces the runner's WorkspaceMB, and leaves it to the caller to bound all the root's layers together.
	KeepMB int
	// Compiles is set if the first step is the profile's own compile step, which may be shared through Builds.
	Compiles bool
	Builds   builds.Job

	// OnStart is called once the input is in the sandbox, and OnStage at the end of each stage: sandbox, load, share or exec.
	OnStart  func()
	OnStage  func(name string)
	OnOutput func(step int, stderr bool, data []byte)
	// OnExec, if set, is called as each step or test starts, with its sandbox's meter or nil. Tests call it concurrently.
	OnExec func(runtimes.Meter)
	// OnCPU, if set, is given the CPU time of each step or test, also of one that the result leaves out. Tests call it concurrently.
	OnCPU func(time.Duration)
	// Budgeted is set if the program must not be able to lower that figure.
	Budgeted bool

	// mounts is set if Base.Layers are mounted.
	mounts bool
	// rewriteMB is room beside disk_mb for the copies of mounted files that the job changes.
	rewriteMB int
}

// Run is one pass through a request's steps. It holds their last sandbox until Close.
type Run struct {
	// Started is set once a program may have begun.
	Started   bool
	Artifacts []Artifact
	// Workspace is the archive that KeepArchive asks for, or nil.
	Workspace *io.SectionReader

	runner  *Runner
	request Request
	result  *jobs.Result
	egress  *egress.Session
	spool   spool.Spool
	sandbox *pool.Lease
	// live is set if the workspace to keep is that of a live sandbox.
	live *Live
	// hitLimit is set once a step in this sandbox has hit a limit. Such a sandbox is not reused.
	hitLimit       bool
	workspaceBytes int64
	// waited is set once the job has waited for a start that was of no use.
	waited bool
	// before is the base's workspace, if it was loaded as an archive.
	before *io.SectionReader
	// The drafts hold what the job has changed. sealed is set once they include the changes in this sandbox.
	rootDrafts, workspaceDrafts []*layers.Draft
	sealed, keepable            bool
	// turn is set while the job makes a build that others may use.
	turn *builds.Turn
	// onOutcome, if set, may change a step's outcome before it enters the result.
	onOutcome func(*runtimes.Outcome)
}

// Run writes the steps' output, measurements and verdict into result. A *jobs.InvalidError blames the
// job's files; any other error is a fault of ours, or the end of ctx. Either way the caller closes the run.
func (r *Runner) Run(ctx context.Context, request Request, result *jobs.Result) (*Run, error) {
	run := &Run{runner: r, request: request, result: result, workspaceBytes: request.InputBytes}
	run.listTests()
	err := run.openBase(ctx)
	if err == nil {
		err = run.runSteps(ctx)
	}
	run.turn.Abandon(ctx)
	if err == nil {
		err = run.collect(ctx)
	}
	if err == nil {
		err = run.runTests(ctx)
	}
	if err != nil {
		run.releaseSandbox(false)
	}
	if run.egress != nil {
		records, dropped := run.egress.Records()
		result.Egress, result.EgressDropped = append(result.Egress, records...), dropped
	}
	return run, err
}

// DropFiles frees the room that the artifacts and the workspace take, once they are stored.
func (r *Run) DropFiles() {
	r.spool.Close()
	for _, draft := range slices.Concat(r.rootDrafts, r.workspaceDrafts) {
		draft.Close()
	}
}

// Close gives the sandbox back, and drops the files. It may be called twice, or on nil.
func (r *Run) Close() {
	if r != nil {
		r.releaseSandbox(!r.hitLimit)
		r.DropFiles()
	}
}

func (r *Run) runSteps(ctx context.Context) error {
	if r.request.onlyTests() {
		r.request.OnStart()
		return nil
	}
	steps := r.request.stepsBeforeTests()
	done, err := r.start(ctx)
	if err != nil {
		return err
	}
	if r.request.Fill != nil && steps[0].Argv == nil {
		r.conclude(verdict{status: jobs.StatusSucceeded})
		done = 1
	}
	for i := done; i < len(steps); i++ {
		step, before := steps[i], r.workspaceBytes
		if err := r.runStep(ctx, i, step); err != nil {
			return err
		}
		if i == len(steps)-1 || r.sandbox == nil || (r.result.Status != jobs.StatusSucceeded && !step.ContinueOnFailure) {
			break
		}
		if !needsMove(step, steps[i+1], r.workspaceBytes > before) {
			continue
		}
		if err := r.changeSize(ctx, step, steps[i+1]); errors.Is(err, errUnmovable) {
			r.conclude(verdict{jobs.StatusFailed, jobs.ReasonDiskFull, fmt.Sprintf("After step %q %v.", step.Name, err)})
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

// loadInput takes the sandbox of the first step to run, and fills its workspace.
func (r *Run) loadInput(ctx context.Context, step plan.Step) (err error) {
	if r.request.Origin != nil {
		if err := r.countOrigin(); err != nil {
			return err
		}
	}
	r.sandbox, err = r.openSandbox(ctx, step, func(ctx context.Context, sandbox *pool.Lease) error {
		r.result.Warm, r.result.Reused, r.result.Image = sandbox.Warm && !r.waited, sandbox.Reused, sandbox.ImageDigest()
		load := runtimes.Load{Remove: r.request.Remove, Files: r.request.Files}
		if r.request.Origin != nil {
			archive := layers.Decompress(r.request.Origin)
			defer archive.Close()
			load.Archive = archive
		}
		err := sandbox.Load(ctx, load)
		if refused, ok := errors.AsType[*runtimes.LoadError](err); ok {
			return final{&jobs.InvalidError{Field: "files", Problem: refused.Problem}}
		}
		if err == nil && r.request.Fill != nil {
			err = r.request.Fill(ctx, sandbox.Sandbox)
		}
		if _, invalid := errors.AsType[*jobs.InvalidError](err); invalid {
			return final{err}
		}
		return err
	})
	return err
}

// final wraps an error that another sandbox would give too.
type final struct{ error }

// openSandbox takes a sandbox for a step, and has load fill it. It tries several, at no cost to the
// job, as any number of warm ones may have died unnoticed.
func (r *Run) openSandbox(ctx context.Context, step plan.Step, load func(context.Context, *pool.Lease) error) (*pool.Lease, error) {
	const coldTries = 3
	// The bound on warm ones is above what a pool holds, and only ends a job that fails in every sandbox.
	for coldLeft, warmLeft := coldTries, 4*r.runner.Slots+coldTries; ; {
		spec := r.spec(step)
		sandbox, err := r.runner.Pool.Acquire(ctx, pool.Request{Runtime: r.request.Runtime, Spec: spec, ReuseKey: r.request.ReuseKey})
		r.request.OnStage("sandbox")
		if invalid := r.blame(err); invalid != nil {
			return nil, invalid
		} else if err != nil {
			err = fmt.Errorf("no sandbox could be started: %w", err)
		} else {
			r.runner.Health.SandboxStarted(r.request.Runtime, spec)
			loadCtx, cancel := context.WithTimeout(ctx, r.transferTime())
			// A sandbox that refuses was started before its runtime lost the means to resize. The next will fit.
			if err = sandbox.Resize(loadCtx, spec.Size); err != nil {
				err = fmt.Errorf("the sandbox could not be given its limits: %w", err)
			} else {
				err = load(loadCtx, sandbox)
			}
			cancel()
			r.request.OnStage("load")
			if err == nil {
				return sandbox, nil
			}
			sandbox.Release(false)
		}
		if lasting, ok := errors.AsType[final](err); ok {
			return nil, lasting.error
		}
		if ctx.Err() != nil {
			return nil, err
		}
		if warmLeft--; sandbox == nil || !sandbox.Warm || warmLeft < 0 {
			coldLeft--
			r.waited = true
		}
		// An image that cannot be had says nothing of the runtime.
		thorough := coldLeft == 0 && !errors.Is(err, runtimes.ErrNoImage)
		if outage := r.runner.Health.FindOutage(ctx, r.request.Runtime, thorough); outage != nil {
			return nil, fmt.Errorf("%w: %w", ErrOutage, outage)
		}
		if coldLeft == 0 {
			return nil, err
		}
	}
}

func (r *Run) spec(step plan.Step) runtimes.Spec {
	spec := r.request.Spec(step, r.workspaceBytes)
	spec.Caches, spec.Size = r.request.CacheMounts, r.request.withRoomToRewrite(spec.Size)
	if r.request.Live {
		spec.Live, spec.Ahead, spec.Imports, spec.Storage.RootTmp = true, nil, nil, spec.Storage.WritableRoot
	}
	return spec
}

func (r *Run) runStep(ctx context.Context, index int, step plan.Step) error {
	exec := runtimes.Exec{
		Argv: step.Argv, Dir: step.Dir, Env: step.Env, Stdin: step.Stdin,
		Timeout: time.Duration(step.Limits.TimeoutS * float64(time.Second)), OutputBytes: step.Limits.OutputBytes,
		CPULimit: time.Duration(step.Limits.CPUS * float64(time.Second)),
		OnOutput: func(stderr bool, data []byte) { r.request.OnOutput(index, stderr, data) },
	}
	if r.request.CacheEnv != nil {
		exec.Env = r.request.CacheEnv(step.Allow, exec.Env)
	}
	if step.Online() {
		if r.egress == nil {
			r.egress = r.runner.Proxy.Session(r.request.OperatorAllow)
		}
		serve, env, end := r.egress.StepWithSecrets(step.Allow, r.request.Secrets, step.ReachesSecrets)
		defer end()
		exec.Proxy, exec.Env = serve, slices.Concat(env, exec.Env)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	exec.MostStarved = runtimes.MostStarved(exec.Timeout)
	r.sandbox.SetDeadline(time.Now().Add(exec.Timeout + exec.MostStarved + janitorSlack))
	r.Started = true
	var meter runtimes.Meter
	if metered, ok := r.sandbox.Sandbox.(runtimes.Metered); ok {
		meter = metered.Meter()
	}
	if r.request.OnExec != nil {
		r.request.OnExec(meter)
	}
	countCPU := r.meterStep(ctx, step, meter)
	began := time.Now()
	outcome, err := r.sandbox.Exec(ctx, exec)
	countCPU(outcome, err)
	r.request.OnStage("exec")
	if r.onOutcome != nil {
		r.onOutcome(&outcome)
	}
	if err != nil {
		if ctx.Err() != nil {
			// A cancelled job still shows what it had printed.
			outcome.Signal, outcome.Wall = "SIGKILL", time.Since(began)
			addStep(r.result, step, outcome, verdict{status: jobs.StatusCancelled, reason: jobs.ReasonCancelled})
		}
		if errors.Is(err, runtimes.ErrStarved) {
			return err
		}
		return fmt.Errorf("the sandbox was lost: %w", err)
	}
	verdict := judge(step, outcome, len(r.request.Steps) > 1)
	if verdict.status == jobs.StatusSucceeded {
		if verdict, err = r.judgeGrowth(ctx, step, outcome); err != nil {
			return err
		}
	}
	addStep(r.result, step, outcome, verdict)
	r.conclude(verdict)
	r.workspaceBytes, r.hitLimit = outcome.WorkspaceBytes, r.hitLimit || outcome.Limit != ""
	if outcome.WorkspaceEntries > 0 {
		r.request.CarriedEntries = outcome.WorkspaceEntries
	}
	if outcome.SandboxEnded {
		r.releaseSandbox(false)
	}
	return r.shareBuild(ctx, outcome)
}

func (r *Run) conclude(v verdict) {
	r.result.Status, r.result.Reason, r.result.Message = v.status, v.reason, v.message
}

// releaseSandbox destroys the sandbox at once, unless it is clean.
func (r *Run) releaseSandbox(clean bool) {
	if r.sandbox != nil {
		r.sandbox.Release(clean)
	}
	r.sandbox, r.hitLimit, r.sealed = nil, false, false
}
