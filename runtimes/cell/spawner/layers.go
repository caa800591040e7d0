//go:build linux

package spawner

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/cell/disk"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// viewDir becomes the root of a confined process, in its own namespace.
const viewDir = cell.PrivateDir + "/view"

// confinedLimits have room for the names that package layer holds, and for the page cache.
var confinedLimits = limits{memory: 1 << 30, pids: 32, cpus: 2}

// unpackingRights are the capabilities of a process that unpacks.
const unpackingRights = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID

// hold serves cell.Hold.
func (s *spawner) hold(request cell.Request, conn *net.UnixConn) {
	s.countHolds(1)
	defer s.countHolds(-1)
	name, err := layerName(request.Tree, request.Layer)
	if s.store == nil {
		err = errors.New("this spawner has no store of layers")
	}
	mark, unpacked := -1, false
	if err == nil {
		mark, err = s.store.obtain(name, func(dir string) (int64, error) {
			unpacked = true
			return s.unpack(request, conn, dir)
		})
	}
	defer closeAll(mark)
	answer(conn, cell.Reply{}, err)
	if unpacked {
		s.store.noteGrowth()
	}
	// After a failure the worker may still be sending, and closing now could cost it the reply.
	_, _ = io.Copy(io.Discard, conn)
}

func (s *spawner) countHolds(change int) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.holds += change
	s.noteIdleness()
}

func (s *spawner) unpack(request cell.Request, conn *net.UnixConn, dir string) (int64, error) {
	owner := storedRoot
	if request.Tree == runtimes.TreeWorkspace {
		owner += runtimes.UID
	}
	if err := errors.Join(os.Chown(dir, owner, owner), cell.Send(conn, cell.Reply{Missing: true})); err != nil {
		return 0, err
	}
	room := s.store.room()
	cramped := room < request.MaxBytes
	request.MaxBytes = min(request.MaxBytes, room)
	process, err := s.startConfined(confinement{
		request: request, namespace: -1, folders: map[string]string{unpackDir: dir}, user: storedRoot, ids: idMap{{0, storedRoot, wideIDs}},
		capabilities: unpackingRights,
	}, conn)
	if err != nil {
		return 0, fmt.Errorf("start to unpack a layer: %w", err)
	}
	words, err := process.wait(nil)
	if err != nil && cramped && strings.HasPrefix(err.Error(), tooLarge) {
		s.store.shrink(0) // So the next try may fit.
		return 0, fmt.Errorf("unpack a layer: %w: %w", disk.ErrHostFull, err)
	} else if err != nil {
		return 0, fmt.Errorf("unpack a layer: %w", err)
	}
	size, err := strconv.ParseUint(words, 10, 48)
	return int64(size), err
}

// changes serves cell.Changes. A process that succeeds has answered by itself.
func (s *spawner) changes(request cell.Request, conn *net.UnixConn) {
	var err error
	if c := s.find(request.Cell); c == nil {
		err = fmt.Errorf("there is no cell %q", request.Cell)
	} else {
		err = s.diff(c, request, conn)
	}
	if err != nil {
		_ = cell.EndBody(conn) // The reply then fails too.
		answer(conn, cell.Reply{}, fmt.Errorf("read the changes: %w", err))
	}
}

// diff has a confined process write a tree's changes.
func (s *spawner) diff(c *sandbox, request cell.Request, to syscall.Conn) error {
	process, removed, err := s.startDiff(c, request, to)
	if err == nil {
		_, err = process.wait(removed)
	}
	return err
}

func (s *spawner) startDiff(c *sandbox, request cell.Request, to syscall.Conn) (_ *confined, removed <-chan struct{}, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if err := c.checkStorage(); err != nil {
		return nil, nil, err
	}
	tree := request.Tree
	if !slices.Contains(writtenTrees(c.storage), tree) {
		return nil, nil, fmt.Errorf("the cell has no writable %.20q", tree)
	}
	merged, lower := treeDir(tree, "merged"), treeDir(tree, "lower")
	if tree == treeTmp {
		merged, lower = tmpDir, blankDir
	}
	request.Live = c.live
	process, err := s.startConfined(confinement{
		request: request, namespace: c.stage.namespace, readOnly: true,
		folders: map[string]string{diffTrees.Upper: upperDir(tree), diffTrees.Merged: merged, diffTrees.Lower: lower},
		user:    readerID, ids: withReader(c.ids), capabilities: 1 << unix.CAP_DAC_READ_SEARCH,
	}, to)
	return process, c.stage.unmounted, err
}

// writtenTrees are those that hold all that a cell writes to the host.
func writtenTrees(storage cell.Storage) (trees []runtimes.Tree) {
	if storage.Layered {
		trees = append(trees, runtimes.TreeWorkspace)
	}
	if storage.WritableRoot {
		trees = append(trees, runtimes.TreeRoot)
	}
	if storage.Layered && !storage.RootTmp {
		trees = append(trees, treeTmp)
	}
	return trees
}

func withReader(ids idMap) idMap { return append(slices.Clone(ids), idRange{wideIDs, readerID, 1}) }

// confinement describes a process that works on a layer. It has one connection or file and some folders, and nothing else.
type confinement struct {
	request cell.Request
	// namespace has the folders, or is -1 for that of the calling thread. Their keys are their paths for the process.
	namespace int
	folders   map[string]string
	readOnly  bool
	// user is its id on the host. Its capabilities reach only the files of ids.
	user         int
	ids          idMap
	capabilities uint32
	// cgroup, if set, takes the place of one of its own.
	cgroup *cgroup
}

