package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"
	dockerclient "github.com/docker/docker/client"
	"github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// ownContainer is a container that holds one sandbox.
type ownContainer struct {
	engine                       *Engine
	containerID, name, shownName string
	unifiedCgroup                bool
	stream                       *attachStream
	kernel                       wire.Kernel
	hostCPUs                     int
	// memory is its limit in bytes.
	memory int64
	// expires is a live sandbox's maximum age, which holds only while it has no deadline.
	expires time.Time
}

// startContainer gives the sandbox a container of its own.
func (r runtime) startContainer(ctx context.Context, s *sandbox, made makings) (err error) {
	c := &ownContainer{engine: r.engine, name: newName(), unifiedCgroup: made.daemon.CgroupVersion == "2", kernel: r.kernel(), hostCPUs: made.daemon.NCPU}
	config, host := r.containerConfig(made.daemon, made.image), r.hostConfig(made.daemon, s.size, made.mounts)
	if made.guest.Spec.Live {
		// Janitors go by the earlier of the label and the name, and only the name can change.
		delete(config.Labels, labelExpires)
		c.expires = time.Now().Add(runtimes.MaxIdle + r.engine.config.LongestJob)
	}
	c.memory, c.shownName = host.Memory, c.nameFor(time.Time{})
	if c.containerID, err = r.engine.create(ctx, c.shownName, config, host); err != nil {
		return err
	}
	s.enclosure = c
	if c.stream, err = r.engine.startAttached(ctx, c.containerID); err == nil {
		s.Client, err = client.Connect(ctx, c.stream, made.guest)
	}
	if err != nil {
		return errors.Join(s.explainLoss(ctx, err), r.engine.discard(ctx, c.containerID))
	}
	return nil
}

func (c *ownContainer) id() string { return c.containerID }

func (c *ownContainer) nameFor(deadline time.Time) string {
	if deadline = cmp.Or(deadline, c.expires); deadline.IsZero() {
		return c.name
	}
	return c.name + deadlineMark + strconv.FormatInt(deadline.Unix()+1, 10)
}

// showDeadline puts it in the container's name, as labels cannot change.
func (c *ownContainer) showDeadline(ctx context.Context, deadline time.Time) error {
	name := c.nameFor(deadline)
	if name == c.shownName {
		return nil // Docker would refuse.
	}
	err := c.engine.client.ContainerRename(ctx, c.containerID, name)
	if err == nil {
		c.shownName = name
	}
	return err
}

func (c *ownContainer) awaitExit(ctx context.Context) error {
	exited, failed := c.engine.client.ContainerWait(ctx, c.containerID, container.WaitConditionNotRunning)
	select {
	case <-exited:
		return nil
	case err := <-failed:
		return err
	}
}

// ending may be called once nothing reads the stream any more.
func (c *ownContainer) ending(ctx context.Context) *ending {
	if c.awaitExit(ctx) != nil {
		return nil
	}
	// The news of an OOM can reach Docker just after the news of the exit.
	const looks, between = 3, 100 * time.Millisecond
	for look := 1; ; look++ {
		found, err := c.engine.client.ContainerInspect(ctx, c.containerID)
		if err != nil {
			return nil
		}
		if state := found.State; state.OOMKilled || look == looks {
			// Under cgroup v2 Docker's flag is also set by the host's OOM killer.
			return &ending{exitCode: state.ExitCode, oomKilled: state.OOMKilled, maybeHosts: c.unifiedCgroup, lastWords: c.stream.complaints}
		}
		time.Sleep(between)
	}
}

func (c *ownContainer) stats(ctx context.Context) (stats container.StatsResponse, err error) {
	response, err := c.engine.client.ContainerStatsOneShot(ctx, c.containerID)
	if err != nil {
		return stats, err
	}
	defer func() { _ = response.Body.Close() }()
	err = json.NewDecoder(response.Body).Decode(&stats)
	return stats, err
}

func (c *ownContainer) cpuUsed(ctx context.Context) (time.Duration, error) {
	stats, err := c.stats(ctx)
	return time.Duration(stats.CPUStats.CPUUsage.TotalUsage), err
}

// setLimits leaves the memory that is in use, and a little more. With less, cgroup v1 would refuse, and v2 would kill.
func (c *ownContainer) setLimits(ctx context.Context, size runtimes.Size) (unsettled bool, err error) {
	if size.CPUs > float64(c.hostCPUs) {
		return false, fmt.Errorf("%w: the host has %d CPUs", runtimes.ErrFixedSize, c.hostCPUs)
	}
	wanted, pids := guest.Caps(c.kernel, size)
	memory := wanted
	if wanted < c.memory {
		stats, err := c.stats(ctx)
		if err != nil {
			return false, c.engine.failed("read a container's use of memory", err)
		}
		// Version 1 counts shared memory as cache, and Docker does not tell it apart, but those pages are on the anonymous lists.
		used := stats.MemoryStats.Stats["active_anon"] + stats.MemoryStats.Stats["inactive_anon"]
		memory = min(c.memory, max(wanted, int64(used)+cell.MemoryMargin))
	}
	limits := container.Resources{Memory: memory, MemorySwap: memory, PidsLimit: &pids, NanoCPUs: int64(size.CPUs * 1e9)}
	updated, err := c.engine.client.ContainerUpdate(ctx, c.containerID, container.UpdateConfig{Resources: limits})
	switch {
	case err != nil && c.kernel == wire.GVisor && ctx.Err() == nil && !dockerclient.IsErrConnectionFailed(err):
		return false, fmt.Errorf("%w: a runsc from before 2026 cannot change a container's limits", runtimes.ErrFixedSize)
	case err != nil:
		return false, c.engine.failed("change a container's limits", err)
	}
	c.memory = memory
	return memory != wanted, droppedLimit(updated.Warnings)
}

