// Package microvm runs each sandbox as a virtual machine with its own kernel, under QEMU or Firecracker.
//
// A machine boots the guest as init (package vminit) from a kernel and an initramfs (kernel), and
// mounts its image, caches and shared folders as read-only disks (disk). All of those are made once
// for a host (filecache). The program that runs the machine (monitor) is confined (jail).
//
// A cgroup inside the machine holds the limits, and the machine has about 128 MB and 6% more memory than that. The stream to the worker is
// a virtio serial port under QEMU. Under Firecracker it is one vsock connection that init makes, after which the host stops listening.
// Disks leave out devices, FIFOs, set-id bits and extended attributes.
//
// Each monitor has a random user id of its own, no capabilities, no environment, and its own namespaces. QEMU sees its kernel and disks and
// the host's programs and libraries, all read-only, and runs under its -sandbox filter. Firecracker sees the jailer's root folder.
// The cgroup sandpit-microvm/<id> holds the monitor to the machine's size and a little more. All machines together weigh as much as
// one other top-level cgroup, so they cannot starve the worker. If the worker dies, the kernel kills them.
//
// A host's deployments share the folder cache. A file there goes once no machine holds it and it has not been used for a week,
// or for a day if a newer version has replaced it.
package microvm

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
)

// DefaultDir is Config.Dir's default.
const DefaultDir = "/var/lib/sandpit-microvm"

// Images is where root disks come from.
type Images interface {
	Image(ctx context.Context, ref string) (digest string, env []string, err error)
	ExportImage(ctx context.Context, digest string, rootfsTar io.Writer) error
}

// Config is a Runtime's settings. As an Inventory it needs only Deployment and Dir.
type Config struct {
	Images     Images
	Deployment string
	// GuestPath is the sandpit-guest binary.
	GuestPath string
	// LongestJob is added to runtimes.MaxIdle for a sandbox's maximum age.
	LongestJob time.Duration
	// Monitor is Auto, which is the default, Firecracker, QEMU or Emulation.
	Monitor string
	// Dir holds kernels, disks and running machines. A host's workers and janitors share it.
	Dir string
	// Kernel is a Debian kernel package or a kernel image. If it is empty, Debian's is downloaded once.
	Kernel string
	// KernelModules is the folder of a kernel image's modules, unless its drivers are built in.
	KernelModules string
	Log           *slog.Logger
}

// Runtime is a runtimes.Runtime and a runtimes.Inventory. It is safe for concurrent use.
type Runtime struct {
	config Config
	cache  filecache.Cache

	find         func(monitor string) (driver, error)
	probeTimeout time.Duration
	// choosing guards chosen. It is a channel, so that a caller can stop waiting for it.
	choosing chan struct{}
	chosen   driver
}

// New touches nothing on the host.
func New(config Config) (*Runtime, error) {
	config.Monitor = cmp.Or(config.Monitor, Auto)
	if _, known := descriptions[config.Monitor]; !known && config.Monitor != Auto {
		return nil, fmt.Errorf("the microVM monitor %q is not one of %s, %s, %s and %s", config.Monitor, Auto, Firecracker, QEMU, Emulation)
	}
	if config.KernelModules != "" && config.Kernel == "" {
		return nil, fmt.Errorf("the microVM kernel modules %s are named without their kernel", config.KernelModules)
	}
	var err error
	if config.Dir, err = filepath.Abs(cmp.Or(config.Dir, DefaultDir)); err != nil {
		return nil, fmt.Errorf("find the microVM folder: %w", err)
	}
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	return &Runtime{
		config: config, cache: filecache.Cache{Dir: filepath.Join(config.Dir, "cache")},
		find: findDriver, probeTimeout: probeTimeout, choosing: make(chan struct{}, 1),
	}, nil
}

// Name is part of runtimes.Runtime.
func (r *Runtime) Name() string { return runtimes.MicroVM }

// Check is part of runtimes.Runtime. The first call may download a kernel and boot a machine.
func (r *Runtime) Check(ctx context.Context) (runtimes.Host, error) {
	if _, err := r.driver(ctx); err != nil {
		return runtimes.Host{}, err
	}
	return runtimes.LocalHost()
}
