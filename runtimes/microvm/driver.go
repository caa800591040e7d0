package microvm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/monitor"
)

// The values of Config.Monitor.
const (
	// Auto is Firecracker where it works, or else QEMU. It is never Emulation.
	Auto        = "auto"
	Firecracker = "firecracker"
	// QEMU is QEMU with KVM.
	QEMU = "qemu"
	// Emulation is QEMU without KVM, for tests.
	Emulation = "emulation"
)

// probeTimeout is many times a boot with KVM. Some hosts have a /dev/kvm whose machines only hang.
const probeTimeout = 15 * time.Second

// Description says how machines are run.
type Description struct {
	// Monitor is Firecracker, QEMU or Emulation.
	Monitor  string
	Emulated bool
	// Caveat, if set, is a sentence that an operator must be shown.
	Caveat string
}

var descriptions = map[string]Description{
	Firecracker: {Monitor: Firecracker, Caveat: "Sandpit's Firecracker driver has not yet been run against a real Firecracker."},
	QEMU:        {Monitor: QEMU},
	Emulation:   {Monitor: Emulation, Emulated: true, Caveat: "Software emulation is for tests: it is no security boundary, and its timings say nothing of KVM's."},
}

// driver is a monitor that is installed.
type driver struct {
	monitor monitor.Monitor
	Description
}

// HasFirecracker reports whether this host has Firecracker, its jailer and a KVM device.
func HasFirecracker() bool {
	_, err := findDriver(Firecracker)
	return err == nil
}

// Describe tells which monitor is used. The first call to need a monitor chooses it.
func (r *Runtime) Describe(ctx context.Context) (Description, error) {
	driver, err := r.driver(ctx)
	return driver.Description, err
}

func (r *Runtime) driver(ctx context.Context) (driver, error) {
	select {
	case r.choosing <- struct{}{}:
		defer func() { <-r.choosing }()
	case <-ctx.Done():
		return driver{}, ctx.Err()
	}
	if r.chosen.monitor == nil {
		chosen, err := r.choose(ctx)
		if err != nil {
			return driver{}, fmt.Errorf("the microvm runtime cannot run here: %w", err)
		}
		if r.chosen = chosen; chosen.Caveat != "" {
			r.config.Log.Warn(chosen.Caveat, "monitor", chosen.Monitor)
		}
	}
	return r.chosen, nil
}

func (r *Runtime) choose(ctx context.Context) (driver, error) {
	if runtime.GOARCH != "amd64" {
		return driver{}, errors.New("it needs an x86-64 host")
	}
	if os.Geteuid() != 0 {
		return driver{}, errors.New("the worker must be root, to give each machine a user, namespaces and a cgroup of its own")
	}
	if err := guest.CheckBinary(r.config.GuestPath); err != nil {
		return driver{}, err
	}
	names := []string{r.config.Monitor}
	if r.config.Monitor == Auto {
		names = []string{Firecracker, QEMU}
	}
	var problems []string
	for _, name := range names {
		found, err := r.find(name)
		if err == nil {
			if err = r.probe(ctx, found); err != nil {
				r.config.Log.Warn("a microVM monitor is installed but does not work", "monitor", name, "error", err)
			}
		}
		if err == nil {
			return found, nil
		}
		problems = append(problems, name+": "+err.Error())
	}
	if r.config.Monitor != Emulation {
		problems = append(problems, "for tests only, SANDPIT_MICROVM_MONITOR=emulation needs no KVM")
	}
	return driver{}, errors.New(strings.Join(problems, "; "))
}

// probe boots the smallest machine as far as init. Emulation works on any host, and its boots are
// slow, so there only the kernel is made ready.
func (r *Runtime) probe(ctx context.Context, candidate driver) error {
	if candidate.Emulated {
		image, _, err := r.bootFiles(ctx, candidate)
		if err == nil {
			_, err = r.cache.Path(ctx, image)
		}
		return err
	}
	smallest := hardware{vcpus: 1, memoryMB: machineMemoryMB(0)}
	booted, err := r.boot(ctx, candidate, smallest, r.probeTimeout, func(context.Context, *machine) error { return nil })
	if err != nil {
		return fmt.Errorf("a trial boot failed: %w", err)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	return booted.destroy(ctx)
}

func findDriver(name string) (driver, error) {
	found := driver{Description: descriptions[name]}
	if name == Firecracker {
		program, err := findProgram("firecracker")
		if err != nil {
			return driver{}, err
		}
		jailer, err := findProgram("jailer")
		if err != nil {
			return driver{}, err
		}
		found.monitor = monitor.Firecracker{Program: program, Jailer: jailer}
	} else {
		program, err := findProgram("qemu-system-x86_64")
		if err != nil {
			return driver{}, fmt.Errorf("%w (install the package qemu-system-x86)", err)
		}
		if !strings.HasPrefix(program, "/usr/") {
			return driver{}, fmt.Errorf("%s is outside /usr, which is all that a confined QEMU sees", program)
		}
		found.monitor = monitor.QEMU{Program: program, Emulate: found.Emulated}
	}
	if _, err := os.Stat(monitor.KVMDevice); err != nil && !found.Emulated {
		return driver{}, fmt.Errorf("this host has no %s", monitor.KVMDevice)
	}
	return found, nil
}

func findProgram(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%s is not in PATH", name)
	}
	return filepath.EvalSymlinks(path)
}