func (c *ownContainer) remove(ctx context.Context) error {
	// The guest is exiting by itself, which spares Docker the process that it starts to kill one.
	const exitGrace = time.Second
	brief, cancel := context.WithTimeout(ctx, exitGrace)
	defer cancel()
	_ = c.awaitExit(brief)
	return c.engine.removeContainer(ctx, c.containerID)
}

func (r runtime) containerConfig(info system.Info, image imageInfo) *container.Config {
	return &container.Config{
		Image: image.id, Entrypoint: []string{guest.Path}, Cmd: []string{wire.ServeArg},
		User: "0:0", WorkingDir: "/", Hostname: guest.Hostname, Env: guest.Env(),
		AttachStdin: true, AttachStdout: true, AttachStderr: true, OpenStdin: true,
		// The guest's input then ends with our connection, so a dead worker's sandboxes stop by themselves.
		StdinOnce: true,
		// Unlike the network mode "none" alone, this skips libnetwork, which is half of a container's start.
		NetworkDisabled: r.makesLoopback(info),
		Healthcheck:     &container.HealthConfig{Test: []string{"NONE"}},
		Labels:          r.engine.containerLabels(runtimes.MaxIdle + r.engine.config.LongestJob),
	}
}

// makesLoopback reports whether the runtime brings a loopback device up by itself. runsc does so only with
// --network=none. Otherwise it takes the devices that are up in the container's namespace, and that needs libnetwork.
func (r runtime) makesLoopback(info system.Info) bool {
	return r.name != runtimes.GVisor || lastFlag(info.Runtimes[runscName].Args, "network") == "none"
}

func (r runtime) hostConfig(info system.Info, size runtimes.Size, mounts []mount.Mount) *container.HostConfig {
	memory, pids := guest.Caps(r.kernel(), size)
	host := &container.HostConfig{
		Mounts: mounts, Tmpfs: map[string]string{}, ReadonlyRootfs: true,
		NetworkMode: "none", IpcMode: container.IPCModeNone, Init: new(false),
		CapDrop: []string{"ALL"}, CapAdd: guest.Capabilities(r.kernel()), SecurityOpt: []string{"no-new-privileges"},
		LogConfig: container.LogConfig{Type: "none"},
	}
	for path, options := range guest.Tmpfs(size) {
		host.Tmpfs[path] = "rw,exec,nosuid,nodev," + options
	}
	if !r.makesLoopback(info) {
		// libnetwork would otherwise copy the host's name servers and domains into /etc/resolv.conf.
		host.DNS, host.DNSSearch = []string{"127.0.0.1"}, []string{"."}
	}
	if info.CgroupVersion == "2" {
		host.CgroupnsMode = container.CgroupnsModePrivate
	}
	if r.name == runtimes.GVisor {
		host.Runtime = runscName
	} else {
		// Named, because the guest must know its kernel, and the daemon's default may be another.
		host.Runtime = "runc"
		host.SecurityOpt = append(host.SecurityOpt, seccompOption())
		host.Sysctls = sysctls()
	}
	host.Resources = container.Resources{Memory: memory, MemorySwap: memory, PidsLimit: &pids, NanoCPUs: int64(size.CPUs * 1e9)}
	return host
}

// sysctls have a closed connection free its port at once, for the next job under reuse too.
func sysctls() map[string]string { return map[string]string{"net.ipv4.tcp_max_tw_buckets": "0"} }

// seccompOption is Docker's default profile for the host's own architecture alone, whatever the daemon's is, with more calls allowed.
// runc compiles it at every start, which takes much longer with the 32-bit ones.
func seccompOption(more ...string) string {
	profile := seccomp.DefaultProfile()
	profile.ArchMap = nil
	profile.Syscalls = slices.DeleteFunc(profile.Syscalls, func(rule *seccomp.Syscall) bool {
		// A rule with conditions would stand in the way of one without.
		return (rule.Includes != nil && len(rule.Includes.Caps) > 0) || (len(rule.Args) > 0 && slices.Contains(more, rule.Names[0]))
	})
	if len(more) > 0 {
		profile.Syscalls = append(profile.Syscalls, &seccomp.Syscall{LinuxSyscall: specs.LinuxSyscall{Names: more, Action: specs.ActAllow}})
	}
	for _, rule := range profile.Syscalls {
		if rule.Excludes != nil {
			rule.Excludes.Caps = nil // Cells have none of the spawner's.
		}
	}
	text, err := json.Marshal(profile)
	if err != nil {
		panic(err) // It holds nothing that JSON refuses.
	}
	return "seccomp=" + string(text)
}
