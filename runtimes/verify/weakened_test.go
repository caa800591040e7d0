package verify_test

import (
	"context"

	"github.com/sandpit-run/sandpit/runtimes"
)

type execFunc = func(context.Context, runtimes.Sandbox, runtimes.Exec) (runtimes.Outcome, error)

// weakened is a real runtime that never scrubs, with some of its calls replaced.
type weakened struct {
	runtimes.Runtime
	start func(context.Context, runtimes.Runtime, runtimes.Spec) (runtimes.Sandbox, error)
	exec  execFunc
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

func (s *weakSandbox) Scrub(context.Context) error { return nil }

// borrowed is a sandbox that is already loaded, and that its first holder will destroy.
type borrowed struct{ runtimes.Sandbox }

func (borrowed) Load(context.Context, runtimes.Load) error { return nil }
func (borrowed) Destroy(context.Context) error             { return nil }
