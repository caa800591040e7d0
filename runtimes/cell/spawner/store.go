//go:build linux

package spawner

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
)

var errMissing = errors.New("the host lacks a layer")

// store is the folder in which the spawners of one host keep unpacked layers. They agree by flock alone,
// so one that is killed holds nothing up, and what it leaves is known by having no lock.
//
// A layer's folder is filled in partial under an exclusive lock, and renamed to ready. There, a shared lock
// marks it as in use, and its time is that of its last use. It is renamed back to be removed.
type store struct {
	// promised is the room for the checkpoints that are being written.
	promised atomic.Int64

	// ready and partial are this boot's. Nothing is synced, so what an earlier boot has left may be damaged.
	layers, ready, partial string
	// disks is for the files of cells' disks.
	disks string
	// budget is the most that layers take, and spare what they leave free on the host's disk, both in bytes.
	budget, spare int64
	mostLayers    int
	// grown wakes keepTidy.
	grown chan struct{}
}

const (
	// maxLayers bounds the work of tidy, as most layers of workspaces are tiny.
	maxLayers = 8192
	// hostSpare is left free, so that layers that nobody uses fill no disk that is smaller than their budget.
	hostSpare = 2 << 30
	tidyPause = 2 * time.Second
)

// The entries of a layer's folder.
const (
	filesName = "files"
	sizeName  = "bytes"
)

func openStore(dir string, budget int64) (*store, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	s := &store{layers: dir + "/layers", disks: dir + "/disks", budget: budget, spare: hostSpare, mostLayers: maxLayers, grown: make(chan struct{}, 1)}
	current := path.Join(s.layers, strings.TrimSpace(string(boot)))
	s.ready, s.partial = current+"/ready", current+"/partial"
	// Through a mount that maps ids, not even root may pass a closed folder that is not mapped. So only the top is closed.
	return s, errors.Join(os.Chmod(dir, 0o700), os.MkdirAll(s.ready, 0o755), os.MkdirAll(s.partial, 0o700), os.MkdirAll(s.disks, 0o700))
}

var layerKey = regexp.MustCompile(`^[0-9a-f]{64}$`)

// layerName has the tree in it, as they are unpacked by different rules.
func layerName(tree runtimes.Tree, key string) (string, error) {
	if !layerKey.MatchString(key) || (tree != runtimes.TreeRoot && tree != runtimes.TreeWorkspace && tree != cell.TreeMemory) {
		return "", fmt.Errorf("%.20q and %.80q name no layer", tree, key)
	}
	return string(tree) + "-" + key, nil
}

// lockFolder fails with fs.ErrNotExist also if the folder has moved before the lock was had.
func lockFolder(dir string, how int) (int, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(fd, how)
	}
	var locked, named unix.Stat_t
	if err == nil {
		err = errors.Join(unix.Fstat(fd, &locked), unix.Lstat(dir, &named))
	}
	if err == nil && locked.Ino != named.Ino {
		err = fs.ErrNotExist
	}
	if err != nil {
		closeAll(fd)
		return -1, err
	}
	return fd, nil
}

// use keeps a layer until the descriptor is closed, or fails with errMissing.
func (s *store) use(name string) (int, error) {
	dir := path.Join(s.ready, name)
	fd, err := lockFolder(dir, unix.LOCK_SH)
	if errors.Is(err, fs.ErrNotExist) {
		return -1, errMissing
	}
	if err == nil {
		now := time.Now()
		_ = os.Chtimes(dir, now, now) // Without it, the layer only goes sooner.
	}
	return fd, err
}

// obtain is use, but has a missing layer unpacked into an empty folder, by one caller on the host at a time.
func (s *store) obtain(name string, unpack func(dir string) (bytes int64, err error)) (int, error) {
	dir := path.Join(s.partial, name)
	for {
		if fd, err := s.use(name); !errors.Is(err, errMissing) {
			return fd, err
		}
		if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return -1, err
		}
		// It cannot wait for the lock, which goes on as a shared one once the layer is ready.
		fd, err := lockFolder(dir, unix.LOCK_EX|unix.LOCK_NB)
		if errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, fs.ErrNotExist) {
			time.Sleep(10 * time.Millisecond)
			continue
		} else if err != nil {
			return -1, err
		}
		_, err = os.Lstat(path.Join(s.ready, name))
		if errors.Is(err, fs.ErrNotExist) {
			if err = s.publish(name, fd, unpack); err == nil {
				return fd, nil
			}
		}
		err = errors.Join(err, os.RemoveAll(dir))
		if closeAll(fd); err != nil {
			return -1, err
		}
	}
}

