package app

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/config"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/runtimes/native"
	"github.com/sandpit-run/sandpit/worker/egress"
)

// Load reads the config file, or returns the defaults if none is named.
func (f ConfigSettings) Load() (config.File, error) {
	file, err := config.Load(f.Config)
	if err != nil {
		return file, fmt.Errorf("SANDPIT_CONFIG: %w", err)
	}
	return file, nil
}

// WorkerEnv passes the config file on to the embedded worker.
func (f ConfigSettings) WorkerEnv() []string { return []string{"SANDPIT_CONFIG=" + f.Config} }

// findLanguage returns the name of the profile that a language or its alias stands for.
func findLanguage(profiles languages.Profiles, language string) (name string, err error) {
	name, known := profiles.Find(language)
	if !known {
		return "", fmt.Errorf("there is no language %q; there are %s", language, strings.Join(profiles.Names(), ", "))
	}
	return name, nil
}

// backends holds one deployment's clients of Docker and of the microVM monitor.
type backends struct {
	deployment string
	config     config.File
	profiles   languages.Profiles
	docker     docker.Config
	engine     *docker.Engine
	vms        *microvm.Runtime
	guestPath  string
	log        *slog.Logger
}

// open creates the clients, which contact nothing yet.
func (s BackendSettings) open(p *Process, deployment string) (*backends, error) {
	b := &backends{deployment: deployment, guestPath: s.Guest, log: p.Log}
	var err error
	if b.config, err = s.Load(); err != nil {
		return nil, err
	}
	b.profiles = b.config.Offer().Profiles
	if b.guestPath == "" {
		program, err := os.Executable()
		if err != nil {
			return nil, fmt.Errorf("find sandpit-guest: %w; set SANDPIT_GUEST", err)
		}
		b.guestPath = filepath.Join(filepath.Dir(program), "sandpit-guest")
	}
	runsc, err := s.findRunsc()
	if err != nil {
		return nil, fmt.Errorf("SANDPIT_RUNSC: %w", err)
	}
	b.docker = docker.Config{
		Host: s.DockerHost, Deployment: deployment, GuestPath: b.guestPath, LongestJob: b.config.Offer().LongestJob(),
		CurrentImages: images.Refs(), PullTimeout: s.ImagePullTimeout, LayerBudgetMB: s.LayersMaxMB, Log: p.Log,
		NoCells: s.Cells == "off", Runsc: runsc, RunscOnlyFound: s.Runsc == "", RunscPlatform: string(s.RunscPlatform),
		BuildImage: func(ctx context.Context, ref string) (bool, error) {
			return images.Builder{Store: b.engine, Progress: p.buildOutput(), Mirror: s.DebianMirror}.Build(ctx, ref)
		},
	}
	for _, profile := range b.profiles {
		b.docker.ProfileImages = append(b.docker.ProfileImages, profile.Image)
	}
	if b.engine, err = docker.New(b.docker); err != nil {
		return nil, err
	}
	p.onClose(func() { _ = b.engine.Close() })
	b.vms, err = microvm.New(microvm.Config{
		Images: b.engine, Deployment: deployment, GuestPath: b.guestPath, LongestJob: b.config.Offer().LongestJob(), Log: p.Log,
		Monitor: s.MicroVMMonitor, Dir: s.MicroVMDir, Kernel: s.MicroVMKernel, KernelModules: s.MicroVMKernelModules,
	})
	return b, err
}

// deployment returns the deployment's name: the setting, or else the id that is kept in the database.
func (s DeploymentSettings) deployment(ctx context.Context, servers *Servers) (string, error) {
	if s.Deployment != "" {
		return s.Deployment, nil
	}
	return servers.Store.Deployment(ctx)
}

func (s DeploymentSettings) openDeployment(ctx context.Context, p *Process, servers *Servers) (*backends, error) {
	deployment, err := s.deployment(ctx, servers)
	if err != nil {
		return nil, err
	}
	return s.open(p, deployment)
}

