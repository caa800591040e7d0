package templates

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
	"github.com/sandpit-run/sandpit/worker/plan"
)

const (
	// maxLogBytes bounds each of the two streams of all steps together.
	maxLogBytes = 32 << 20
	// maxTemplateBytes bounds the layers of a template, unpacked.
	maxTemplateBytes = 64 << 30
	// readingTimeout bounds the fetching and matching of a context, which no sandbox limits.
	readingTimeout = 10 * time.Minute
)

// Store is what a build needs of Postgres.
type Store interface {
	HoldLayers(ctx context.Context, holder store.Holder, layers []store.Layer) error
	TemplateStep(ctx context.Context, claim store.Claim, key string) (store.Workspace, error)
	SaveTemplateStep(ctx context.Context, queue, key string, before, after store.Workspace) error
	AddTemplate(ctx context.Context, claim store.Claim, template store.Template) (version int, err error)
}

// Opener reads objects from a queue's bucket.
type Opener interface {
	OpenObject(ctx context.Context, queue, name string) (content io.ReadCloser, size int64, err error)
}

// Build is one try at a template.
type Build struct {
	*Planned
	Claim   store.Claim
	Store   Store
	Objects Opener
	Runner  *runner.Runner
	// Retry waits out an outage. It gives up at once on the errors that are listed.
	Retry func(ctx context.Context, what string, call func() error, final ...error) error
	// Hooks has the callbacks for each step's request. Its OnOutput gets the log.
	Hooks runner.Request

	// Started is set once a program may have begun.
	Started bool

	result *jobs.Result
	steps  []step
	// layers is what the steps so far have left, and key names those steps.
	layers store.Workspace
	key    string
}

// Run writes each step and the verdict into result, and records the template's next version if all steps succeed.
// A *jobs.InvalidError blames the Dockerfile or the context; any other error is a fault of ours, or the end of ctx.
func (b *Build) Run(ctx context.Context, result *jobs.Result) error {
	b.result, b.layers = result, store.Workspace{Root: b.base.Root, Layers: b.base.Workspace}
	err := b.Retry(ctx, "hold the base's layers", func() error {
		return b.Store.HoldLayers(ctx, b.Claim.Holder(), b.layers.All())
	}, store.ErrLayerGone)
	if errors.Is(err, store.ErrLayerGone) {
		return atLine(b.dockerfile.fromLine, "the template %s has been removed", b.base.Ref())
	} else if err != nil {
		return err
	}
	var contents spool.Spool
	defer contents.Close()
	final, err := b.readSteps(ctx, &contents)
	if err != nil {
		return err
	}
	b.Hooks.OnStage("load")
	b.Hooks.OnStart()
	result.Status = jobs.StatusSucceeded
	for i := range b.steps {
		if err := b.take(ctx, i); err != nil || result.Status != jobs.StatusSucceeded {
			return err
		}
	}
	return b.record(ctx, final)
}

// readSteps finds every mistake that can be found before anything runs.
func (b *Build) readSteps(ctx context.Context, contents *spool.Spool) (final settings, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, readingTimeout, badContext("was not read and matched within %v", readingTimeout))
	defer cancel()
	files, err := b.fetchContext(ctx, contents)
	if err != nil {
		return final, cmp.Or(context.Cause(ctx), err)
	}
	// Jobs work in the workspace, so that is where COPY . . belongs. Other images are written for Docker's default.
	image := baseImage{env: byName(b.Image.Env), buildEnv: byName(images.BuildEnv(b.Image.Image)), dir: cmp.Or(b.Image.Dir, "/")}
	if b.base.Named == "" {
		image.dir = runtimes.WorkspaceDir
	}
	if _, has := image.env["PATH"]; !has {
		image.env["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	}
	b.steps, final, err = b.dockerfile.steps(ctx, image, settings{env: byName(b.base.Env), dir: b.base.Dir, user: b.base.User}, files)
	return final, err
}

func (b *Build) fetchContext(ctx context.Context, contents *spool.Spool) (files *entry, err error) {
	want := strings.ToLower(b.job.BuildTemplate.ContextSHA256)
	if want == "" || !b.dockerfile.ReadsContext() {
		return newFolder(), nil
	}
	name := ContextObject(b.job.ID)
	var refusal error
	err = b.Retry(ctx, "fetch the context", func() error {
		contents.Close()
		archive, _, err := b.Objects.OpenObject(ctx, b.job.Queue, name)
		if err != nil {
			return err
		}
		defer archive.Close()
		hash := sha256.New()
		files, err = readContext(ctx, io.TeeReader(archive, hash), contents)
		if _, invalid := errors.AsType[*jobs.InvalidError](err); invalid {
			refusal, err = err, nil
		} else if err == nil && hex.EncodeToString(hash.Sum(nil)) != want {
			refusal = badContext("the object %s does not match context_sha256", name)
		}
		return err
	}, broker.ErrNotFound, broker.ErrObjectDamaged, spool.ErrWrite)
	if errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrObjectDamaged) {
		err = badContext("the object %s is missing or damaged; send the build again", name)
	}
	return files, cmp.Or(err, refusal)
}

