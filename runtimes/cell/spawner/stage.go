//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/cell/disk"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// The places in a stage's namespace. Each tree also has the folders that treeDir names.
const (
	stageDir = cell.PrivateDir + "/stage"
	// dataDir is the one file system for all that the cell writes.
	dataDir = stageDir + "/data"
	tmpDir  = dataDir + "/" + string(treeTmp)
	// blankDir stays empty. An overlay with no upper needs two lowers.
	blankDir = stageDir + "/blank"
	// ownRootDir is the root's overlay with all that is mounted on it.
	ownRootDir = stageDir + "/cell"
)

// treeTmp is /tmp where that is no part of the root. Only a checkpoint keeps it.
const treeTmp runtimes.Tree = "tmp"

// treeDir is "merged" for what the cell sees of a tree, and "lower" for what it saw at first.
func treeDir(tree runtimes.Tree, part string) string {
	return fmt.Sprintf("%s/%s-%s", stageDir, tree, part)
}

// upperDir holds a tree's changes.
func upperDir(tree runtimes.Tree) string { return path.Join(dataDir, string(tree)) }

// stagedFolders are what a cell gets in place of a tmpfs, by path.
func stagedFolders(storage cell.Storage) map[string]string {
	if !storage.Layered {
		return nil
	}
	folders := map[string]string{"/tmp": tmpDir, runtimes.WorkspaceDir: treeDir(runtimes.TreeWorkspace, "merged")}
	if storage.RootTmp {
		folders["/tmp"] = treeDir(runtimes.TreeRoot, "merged") + "/tmp"
	}
	return folders
}

// stage holds the mounts of a cell with a Storage, in a mount namespace that has no process. In the spawner's
// own, they would be copied into other cells' and outlast this one. This way they also end with the spawner.
type stage struct {
	*spawner
	storage cell.Storage
	ids     idMap
	// ownsHome is set if the home folder is a part of the root, where /tmp is.
	ownsHome bool
	// fill puts the files of a checkpoint in the folder for a tree's changes, if the cell goes on from one.
	fill func(tree runtimes.Tree, dir string) error
	// owner is the user and the group of the workspace, as the cell knows them.
	owner [2]int

	namespace int
	// top is the tmpfs at stageDir, which keeps ids the cell's alone.
	top  int
	data dataSystem
	// detached are copies of stagedFolders, for a cell on the host's kernel to take.
	detached map[string]int
	// layers are the names in the store, the lowest first, and marks keep them there.
	layers map[runtimes.Tree][]string
	marks  []int
	// unmounted is closed once the cell is being removed.
	unmounted   chan struct{}
	unmountOnce sync.Once
}

// newStage gives nil if it fails.
func (s *spawner) newStage(c *sandbox) (*stage, error) {
	if s.store == nil {
		return nil, errors.New("this spawner has no store of layers")
	}
	g := &stage{
		spawner: s, storage: c.storage, ownsHome: c.live, owner: [2]int{runtimes.UID, runtimes.UID}, namespace: -1, top: -1,
		detached: map[string]int{}, layers: map[runtimes.Tree][]string{}, unmounted: make(chan struct{}),
	}
	g.fill = func(tree runtimes.Tree, dir string) error { return s.restoreFiles(c, g.ids, tree, dir) }
	if err := g.open(c.size); err != nil {
		g.release()
		return nil, err
	}
	return g, nil
}

func (g *stage) open(size runtimes.Size) (err error) {
	if err := errors.Join(g.mark(runtimes.TreeRoot, g.storage.Root), g.mark(runtimes.TreeWorkspace, g.storage.Workspace)); err != nil {
		return err
	}
	top, err := newTmpfs("size=8m,mode=755")
	if err != nil {
		return err
	}
	// gVisor keeps the accounts of its users itself, and takes the ids of files as they are.
	g.top, g.ids = top, idMap{{0, 0, wideIDs}}
	if g.kernel.name() == wire.Linux {
		if g.ids, err = wideBlock(top, g.storage.SharedUser); err != nil {
			return err
		}
	}
	if g.storage.Layered {
		if g.data, err = g.newDataSystem(g.storage.OnDisk, size); err != nil {
			return err
		}
	}
	g.namespace, err = newMountNamespace(g.mountAll)
	return err
}

