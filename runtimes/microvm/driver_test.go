package microvm_test

import (
	"context"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/monitor"
)

// scripted is a monitor whose machine is a shell script, with the stream as descriptor 3.
type scripted struct {
	monitor.QEMU
	script string
}

func (s scripted) Launch(_ context.Context, machine monitor.Machine) (*jail.Process, net.Conn, error) {
	return jail.StartWithStream(jail.Command{Argv: []string{"/bin/sh", "-c", s.script}, Cgroup: machine.Cgroup})
}

func TestAMonitorIsChosenOnlyIfItBoots(t *testing.T) {
	boots, hangs, crashes := scripted{script: `echo {} >&3; sleep 600`}, scripted{script: "sleep 600"}, scripted{script: "echo no KVM; exit 1"}
	type installed = map[string]monitor.Monitor
	for name, c := range map[string]struct {
		asked     string
		installed installed
		timeout   time.Duration
		want      string
	}{
		"Firecracker first":   {"", installed{microvm.Firecracker: boots, microvm.QEMU: boots}, time.Minute, "firecracker: Sandpit's Firecracker driver has not yet been run"},
		"then QEMU":           {"", installed{microvm.Firecracker: crashes, microvm.QEMU: boots}, time.Minute, "chose qemu"},
		"never emulation":     {"", installed{microvm.QEMU: crashes, microvm.Emulation: boots}, time.Minute, `it printed "no KVM"; for tests only`},
		"never another":       {microvm.Firecracker, installed{microvm.QEMU: boots}, time.Minute, "cannot run here: firecracker: not installed"},
		"a KVM that hangs":    {microvm.QEMU, installed{microvm.QEMU: hangs}, 100 * time.Millisecond, "did not answer within 100ms"},
		"emulation, if asked": {microvm.Emulation, installed{microvm.Emulation: boots}, time.Minute, "no security boundary"},
	} {
		config := emulated(t)
		config.Monitor = c.asked
		runtime := newRuntime(t, config)
		runtime.PretendInstalled(c.installed, c.timeout)
		description, err := runtime.Describe(t.Context())
		got := "chose " + description.Monitor + ": " + description.Caveat
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
		if left := machines(t, runtime); len(left) != 0 {
			t.Errorf("%s: the probe left %v", name, left)
		}
	}
}

func TestFirecrackerTakesOneDiskFewer(t *testing.T) {
	config := emulated(t)
	config.Monitor = microvm.Firecracker
	runtime := newRuntime(t, config)
	runtime.PretendInstalled(map[string]monitor.Monitor{microvm.Firecracker: scripted{script: `echo {} >&3; sleep 600`}}, time.Minute)
	_, err := runtime.Start(t.Context(), runtimes.Spec{Size: size, Caches: make([]runtimes.Cache, 15), Mounts: make([]runtimes.Mount, 1)})
	if err == nil || !strings.Contains(err.Error(), "under firecracker takes at most 15") {
		t.Errorf("got %v", err)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, change := range map[string]func(*microvm.Config){
		`"kvm" is not one of`:  func(c *microvm.Config) { c.Monitor = "kvm" },
		"without their kernel": func(c *microvm.Config) { c.KernelModules = "/lib/modules" },
		"/no/such/kernel":      func(c *microvm.Config) { c.Kernel = "/no/such/kernel" },
		"neither an x86-64":    func(c *microvm.Config) { c.Kernel = "/etc/passwd" },
		"/no/such/guest":       func(c *microvm.Config) { c.GuestPath = "/no/such/guest" },
	} {
		config := emulated(t)
		config.Dir = t.TempDir()
		change(&config)
		runtime, err := microvm.New(config)
		if err == nil {
			_, err = runtime.Check(t.Context())
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