// confined is a process that works for the spawner, in a PID namespace and a cgroup.
type confined struct {
	*spawner
	process    *child
	cgroup     *cgroup
	ownsCgroup bool
	// stderr is the reading end of its own.
	stderr int
}

func (s *spawner) startConfined(how confinement, stream syscall.Conn) (*confined, error) {
	request, err := json.Marshal(how.request)
	if err != nil {
		return nil, err
	}
	return s.startHelper(how, stream, []string{guest.Path, cell.LayerArg, string(request)}, func(p *program) {
		p.takeProfile(s.config.AppArmor)
		p.enterView(how)
		p.enterUserNamespace(how.user)
		p.keepCapabilities(how.capabilities, 0, s.lastCapability)
		for capability := range 32 {
			if how.capabilities>>capability&1 == 1 {
				p.add("pass a capability on", unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, capability)
			}
		}
		p.forbidNewPrivileges()
	})
}

// startHelper runs a program on the stream, after the calls that confine adds.
func (s *spawner) startHelper(how confinement, stream syscall.Conn, argv []string, confine func(*program)) (*confined, error) {
	var stderr [2]int
	if err := unix.Pipe2(stderr[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	defer closeAll(stderr[1])
	c := &confined{spawner: s, cgroup: how.cgroup, ownsCgroup: how.cgroup == nil, stderr: stderr[0]}
	raw, err := stream.SyscallConn()
	if err == nil {
		controlErr := raw.Control(func(fd uintptr) { err = c.start(how, argv, confine, int(fd), stderr[1]) })
		err = errors.Join(err, controlErr)
	}
	if err != nil {
		c.cleanUp()
		return nil, err
	}
	return c, nil
}

func (c *confined) start(how confinement, argv []string, confine func(*program), stream, stderr int) (err error) {
	if c.ownsCgroup {
		if c.cgroup, err = c.cgroups.create("layer-" + rand.Text()); err != nil {
			return err
		}
		if err := c.cgroup.limit(confinedLimits); err != nil {
			return err
		}
	}
	entrances, err := c.cgroup.openEntrances()
	if err != nil {
		return err
	}
	defer closeAll(entrances...)
	p, err := newProgram(append([]int{stream, stderr, how.namespace}, entrances...)...)
	if err != nil {
		return err
	}
	p.join(entrances)
	confine(p)
	if err = p.exec(argv, guest.Env(), stream, stream, stderr); err == nil {
		c.process, err = c.adopt(p.clone, nil)
	}
	return errors.Join(err, p.finish(func() error { return c.mapUsers(c.process, how.ids, how.ids) }))
}

// enterView leaves the process its folders and our program.
func (p *program) enterView(how confinement) {
	if how.namespace >= 0 {
		p.add("enter the cell's mounts", unix.SYS_SETNS, how.namespace, unix.CLONE_NEWNS)
	}
	p.add("make namespaces", unix.SYS_UNSHARE, unix.CLONE_NEWNS|unix.CLONE_NEWNET)
	p.mount("tmpfs", viewDir, "tmpfs", 0, "size=4k,mode=755")
	ours := path.Dir(guest.Path)
	p.add("make "+ours, unix.SYS_MKDIRAT, unix.AT_FDCWD, viewDir+ours, 0o755)
	for target, source := range how.folders {
		p.add("make "+target, unix.SYS_MKDIRAT, unix.AT_FDCWD, viewDir+target, 0o755)
		p.mount(source, viewDir+target, "", unix.MS_BIND, "")
	}
	attributes := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC}
	if how.readOnly {
		attributes.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	p.add("restrict the mounts", unix.SYS_MOUNT_SETATTR, unix.AT_FDCWD, viewDir, unix.AT_RECURSIVE, unsafe.Pointer(attributes), unix.MOUNT_ATTR_SIZE_VER0)
	p.mount(ours, viewDir+ours, "", unix.MS_BIND, "")
	p.enterRoot(viewDir)
}

// wait gives what the process has written to its standard error, which is hostile. It is killed if stop closes first.
func (c *confined) wait(stop <-chan struct{}) (string, error) {
	defer c.cleanUp()
	select {
	case <-c.process.exited:
	case <-stop:
		return "", errors.New("the cell has been removed")
	}
	words := make([]byte, 1<<10)
	n, _ := unix.Read(c.stderr, words)
	said := string(bytes.TrimPrefix(bytes.TrimSpace(words[:max(n, 0)]), []byte("sandpit-guest: ")))
	switch code := c.process.exitCode(); {
	case code == 0:
		return said, nil
	case c.cgroup.ranOutOfMemory(0):
		return "", fmt.Errorf("that takes more than %d MB of memory", c.cgroup.limits.memory>>20)
	default:
		return "", errors.New(cmp.Or(said, fmt.Sprint("its process exited with ", code)))
	}
}

// cleanUp leaves a cgroup that stays busy to the container's end.
func (c *confined) cleanUp() {
	if c.process != nil {
		c.kill(c.process)
		c.process.awaitExit()
	}
	if c.ownsCgroup && c.cgroup != nil {
		_ = c.cgroup.remove()
	}
	closeAll(c.stderr)
}
