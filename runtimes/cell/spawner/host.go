//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/agent"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// hostKernel makes cells out of namespaces.
//
// The user namespace comes last. So the others belong to the host's, and not even a guest that has been
// taken over has any capability over its mounts or its network.
type hostKernel struct {
	*spawner
	// namespace is the one from rootNamespace, and points the container's mounts.
	namespace int
	points    []mountPoint
	// sysctls are the settings for a cell's network, by path.
	sysctls map[string]string
	users   userBlocks
	servers forkServers
}

func newHostKernel(s *spawner, config cell.Config) (k *hostKernel, err error) {
	k = &hostKernel{spawner: s, sysctls: map[string]string{}}
	k.servers = forkServers{spawner: s, appArmor: config.AppArmor, byKey: map[string]*forkServer{}}
	if k.points, err = readMounts(); err != nil {
		return nil, err
	}
	if err := errors.Join(k.users.open(), agent.InstallHooks(), os.MkdirAll("/dev/shm", 0o755), os.Mkdir(emptyDir, 0o555), k.readKernel()); err != nil {
		return nil, err
	}
	anew := []string{"/dev/pts", "/dev/mqueue"}
	for _, point := range k.points {
		if strings.HasPrefix(point.kind, "cgroup") && strings.HasPrefix(point.path, cgroupMount) {
			anew = append(anew, point.path)
		}
	}
	if err := makeRoot(anew...); err != nil {
		return nil, err
	}
	// Cells share these two, so nothing may be left in them.
	err = remount(rootDir+"/dev", unix.MS_RDONLY|unix.MS_NOSUID)
	if !s.cgroups.unified {
		err = errors.Join(err, remount(rootDir+cgroupMount, unix.MS_RDONLY|inertFlags))
	}
	if err != nil {
		return nil, err
	}
	k.namespace, err = rootNamespace()
	return k, err
}

// readKernel takes over the container's own network settings, those that Docker adds too.
func (k *hostKernel) readKernel() error {
	for _, name := range []string{"tcp_max_tw_buckets", "ip_unprivileged_port_start", "ping_group_range"} {
		value, err := os.ReadFile("/proc/sys/net/ipv4/" + name)
		if err != nil {
			return err
		}
		k.sysctls["/proc/sys/net/ipv4/"+name] = string(value)
	}
	return nil
}

func (k *hostKernel) name() wire.Kernel { return wire.Linux }

func (k *hostKernel) start(c *sandbox, request cell.Request, conn, stderr int) (reply cell.Reply, err error) {
	if c.stage == nil {
		c.users = k.users.take()
		c.ids = k.users.ids(c.users, k.config.SharedUser)
	}
	entrances, err := c.cgroup.openEntrances()
	if err != nil {
		return reply, err
	}
	defer closeAll(entrances...)
	mounts, err := k.makeMounts(c)
	defer func() {
		for path, mount := range mounts {
			if _, held := c.tmpfs[path]; !held {
				closeAll(mount)
			}
		}
	}()
	if err != nil {
		return reply, err
	}
	files := []int{conn, conn, stderr}
	var link [2]int
	if c.server = k.servers.hold(request.ForkServer); c.server != nil {
		if link, err = unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return reply, err
		}
		defer closeAll(link[:]...)
		files, reply.Forks = append(files, link[0]), true
	}

	namespace := k.namespace
	if c.storage.OwnRoot {
		namespace = c.stage.namespace
	}
	p, err := newProgram(slices.Concat(files, entrances, slices.Collect(maps.Values(mounts)), []int{namespace})...)
	if err != nil {
		return reply, err
	}
	p.join(entrances) // First, so that the rest is the cell's own CPU time and memory.
	k.isolate(p, namespace, c.storage.OwnRoot, mounts)
	k.confine(p, c)
	if err = p.exec([]string{guest.Path, wire.ServeArg}, guest.Env(), files...); err == nil {
		err = k.launch(c, p)
	}
	if err = errors.Join(err, p.finish(func() error { return k.mapUsers(c.first, c.ids, c.ids) })); err != nil || c.server == nil {
		return reply, err
	}
	return reply, k.withPid(c.first, func(pid int) error { return c.server.offer(pid, link[1], entrances) })
}

