package runner

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/internal/builds"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
)

// stageSharing is the time spent looking for a shared build, waiting for it, or storing it.
const stageSharing = "share"

// start readies the first sandbox, and returns how many steps need not run: 1 if a shared build stands in for the first.
// Otherwise it may leave the run with a turn to make that build.
func (r *Run) start(ctx context.Context) (done int, err error) {
	var build *builds.Build
	if r.mayShareBuild() {
		build, err = r.loadShared(ctx)
	} else {
		err = r.loadInput(ctx, r.request.Steps[0])
	}
	if err != nil {
		return 0, err
	}
	r.request.OnStart()
	if build == nil {
		return 0, nil
	}
	r.reportBuild(build)
	return 1, nil
}

// mayShareBuild refuses a build that could read what no key can describe: the network, or the host's
// folders. Those can change at any time, and a worker need not see them as its sandboxes do.
// Nor is an overlaid sandbox's build shared: it may have changed the root, or hold far more than it shows as carried.
func (r *Run) mayShareBuild() bool {
	request := &r.request
	return request.Compiles && !request.Steps[0].Online() && len(request.Mounts) == 0 && request.Runtime != runtimes.Native &&
		request.InputBytes <= builds.MaxBytes && !request.overlaid()
}

// loadShared fills the last step's sandbox with a shared build, or else the first step's with the input.
//
// Only a sandbox can tell its image's digest, so the key has the one that was last seen. Where the
// sandbox then shows another, the search begins again.
func (r *Run) loadShared(ctx context.Context) (build *builds.Build, err error) {
	image := [2]string{r.request.Runtime, r.request.Image}
	lastSeen, _ := r.runner.digests.Load(image)
	digest, _ := lastSeen.(string)
	for asked, inputBytes := r.request, r.workspaceBytes; ; {
		if digest != "" {
			if build, err = r.awaitBuild(ctx, digest); err != nil {
				return nil, err
			}
		}
		if build != nil {
			err = r.loadBuild(ctx, build)
		} else if r.sandbox == nil {
			err = r.loadInput(ctx, r.request.Steps[0])
		}
		if err != nil || r.sandbox.ImageDigest() == digest {
			return build, err
		}
		digest = r.sandbox.ImageDigest()
		r.runner.digests.Store(image, digest)
		r.turn.Abandon(ctx)
		if build != nil {
			r.releaseSandbox(true)
			build, r.request, r.workspaceBytes = nil, asked, inputBytes
		}
	}
}

func (r *Run) awaitBuild(ctx context.Context, digest string) (build *builds.Build, err error) {
	defer r.request.OnStage(stageSharing)
	key, err := r.request.buildKey(digest)
	if err != nil {
		return nil, err
	}
	// The builder has the same time limit. One that takes far longer is on a worker that is in trouble.
	timeout := time.Duration(r.request.Steps[0].Limits.TimeoutS * float64(time.Second))
	patience := 2*(timeout+runtimes.MostStarved(timeout)) + janitorSlack
	build, r.turn, err = r.request.Builds.Await(ctx, key, patience)
	return build, err
}

// buildKey covers all that a sandbox is given for the first step. It takes the step whole, so that a new field counts too.
func (r Request) buildKey(imageDigest string) (key builds.Key, err error) {
	step := r.Steps[0]
	if r.CacheEnv != nil {
		step.Env = r.CacheEnv(step.Allow, step.Env)
	}
	stdin, spec := step.Stdin, r.Spec(step, 0)
	// The room for input goes by the later steps too, and the rest of the size follows from the limits and the files.
	step.Stdin, spec.Size, spec.Caches = nil, runtimes.Size{}, r.CacheMounts
	hash := sha256.New()
	// An operator's profile may compile for the processor that it finds.
	fmt.Fprintf(hash, "%s %v %v %q %q %d %s %q\n", runtime.GOARCH, cpu.X86, cpu.ARM64, r.Runtime, imageDigest, runtimes.UID, spec.Key(), r.Remove)
	if err := json.NewEncoder(hash).Encode(step); err != nil {
		return key, err
	}
	add := func(label string, content []byte) {
		fmt.Fprintf(hash, "%s %d\n", label, len(content))
		hash.Write(content)
	}
	add("stdin", stdin)
	for _, file := range r.Files {
		add(fmt.Sprintf("file %q %t", file.Path, file.Executable), file.Content)
	}
	if r.Origin != nil {
		// A queue's publishers can replace a kept workspace, so its name says nothing.
		fmt.Fprintln(hash, "origin")
		_, err = io.Copy(hash, io.NewSectionReader(r.Origin, 0, r.Origin.Size()))
	}
	return builds.Key(hash.Sum(nil)), err
}