// openTemporary makes up a deployment for one command, which may then remove all that is left in it.
func (s BackendSettings) openTemporary(p *Process, command string) (*backends, error) {
	return s.open(p, command+"-"+strings.ToLower(rand.Text()[:12]))
}

// offered lists the runtimes to offer, the default first.
func (s OfferSettings) offered(hasGVisor bool) ([]string, error) {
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

// openOffered opens the runtimes to offer, the default first. One that was named and is missing is an error.
func (s OfferSettings) openOffered(ctx context.Context, b *backends) ([]runtimes.Runtime, error) {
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
		b.log.Warn("there is no gVisor (runsc), so jobs run under the docker runtime and share this host's kernel; " +
			b.howToGetGVisor() + "; or set SANDPIT_RUNTIME=docker to accept that")
	}
	if slices.Contains(names, runtimes.Native) {
		b.log.Warn("the native runtime is on: it is no sandbox, and its jobs can do all that this user can")
	}
	return chosen, nil
}

// openDefault opens the runtime that is named, or else the one that a worker with these settings has as its default.
func (s OfferSettings) openDefault(ctx context.Context, b *backends) (runtimes.Runtime, error) {
	if s.Runtime != "" {
		return s.open(ctx, b, string(s.Runtime))
	}
	offered, err := s.openOffered(ctx, b)
	if err != nil {
		return nil, err
	}
	return offered[0], nil
}

// open returns the named runtime, and never another in its place.
func (s RuntimeSettings) open(ctx context.Context, b *backends, name string) (runtimes.Runtime, error) {
	if _, err := os.Stat(b.guestPath); err != nil {
		return nil, fmt.Errorf("sandpit-guest is not at %s: put it beside sandpit (make build, or CGO_ENABLED=0 go install "+
			"github.com/sandpit-run/sandpit/cmd/...@latest), or set SANDPIT_GUEST", b.guestPath)
	}
	switch name {
	case runtimes.GVisor:
		present, err := b.engine.HasGVisor(ctx)
		if err == nil && !present {
			err = errors.New("the gvisor runtime was asked for, but there is no runsc: " + b.howToGetGVisor())
		}
		return b.engine.Runtime(name), cmp.Or(err, b.checkRunsc())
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

// probeImage chooses the image for the isolation checks: one that the worker needs anyway, or one that
// is there already, or else the smallest.
func (b *backends) probeImage(ctx context.Context, warm []string) (string, error) {
	if len(warm) > 0 {
		return b.profiles[warm[0]].Image, nil
	}
	for _, name := range b.profiles.Names() {
		if present, err := b.engine.HasImage(ctx, b.profiles[name].Image); present || err != nil {
			return b.profiles[name].Image, err
		}
	}
	return languages.BuiltIn()["bash"].Image, nil
}

// proxy checks the settings, and creates the proxy. observe may be nil.
func (s EgressSettings) proxy(observe func(jobs.Egress)) (*egress.Proxy, error) {
	for _, entry := range s.Allow {
		if err := egress.CheckEntry(entry); err != nil {
			return nil, fmt.Errorf("SANDPIT_EGRESS_ALLOW: %w", err)
		}
	}
	private, err := egress.ParsePrivate(s.Private)
	if err != nil {
		return nil, fmt.Errorf("SANDPIT_EGRESS_PRIVATE: %w", err)
	}
	roots, err := s.roots()
	if err != nil {
		return nil, fmt.Errorf("SANDPIT_EGRESS_CA: %w", err)
	}
	proxy, err := egress.New(egress.Config{
		Private: private, Upstream: s.Upstream, UpstreamResolves: s.UpstreamResolves, Observe: observe, Roots: roots,
		Limits: egress.Limits{Connections: s.Connections, Open: s.Open, Bytes: s.MB << 20, Idle: s.Idle},
	})
	if err != nil {
		return nil, fmt.Errorf("SANDPIT_EGRESS_UPSTREAM: %w", err)
	}
	return proxy, nil
}
