//go:build linux

package spawner

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// additionsDir is the highest lower of a cell's own root. It has every mount point as a true folder, which hides
// any link that a layer has there, and the files of /etc that we complete. As a lower, it is no part of the cell's changes.
const additionsDir = stageDir + "/additions"

// mountRoot fills ownRootDir.
func (g *stage) mountRoot() error {
	const tree = runtimes.TreeRoot
	stored := slices.Clone(g.ids)
	for i := range stored {
		stored[i].inside += storedRoot
	}
	lowers, closeLowers, err := g.openLayers(tree, stored, stored)
	if err != nil {
		return err
	}
	defer closeLowers()
	if g.kernel.name() == wire.GVisor {
		// An overlay sees none of the mounts on a lower. It would refuse one that has the others below it.
		if err := bind("/", treeDir(tree, "image"), 0); err != nil {
			return err
		}
		lowers = append(lowers, treeDir(tree, "image"))
	}
	mounts, err := g.containerMounts()
	if err != nil {
		return err
	}
	if err := mountLowers(treeDir(tree, "given"), lowers); err != nil {
		return err
	}
	if err := g.makeAdditions(treeDir(tree, "given"), mounts); err != nil {
		return err
	}
	lowers = slices.Insert(lowers, 0, additionsDir)
	shown := treeDir(tree, "lower")
	if err := mountLowers(shown, lowers); err != nil {
		return err
	}
	if g.storage.WritableRoot {
		// Under gVisor the owners are the host's, and gVisor itself honours the setuid bit.
		flags := map[wire.Kernel]uintptr{wire.GVisor: unix.MS_NOSUID}[g.kernel.name()]
		if err := errors.Join(g.makeUpper(tree, 0o755, 0, 0), mountWritable(tree, lowers, flags)); err != nil {
			return err
		}
		shown = treeDir(tree, "merged")
	}
	if err := bind(shown, ownRootDir, 0); err != nil {
		return err
	}
	for _, mount := range mounts {
		if err := unix.Mount(mount.source, ownRootDir+mount.target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("mount %s: %w", mount.target, err)
		}
	}
	return nil
}

// sharedMount is one of the container's that a cell's own root gets too. Neither path has a link in it.
type sharedMount struct {
	source, target string
	isFolder       bool
}