func (g *stage) mark(tree runtimes.Tree, keys []string) error {
	// One more is the image.
	if len(keys) > runtimes.MaxLayers+1 {
		return fmt.Errorf("the %s has more than %d layers", tree, runtimes.MaxLayers)
	}
	for _, key := range keys {
		name, err := layerName(tree, key)
		if err != nil {
			return err
		}
		mark, err := g.store.use(name)
		if err != nil {
			return err
		}
		// The kernel refuses one folder twice. The higher of the two hides all of the lower.
		others := slices.DeleteFunc(g.layers[tree], func(other string) bool { return other == name })
		g.marks, g.layers[tree] = append(g.marks, mark), append(others, name)
	}
	return nil
}

func (g *stage) mountAll() error {
	if err := errors.Join(attach(g.top, stageDir), os.Mkdir(blankDir, 0o755)); err != nil {
		return err
	}
	if g.storage.Layered {
		if err := attach(g.data.mount(), dataDir); err != nil {
			return err
		}
	}
	if g.storage.OwnRoot {
		if err := g.mountRoot(); err != nil {
			return fmt.Errorf("mount the cell's root: %w", err)
		}
	}
	if !g.storage.Layered {
		return nil
	}
	if err := errors.Join(g.makeUpper(treeTmp, unix.S_ISVTX|0o777, 0, 0), g.mountWorkspace()); err != nil {
		return fmt.Errorf("mount the cell's workspace: %w", err)
	}
	if g.kernel.name() != wire.Linux {
		return nil
	}
	for target, source := range stagedFolders(g.storage) {
		mount, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return err
		}
		g.detached[target] = mount
	}
	return nil
}

func (g *stage) mountWorkspace() error {
	const tree = runtimes.TreeWorkspace
	if err := g.makeUpper(tree, 0o755, g.owner[0], g.owner[1]); err != nil {
		return err
	}
	if len(g.layers[tree]) == 0 {
		return errors.Join(os.Mkdir(treeDir(tree, "lower"), 0o755), bind(upperDir(tree), treeDir(tree, "merged"), 0))
	}
	// So the files belong to the cell's user, whoever that is, with no need to copy one.
	const stored = storedRoot + runtimes.UID
	lowers, closeLowers, err := g.openLayers(tree, idMap{{stored, g.ids.host(g.owner[0]), 1}}, idMap{{stored, g.ids.host(g.owner[1]), 1}})
	if err != nil {
		return err
	}
	defer closeLowers()
	return errors.Join(mountLowers(treeDir(tree, "lower"), lowers), mountWritable(tree, lowers, unix.MS_NOSUID))
}

// openLayers gives short paths to a tree's layers, the highest first, through a mount that maps their owners.
// Their names would not fit in an overlay's options, which the cell can read.
func (g *stage) openLayers(tree runtimes.Tree, users, groups idMap) (paths []string, closePaths func(), err error) {
	mapping, err := g.newUserNamespace(users, groups)
	if err != nil {
		return nil, nil, err
	}
	defer closeAll(mapping)
	mount, err := unix.OpenTree(unix.AT_FDCWD, g.store.ready, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, nil, err
	}
	defer closeAll(mount)
	attributes := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP | unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV, Userns_fd: uint64(mapping)}
	if err := unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, attributes); err != nil {
		return nil, nil, fmt.Errorf("map the owners of layers, which needs Linux 5.19 and Docker's volumes on ext4, XFS or Btrfs: %w", err)
	}
	if err := attach(mount, treeDir(tree, "layers")); err != nil {
		return nil, nil, err
	}
	var opened []int
	for _, name := range slices.Backward(g.layers[tree]) {
		fd, err := unix.Openat(mount, path.Join(name, filesName), unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			closeAll(opened...)
			return nil, nil, fmt.Errorf("open a layer: %w", err)
		}
		opened, paths = append(opened, fd), append(paths, fdPath(fd))
	}
	return paths, func() { closeAll(opened...) }, nil
}

