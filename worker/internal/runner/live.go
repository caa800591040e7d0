package runner

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// Live is a live sandbox that a runner has opened. It is safe for concurrent use, but for one Save at a time.
type Live struct {
	runtimes.Live
	Kernels *kernels.Kernels

	// opened holds the lease, and the request as it was carried out.
	opened   *Run
	layout   layout
	egress   *egress.Session
	proxyEnv []string
	endProxy func()

	// raises has the limits of each build that runs.
	raiseMutex sync.Mutex
	raises     []*jobs.Limits

	// freezing is held by whoever reads it frozen, so that no other thaws it meanwhile.
	freezing sync.Mutex
	lastKept atomic.Pointer[lastKept]
}

// layout is what a checkpoint needs of the sandbox that it is restored in, beyond what its request gives.
type layout struct {
	Size   runtimes.Size `json:"size"`
	OnDisk bool          `json:"on_disk"`
}

// OpenLive starts the sandbox of a request's only step, which does not run. With saved memory, the request's base must be what
// that lies on, and the error may be runtimes.ErrStaleMemory. A *jobs.InvalidError blames the request.
// Each of its connections is held to operatorAllow, in place of the request's.
func (r *Runner) OpenLive(ctx context.Context, request Request, saved *store.SavedSandbox, operatorAllow func() []string) (_ *Live, err error) {
	request.OnStage = func(string) {}
	run := &Run{runner: r, request: request, result: &jobs.Result{}, workspaceBytes: request.InputBytes}
	l := &Live{opened: run, endProxy: func() {}}
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	if err := run.openBase(ctx); err != nil {
		return nil, err
	}
	step, restores := request.Steps[0], saved != nil && saved.Memory != nil
	if restores {
		err = l.restore(ctx, *saved)
	} else if err = run.loadInput(ctx, step); err == nil {
		l.layout = layout{Size: run.spec(step).Size, OnDisk: run.request.Storage.OnDisk}
	}
	if err != nil {
		return nil, err
	}
	var isLive bool
	if l.Live, isLive = run.sandbox.Sandbox.(runtimes.Live); !isLive {
		return nil, &jobs.InvalidError{Field: "runtime", Problem: request.Runtime + " has no live sandboxes"}
	}
	l.Kernels = kernels.New(l.Live)
	if restores {
		if err := errors.Join(l.SetLimits(ctx, l.size()), l.Thaw(ctx)); err != nil {
			return nil, err
		}
		if err := l.writeFiles(ctx, request.Files); err != nil {
			return nil, err
		}
	}
	// They would otherwise stay in memory for the sandbox's life.
	run.request.Files = nil
	if !step.Online() {
		return l, nil
	}
	l.egress = r.Proxy.Session(request.OperatorAllow)
	l.egress.Follow(operatorAllow)
	serve, env, end := l.egress.StepWithSecrets(step.Allow, request.Secrets, step.ReachesSecrets)
	l.proxyEnv, l.endProxy = env, end
	if err := l.SetProxy(ctx, serve); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *Live) restore(ctx context.Context, saved store.SavedSandbox) (err error) {
	run := l.opened
	if err := json.Unmarshal(saved.Layout, &l.layout); err != nil {
		return fmt.Errorf("%w: %w", runtimes.ErrStaleMemory, err)
	}
	run.request.Storage.OnDisk = l.layout.OnDisk
	spec := run.spec(run.request.Steps[0])
	spec.Size, spec.Memory = l.layout.Size, &run.runner.Layers.Mountable(run.request.Queue, []store.Layer{*saved.Memory})[0]
	run.sandbox, err = run.runner.Pool.Acquire(ctx, pool.Request{Runtime: run.request.Runtime, Spec: spec})
	if errors.Is(err, layers.ErrLost) {
		return fmt.Errorf("%w: %w", runtimes.ErrStaleMemory, err)
	}
	if err != nil && !errors.Is(err, runtimes.ErrStaleMemory) {
		if outage := run.runner.Health.FindOutage(ctx, run.request.Runtime, false); outage != nil {
			return fmt.Errorf("%w: %w", ErrOutage, outage)
		}
	}
	return err
}

func (l *Live) writeFiles(ctx context.Context, files []runtimes.File) error {
	for _, file := range files {
		// As in a kept workspace, a file that is replaced keeps its mode.
		var mode fs.FileMode
		if file.Executable {
			mode = 0o755
			if old, err := l.Stat(ctx, file.Path); err == nil && old.Mode.IsRegular() {
				mode = old.Mode.Perm() | 0o100 | old.Mode&0o044>>2
			}
		}
		err := l.WriteFile(ctx, file.Path, mode, bytes.NewReader(file.Content))
		if refused, ok := errors.AsType[*runtimes.RefusedError](err); ok {
			return &jobs.InvalidError{Field: "files", Problem: refused.Problem}
		} else if err != nil {
			return fmt.Errorf("the job's files could not be written: %w", err)
		}
	}
	return nil
}

// Close destroys the sandbox.
func (l *Live) Close() {
	l.opened.releaseSandbox(false)
	l.opened.DropFiles()
	l.endProxy()
}

func (l *Live) alive() bool {
	select {
	case <-l.Done():
		return false
	default:
		return true
	}
}

// Environment is where its jobs run.
func (l *Live) Environment() plan.Environment { return l.opened.request.Environment }

// Defaults gives the variables and the folder of a process that asks for none.
func (l *Live) Defaults() (env []string, dir string) {
	step := l.opened.request.Steps[0]
	return l.env(step), step.Dir
}

