//go:build linux

package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// Unpack fills an empty folder, for use as an overlay's lower, and reads the stream to its end.
// Nothing else may be changing the folder. It needs root's rights over files, but none over devices.
func Unpack(from io.Reader, dir string, options Options) error {
	top, err := openTop(dir)
	if err != nil {
		return err
	}
	defer unix.Close(top)
	u := unpacker{top: top, entries: newReader(from, options)}
	for {
		header, err := u.entries.next()
		if err != nil {
			return err
		}
		if header == nil {
			return u.leaveFor("")
		}
		if options.Tree != runtimes.TreeRoot {
			header.Uid, header.Gid = runtimes.UID, runtimes.UID
		}
		if err := u.leaveFor(header.Name); err != nil {
			return err
		}
		if err := u.create(header); err != nil {
			return fmt.Errorf("unpack %.200q: %w", header.Name, err)
		}
	}
}

// openTop gives what paths start from, so that they may have their full length wherever the tree lies.
func openTop(dir string) (int, error) {
	top, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: dir, Err: err}
	}
	return top, nil
}

// unpacker uses paths whole. The reader has checked that all above an entry are folders that the layer made.
type unpacker struct {
	top     int
	entries *reader
	// open are the folders above the current entry, outermost first.
	open []*tar.Header
}

// leaveFor finishes the folders that name is not in. Filling a folder changes its time.
func (u *unpacker) leaveFor(name string) error {
	for ; len(u.open) > 0 && !isBelow(name, u.open[len(u.open)-1].Name); u.open = u.open[:len(u.open)-1] {
		folder := u.open[len(u.open)-1]
		if err := u.finish(folder); err != nil {
			return fmt.Errorf("unpack %.200q: %w", folder.Name, err)
		}
	}
	return nil
}

func (u *unpacker) create(header *tar.Header) (err error) {
	switch header.Typeflag {
	case tar.TypeDir:
		u.open = append(u.open, header)
		return unix.Mkdirat(u.top, header.Name, 0o700)
	case tar.TypeChar:
		return unix.Mknodat(u.top, header.Name, unix.S_IFCHR, 0)
	case tar.TypeLink:
		return u.link(header)
	case tar.TypeSymlink:
		err = unix.Symlinkat(header.Linkname, u.top, header.Name)
	default:
		err = u.createFile(header)
	}
	if err != nil {
		return err
	}
	return u.finish(header)
}

func (u *unpacker) createFile(header *tar.Header) error {
	fd, err := unix.Openat(u.top, header.Name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), header.Name)
	return errors.Join(tree.CopySparse(file, u.entries, header.Size), file.Close())
}

// link checks the path of the first name, for which the reader cannot vouch.
func (u *unpacker) link(header *tar.Header) error {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	folder, err := unix.Openat2(u.top, path.Dir(header.Linkname), &how)
	if err == nil {
		err = unix.Linkat(folder, path.Base(header.Linkname), u.top, header.Name, 0)
		_ = unix.Close(folder)
	}
	for _, wrong := range []error{unix.ELOOP, unix.ENOENT, unix.ENOTDIR, unix.EPERM} {
		if errors.Is(err, wrong) {
			return badLink(header.Name)
		}
	}
	return err
}

// finish sets the owner before the mode, as it clears the setuid bit.
func (u *unpacker) finish(header *tar.Header) error {
	if err := writeAttributes(u.top, header); err != nil {
		return err
	}
	modified, err := unix.TimeToTimespec(header.ModTime)
	if err == nil {
		err = unix.Fchownat(u.top, header.Name, header.Uid, header.Gid, unix.AT_SYMLINK_NOFOLLOW)
	}
	if err == nil && header.Typeflag != tar.TypeSymlink {
		err = unix.Fchmodat(u.top, header.Name, uint32(header.Mode), 0)
	}
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(u.top, header.Name, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW)
}