// makeMounts gives the cell's storage, and read-only views of its cgroups, by where they belong.
func (k *hostKernel) makeMounts(c *sandbox) (map[string]int, error) {
	mounts := map[string]int{}
	c.tmpfs = map[string]int{}
	if c.stage != nil {
		maps.Copy(mounts, c.stage.detached)
		clear(c.stage.detached)
	}
	for path, options := range guest.Tmpfs(c.size) {
		if _, staged := mounts[path]; staged {
			continue
		}
		mount, err := newTmpfs(fmt.Sprintf("%s,uid=%d,gid=%[2]d", options, c.ids.host(0)))
		if err != nil {
			return mounts, fmt.Errorf("make %s: %w", path, err)
		}
		mounts[path], c.tmpfs[path] = mount, mount
	}
	for _, path := range k.cgroups.mounts {
		mount, err := unix.OpenTree(unix.AT_FDCWD, path+"/"+c.name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return mounts, fmt.Errorf("show the cell its cgroup: %w", err)
		}
		mounts[path] = mount
	}
	return mounts, nil
}

// isolate gives the process the namespaces and the mounts that a container would have.
func (k *hostKernel) isolate(p *program, namespace int, ownRoot bool, mounts map[string]int) {
	p.add("enter the cell's mounts", unix.SYS_SETNS, namespace, unix.CLONE_NEWNS)
	p.add("make namespaces", unix.SYS_UNSHARE, unix.CLONE_NEWNS|unix.CLONE_NEWNET|unix.CLONE_NEWIPC|unix.CLONE_NEWUTS|unix.CLONE_NEWCGROUP)
	if ownRoot {
		p.enterRoot(ownRootDir)
	}
	p.mount("proc", "/proc", "proc", inertFlags, "")
	for path, value := range k.sysctls {
		p.writeFile(path, value)
	}
	p.maskProc(k.points)
	p.mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620")
	p.mount("mqueue", "/dev/mqueue", "mqueue", inertFlags, "")
	for path, mount := range mounts {
		p.add("mount "+path, unix.SYS_MOVE_MOUNT, mount, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
	}
	loopback := &struct {
		name  [unix.IFNAMSIZ]byte
		flags uint16
		_     [22]byte
	}{name: [unix.IFNAMSIZ]byte{'l', 'o'}, flags: unix.IFF_UP}
	p.add("make a socket", unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_DGRAM, 0)
	p.add("bring loopback up", unix.SYS_IOCTL, scratch, unix.SIOCSIFFLAGS, unsafe.Pointer(loopback))
	p.add("close a socket", unix.SYS_CLOSE, scratch)
}

// confine makes the process root of a user namespace, and nobody outside it.
func (k *hostKernel) confine(p *program, c *sandbox) {
	p.takeProfile(k.config.AppArmor)
	// In there the guest could not raise its priority itself.
	p.add("raise the guest's priority", unix.SYS_SETPRIORITY, unix.PRIO_PROCESS, 0, agent.Niceness)
	p.add("slacken the guest's timers", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, int(agent.TimerSlack))
	p.enterUserNamespace(c.ids.host(0))
	// Exec gives root what is inheritable or in the bounding set.
	inheritable, bounding := agent.CellCapabilitySets(c.storage.WritableRoot)
	p.keepCapabilities(inheritable, bounding, k.lastCapability)
	if k.store != nil && !c.storage.WritableRoot {
		p.forbidNewPrivileges() // Other spawners pass that on.
	}
}

func (k *hostKernel) release(c *sandbox) error {
	k.users.free(c.users)
	k.servers.release(c.server)
	c.users, c.server = 0, nil
	return nil
}