// env adds to a step's variables those of the sandbox's caches and proxy.
func (l *Live) env(step plan.Step) []string {
	env := step.Env
	if withCaches := l.opened.request.CacheEnv; withCaches != nil {
		env = withCaches(step.Allow, env)
	}
	return slices.Concat(l.proxyEnv, env)
}

// Keeps is what Save can store of it.
func (l *Live) Keeps() string {
	if saver, ok := l.Live.(runtimes.Checkpointing); ok && saver.CanCheckpoint() {
		return jobs.KeptMemory
	}
	return jobs.KeptFiles
}

// UnsavableError says why a sandbox cannot be stored as it is.
type UnsavableError struct{ Reason string }

func (e *UnsavableError) Error() string { return e.Reason }

// Save freezes the sandbox, and reads its files, and its memory too where that is asked for and can be. It calls read once
// the sandbox may be thawed. It then stores all that for the holder, by way of retry, which may repeat a call.
func (l *Live) Save(ctx context.Context, holder store.Holder, memory bool, read func(), retry func(func() error) error) (saved store.SavedSandbox, err error) {
	opened, stored := l.opened, l.opened.runner.Layers
	run := &Run{runner: opened.runner, request: opened.request, sandbox: opened.sandbox, before: opened.before, result: &jobs.Result{Workspace: &jobs.Workspace{}}}
	defer run.DropFiles()
	var checkpoint *layers.Draft
	defer func() { checkpoint.Close() }()
	l.freezing.Lock()
	if err = l.Freeze(ctx); err == nil {
		err = run.readWorkspace(ctx)
	}
	if err == nil && run.keepable && memory && l.Keeps() == jobs.KeptMemory {
		checkpoint, err = stored.Draft(func(to io.Writer) error { return l.Live.(runtimes.Checkpointing).Checkpoint(ctx, to) })
		// The files are only a last resort then, and not worth unpacking ahead.
		if run.request.CanMount = err != nil; err != nil && ctx.Err() == nil && l.alive() {
			saved.Lacks, err = fmt.Sprintf("Its memory could not be saved: %.300s.", err), nil
		}
	}
	read()
	if l.freezing.Unlock(); err != nil {
		return saved, err
	}
	if !run.keepable {
		return saved, &UnsavableError{run.result.Workspace.Reason}
	}
	err = retry(func() (err error) {
		saved.Files, err = run.Keep(ctx, holder)
		return err
	})
	if reason, refused := layers.WhyRefused(err); refused {
		return saved, &UnsavableError{reason}
	}
	if err != nil || checkpoint == nil {
		return saved, err
	}
	if err := retry(func() error { return stored.Put(ctx, holder, checkpoint) }); err != nil {
		reason, _ := layers.WhyRefused(err)
		saved.Lacks = "Its memory could not be stored: " + cmp.Or(reason, "NATS did not take it") + "."
		return saved, nil
	}
	saved.Memory, saved.Base = &checkpoint.Layer, opened.request.Base
	saved.Base.Environment = saved.Files.Environment
	saved.Layout, err = json.Marshal(l.layout)
	return saved, err
}

// size is the sandbox's own, raised for the builds that run. It needs raiseMutex once others have the sandbox.
func (l *Live) size() runtimes.Size {
	size, own := l.layout.Size, l.opened.request.Steps[0].Limits
	size.MemoryMB, size.CPUs, size.Pids = own.MemoryMB, own.CPUs, own.Pids
	for _, build := range l.raises {
		size.MemoryMB, size.CPUs, size.Pids = max(size.MemoryMB, build.MemoryMB), max(size.CPUs, build.CPUs), max(size.Pids, build.Pids)
	}
	return size
}

// raise gives the sandbox a build's limits until lower is called. It returns those that hold, which are
// the sandbox's own where the worker has no memory to spare for a while, or the runtime cannot resize.
func (l *Live) raise(ctx context.Context, limits jobs.Limits) (held jobs.Limits, lower func(), err error) {
	const patience = 30 * time.Second
	own, release := l.opened.request.Steps[0].Limits, func() {}
	for began := time.Now(); limits.MemoryMB > own.MemoryMB; time.Sleep(50 * time.Millisecond) {
		if free, ok := l.opened.runner.Room.TryReserve(limits.MemoryMB - own.MemoryMB); ok {
			release = free
			break
		}
		if time.Since(began) > patience || ctx.Err() != nil {
			limits.MemoryMB = own.MemoryMB
		}
	}
	change := func(raises func() []*jobs.Limits) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		l.raiseMutex.Lock()
		defer l.raiseMutex.Unlock()
		l.raises = raises()
		return l.SetLimits(ctx, l.size())
	}
	mine := new(limits)
	lower = func() {
		defer release()
		if change(func() []*jobs.Limits {
			return slices.DeleteFunc(l.raises, func(other *jobs.Limits) bool { return other == mine })
		}) != nil {
			// No sandbox may keep more than it was given.
			_ = l.Destroy(context.WithoutCancel(ctx))
		}
	}
	if err = change(func() []*jobs.Limits { return append(l.raises, mine) }); err == nil {
		return limits, lower, nil
	}
	l.raiseMutex.Lock()
	l.raises = slices.DeleteFunc(l.raises, func(other *jobs.Limits) bool { return other == mine })
	l.raiseMutex.Unlock()
	if release(); errors.Is(err, runtimes.ErrFixedSize) {
		limits.MemoryMB, limits.CPUs, limits.Pids, err = own.MemoryMB, own.CPUs, own.Pids, nil
	}
	return limits, func() {}, err
}
