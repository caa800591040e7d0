package docker

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

type runtime struct {
	engine *Engine
	name   string
}

// Runtime gives runtimes.Docker or runtimes.GVisor. Under any other name, it refuses everything.
func (e *Engine) Runtime(name string) runtimes.Runtime { return runtime{e, name} }

func (r runtime) Name() string { return r.name }

func (r runtime) kernel() wire.Kernel {
	if r.name == runtimes.GVisor {
		return wire.GVisor
	}
	return wire.Linux
}

// Check asks about the host again only after something has failed: Docker runs two programs for each answer.
func (r runtime) Check(ctx context.Context) (runtimes.Host, error) {
	if _, err := r.engine.client.Ping(ctx); err != nil {
		r.engine.daemon.forgetAll()
	}
	info, err := r.suitableDaemon(ctx)
	if err == nil {
		_, err = r.engine.checkGuest(ctx)
	}
	here, hereErr := runtimes.LocalHost()
	local := hereErr == nil && r.engine.sharesMachine(info, here)
	return runtimes.Host{ID: info.ID, MemoryMB: int(info.MemTotal >> 20), CPUs: info.NCPU, Local: local}, err
}

func (r runtime) suitableDaemon(ctx context.Context) (system.Info, error) {
	info, err := r.engine.daemon.get(ctx, "", func() (system.Info, error) { return r.engine.client.Info(ctx) })
	if err != nil {
		return info, r.engine.failed("ask Docker about its host", err)
	}
	if err = r.checkDaemon(info); err != nil {
		r.engine.daemon.forgetAll()
	}
	return info, err
}

func (r runtime) checkDaemon(info system.Info) error {
	const controller = "enable the %s cgroup controller on the host; rootless Docker needs cgroup v2 with that controller delegated"
	switch {
	case r.name != runtimes.Docker && r.name != runtimes.GVisor:
		return fmt.Errorf("the runtime %q is not one of Docker's", r.name)
	case info.OSType != "linux":
		return errors.New("the Docker daemon does not run Linux containers")
	case r.name == runtimes.GVisor && !r.engine.hasGVisor(info):
		return errors.New("the gvisor runtime needs runsc: install it with deploy/setup.sh gvisor")
	case !info.MemoryLimit:
		return fmt.Errorf("memory_mb cannot be enforced: "+controller, "memory")
	case !info.SwapLimit:
		return errors.New("memory_mb cannot be enforced, as Docker cannot keep a sandbox from swapping: boot the host with swapaccount=1")
	case !info.PidsLimit:
		return fmt.Errorf("pids cannot be enforced: "+controller, "pids")
	case !info.CPUCfsQuota || !info.CPUCfsPeriod:
		return fmt.Errorf("cpus cannot be enforced: "+controller, "cpu")
	case !strings.Contains(strings.Join(info.SecurityOptions, " "), "name=seccomp"):
		return errors.New("the Docker daemon has no seccomp support: use a kernel and a Docker build that have it")
	}
	return nil
}

func (r runtime) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	var started *sandbox
	err := r.afresh(func() (err error) {
		started, err = r.start(ctx, spec)
		return err
	})
	switch {
	case err != nil:
		r.engine.daemon.forgetAll()
		return nil, err
	case spec.Live:
		return newLive(started, spec), nil
	case spec.Storage.Layered():
		return layeredSandbox{started, started.enclosure.(*cellEnclosure), spec.Storage}, nil
	}
	return started, nil
}

// afresh tries once more if what the engine remembers of images and volumes may be out of date.
func (r runtime) afresh(try func() error) error {
	err := try()
	if isStale(err) {
		r.engine.images.forgetAll()
		r.engine.volumes.forgetAll()
		r.engine.guestMounts.forgetAll()
		err = try()
	}
	return err
}

// isStale is true if a janitor or an operator may have removed an image or a volume since we last looked.
func isStale(err error) bool {
	return errdefs.IsNotFound(err) || errdefs.IsInvalidArgument(err) || errors.Is(err, client.ErrIncomplete)
}

// explainHost names the cause of a failed start, if it is a known fault of the host's.
func explainHost(info system.Info, err error) error {
	switch {
	case err == nil:
		return nil
	case strings.HasPrefix(info.DockerRootDir, "/var/snap/") && strings.Contains(err.Error(), "operation not permitted"):
		return fmt.Errorf("this Docker is a snap, whose AppArmor profile lets no container start under no-new-privileges, "+
			"which every sandbox needs: install Docker from apt in its place: %w", err)
	case strings.Contains(err.Error(), "network enabled in root network namespace"):
		return fmt.Errorf("this runsc cannot set a network up on this kernel: add --network=none to its runtimeArgs in Docker's daemon.json: %w", err)
	}
	return err
}

// makings are what a cell and a container are both made of.
type makings struct {
	daemon system.Info
	image  imageInfo
	mounts []mount.Mount
	guest  client.Config
	// guestDigest is that of the guest's program.
	guestDigest string
}

// sharesUser is true if programs may need files that only their user id may read.
func (m makings) sharesUser() bool {
	return (!m.image.isDefault && !ownsRoot(m.guest.Spec)) || len(m.guest.Spec.Mounts) > 0
}

func (r runtime) gather(ctx context.Context, spec runtimes.Spec) (made makings, err error) {
	made.guest = client.Config{Kernel: r.kernel(), Spec: spec}
	if made.daemon, err = r.suitableDaemon(ctx); err != nil {
		return made, err
	}
	if made.image, err = r.engine.image(ctx, spec.Image); err != nil {
		return made, err
	}
	if made.guestDigest, err = r.engine.checkGuest(ctx); err != nil {
		return made, err
	}
	made.guest.ImageEnv = made.image.env
	made.mounts, made.guest.Expect, err = r.engine.mounts(ctx, made.image, spec)
	return made, err
}

func (r runtime) start(ctx context.Context, spec runtimes.Spec) (_ *sandbox, err error) {
	made, err := r.gather(ctx, spec)
	defer func() { err = explainHost(made.daemon, err) }()
	if err != nil {
		return nil, err
	}
	s := &sandbox{digest: made.image.id, gvisor: r.name == runtimes.GVisor, sharedUser: made.sharesUser(), size: spec.Size}
	if s.gvisor {
		made.guest.CPUUsed = func(ctx context.Context) (time.Duration, error) { return s.enclosure.cpuUsed(ctx) }
	}
	if err := r.enclose(ctx, s, made); err != nil {
		return nil, err
	}
	if s.OldGVisor {
		r.engine.warnOfOldGVisor.Do(func() {
			r.engine.config.Log.Warn("this runsc is too old for `ls -l` and `stat`, which fail in its sandboxes: install a release from mid-2024 or later, as deploy/setup.sh does")
		})
	}
	return s, nil
}

// create sees the call through even if ctx ends: Docker would finish it anyway, and leave an orphan.
func (e *Engine) create(ctx context.Context, name string, config *container.Config, host *container.HostConfig) (id string, err error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), createTimeout)
	defer cancel()
	created, err := e.client.ContainerCreate(ctx, config, host, nil, nil, name)
	if err != nil {
		return "", e.failed("create a container", err)
	}
	if err := droppedLimit(created.Warnings); err != nil {
		return "", errors.Join(err, e.discard(ctx, created.ID))
	}
	return created.ID, nil
}

func droppedLimit(warnings []string) error {
	for _, warning := range warnings {
		if strings.Contains(warning, "discarded") || strings.Contains(warning, "without swap") {
			return fmt.Errorf("the host cannot enforce a limit: %s", warning)
		}
	}
	return nil
}