// mountLowers makes a read-only overlay.
func mountLowers(target string, lowers []string) error {
	return mountOverlay(target, unix.MS_RDONLY|unix.MS_NOSUID, "lowerdir="+strings.Join(lowers, ":")+":"+blankDir)
}

// mountWritable makes a tree's merged view. It is volatile, as nothing in it outlasts the cell, so no sync is of use.
func mountWritable(tree runtimes.Tree, lowers []string, flags uintptr) error {
	work := upperDir(tree) + "-work"
	if err := os.Mkdir(work, 0o700); err != nil {
		return err
	}
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on,volatile", strings.Join(lowers, ":"), upperDir(tree), work)
	return mountOverlay(treeDir(tree, "merged"), flags, options)
}

// mountOverlay names each feature, as kernels differ in their defaults. With xino, all files seem to be on one device.
func mountOverlay(target string, flags uintptr, options string) error {
	err := os.Mkdir(target, 0o755)
	if err == nil {
		err = unix.Mount("overlay", target, "overlay", flags|unix.MS_NODEV, options+",index=off,metacopy=off,xino=on")
	}
	if err != nil {
		return fmt.Errorf("mount an overlay, which needs Linux 5.19: %w", err)
	}
	return nil
}

// attach puts a mount on a folder, which it makes if need be. So does bind.
func attach(mount int, target string) error {
	if err := errors.Join(os.MkdirAll(target, 0o755), unix.MoveMount(mount, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

func bind(source, target string, flags uintptr) error {
	if err := errors.Join(os.MkdirAll(target, 0o755), unix.Mount(source, target, "", unix.MS_BIND|flags, "")); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

// makeFolder takes the owner as the cell knows it.
func (g *stage) makeFolder(dir string, mode uint32, user, group int) error {
	return errors.Join(os.Mkdir(dir, 0o700), os.Chown(dir, g.ids.host(user), g.ids.host(group)), unix.Chmod(dir, mode))
}

// makeUpper must come before the tree's overlay is mounted.
func (g *stage) makeUpper(tree runtimes.Tree, mode uint32, user, group int) error {
	if err := g.makeFolder(upperDir(tree), mode, user, group); err != nil {
		return err
	}
	return g.fill(tree, upperDir(tree))
}

// unmount leaves the mounts to the cell's processes. Like release, it can be called on nil.
func (g *stage) unmount() {
	if g == nil {
		return
	}
	g.unmountOnce.Do(func() {
		close(g.unmounted)
		closeAll(append(slices.Collect(maps.Values(g.detached)), g.namespace)...)
		if g.data != nil {
			g.data.close()
			g.data = nil
		}
	})
}

// release gives the ids and the layers up, once the cell's processes are gone.
func (g *stage) release() {
	if g != nil {
		g.unmount()
		closeAll(append(g.marks, g.top)...)
	}
}

// check has the kernel do all that a cell with the storage would need of it, over one empty layer for each tree.
func (s *spawner) check(request cell.Request) error {
	if s.store == nil || request.Storage == nil {
		return errors.New("there is no storage to check")
	}
	storage, blank := *request.Storage, []string{strings.Repeat("0", 64)}
	storage.Root, storage.Workspace = blank, blank
	for tree, id := range map[runtimes.Tree]int{runtimes.TreeRoot: storedRoot, runtimes.TreeWorkspace: storedRoot + runtimes.UID} {
		name, _ := layerName(tree, blank[0])
		mark, err := s.store.obtain(name, func(dir string) (int64, error) { return 0, os.Chown(dir, id, id) })
		if err != nil {
			return err
		}
		defer closeAll(mark)
	}
	g, err := s.newStage(&sandbox{storage: storage, size: request.Size})
	// A host whose disk is full today has not refused.
	if g.release(); errors.Is(err, disk.ErrHostFull) {
		return nil
	}
	return err
}
