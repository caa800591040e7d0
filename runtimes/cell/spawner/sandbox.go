//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	maxCells = 2048
	// keepEnded is how long a cell that has ended waits for its worker to ask why, before it is removed.
	keepEnded = time.Minute
	// exitWait bounds a request's wait for a cell's end.
	exitWait = 20 * time.Second

	sharedMemoryDir = "/dev/shm"
)

var errNoRoom = errors.New("what the cell holds does not fit in that size")

// sandbox is one cell.
type sandbox struct {
	name             string
	created, expires time.Time
	live             bool
	// saving is held to make a checkpoint.
	saving sync.Mutex
	// deadline is the job's. The spawner's mutex guards it.
	deadline time.Time

	// mutex is held to make, change or remove the cell. It guards all below.
	mutex   sync.Mutex
	removed bool
	kernel  wire.Kernel
	size    runtimes.Size
	cgroup  *cgroup
	// first is nil until the cell's first process has been made.
	first *child
	// stderr is the reading end of the guest's, or -1.
	stderr int
	// tmpfs holds the mounts that Resize changes, by path.
	tmpfs map[string]int
	// storage is what was asked for, and stage holds its mounts, or is nil for a plain cell. ids are its users' on the host.
	storage cell.Storage
	stage   *stage
	ids     idMap
	// users is the number of a plain cell's block of host ids, from 1 on, and server the fork server that it has been given to.
	users  int
	server *forkServer
	// watch is on the latest step that has lasted. mark is from its last look, or from when a job took the cell.
	watch *stepWatch
	mark  cpuMark
	// gVisors are gVisor's own processes, once a watch has found them. excused sums what watches have put down to their upkeep.
	gVisors []int
	excused time.Duration
	// makings names all that a checkpoint of the cell relies on, or is empty if it can have none.
	makings string
	// origin is the checkpoint that it goes on from, until it runs.
	origin *checkpoint
	// kills are the counts of processes killed for memory when a live cell's last two deadlines came, the older first.
	kills [2]int64
}

func (s *spawner) create(request cell.Request, conn *net.UnixConn) (reply cell.Reply, err error) {
	c := &sandbox{name: request.Cell, created: time.Now(), expires: request.Deadline, live: request.Live, size: request.Size, stderr: -1}
	c.mutex.Lock()
	if err = s.enter(c); err == nil {
		reply, err = s.start(c, request, conn)
	} else {
		c.removed = true
	}
	c.mutex.Unlock()
	if err != nil {
		err = errors.Join(err, s.remove(c))
	}
	return reply, err
}

func (s *spawner) enter(c *sandbox) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	switch {
	case !strings.HasPrefix(c.name, "sandpit-") || strings.Contains(c.name, "/") || s.cells[c.name] != nil:
		return fmt.Errorf("a cell cannot be named %q", c.name)
	case len(s.cells) == maxCells:
		return fmt.Errorf("a spawner holds at most %d cells", maxCells)
	}
	s.cells[c.name] = c
	s.noteIdleness()
	return nil
}

func (s *spawner) start(c *sandbox, request cell.Request, conn *net.UnixConn) (reply cell.Reply, err error) {
	c.kernel = s.kernel.name()
	if c.cgroup, err = s.cgroups.create(c.name); err != nil {
		return reply, err
	}
	if request.Storage != nil {
		c.storage = *request.Storage
	}
	if err := s.findOrigin(c, request); err != nil {
		return reply, err
	}
	first := c.limits(c.size)
	if c.origin != nil {
		// Its source may have had more memory than this size. SetLimits takes that back.
		first.memory += c.origin.bytes
	}
	if err := errors.Join(c.cgroup.limit(first), c.cgroup.yield(request.Spare)); err != nil {
		return reply, err
	}
	if request.Storage != nil {
		if c.stage, err = s.newStage(c); err != nil {
			return reply, err
		}
		c.ids = c.stage.ids
	}
	// Nothing reads it while the cell lives, so a guest that fills it must not wait.
	var stderr [2]int
	if err := unix.Pipe2(stderr[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return reply, err
	}
	c.stderr = stderr[0]
	defer closeAll(stderr[1])
	raw, err := conn.SyscallConn()
	if err != nil {
		return reply, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		// A guest expects standard streams that block. Our reply is too short to wait.
		if err = unix.SetNonblock(int(fd), false); err == nil {
			reply, err = s.kernel.start(c, request, int(fd), stderr[1])
		}
	})
	return reply, errors.Join(controlErr, err)
}

// launch makes the cell's first process. The cell ends with it.
func (s *spawner) launch(c *sandbox, p *program) (err error) {
	c.first, err = s.adopt(p.clone, func() *time.Timer { return time.AfterFunc(keepEnded, func() { _ = s.remove(c) }) })
	if err != nil {
		return fmt.Errorf("make a process in a new PID namespace: %w", err)
	}
	return nil
}

func (c *sandbox) limits(size runtimes.Size) limits {
	memory, pids := guest.Caps(c.kernel, guest.InMemory(size, c.storage.OnDisk))
	return limits{memory: memory, pids: pids, cpus: size.CPUs}
}