// containerMounts gives the outer ones first.
func (g *stage) containerMounts() (mounts []sharedMount, err error) {
	root, err := unix.Open(rootDir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer closeAll(root)
	ours := append([]string{path.Dir(guest.Path)}, g.config.Store.Caches...)
	if g.kernel.name() == wire.Linux {
		ours = append(ours, "/dev", "/sys")
	}
	for i, target := range append(ours, g.config.Store.Mounts...) {
		// This finds where Docker has mounted it.
		fd, err := unix.Openat2(root, target, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		if err != nil {
			return nil, fmt.Errorf("find %s: %w", target, err)
		}
		var stat unix.Stat_t
		source, err := os.Readlink(fdPath(fd))
		err = errors.Join(err, unix.Fstat(fd, &stat))
		if closeAll(fd); err != nil {
			return nil, err
		}
		// An operator's mount in /lib must not hide the image's link to /usr/lib.
		if i >= len(ours) {
			target = strings.TrimPrefix(source, rootDir)
		}
		mounts = append(mounts, sharedMount{source, target, stat.Mode&unix.S_IFMT == unix.S_IFDIR})
	}
	slices.SortStableFunc(mounts, func(a, b sharedMount) int { return cmp.Compare(a.target, b.target) })
	return mounts, nil
}

// makeAdditions fills additionsDir, given a read-only view of the layers. It also learns who the workspace's owner is.
func (g *stage) makeAdditions(view string, mounts []sharedMount) error {
	given, err := unix.Open(view, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeAll(given)
	a := additions{stage: g, given: given, times: map[string]unix.Timespec{}}
	err = g.makeFolder(additionsDir, 0o755, 0, 0)
	for _, dir := range []string{"/proc", "/dev", "/sys", "/tmp", runtimes.WorkspaceDir} {
		err = errors.Join(err, a.folder(dir))
	}
	if g.storage.RootTmp {
		err = errors.Join(err, unix.Chmod(additionsDir+"/tmp", unix.S_ISVTX|0o777))
	}
	if g.storage.RootTmp && !g.ownsHome {
		// The guest makes the home folder anew, so a whiteout hides any other.
		err = errors.Join(err, unix.Mknod(additionsDir+runtimes.HomeDir, unix.S_IFCHR, 0))
	}
	named := g.storage.User != ""
	passwd, passwdErr := a.complete("/etc/passwd", func(text string) string {
		// A job may be root in any image, also in one that names no user.
		text = withAccount(text, "root:*:0:0::/root:/bin/sh\n", true)
		return withAccount(text, fmt.Sprintf("%s:*:%d:%[2]d::%s:/bin/sh\n", guest.UserName, runtimes.UID, runtimes.HomeDir), named)
	})
	group, groupErr := a.complete("/etc/group", func(text string) string {
		text = withAccount(text, "root:*:0:\n", true)
		return withAccount(text, fmt.Sprintf("%s:*:%d:\n", guest.UserName, runtimes.UID), named)
	})
	_, hostsErr := a.complete("/etc/hosts", func(text string) string {
		if strings.Contains(text, guest.Hosts) {
			return text
		}
		return guest.Hosts
	})
	_, nameErr := a.complete("/etc/hostname", func(text string) string { return cmp.Or(text, guest.Hostname+"\n") })
	err = errors.Join(err, passwdErr, groupErr, hostsErr, nameErr)
	// The guest refuses a user that the image lacks.
	if account, unknown := guest.LookUp(g.storage.User, passwd, group); named && unknown == nil {
		g.owner = [2]int{account.UID, account.GID}
	}
	for _, mount := range mounts {
		if mount.isFolder {
			err = errors.Join(err, a.folder(mount.target))
		} else {
			err = errors.Join(err, a.folder(path.Dir(mount.target)), os.WriteFile(additionsDir+mount.target, nil, 0o644))
		}
	}
	for name, modified := range a.times {
		err = errors.Join(err, unix.UtimesNano(additionsDir+name, []unix.Timespec{modified, modified}))
	}
	return err
}

// withAccount adds an entry unless one has its name. An image's own with the same id stays, and is the one
// that the id leads to if the job has named a user.
func withAccount(text, entry string, last bool) string {
	const idField = 2
	wanted := strings.Split(entry, ":")
	lines := slices.Collect(strings.Lines(text))
	place := len(lines)
	for i, line := range lines {
		fields := strings.Split(line, ":")
		if fields[0] == wanted[0] {
			return text
		}
		if !last && len(fields) > idField && fields[idField] == wanted[idField] {
			place = min(place, i)
		}
	}
	if text != "" && !strings.HasSuffix(text, "\n") {
		lines[len(lines)-1] += "\n"
	}
	return strings.Join(slices.Insert(lines, place, entry), "")
}

// additions writes to additionsDir. What it covers keeps its owner, its mode and its time.
type additions struct {
	*stage
	given int
	times map[string]unix.Timespec
}

// find gives a descriptor for its path alone, or -1 unless the layers have that kind of file there, with no link on the way.
func (a additions) find(name string, kind uint32) (fd int, stat unix.Stat_t) {
	fd, err := unix.Openat2(a.given, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS})
	if err == nil && unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT == kind {
		return fd, stat
	}
	if err == nil {
		closeAll(fd)
	}
	root := uint32(a.ids.host(0))
	return -1, unix.Stat_t{Uid: root, Gid: root, Mode: map[uint32]uint32{unix.S_IFDIR: 0o755, unix.S_IFREG: 0o644}[kind]}
}

func (a additions) describe(name string, stat unix.Stat_t) error {
	a.times[name] = stat.Mtim
	return errors.Join(os.Chown(additionsDir+name, int(stat.Uid), int(stat.Gid)), unix.Chmod(additionsDir+name, stat.Mode&^unix.S_IFMT))
}

func (a additions) folder(name string) error {
	if _, made := a.times[name]; made || name == "/" {
		return nil
	}
	fd, stat := a.find(name, unix.S_IFDIR)
	closeAll(fd)
	return errors.Join(a.folder(path.Dir(name)), os.Mkdir(additionsDir+name, 0o700), a.describe(name, stat))
}

// complete gives the text that the cell will find. What is not a regular file counts as empty.
func (a additions) complete(name string, change func(string) string) (string, error) {
	const maxBytes = guest.MaxAccountsBytes
	fd, stat := a.find(name, unix.S_IFREG)
	defer closeAll(fd)
	if stat.Size > maxBytes {
		return "", fmt.Errorf("%s is above the limit of %d bytes", name, maxBytes)
	}
	var original []byte
	if fd >= 0 {
		file, err := os.Open(fdPath(fd))
		if err == nil {
			original, err = io.ReadAll(io.LimitReader(file, maxBytes))
			err = errors.Join(err, file.Close())
		}
		if err != nil {
			return "", fmt.Errorf("read %s: %w", name, err)
		}
	}
	text := change(string(original))
	if text == string(original) {
		return text, nil
	}
	return text, errors.Join(a.folder(path.Dir(name)), os.WriteFile(additionsDir+name, []byte(text), fs.FileMode(0o600)), a.describe(name, stat))
}