// take does one step, or takes what it left in an earlier build.
func (b *Build) take(ctx context.Context, index int) error {
	next := b.steps[index]
	// A step that was run again can leave other files, so the layers count as well as the instructions.
	hash := sha256.New()
	_, _ = fmt.Fprintf(hash, "1 %q %q %q %q %q %x %v %v", b.key, b.Image.Image, b.ImageID, b.Plan.Runtime, b.operators, next.digest, b.layers.Root, b.layers.Layers)
	b.key = hex.EncodeToString(hash.Sum(nil))

	left, cached, err := b.findStep(ctx)
	if err != nil {
		return err
	}
	heading := fmt.Sprintf("[%d/%d] %s\n", index+1, len(b.steps), next.text)
	if cached {
		heading = strings.TrimSuffix(heading, "\n") + " (cached)\n"
	}
	b.Hooks.OnOutput(index, true, []byte(heading))
	request := b.request(index)
	done := jobs.Result{Workspace: &jobs.Workspace{}}
	if !cached {
		left, err = b.runStep(ctx, request, &done)
	}
	if err != nil && len(done.Steps) == 0 {
		// After any other error than a cancel, the result has no steps.
		done.Steps = []jobs.StepResult{{
			Name: next.text, Kind: jobs.KindBuild, Limits: request.Steps[0].Limits, Status: jobs.StatusCancelled, Reason: jobs.ReasonCancelled,
		}}
	}
	b.addStep(request.Steps[0], heading, cached, done)
	if err != nil {
		return err
	}
	if done.Message != "" {
		b.result.Status, b.result.Reason = done.Status, done.Reason
		b.result.Message = fmt.Sprintf("Dockerfile: line %d: %s: %s", next.line, next.text, done.Message)
		return nil
	}
	before := b.layers
	if b.layers = left; cached {
		return nil
	}
	return b.Retry(ctx, "record the step", func() error { return b.Store.SaveTemplateStep(ctx, b.job.Queue, b.key, before, left) }, store.ErrLayerGone)
}

func (b *Build) findStep(ctx context.Context) (left store.Workspace, found bool, err error) {
	if b.job.BuildTemplate.NoCache {
		return left, false, nil
	}
	err = b.Retry(ctx, "look for the step", func() (err error) {
		left, err = b.Store.TemplateStep(ctx, b.Claim, b.key)
		return err
	}, store.ErrNotFound)
	if errors.Is(err, store.ErrNotFound) {
		return left, false, nil
	}
	return left, err == nil, err
}

// request describes a step's sandbox, which lies on the layers so far.
func (b *Build) request(index int) runner.Request {
	next, planned, request := b.steps[index], b.Plan.Steps[0], b.Hooks
	planned.Name, planned.Argv, planned.Dir = next.text, next.argv, next.dir
	env := byName(planned.Env)
	maps.Copy(env, byName(next.env))
	planned.Env = listed(env)
	planned.Limits.OutputBytes = min(planned.Limits.OutputBytes, maxLogBytes/len(b.steps))
	planned.Limits.TimeoutS = max(min(planned.Limits.TimeoutS, b.mostS-b.result.RunMS/1000), 0.001)

	request.Plan, request.OperatorAllow = b.Plan, b.allowed
	request.Steps, request.Image, request.User = []plan.Step{planned}, b.Image.Image, cmp.Or(next.user, "root")
	request.Storage.Root, request.Storage.RootTmp = b.Runner.Layers.Mountable(b.job.Queue, b.layers.Root), true
	request.Base, request.CanMount, request.KeepWorkspace, request.KeepOnlySuccess = b.layers, true, true, true
	// Sparse files count at their full length, and each entry has a header.
	request.KeepMB = max(2*planned.Limits.DiskMB, b.Runner.WorkspaceMB)
	request.OnStart = func() {}
	request.OnOutput = func(_ int, stderr bool, data []byte) { b.Hooks.OnOutput(index, stderr, data) }
	if next.copy != nil {
		request.Fill = next.copy.fill
	}
	request.Arrange()
	return request
}

