package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/config"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/store"
)

// configFlag names the config file. A client command needs it only for an operator's own languages, and for the embedded worker.
type configFlag struct {
	Config string `env:"SANDPIT_CONFIG" placeholder:"FILE" help:"The YAML file of language profiles, limits and build rules."`
}

func (f configFlag) load() (config.File, error) {
	file, err := config.Load(f.Config)
	if err != nil {
		return file, fmt.Errorf("SANDPIT_CONFIG: %w", err)
	}
	return file, nil
}

func (f configFlag) workerEnv() []string { return []string{"SANDPIT_CONFIG=" + f.Config} }

// findLanguage gives a profile's own name.
func findLanguage(profiles languages.Profiles, language string) (name string, err error) {
	name, known := profiles.Find(language)
	if !known {
		return "", fmt.Errorf("there is no language %q; there are %s", language, strings.Join(profiles.Names(), ", "))
	}
	return name, nil
}

// imageSettings are enough to build or pull the images.
type imageSettings struct {
	configFlag
	DockerHost   string `env:"SANDPIT_DOCKER_HOST" placeholder:"ADDRESS" help:"The Docker daemon; by default DOCKER_HOST, or else Docker's current context."`
	DebianMirror string `env:"SANDPIT_DEBIAN_MIRROR" placeholder:"URL" help:"The Debian archive that default images are built from; by default the host's own, or else Debian's."`
}

// backendSettings are what the runtimes need.
type backendSettings struct {
	imageSettings
	Guest string `env:"SANDPIT_GUEST" placeholder:"FILE" help:"The sandpit-guest program; by default the one beside sandpit."`

	MicroVMMonitor       string `name:"microvm-monitor" env:"SANDPIT_MICROVM_MONITOR" enum:"auto,firecracker,qemu,emulation" default:"auto" help:"What runs microVMs: firecracker, qemu, auto (the first of those that works), or emulation, which is for tests and no security boundary."`
	MicroVMDir           string `name:"microvm-dir" env:"SANDPIT_MICROVM_DIR" default:"/var/lib/sandpit-microvm" help:"Where microVM kernels, disks and machines are kept."`
	MicroVMKernel        string `name:"microvm-kernel" env:"SANDPIT_MICROVM_KERNEL" placeholder:"FILE" help:"A kernel image or a Debian kernel package; by default Debian's is downloaded."`
	MicroVMKernelModules string `name:"microvm-kernel-modules" env:"SANDPIT_MICROVM_KERNEL_MODULES" placeholder:"FOLDER" help:"The modules of that kernel image, unless its drivers are built in."`
}

// deploymentSettings are those of a command whose sandboxes belong to a deployment.
type deploymentSettings struct {
	Deployment string `env:"SANDPIT_DEPLOYMENT" placeholder:"NAME" help:"The value of the label sandpit.deployment; by default an id that is kept in the database."`
	backendSettings
}

// deployment is the setting, or else the id that was made with the database.
func (s deploymentSettings) deployment(ctx context.Context, database *store.Store) (string, error) {
	if s.Deployment != "" {
		return s.Deployment, nil
	}
	return database.Deployment(ctx)
}

func (s deploymentSettings) openDeployment(ctx context.Context, database *store.Store, console *console) (*backends, error) {
	deployment, err := s.deployment(ctx, database)
	if err != nil {
		return nil, err
	}
	return s.open(deployment, console)
}

// backends is one deployment's use of this host's ways to make a sandbox.
type backends struct {
	deployment string
	config     config.File
	engine     *docker.Engine
	vms        *microvm.Runtime
	guestPath  string
	log        *slog.Logger
}

// open contacts nothing yet.
func (s backendSettings) open(deployment string, console *console) (*backends, error) {
	b := &backends{deployment: deployment, guestPath: s.Guest, log: console.log}
	var err error
	if b.config, err = s.load(); err != nil {
		return nil, err
	}
	if b.guestPath == "" {
		program, err := os.Executable()
		if err != nil {
			return nil, fmt.Errorf("find sandpit-guest: %w; set SANDPIT_GUEST", err)
		}
		b.guestPath = filepath.Join(filepath.Dir(program), "sandpit-guest")
	}
	b.engine, err = docker.New(docker.Config{
		Host: s.DockerHost, Deployment: deployment, GuestPath: b.guestPath, LongestJob: b.config.Offer().LongestJob(),
		CurrentImages: images.Refs(), Log: console.log,
		BuildImage: func(ctx context.Context, ref string) (bool, error) {
			return images.Builder{Store: b.engine, Progress: console.progress(), Mirror: s.DebianMirror}.Build(ctx, ref)
		},
	})
	if err != nil {
		return nil, err
	}
	b.vms, err = microvm.New(microvm.Config{
		Images: b.engine, Deployment: deployment, GuestPath: b.guestPath, LongestJob: b.config.Offer().LongestJob(), Log: console.log,
		Monitor: s.MicroVMMonitor, Dir: s.MicroVMDir, Kernel: s.MicroVMKernel, KernelModules: s.MicroVMKernelModules,
	})
	return b, err
}

// Close comes after the last sandbox has been removed.
func (b *backends) Close() { _ = b.engine.Close() }

// inventories is what a janitor sweeps.
func (b *backends) inventories() []runtimes.Inventory { return []runtimes.Inventory{b.engine, b.vms} }
