//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// idMap says which of the host's ids a user namespace's stand for.
type idMap []idRange

type idRange struct{ inside, host, count int }

// host gives -1 for an id that is not mapped.
func (m idMap) host(id int) int {
	for _, r := range m {
		if id >= r.inside && id < r.inside+r.count {
			return r.host + id - r.inside
		}
	}
	return -1
}

func (m idMap) String() string {
	var text strings.Builder
	for _, r := range m {
		fmt.Fprintln(&text, r.inside, r.host, r.count)
	}
	return text.String()
}

// The upper half of the host's ids, which systemd and /etc/subuid leave alone, is cut into wide blocks.
const (
	wideIDs, wideBlocks = guest.MaxID + 1, 1<<15 - 1
	// storedRoot starts the first block. It owns the unpacked layers, so a setuid program in there is nobody's.
	storedRoot = 1 << 31
	// readerID is the user of the process that reads a cell's changes. It owns nothing.
	readerID = storedRoot - 1
)

// wideBlock gives ids that no other cell on the host has, in any deployment, for as long as the tmpfs lasts.
// They go by its device number, which the kernel hands out from the lowest free one, and never as 0.
func wideBlock(tmpfs int, sharedUser bool) (idMap, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(tmpfs, &stat); err != nil {
		return nil, err
	}
	block := int(unix.Minor(stat.Dev))
	if block == 0 || block >= wideBlocks {
		return nil, fmt.Errorf("the host has more than %d file systems, so no user ids are left for a cell", wideBlocks)
	}
	root := storedRoot + block*wideIDs
	if !sharedUser {
		return idMap{{0, root, wideIDs}}, nil
	}
	const next = runtimes.UID + 1
	return idMap{{0, root, runtimes.UID}, {runtimes.UID, runtimes.UID, 1}, {next, root + next, wideIDs - next}}, nil
}

// userBlocks hands out the host's ids for the users of plain cells.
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

func (u *userBlocks) ids(block int, sharedUser bool) idMap {
	root := u.base + block*idsPerCell
	program := root + 2
	if sharedUser {
		program = runtimes.UID
	}
	return idMap{{0, root, 1}, {guest.ServerUID, root + 1, 1}, {runtimes.UID, program, 1}}
}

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

// enterUserNamespace takes an id of the host's, makes a user namespace, and pauses for mapUsers.
func (p *program) enterUserNamespace(id int) {
	// The kernel's quotas are also counted against a namespace's maker, so that is the process's own user.
	// It keeps its capabilities, as a host may forbid others to make one.
	const noSetuidFixup = 1 << 2
	p.add("keep capabilities", unix.SYS_PRCTL, unix.PR_SET_SECUREBITS, noSetuidFixup)
	p.add("leave root's groups", unix.SYS_SETGROUPS, 0, 0)
	p.add("take the cell's group id", unix.SYS_SETRESGID, id, id, id)
	p.add("take the cell's user id", unix.SYS_SETRESUID, id, id, id)
	p.add("make a user namespace", unix.SYS_UNSHARE, unix.CLONE_NEWUSER)
	p.pause()
}

// mapUsers kills the process if it fails.
func (s *spawner) mapUsers(process *child, users, groups idMap) error {
	err := s.withPid(process, func(pid int) error {
		return errors.Join(writeSetting(fmt.Sprintf("/proc/%d/uid_map", pid), users.String()), writeSetting(fmt.Sprintf("/proc/%d/gid_map", pid), groups.String()))
	})
	if err != nil {
		s.kill(process)
	}
	return err
}

// newUserNamespace gives one that has no process, for a mount to map ids by.
func (s *spawner) newUserNamespace(users, groups idMap) (fd int, err error) {
	p, err := newProgram()
	if err != nil {
		return -1, err
	}
	p.add("make a user namespace", unix.SYS_UNSHARE, unix.CLONE_NEWUSER)
	p.pause()
	p.add("exit", unix.SYS_EXIT, 0)
	process, err := s.adopt(p.clone, nil)
	fd = -1
	var openErr error
	err = errors.Join(err, p.finish(func() error {
		openErr = s.withPid(process, func(pid int) (err error) {
			fd, err = unix.Open(fmt.Sprintf("/proc/%d/ns/user", pid), unix.O_RDONLY|unix.O_CLOEXEC, 0)
			return err
		})
		return s.mapUsers(process, users, groups)
	}))
	if err = errors.Join(err, openErr); err != nil {
		closeAll(fd)
		return -1, err
	}
	return fd, nil
}

// keepCapabilities leaves the process those two sets at exec.
func (p *program) keepCapabilities(inheritable, bounding uint32, lastCapability int) {
	sets := &[2]unix.CapUserData{{Effective: inheritable | bounding | 1<<unix.CAP_SETPCAP, Inheritable: inheritable}}
	sets[0].Permitted = sets[0].Effective
	p.add("drop capabilities", unix.SYS_CAPSET, unsafe.Pointer(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}), unsafe.Pointer(sets))
	for capability := range lastCapability + 1 {
		if bounding>>capability&1 == 0 {
			p.add("narrow the bounding set", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
		}
	}
}

func (p *program) forbidNewPrivileges() {
	p.add("forbid new privileges", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
}

// takeProfile puts the process under an AppArmor profile at exec, if there is one.
func (p *program) takeProfile(name string) {
	if name != "" {
		p.writeFile("/proc/self/attr/apparmor/exec", "exec "+name)
	}
}
