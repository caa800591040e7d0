package microvm

import (
	"context"
	"fmt"
	"io"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/disk"
	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
)

const (
	// Firecracker has the lower limit on processors.
	maxVCPUs = 32

	// The guest's patience with KVM and without. A whole start may take four times as long.
	patience, emulatedPatience = 15 * time.Second, time.Minute
)

// machineMemoryMB leaves the kernel so much room that the cgroup's cap is always met first, as only that gives a verdict.
func machineMemoryMB(capBytes int64) int {
	const kernelMB = 128
	capMB := int(capBytes >> 20)
	return capMB + capMB/16 + kernelMB
}

// maxSharedDisks is how many caches and folders a machine takes. Firecracker has 19 interrupt lines, one for each device,
// and four go to the root disk, the vsock, and its own devices VMGenID and VMClock.
func maxSharedDisks(monitor string) int {
	if monitor == Firecracker {
		return 15
	}
	return 16
}

// Start is part of runtimes.Runtime. It first makes each disk that the host lacks.
func (r *Runtime) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	if spec.Storage.Layered() {
		return nil, fmt.Errorf("%w: a microVM has no layers and no writable disk", runtimes.ErrNoStorage)
	}
	if spec.Memory != nil {
		return nil, fmt.Errorf("%w: a microVM has no checkpoints", runtimes.ErrStaleMemory)
	}
	driver, err := r.driver(ctx)
	if err != nil {
		return nil, err
	}
	if shared, most := len(spec.Caches)+len(spec.Mounts), maxSharedDisks(driver.Monitor); shared > most {
		return nil, fmt.Errorf("a microVM under %s takes at most %d caches and shared folders together, not %d", driver.Monitor, most, shared)
	}
	digest, env, err := r.config.Images.Image(ctx, spec.Image)
	if err != nil {
		return nil, err
	}
	hardware, plan, err := r.design(spec, digest)
	if err != nil {
		return nil, err
	}
	config := client.Config{Kernel: wire.Linux, Spec: spec, ImageEnv: env, Patience: patience}
	if driver.Emulated {
		config.Patience = emulatedPatience
	}
	s := &sandbox{digest: digest}
	s.machine, err = r.boot(ctx, driver, hardware, 4*config.Patience, func(ctx context.Context, m *machine) (err error) {
		plan.Now = time.Now()
		if err = vminit.SetUp(m.stream, plan); err == nil {
			s.Client, err = client.Connect(ctx, m.stream, config)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("start a microVM: %w", err)
	}
	if s.machine.live = spec.Live; spec.Live {
		return liveSandbox{s, spec.Size}, nil
	}
	return s, nil
}

func (r *Runtime) design(spec runtimes.Spec, digest string) (hardware, vminit.Plan, error) {
	plan := vminit.Plan{Hostname: guest.Hostname, MemoryBytes: guest.MemoryCap(spec.Size), CPUs: spec.Size.CPUs, Pids: guest.PidsCap(spec.Size)}
	machine := hardware{vcpus: min(int(math.Ceil(spec.Size.CPUs)), maxVCPUs), memoryMB: machineMemoryMB(plan.MemoryBytes)}
	attach := func(shared disk.Disk, target string) {
		machine.disks, plan.Mounts = append(machine.disks, shared), append(plan.Mounts, vminit.Mount{Target: target, Label: shared.Label})
	}
	for target, options := range guest.Tmpfs(spec.Size) {
		plan.Mounts = append(plan.Mounts, vminit.Mount{Target: target, Options: options})
	}
	for _, cache := range spec.Caches {
		attach(disk.Cache(cache), path.Join(runtimes.CachesDir, cache.Name))
	}
	var mountPoints []string
	for _, mount := range spec.Mounts {
		folder, err := disk.Folder(mount.Source)
		if err != nil {
			return hardware{}, vminit.Plan{}, err
		}
		attach(folder, mount.Target)
		mountPoints = append(mountPoints, mount.Target)
	}
	// A folder is mounted before those inside it.
	slices.SortFunc(plan.Mounts, func(a, b vminit.Mount) int { return strings.Compare(a.Target, b.Target) })

	export := func(ctx context.Context, to io.Writer) error {
		r.config.Log.Info("making a microVM root disk", "image", spec.Image)
		return r.config.Images.ExportImage(ctx, digest, to)
	}
	root := disk.Root(spec.Image, digest, export, mountPoints)
	machine.disks, plan.RootLabel = append(machine.disks, root), root.Label
	return machine, plan, nil
}

type sandbox struct {
	*client.Client
	machine *machine
	digest  string
}

func (s *sandbox) ID() string { return s.machine.id() }

func (s *sandbox) ImageDigest() string { return s.digest }

func (s *sandbox) SetDeadline(deadline time.Time) { s.machine.postDeadline(deadline) }

func (s *sandbox) Destroy(ctx context.Context) error {
	s.Close()
	return s.machine.destroy(ctx)
}

// liveSandbox is a runtimes.Live.
type liveSandbox struct {
	*sandbox
	size runtimes.Size
}

var _ runtimes.Live = liveSandbox{}

// SetLimits can only hold programs to less memory than the machine has. Its init has set the other limits for good.
func (s liveSandbox) SetLimits(ctx context.Context, size runtimes.Size) error {
	if size.MemoryMB > s.size.MemoryMB || size.CPUs != s.size.CPUs || size.Pids != s.size.Pids {
		return runtimes.ErrFixedSize
	}
	return s.Client.SetLimits(ctx, size)
}

// Usage has the whole machine's CPU time, with its kernel's and its monitor's.
func (s liveSandbox) Usage(ctx context.Context) (runtimes.Usage, error) {
	usage, err := s.Client.Usage(ctx)
	usage.CPU = s.machine.cgroup().CPUUsed()
	return usage, err
}

// Fatal has no evidence, as the limit on memory ends programs and not the machine.
func (s liveSandbox) Fatal() runtimes.Limit { return "" }
