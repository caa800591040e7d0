//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
)

// rootDir is the container's root as every cell finds it: the image, the guest, the caches and the operator's mounts.
const rootDir = cell.PrivateDir + "/root"

const inertFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// mountPoint is a line of the container's mount table.
type mountPoint struct {
	path, kind string
	// root is the folder of the file system that is mounted.
	root string
}

func readMounts() (points []mountPoint, err error) {
	const rootField, pathField = 3, 4
	table, err := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		points = append(points, mountPoint{path: fields[pathField], root: fields[rootField], kind: fields[slices.Index(fields, "-")+1]})
	}
	return points, err
}

// makeRoot fills rootDir. It leaves out the spawner's own mounts, those that each cell gets anew, and those named.
func makeRoot(without ...string) error {
	if err := errors.Join(os.Mkdir(rootDir, 0o755), copyMounts()); err != nil {
		return fmt.Errorf("copy the container's mounts: %w", err)
	}
	root, err := unix.Open(rootDir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeAll(root)
	for _, place := range append([]string{cell.PrivateDir, "/proc", runtimes.WorkspaceDir, "/tmp"}, without...) {
		// An image's links must not lead out of it.
		fd, err := unix.Openat2(root, place, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		if err == nil {
			err = unix.Unmount(fdPath(fd), unix.MNT_DETACH)
			closeAll(fd)
		}
		// What is no mount point has nothing to hide.
		if err != nil && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("hide %s from cells: %w", place, err)
		}
	}
	return nil
}

// copyMounts binds the container's root to rootDir. If that is on fuse-overlayfs, which would be asked about the
// top folder's permissions in every lookup of a path, the top folder becomes a tmpfs with the same entries.
func copyMounts() error {
	var stat unix.Statfs_t
	if unix.Statfs("/", &stat) != nil || stat.Type != unix.FUSE_SUPER_MAGIC {
		return unix.Mount("/", rootDir, "", unix.MS_BIND|unix.MS_REC, "")
	}
	entries, err := os.ReadDir("/")
	if err := errors.Join(err, unix.Mount("tmpfs", rootDir, "tmpfs", unix.MS_NODEV, "mode=755")); err != nil {
		return err
	}
	for _, entry := range entries {
		from, to := "/"+entry.Name(), path.Join(rootDir, entry.Name())
		if target, notLink := os.Readlink(from); notLink == nil {
			err = errors.Join(err, os.Symlink(target, to))
			continue
		}
		if entry.IsDir() {
			err = errors.Join(err, os.Mkdir(to, 0o755))
		} else {
			err = errors.Join(err, os.WriteFile(to, nil, 0o644))
		}
		// Each mount is copied for every cell, and an ordinary empty folder needs none.
		inside, notFolder := os.ReadDir(from)
		if info, _ := entry.Info(); notFolder != nil || len(inside) > 0 || info.Mode() != fs.ModeDir|0o755 {
			err = errors.Join(err, unix.Mount(from, to, "", unix.MS_BIND|unix.MS_REC, ""))
		}
	}
	return errors.Join(err, remount(rootDir, unix.MS_RDONLY|unix.MS_NODEV))
}

// remount sets a mount's flags, and not those of its file system.
func remount(target string, flags uintptr) error {
	if err := unix.Mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|flags, ""); err != nil {
		return fmt.Errorf("remount %s: %w", target, err)
	}
	return nil
}

// rootNamespace gives a mount namespace that has only rootDir, as its root. A copy of it costs a cell no unmount.
func rootNamespace() (int, error) {
	fd, err := newMountNamespace(func() error {
		if err := errors.Join(unix.Chdir(rootDir), unix.PivotRoot(".", ".")); err != nil {
			return err
		}
		return unix.Unmount(".", unix.MNT_DETACH)
	})
	if err != nil {
		return 0, fmt.Errorf("make the cells' root: %w", err)
	}
	return fd, nil
}

// newMountNamespace gives a copy of the spawner's, after fill has changed it. It lasts as long as the descriptor, which is -1 after a failure.
func newMountNamespace(fill func() error) (fd int, err error) {
	fd = -1
	done := make(chan struct{})
	var enter func()
	enter = func() {
		// The thread is never unlocked, so it ends with the goroutine. Go would keep the main one, and /proc/self goes by that.
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			go enter()
			<-done
			runtime.UnlockOSThread()
			return
		}
		defer close(done)
		if err = unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return
		}
		if fd, err = unix.Open("/proc/thread-self/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
			err = fill()
		}
	}
	go enter()
	if <-done; err != nil {
		closeAll(fd)
		return -1, err
	}
	return fd, nil
}

// enterRoot makes a mount the process's root, and lets go of all that is not below it.
func (p *program) enterRoot(dir string) {
	p.add("enter "+dir, unix.SYS_CHDIR, dir)
	p.add("make it the root", unix.SYS_PIVOT_ROOT, ".", ".")
	p.add("leave the old root", unix.SYS_UMOUNT2, ".", unix.MNT_DETACH)
	p.add("enter the root", unix.SYS_CHDIR, "/")
}

func fdPath(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }

// maskProc repeats on the cell's /proc what Docker has done to the container's.
func (p *program) maskProc(points []mountPoint) {
	for _, point := range points {
		switch {
		case !strings.HasPrefix(point.path, "/proc/"):
		case point.kind == "proc":
			p.mount(point.path, point.path, "", unix.MS_BIND, "")
			p.mount("", point.path, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|inertFlags, "")
		case path.Base(point.root) == "null":
			p.mount("/dev/null", point.path, "", unix.MS_BIND, "")
		default:
			p.mount(emptyDir, point.path, "", unix.MS_BIND, "")
		}
	}
}

// emptyDir is read-only and empty in every cell.
const emptyDir = "/dev/.empty"

// newTmpfs gives a mount that is attached nowhere yet.
func newTmpfs(options string) (int, error) {
	context, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer closeAll(context)
	if err := errors.Join(configure(context, "source=tmpfs,"+options), unix.FsconfigCreate(context)); err != nil {
		return 0, err
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
}

func resizeTmpfs(mount int, options string) error {
	context, err := unix.Fspick(mount, "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
	if err != nil {
		return err
	}
	defer closeAll(context)
	return errors.Join(configure(context, options), unix.FsconfigReconfigure(context))
}

func configure(context int, options string) (err error) {
	for option := range strings.SplitSeq(options, ",") {
		name, value, _ := strings.Cut(option, "=")
		err = errors.Join(err, unix.FsconfigSetString(context, name, value))
	}
	return err
}