func (s *store) publish(name string, lock int, unpack func(dir string) (int64, error)) error {
	dir := path.Join(s.partial, name)
	files := path.Join(dir, filesName)
	if err := errors.Join(os.RemoveAll(files), os.Mkdir(files, 0o755)); err != nil {
		return err
	}
	bytes, err := unpack(files)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path.Join(dir, sizeName), strconv.AppendInt(nil, bytes, 10), 0o644); err != nil {
		return err
	}
	// Linux changes a lock's kind in one step if no other is in the way.
	if err := unix.Flock(lock, unix.LOCK_SH); err != nil {
		return err
	}
	return unix.Rename(dir, path.Join(s.ready, name))
}

// scratch gives an empty folder, which goes with remove, or else after the spawner.
func (s *store) scratch() (dir string, remove func(), err error) {
	for {
		dir = path.Join(s.partial, rand.Text())
		if err := os.Mkdir(dir, 0o700); err != nil {
			return "", nil, err
		}
		// A spawner that tidies may take it before it is locked.
		lock, err := lockFolder(dir, unix.LOCK_EX)
		if !errors.Is(err, fs.ErrNotExist) {
			return dir, func() {
				_ = os.RemoveAll(dir) // Or else tidy does.
				closeAll(lock)
			}, err
		}
	}
}

// room is what a layer may take. Half of the spare room is for that, so that a full disk still takes a layer, and no layer fills it.
func (s *store) room() int64 { return max(1, s.free()-s.spare/2) }

// keepTidy tidies after each call of noteGrowth, and goes on for as long as layers in use keep the store too large.
func (s *store) keepTidy() {
	for {
		fits := s.tidy()
		time.Sleep(tidyPause)
		if fits {
			<-s.grown
		}
	}
}

func (s *store) noteGrowth() {
	select {
	case s.grown <- struct{}{}:
	default:
	}
}

func (s *store) tidy() (fits bool) { return s.shrink(s.budget) }

// shrink removes what killed spawners and earlier boots have left, and the least recently used layers past the limits.
// What it cannot remove is left for the next time.
func (s *store) shrink(budget int64) (fits bool) {
	// Two at once would each remove enough.
	turn, err := lockFolder(s.ready, unix.LOCK_EX)
	if err != nil {
		return false
	}
	defer closeAll(turn)
	boots, _ := os.ReadDir(s.layers)
	for _, boot := range boots {
		if dir := path.Join(s.layers, boot.Name()); dir != path.Dir(s.ready) {
			removeUnlocked(dir)
		}
	}
	left, _ := os.ReadDir(s.partial)
	for _, entry := range left {
		removeUnlocked(path.Join(s.partial, entry.Name()))
	}
	return s.evict(budget)
}

func removeUnlocked(dir string) {
	if fd, err := lockFolder(dir, unix.LOCK_EX|unix.LOCK_NB); err == nil {
		_ = os.RemoveAll(dir)
		closeAll(fd)
	}
}

// free is the room on the host's disk, in bytes.
func (s *store) free() int64 {
	var host unix.Statfs_t
	_ = unix.Statfs(s.ready, &host) // A disk that cannot tell counts as full.
	return int64(host.Bavail) * host.Bsize
}

func (s *store) evict(budget int64) (fits bool) {
	type stored struct {
		dir   string
		bytes int64
		used  time.Time
	}
	var all []stored
	var total int64
	entries, _ := os.ReadDir(s.ready)
	for _, entry := range entries {
		dir := path.Join(s.ready, entry.Name())
		text, _ := os.ReadFile(path.Join(dir, sizeName))
		bytes, _ := strconv.ParseInt(string(text), 10, 64)
		if info, err := entry.Info(); err == nil {
			all, total = append(all, stored{dir, bytes, info.ModTime()}), total+bytes
		}
	}
	excess, surplus := max(total-budget, min(total, s.spare-s.free())), len(all)-s.mostLayers
	slices.SortFunc(all, func(a, b stored) int { return a.used.Compare(b.used) })
	for _, layer := range all {
		if excess <= 0 && surplus <= 0 {
			break
		}
		if fd, err := lockFolder(layer.dir, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			gone := path.Join(s.partial, rand.Text())
			err = unix.Rename(layer.dir, gone)
			// Whoever waits for the lock then finds the layer missing, and need not wait for its removal.
			if closeAll(fd); err == nil {
				excess, surplus = excess-layer.bytes, surplus-1
				removeUnlocked(gone)
			}
		}
	}
	return excess <= 0 && surplus <= 0
}