// loadBuild makes the build's workspace the job's input. A job that only builds gets a sandbox too, to collect its files from.
func (r *Run) loadBuild(ctx context.Context, build *builds.Build) error {
	r.releaseSandbox(true)
	request := &r.request
	request.Origin = io.NewSectionReader(bytes.NewReader(build.Workspace), 0, int64(len(build.Workspace)))
	request.Files, request.Remove, r.workspaceBytes = nil, nil, build.WorkspaceBytes
	return r.loadInput(ctx, request.Steps[len(request.Steps)-1])
}

// reportBuild shows what the compiler printed. The step's measurements stay at zero, as this job did none of the work.
func (r *Run) reportBuild(build *builds.Build) {
	r.request.OnOutput(0, false, build.Stdout)
	r.request.OnOutput(0, true, build.Stderr)
	succeeded := verdict{status: jobs.StatusSucceeded}
	addStep(r.result, r.request.Steps[0], runtimes.Outcome{
		Stdout: runtimes.Captured{Data: build.Stdout, Dropped: build.StdoutDropped},
		Stderr: runtimes.Captured{Data: build.Stderr, Dropped: build.StderrDropped},
	}, succeeded)
	r.result.Steps[0].Cached = true
	r.conclude(succeeded)
}

// shareBuild ends the run's turn, if it has one, with the step that has just ended.
func (r *Run) shareBuild(ctx context.Context, outcome runtimes.Outcome) error {
	turn := r.turn
	if turn == nil {
		return nil
	}
	defer r.request.OnStage(stageSharing)
	build, err := r.exportBuild(ctx, outcome)
	switch {
	case err != nil:
		return fmt.Errorf("the build's workspace could not be read: %w", err)
	case build == nil:
		turn.KeepPrivate(ctx)
	default:
		turn.Save(ctx, *build)
	}
	r.turn = nil
	return nil
}

// exportBuild gives nil for a build that may not be shared. A sandbox that has served another job is not trusted to build for others.
func (r *Run) exportBuild(ctx context.Context, outcome runtimes.Outcome) (*builds.Build, error) {
	room := int64(builds.MaxBytes - len(outcome.Stdout.Data) - len(outcome.Stderr.Data))
	if r.result.Status != jobs.StatusSucceeded || outcome.Limit != "" || r.sandbox == nil || r.sandbox.Reused || outcome.WorkspaceBytes >= room {
		return nil, nil
	}
	ctx, cancel := r.beginTransfer(ctx)
	defer cancel()
	var archive bytes.Buffer
	err := layers.Compress(&archive, func(to io.Writer) error { return r.sandbox.Export(ctx, to, room) })
	if _, refused := errors.AsType[*runtimes.ExportError](err); refused || errors.Is(err, runtimes.ErrTooLarge) {
		return nil, nil
	}
	return &builds.Build{
		Workspace: archive.Bytes(), WorkspaceBytes: outcome.WorkspaceBytes,
		Stdout: outcome.Stdout.Data, StdoutDropped: outcome.Stdout.Dropped, Stderr: outcome.Stderr.Data, StderrDropped: outcome.Stderr.Dropped,
	}, err
}
