//go:build linux

package layer

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// Trees are the folders of one overlay. Nothing may be changing them, or be mounted on them.
type Trees struct {
	// Upper is what has been written, and Merged the overlay. Where there is no overlay, they are the same.
	Upper, Merged string
	// Lower shows the overlay's own lowers without Upper, or is empty if it has none.
	Lower string
	// Omit lists paths, such as "etc/hosts", that are left out with all below them.
	Omit []string
}

// Diff writes the layer that turns Lower into Merged. It reads only the folders that Upper has, and those that were renamed.
// Sockets and FIFOs mean nothing without their processes, and count as absent.
// What the files themselves make impossible is an error that matches runtimes.ErrTooLarge.
func Diff(to io.Writer, trees Trees, options Options) (err error) {
	d := differ{omit: trees.Omit, out: newWriter(to, options), firstNames: map[[2]uint64]string{}, hiddenNames: map[[2]uint64]int64{}}
	for top, dir := range map[*int]string{&d.upper: trees.Upper, &d.merged: trees.Merged, &d.lower: trees.Lower} {
		if top == &d.lower && dir == "" {
			continue
		}
		if *top, err = openTop(dir); err != nil {
			return err
		}
		defer unix.Close(*top)
	}
	switch err := d.folder(".", true, trees.Lower != ""); {
	case errors.Is(err, unix.ENAMETOOLONG):
		return &runtimes.ExportError{Problem: tree.ErrTooDeep.Error()}
	case errors.Is(err, fs.ErrPermission):
		return &runtimes.ExportError{Problem: tree.ErrUnreadable.Error()}
	case err != nil:
		return err
	}
	return d.out.archive.Close()
}

type differ struct {
	upper, merged, lower int
	omit                 []string
	out                  *writer
	// firstNames holds each hard-linked file that has been written, by device and inode.
	firstNames map[[2]uint64]string
	linkBytes  int
	// hiddenNames counts, for each hard-linked file of the lower tree, the names that it has lost.
	hiddenNames map[[2]uint64]int64
}

// origin says where the entries of a merged folder come from that are not in the upper one.
type origin int

const (
	// alike entries equal those of the lower folder so far, which does not tell where the others are from.
	alike origin = iota
	// inPlace ones are the lower folder's.
	inPlace
	// elsewhere is for a folder that was renamed.
	elsewhere
)