// runStep gives the layers that the step leaves. If the step is to blame that there are none, done has a message.
func (b *Build) runStep(ctx context.Context, request runner.Request, done *jobs.Result) (left store.Workspace, err error) {
	fail := func(reason, format string, values ...any) {
		done.Status, done.Reason, done.Message = jobs.StatusFailed, reason, fmt.Sprintf(format, values...)
	}
	run, err := b.Runner.Run(ctx, request, done)
	defer run.Close() //nolint:staticcheck // There is a run also after an error.
	b.Started = b.Started || run.Started
	if invalid, ok := errors.AsType[*jobs.InvalidError](err); ok {
		if fail(jobs.ReasonBuildFailed, "%s.", invalid.Problem); invalid.Field == "template" {
			fail(jobs.ReasonBuildFailed, "The stored layers below it are damaged; build again with no cache (%s).", invalid.Problem)
		}
		return left, nil
	}
	if err != nil || done.Message != "" {
		return left, err
	}
	if !run.Keepable() {
		fail(jobs.ReasonDiskFull, "Its changes cannot be stored: %s.", done.Workspace.Reason)
		return left, nil
	}
	defer b.Hooks.OnStage("collect")
	err = b.Retry(ctx, "store the step's layers", func() (err error) {
		left, err = run.Keep(ctx, b.Claim.Holder())
		return err
	}, layers.Refusals()...)
	if reason, refused := layers.WhyRefused(err); refused {
		fail(jobs.ReasonDiskFull, "Its changes cannot be stored: %s.", reason)
		return left, nil
	} else if layers.Unpacked(left.All()) > maxTemplateBytes {
		fail(jobs.ReasonDiskFull, "The template has passed the limit of %d GiB.", maxTemplateBytes>>30)
	}
	return left, err
}

// addStep makes a step the result's last. The heading is part of its stderr, as it is of the live log.
func (b *Build) addStep(planned plan.Step, heading string, cached bool, done jobs.Result) {
	result := b.result
	entry := jobs.StepResult{Name: planned.Name, Kind: jobs.KindBuild, Limits: planned.Limits, ExitCode: new(0)}
	if len(done.Steps) > 0 {
		entry = done.Steps[0]
	}
	if entry.Status, entry.Cached = cmp.Or(entry.Status, jobs.StatusSucceeded), cached; done.Message != "" {
		if entry.Status, entry.Reason = done.Status, done.Reason; len(done.Steps) == 0 {
			entry.ExitCode = nil
		}
	}
	if done.Stderr = heading + done.Stderr; done.StderrBase64 != nil {
		done.StderrBase64 = append([]byte(heading), done.StderrBase64...)
	}
	if count := len(result.Steps); count > 0 {
		result.Steps[count-1].Output = result.Output
	}
	result.Steps, result.Output, result.ExitCode, result.Signal = append(result.Steps, entry), done.Output, entry.ExitCode, entry.Signal
	result.RunMS, result.CPUMS, result.PeakMemoryMB = result.RunMS+done.RunMS, result.CPUMS+done.CPUMS, max(result.PeakMemoryMB, done.PeakMemoryMB)
	result.Egress, result.EgressDropped = append(result.Egress, done.Egress...), result.EgressDropped+done.EgressDropped
	result.Image = cmp.Or(done.Image, result.Image)
}

// record makes the new version the one that jobs get.
func (b *Build) record(ctx context.Context, final settings) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	built := store.Template{
		Name: b.job.BuildTemplate.Name, Image: b.base.Image, Named: b.base.Named,
		Env: listed(final.env), Dir: final.dir, User: final.user, Root: b.layers.Root, Workspace: b.layers.Layers,
	}
	if built.Named != "" {
		built.Image = b.Image.Image
	}
	// A cancel must not end this halfway, or a build that is reported as cancelled could be in use.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	err := b.Retry(ctx, "record the template", func() (err error) {
		built.Version, err = b.Store.AddTemplate(ctx, b.Claim, built)
		return err
	}, store.ErrFenced, store.ErrTooManyTemplates, store.ErrLayerGone)
	if errors.Is(err, store.ErrTooManyTemplates) {
		return &jobs.InvalidError{Field: "build_template.name", Problem: err.Error()}
	}
	if err == nil {
		b.result.Template = built.Ref()
	}
	return err
}
