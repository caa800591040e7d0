//go:build linux

package spawner

import (
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// gVisor makes each cell with `runsc run`, as the first process of a PID namespace, so that one kill ends all of it.
type gVisor struct {
	*spawner
	command []string
	// allowsSetuid is set if runsc has the flag for that. Older releases refuse it, and ignore the setuid bit.
	allowsSetuid func() bool
	// digest is that of runsc's program when its file was as in hashed.
	hashing        sync.Mutex
	hashed, digest string
}

func newGVisor(s *spawner, config cell.Config) (*gVisor, error) {
	// A script or a loader would come from the image.
	if guest.CheckBinary(config.Runsc[0]) != nil {
		return nil, errors.New("runsc is not a statically linked program")
	}
	g := &gVisor{spawner: s, command: config.Runsc}
	g.allowsSetuid = sync.OnceValue(func() bool {
		null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return false
		}
		defer closeAll(null)
		process, err := s.adopt(func() (int, error) {
			return syscall.ForkExec(config.Runsc[0], []string{config.Runsc[0], setuidFlag, "--version"}, &syscall.ProcAttr{Files: slices.Repeat([]uintptr{uintptr(null)}, 3)})
		}, nil)
		return err == nil && process.awaitExit() && process.exitCode() == 0
	})
	return g, makeRoot("/dev", "/sys")
}

const setuidFlag = "--allow-suid"

func (g *gVisor) name() wire.Kernel { return wire.GVisor }

// bundle is the folder of a cell's configuration, and of runsc's state for it.
func bundle(c *sandbox) string { return path.Join(cell.PrivateDir, c.name) }

// containerID is runsc's name for every cell.
const containerID = "cell"

// ownFlags come last, and so overrule the operator's. The cell's cgroup holds the limits.
func ownFlags(c *sandbox) []string {
	return []string{"--root=" + bundle(c), "--ignore-cgroups", "--network=none"}
}

func (g *gVisor) start(c *sandbox, _ cell.Request, conn, stderr int) (none cell.Reply, err error) {
	config, err := json.Marshal(containerSpec(c))
	if err := errors.Join(err, os.Mkdir(bundle(c), 0o700), os.WriteFile(bundle(c)+"/config.json", config, 0o600)); err != nil {
		return none, err
	}
	entrances, err := c.cgroup.openEntrances()
	if err != nil {
		return none, err
	}
	defer closeAll(entrances...)
	keep := append([]int{conn, stderr}, entrances...)
	if c.stage != nil {
		keep = append(keep, c.stage.namespace)
	}
	p, err := newProgram(keep...)
	if err != nil {
		return none, err
	}
	p.join(entrances)
	var flags []string
	if c.stage != nil {
		p.add("enter the cell's mounts", unix.SYS_SETNS, c.stage.namespace, unix.CLONE_NEWNS)
		// Writes must reach the host's overlays, where nothing else changes a file.
		flags = []string{"--overlay2=none", "--file-access=exclusive", "--file-access-mounts=exclusive"}
	}
	if c.storage.WritableRoot && g.allowsSetuid() {
		flags = append(flags, setuidFlag)
	}
	// The network namespace keeps the spawner's socket out of reach, whatever runsc does about its own.
	p.add("make namespaces", unix.SYS_UNSHARE, unix.CLONE_NEWNS|unix.CLONE_NEWNET)
	p.mount("proc", "/proc", "proc", inertFlags, "")
	action := []string{"run"}
	if c.origin != nil {
		action = []string{"restore", "--image-path=" + c.origin.dir}
	}
	argv := slices.Concat(g.command, flags, ownFlags(c), action, []string{"--bundle=" + bundle(c), containerID})
	if err = p.exec(argv, nil, conn, conn, stderr); err == nil {
		err = g.launch(c, p)
	}
	return none, errors.Join(err, p.finish(nil))
}

func containerSpec(c *sandbox) specs.Spec {
	size, writable, root := c.size, c.storage.WritableRoot, rootDir
	if c.storage.OwnRoot {
		root = ownRootDir
	}
	capabilities := guest.Capabilities(wire.GVisor)
	if writable {
		capabilities = append(capabilities, guest.WritableRootCapabilities()...)
	}
	for i, name := range capabilities {
		capabilities[i] = "CAP_" + name
	}
	spec := specs.Spec{
		Version: specs.Version, Hostname: guest.Hostname, Root: &specs.Root{Path: root, Readonly: !writable},
		Process: &specs.Process{
			Args: []string{guest.Path, wire.ServeArg}, Env: append(guest.Env(), "HOME=/"), Cwd: "/", NoNewPrivileges: !writable,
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
	options := guest.Tmpfs(size)
	// Later releases of runsc compare this with a checkpoint's.
	for _, path := range slices.Sorted(maps.Keys(options)) {
		mount := specs.Mount{Destination: path, Type: "tmpfs", Source: "tmpfs", Options: strings.Split("rw,exec,nosuid,nodev,"+options[path], ",")}
		if source, staged := stagedFolders(c.storage)[path]; staged {
			mount.Type, mount.Source, mount.Options = "bind", source, []string{"bind", "rw", "nosuid", "nodev"}
		}
		spec.Mounts = append(spec.Mounts, mount)
	}
	return spec
}

func (g *gVisor) release(c *sandbox) error { return os.RemoveAll(bundle(c)) }