// folder writes the changes in a folder of the merged view. inUpper and inLower say who else has a folder there.
func (d *differ) folder(dir string, inUpper, inLower bool) error {
	merged, err := list(d.merged, dir, true)
	upper, upperErr := list(d.upper, dir, inUpper)
	lower, lowerErr := list(d.lower, dir, inLower)
	if err = errors.Join(err, upperErr, lowerErr); err != nil {
		return err
	}
	from := alike
	if !inUpper {
		from = elsewhere
	}
	for _, base := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(merged, lower)))) {
		name, written, below := path.Join(dir, base), has(upper, base), has(lower, base)
		if slices.Contains(d.omit, name) {
			continue
		}
		if !has(merged, base) {
			err = d.add(whiteout(name), nil, true)
		} else {
			if !written && below && from == alike {
				if from, err = d.trace(name); err != nil {
					return err
				}
			}
			if written || !below || from == elsewhere {
				err = d.entry(name, written, below)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// trace compares what the merged and the lower view have at a path that was not written to. It stops at the first file
// with a single name, which is the same inode in both only if no folder above it has been replaced.
func (d *differ) trace(name string) (origin, error) {
	merged, err := stat(d.merged, name)
	lower, lowerErr := stat(d.lower, name)
	if err = errors.Join(err, lowerErr); err != nil || merged.Mode != lower.Mode || merged.Mtim != lower.Mtim || merged.Ctim != lower.Ctim {
		return elsewhere, err
	}
	if !isFolder(merged) {
		// An overlay may put the number of a layer in the high bits, which begin at 32 if all its layers are on ext4.
		const ownBits = 1<<32 - 1
		switch {
		case merged.Ino&ownBits != lower.Ino&ownBits:
			return elsewhere, nil
		case merged.Nlink == 1:
			return inPlace, nil
		}
		return alike, nil
	}
	names, err := list(d.merged, name, true)
	lowerNames, lowerErr := list(d.lower, name, true)
	if err = errors.Join(err, lowerErr); err != nil || !slices.Equal(names, lowerNames) {
		return elsewhere, err
	}
	for _, base := range names {
		if from, err := d.trace(name + "/" + base); from != alike {
			return from, err
		}
	}
	return alike, nil
}

// entry writes what the merged view has at a path.
func (d *differ) entry(name string, inUpper, inLower bool) error {
	info, err := stat(d.merged, name)
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode), Uid: int(info.Uid), Gid: int(info.Gid), ModTime: time.Unix(info.Mtim.Unix())}
	switch info.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return d.file(header, info, inLower)
	case unix.S_IFLNK:
		target := d.out.buffer[:maxPathBytes]
		length, err := unix.Readlinkat(d.merged, name, target)
		if err != nil {
			return &fs.PathError{Op: "readlink", Path: name, Err: err}
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, string(target[:length])
		return d.add(header, nil, inLower)
	case unix.S_IFDIR:
		header.Typeflag = tar.TypeDir
		if inLower {
			if info, err = stat(d.lower, name); err != nil {
				return err
			}
		}
		if err := d.add(header, nil, inLower && !isFolder(info)); err != nil {
			return err
		}
		return d.folder(name, inUpper, inLower && isFolder(info))
	}
	if inLower {
		return d.add(whiteout(name), nil, true)
	}
	return nil
}

func (d *differ) file(header *tar.Header, info unix.Stat_t, inLower bool) error {
	if inode := [2]uint64{info.Dev, info.Ino}; d.firstNames[inode] != "" {
		header.Typeflag, header.Linkname = tar.TypeLink, d.firstNames[inode]
		return d.add(header, nil, inLower)
	} else if info.Nlink > 1 {
		if d.linkBytes += len(header.Name); d.linkBytes > maxLinkBytes {
			return errManyLinks
		}
		d.firstNames[inode] = header.Name
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size
	file, err := open(d.merged, header.Name)
	if err != nil {
		return err
	}
	return errors.Join(d.add(header, file, inLower), file.Close())
}

// add writes an entry, with the size of what it hides, from which a workspace's size follows without a look at all of it.
func (d *differ) add(header *tar.Header, content io.Reader, hides bool) error {
	if d.out.options.hasAttributes(header) {
		file, err := open(d.merged, header.Name)
		if err != nil {
			return err
		}
		header.PAXRecords, err = readAttributes(file, d.out.buffer)
		if err = errors.Join(err, file.Close()); err != nil {
			return err
		}
	}
	if hides && d.out.options.Tree == runtimes.TreeWorkspace {
		hidden, err := d.lowerBytes(header.Name)
		if err != nil {
			return err
		}
		header.PAXRecords = map[string]string{hidesRecord: strconv.FormatInt(hidden, 10)}
	}
	return d.out.add(header, content)
}

func (d *differ) lowerBytes(name string) (total int64, err error) {
	info, err := stat(d.lower, name)
	switch {
	case err != nil:
		return 0, err
	case info.Mode&unix.S_IFMT == unix.S_IFLNK:
		return linkFootprint(info.Size), nil
	case !isFolder(info):
		// A file takes its room until its last name has gone.
		if inode := [2]uint64{info.Dev, info.Ino}; info.Nlink > 1 && info.Size > 0 {
			if len(d.hiddenNames) >= mostHiddenFiles && d.hiddenNames[inode] == 0 {
				return 0, nil
			}
			if d.hiddenNames[inode]++; d.hiddenNames[inode] < int64(info.Nlink) {
				return 0, nil
			}
		}
		return runtimes.Footprint(info.Size), nil
	}
	names, err := list(d.lower, name, true)
	for i := 0; i < len(names) && err == nil; i++ {
		var size int64
		size, err = d.lowerBytes(name + "/" + names[i])
		total += size
	}
	return total, err
}

func open(top int, name string) (*os.File, error) {
	fd, err := unix.Openat(top, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// list gives a folder's names in order.
func list(top int, dir string, exists bool) ([]string, error) {
	if !exists {
		return nil, nil
	}
	folder, err := open(top, dir)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

func has(names []string, name string) bool {
	_, found := slices.BinarySearch(names, name)
	return found
}

func stat(top int, name string) (info unix.Stat_t, err error) {
	if err = unix.Fstatat(top, name, &info, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		err = &fs.PathError{Op: "stat", Path: name, Err: err}
	}
	return info, err
}

func isFolder(info unix.Stat_t) bool { return info.Mode&unix.S_IFMT == unix.S_IFDIR }
