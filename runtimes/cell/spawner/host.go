//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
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
	config cell.Config
	// namespace is the one from rootNamespace, and points the container's mounts.
	namespace      int
	points         []mountPoint
	lastCapability int
	// sysctls are the settings for a cell's network, by path.
	sysctls map[string]string
	users   userBlocks
	servers forkServers
}

func newHostKernel(s *spawner, config cell.Config) (k *hostKernel, err error) {
	k = &hostKernel{spawner: s, config: config, sysctls: map[string]string{}}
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
	last, err := os.ReadFile("/proc/sys/kernel/cap_last_cap")
	if err == nil {
		_, err = fmt.Sscan(string(last), &k.lastCapability)
	}
	return err
}

func (k *hostKernel) name() wire.Kernel { return wire.Linux }

func (k *hostKernel) start(c *sandbox, request cell.Request, conn, stderr int) (reply cell.Reply, err error) {
	c.users = k.users.take()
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

	p, err := newProgram(slices.Concat(files, entrances, slices.Collect(maps.Values(mounts)), []int{k.namespace})...)
	if err != nil {
		return reply, err
	}
	p.join(entrances) // First, so that the rest is the cell's own CPU time and memory.
	k.isolate(p, mounts)
	k.confine(p, k.users.first(c.users))
	if err = p.exec([]string{guest.Path, wire.ServeArg}, guest.Env(), files...); err == nil {
		err = k.launch(c, p)
	}
	if err = errors.Join(err, p.finish(func() error { return k.mapUsers(c) })); err != nil || c.server == nil {
		return reply, err
	}
	return reply, k.withPid(c.first, func(pid int) error { return c.server.offer(pid, link[1], entrances) })
}

// makeMounts gives the cell's storage, and read-only views of its cgroups, by where they belong.
func (k *hostKernel) makeMounts(c *sandbox) (map[string]int, error) {
	mounts := map[string]int{}
	c.tmpfs = map[string]int{}
	for path, options := range guest.Tmpfs(c.size) {
		mount, err := newTmpfs(fmt.Sprintf("%s,uid=%d,gid=%[2]d", options, k.users.first(c.users)))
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
func (k *hostKernel) isolate(p *program, mounts map[string]int) {
	p.add("enter the cells' root", unix.SYS_SETNS, k.namespace, unix.CLONE_NEWNS)
	p.add("make namespaces", unix.SYS_UNSHARE, unix.CLONE_NEWNS|unix.CLONE_NEWNET|unix.CLONE_NEWIPC|unix.CLONE_NEWUTS|unix.CLONE_NEWCGROUP)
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
func (k *hostKernel) confine(p *program, root int) {
	if k.config.AppArmor != "" {
		p.writeFile("/proc/self/attr/apparmor/exec", "exec "+k.config.AppArmor)
	}
	// In there the guest could not raise its priority itself.
	p.add("raise the guest's priority", unix.SYS_SETPRIORITY, unix.PRIO_PROCESS, 0, agent.Niceness)
	p.add("slacken the guest's timers", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, int(agent.TimerSlack))
	// The kernel's quotas are also counted against a namespace's maker, so that is the cell's own user.
	// It keeps its capabilities, as a host may forbid others to make one.
	const noSetuidFixup = 1 << 2
	p.add("keep capabilities", unix.SYS_PRCTL, unix.PR_SET_SECUREBITS, noSetuidFixup)
	p.add("leave root's groups", unix.SYS_SETGROUPS, 0, 0)
	p.add("take the cell's group id", unix.SYS_SETRESGID, root, root, root)
	p.add("take the cell's user id", unix.SYS_SETRESUID, root, root, root)
	p.add("make a user namespace", unix.SYS_UNSHARE, unix.CLONE_NEWUSER)
	p.pause()
	// With nothing in the bounding set, exec gives root what is inheritable.
	sets := &[2]unix.CapUserData{{Effective: agent.CellCapabilities | 1<<unix.CAP_SETPCAP, Inheritable: agent.CellCapabilities}}
	sets[0].Permitted = sets[0].Effective
	p.add("drop capabilities", unix.SYS_CAPSET, unsafe.Pointer(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}), unsafe.Pointer(sets))
	for capability := range k.lastCapability + 1 {
		p.add("empty the bounding set", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
	}
}

func (k *hostKernel) mapUsers(c *sandbox) error {
	root := k.users.first(c.users)
	program := root + 2
	if k.config.SharedUser {
		program = runtimes.UID
	}
	ids := fmt.Sprintf("0 %d 1\n%d %d 1\n%d %d 1\n", root, guest.ServerUID, root+1, runtimes.UID, program)
	err := k.withPid(c.first, func(pid int) error {
		return errors.Join(writeSetting(fmt.Sprintf("/proc/%d/uid_map", pid), ids), writeSetting(fmt.Sprintf("/proc/%d/gid_map", pid), ids))
	})
	if err != nil {
		k.kill(c.first)
	}
	return err
}

func (k *hostKernel) release(c *sandbox) error {
	k.users.free(c.users)
	k.servers.release(c.server)
	c.users, c.server = 0, nil
	return nil
}

// userBlocks hands out the host's ids for the users of cells.
type userBlocks struct {
	base int

	mutex sync.Mutex
	taken [maxCells + 1]bool
	last  int
}

const idsPerCell = 3

// open chooses ids that no other spawner on the host has, by the number of its PID namespace.
// The kernel hands those out from the lowest free one. The range is one that systemd leaves unassigned.
func (u *userBlocks) open() error {
	const firstID, spawners, idsPerSpawner = 0x7000_0000, 32_000, 8192
	var namespace unix.Stat_t
	err := unix.Stat("/proc/self/ns/pid", &namespace)
	u.base = firstID + int(namespace.Ino%spawners)*idsPerSpawner
	return err
}

func (u *userBlocks) first(block int) int { return u.base + block*idsPerCell }

// take goes round, so that what the kernel frees late is gone before an id is used again.
func (u *userBlocks) take() int {
	u.mutex.Lock()
	defer u.mutex.Unlock()
	for u.last = u.last%maxCells + 1; u.taken[u.last]; {
		u.last = u.last%maxCells + 1
	}
	u.taken[u.last] = true
	return u.last
}

func (u *userBlocks) free(block int) {
	u.mutex.Lock()
	defer u.mutex.Unlock()
	u.taken[block] = false
}