// resize changes nothing if it fails with errNoRoom.
func (c *sandbox) resize(size runtimes.Size, used bool) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.removed {
		return errors.New("the cell has been removed")
	}
	c.markCPU()
	if err := c.cgroup.yield(false); err != nil || (size == c.size && !used) {
		return err
	}
	wanted := c.limits(size)
	if used {
		// The next step must be able to use all of its memory and disk.
		if err := c.cgroup.awaitUseBelow(wanted.memory - int64(size.MemoryMB+guest.InMemory(size, c.storage.OnDisk).DiskMB)<<20); err != nil {
			return err
		}
	}
	if c.storage.Layered {
		err := c.checkStorage()
		if err == nil {
			err = c.stage.data.resize(size)
		}
		if err != nil {
			return fmt.Errorf("resize the cell's storage: %w", err)
		}
	}
	before := guest.Tmpfs(c.size)
	for path, options := range guest.Tmpfs(size) {
		if mount, held := c.tmpfs[path]; held && options != before[path] {
			if err := resizeTmpfs(mount, options); err != nil {
				return fmt.Errorf("resize %s: %w", path, err)
			}
		}
	}
	if err := c.cgroup.limit(wanted); err != nil {
		return err
	}
	c.size = size
	return c.cgroup.resetPeak()
}

// setLimits is for a cell whose programs run. The limit on memory goes only as far down as the use allows.
func (c *sandbox) setLimits(asked runtimes.Size) (unsettled bool, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.removed {
		return false, errors.New("the cell has been removed")
	}
	c.origin.release()
	c.origin = nil
	size := c.size
	size.MemoryMB, size.CPUs, size.Pids = asked.MemoryMB, asked.CPUs, asked.Pids
	if shm, held := c.tmpfs[sharedMemoryDir]; held && size.MemoryMB != c.size.MemoryMB {
		// One that holds too much keeps its size. Its files count as memory all the same.
		if err := resizeTmpfs(shm, guest.Tmpfs(size)[sharedMemoryDir]); err != nil && size.MemoryMB > c.size.MemoryMB {
			return false, fmt.Errorf("resize %s: %w", sharedMemoryDir, err)
		}
	}
	wanted := c.limits(size)
	if err := errors.Join(c.cgroup.yield(false), c.cgroup.approach(wanted)); err != nil {
		return false, err
	}
	c.size = size
	return c.cgroup.limits != wanted, nil
}

// forgetOldKills keeps a command that ran out of memory long ago from being taken for the cause of a live cell's end.
func (c *sandbox) forgetOldKills() {
	if !c.live {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if !c.removed && c.first != nil && !c.first.hasExited() {
		c.kills = [2]int64{c.kills[1], c.cgroup.memoryKills()}
	}
}

// checkStorage fails unless the cell has layered storage that can be relied on. It needs the mutex.
func (c *sandbox) checkStorage() error {
	if c.stage == nil || c.stage.data == nil {
		return errors.New("the cell has been removed, or has no layers")
	}
	return c.stage.data.fault()
}

func (c *sandbox) inspect(wait bool) (*cell.State, error) {
	c.mutex.Lock()
	first := c.first
	c.mutex.Unlock()
	if wait && first != nil && !first.awaitExit() {
		return nil, errors.New("the cell is still running")
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.removed {
		return nil, errors.New("the cell has been removed")
	}
	state := &cell.State{OutOfMemory: c.cgroup.ranOutOfMemory(c.kills[0]), CPU: c.cgroup.cpuUsed() - c.excused}
	if wait {
		words := make([]byte, 1<<10)
		n, _ := unix.Read(c.stderr, words)
		state.LastWords, state.ExitCode = words[:max(n, 0)], first.exitCode()
	}
	return state, nil
}

// remove can be tried again after a failure.
func (s *spawner) remove(c *sandbox) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.removed {
		return nil
	}
	// With these closed, the cell's last process frees its files, on the cell's own CPU time.
	for _, mount := range c.tmpfs {
		closeAll(mount)
	}
	c.tmpfs = nil
	c.stage.unmount()
	if c.first != nil {
		_ = c.cgroup.yield(true) // A cell that keeps its weight only goes sooner.
		// The first process takes all others of its PID namespace with it, and ends last.
		if s.kill(c.first); !c.first.awaitExit() {
			return errors.New("the cell's processes have been killed, and have not ended yet")
		}
		c.first.afterExit.Stop()
	}
	if err := errors.Join(c.cgroup.remove(), s.kernel.release(c)); err != nil {
		return err
	}
	c.stage.release()
	c.origin.release()
	closeAll(c.stderr)
	c.removed = true
	s.mutex.Lock()
	defer s.mutex.Unlock()
	delete(s.cells, c.name)
	s.noteIdleness()
	return nil
}

// noteIdleness needs the mutex.
func (s *spawner) noteIdleness() {
	if len(s.cells) == 0 && s.holds == 0 {
		s.idle.Reset(cell.LongestIdle)
	} else {
		s.idle.Stop()
	}
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
