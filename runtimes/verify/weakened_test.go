package verify_test

import (
	"cmp"
	"context"

	"github.com/sandpit-run/sandpit/runtimes"
)

type execFunc = func(context.Context, runtimes.Sandbox, runtimes.Exec) (runtimes.Outcome, error)

// weakened is a real runtime that never scrubs or resizes, with some of its calls replaced.
type weakened struct {
	runtimes.Runtime
	start func(context.Context, runtimes.Runtime, runtimes.Spec) (runtimes.Sandbox, error)
	exec  execFunc
	// command, if set, rewrites what Processes.Start runs.
	command func(runtimes.Command) runtimes.Command
	// resize, if set, hears of each Resize.
	resize func(size runtimes.Size, loaded bool) error
	// name, if set, replaces the runtime's.
	name string
}

func (w weakened) Name() string { return cmp.Or(w.name, w.Runtime.Name()) }

// ignoringRoot starts a plain sandbox when it is asked for root's.
type ignoringRoot struct{ runtimes.Runtime }

func (r ignoringRoot) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	spec.User, spec.Storage = "", runtimes.Storage{}
	return r.Runtime.Start(ctx, spec)
}

// oversized starts each sandbox with loose limits, which Resize is to tighten.
type oversized struct{ weakened }

func (oversized) Yields() bool { return false }

func (oversized) Generalize(spec runtimes.Spec) runtimes.Spec {
	spec.Size = runtimes.Size{MemoryMB: 512, CPUs: 1, Pids: 256, DiskMB: 64, CarryMB: spec.Size.CarryMB}
	return spec
}

func (w weakened) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	if w.start == nil {
		w.start = func(ctx context.Context, r runtimes.Runtime, spec runtimes.Spec) (runtimes.Sandbox, error) {
			return r.Start(ctx, spec)
		}
	}
	sandbox, err := w.start(ctx, w.Runtime, spec)
	return &weakSandbox{Sandbox: sandbox, how: w}, err
}

type weakSandbox struct {
	runtimes.Sandbox
	how    weakened
	loaded bool
}

func (s *weakSandbox) Load(ctx context.Context, load runtimes.Load) error {
	if s.loaded {
		return nil
	}
	s.loaded = true
	return s.Sandbox.Load(ctx, load)
}

func (s *weakSandbox) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	return s.how.exec(ctx, s.Sandbox, exec)
}

func (s *weakSandbox) Start(ctx context.Context, command runtimes.Command) (runtimes.Process, error) {
	if s.how.command != nil {
		command = s.how.command(command)
	}
	return s.Sandbox.Start(ctx, command)
}

func (s *weakSandbox) Scrub(context.Context) error { return nil }

func (s *weakSandbox) Resize(_ context.Context, size runtimes.Size) error {
	if s.how.resize == nil {
		return nil
	}
	return s.how.resize(size, s.loaded)
}

// SharesQuotas is passed on, or a test would use up the quotas of the host's uid 1000.
func (s *weakSandbox) SharesQuotas() bool {
	sandbox, tells := s.Sandbox.(interface{ SharesQuotas() bool })
	return tells && sandbox.SharesQuotas()
}

// borrowed is a sandbox that is already loaded, and that its first holder will destroy.
type borrowed struct{ runtimes.Sandbox }

func (borrowed) Load(context.Context, runtimes.Load) error { return nil }
func (borrowed) Destroy(context.Context) error             { return nil }
