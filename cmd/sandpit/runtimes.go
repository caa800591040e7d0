package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/native"
)

// runtimeNames is in the order in which a default is picked.
var runtimeNames = []string{runtimes.GVisor, runtimes.MicroVM, runtimes.Docker, runtimes.Native}

// runtimeSettings choose among the runtimes.
type runtimeSettings struct {
	Runtime      runtimeName `env:"SANDPIT_RUNTIME" placeholder:"NAME" help:"The default runtime: gvisor, docker, microvm or native. If it is not set, gvisor where Docker has it, and otherwise docker. Even so, native runs only the jobs that name it."`
	UnsafeNative bool        `env:"SANDPIT_UNSAFE_NATIVE" help:"Allow the native runtime, which is no sandbox: jobs run as plain processes on this host."`
}

// offerSettings also say which runtimes a worker has besides its default.
type offerSettings struct {
	runtimeSettings
	Runtimes list `env:"SANDPIT_RUNTIMES" placeholder:"NAMES" help:"The only runtimes that jobs may ask for. If it is not set: the default runtime, docker, and gvisor where Docker has it."`
}

type runtimeName string

// UnmarshalText takes a runtime's name in any letter case.
func (n *runtimeName) UnmarshalText(text []byte) error {
	*n = runtimeName(strings.ToLower(string(text)))
	if !slices.Contains(runtimeNames, string(*n)) {
		return fmt.Errorf("must be one of %s, not %q", strings.Join(runtimeNames, ", "), text)
	}
	return nil
}

// offered lists the runtimes to offer, the default first.
func (s offerSettings) offered(hasGVisor bool) ([]string, error) {
	var names []string
	for _, entry := range s.Runtimes {
		var name runtimeName
		if err := name.UnmarshalText([]byte(entry)); err != nil {
			return nil, fmt.Errorf("SANDPIT_RUNTIMES: %w", err)
		}
		names = append(names, string(name))
	}
	chosen := string(s.Runtime)
	if len(s.Runtimes) == 0 {
		names = []string{runtimes.Docker, cmp.Or(chosen, runtimes.Docker)}
		if hasGVisor {
			names = append(names, runtimes.GVisor)
		}
		if s.UnsafeNative {
			names = append(names, runtimes.Native)
		}
	}
	if chosen != "" && !slices.Contains(names, chosen) {
		return nil, fmt.Errorf("SANDPIT_RUNTIME is %s, which SANDPIT_RUNTIMES does not list", chosen)
	}
	slices.SortFunc(names, func(a, b string) int {
		order := append([]string{chosen}, runtimeNames...)
		return slices.Index(order, a) - slices.Index(order, b)
	})
	return slices.Compact(names), nil
}

// choose opens the runtimes to offer, the default first. One that was named and is missing is an error.
func (s offerSettings) choose(ctx context.Context, b *backends) ([]runtimes.Runtime, error) {
	hasGVisor, err := b.engine.HasGVisor(ctx)
	if err != nil {
		return nil, err
	}
	names, err := s.offered(hasGVisor)
	if err != nil {
		return nil, err
	}
	chosen := make([]runtimes.Runtime, len(names))
	for i, name := range names {
		if chosen[i], err = s.open(ctx, b, name); err != nil {
			return nil, err
		}
	}
	if !hasGVisor && s.Runtime == "" && len(s.Runtimes) == 0 {
		b.log.Warn("Docker has no gVisor (runsc), so jobs run under the docker runtime and share this host's kernel; " +
			"install it with deploy/setup.sh gvisor, or set SANDPIT_RUNTIME=docker to accept that")
	}
	if slices.Contains(names, runtimes.Native) {
		b.log.Warn("the native runtime is on: it is no sandbox, and its jobs can do all that this user can")
	}
	return chosen, nil
}

// one opens the runtime that is named, or else the one that a worker with these settings has as its default.
func (s offerSettings) one(ctx context.Context, b *backends) (runtimes.Runtime, error) {
	if s.Runtime != "" {
		return s.open(ctx, b, string(s.Runtime))
	}
	offered, err := s.choose(ctx, b)
	if err != nil {
		return nil, err
	}
	return offered[0], nil
}

// open gives the named runtime, and never another in its place.
func (s runtimeSettings) open(ctx context.Context, b *backends, name string) (runtimes.Runtime, error) {
	if _, err := os.Stat(b.guestPath); err != nil {
		return nil, fmt.Errorf("sandpit-guest is not at %s: put it beside sandpit (make build, or CGO_ENABLED=0 go install "+
			"github.com/sandpit-run/sandpit/cmd/...@latest), or set SANDPIT_GUEST", b.guestPath)
	}
	switch name {
	case runtimes.GVisor:
		present, err := b.engine.HasGVisor(ctx)
		if err == nil && !present {
			err = errors.New("the gvisor runtime was asked for, but Docker has no runsc: install it with deploy/setup.sh gvisor")
		}
		return b.engine.Runtime(name), err
	case runtimes.Docker:
		return b.engine.Runtime(name), nil
	case runtimes.MicroVM:
		return b.engine.Beside(b.vms), nil
	case runtimes.Native:
		if !s.UnsafeNative {
			return nil, errors.New("the native runtime is unsafe, as it is no sandbox: pass --unsafe-native to use it all the same")
		}
		return b.engine.Beside(native.Runtime{GuestPath: b.guestPath}), nil
	}
	return nil, fmt.Errorf("there is no runtime %q", name)
}
