//go:build linux

package spawner

import (
	"encoding/json"
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// gVisor makes each cell with `runsc run`, as the first process of a PID namespace, so that one kill ends all of it.
type gVisor struct {
	*spawner
	command []string
}

func newGVisor(s *spawner, config cell.Config) (*gVisor, error) {
	// A script or a loader would come from the image.
	if guest.CheckBinary(config.Runsc[0]) != nil {
		return nil, errors.New("runsc is not a statically linked program")
	}
	return &gVisor{s, config.Runsc}, makeRoot("/dev", "/sys")
}

func (g *gVisor) name() wire.Kernel { return wire.GVisor }

// bundle is the folder of a cell's configuration, and of runsc's state for it.
func bundle(c *sandbox) string { return path.Join(cell.PrivateDir, c.name) }

func (g *gVisor) start(c *sandbox, _ cell.Request, conn, stderr int) (none cell.Reply, err error) {
	config, err := json.Marshal(containerSpec(c.size))
	if err := errors.Join(err, os.Mkdir(bundle(c), 0o700), os.WriteFile(bundle(c)+"/config.json", config, 0o600)); err != nil {
		return none, err
	}
	entrances, err := c.cgroup.openEntrances()
	if err != nil {
		return none, err
	}
	defer closeAll(entrances...)
	p, err := newProgram(append([]int{conn, stderr}, entrances...)...)
	if err != nil {
		return none, err
	}
	p.join(entrances)
	// The network namespace keeps the spawner's socket out of reach, whatever runsc does about its own.
	p.add("make namespaces", unix.SYS_UNSHARE, unix.CLONE_NEWNS|unix.CLONE_NEWNET)
	p.mount("proc", "/proc", "proc", inertFlags, "")
	// The cell's cgroup holds the limits. These flags come last, and so overrule the operator's.
	argv := slices.Concat(g.command, []string{"--root=" + bundle(c), "--ignore-cgroups", "--network=none", "run", "--bundle=" + bundle(c), "cell"})
	if err = p.exec(argv, nil, conn, conn, stderr); err == nil {
		err = g.launch(c, p)
	}
	return none, errors.Join(err, p.finish(nil))
}

func containerSpec(size runtimes.Size) specs.Spec {
	var capabilities []string
	for _, name := range guest.Capabilities(wire.GVisor) {
		capabilities = append(capabilities, "CAP_"+name)
	}
	spec := specs.Spec{
		Version: specs.Version, Hostname: guest.Hostname, Root: &specs.Root{Path: rootDir, Readonly: true},
		Process: &specs.Process{
			Args: []string{guest.Path, wire.ServeArg}, Env: append(guest.Env(), "HOME=/"), Cwd: "/", NoNewPrivileges: true,
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"nosuid", "mode=755", "size=65536k"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts"},
			{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: []string{"ro"}},
		},
		Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.NetworkNamespace}}},
	}
	// /dev/shm is sized by the memory limit, which may be raised. The guest and the cgroup hold it to that.
	size.MemoryMB = 1 << 20
	for path, options := range guest.Tmpfs(size) {
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: path, Type: "tmpfs", Source: "tmpfs", Options: strings.Split("rw,exec,nosuid,nodev,"+options, ",")})
	}
	return spec
}

func (g *gVisor) release(c *sandbox) error { return os.RemoveAll(bundle(c)) }
