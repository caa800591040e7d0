// Package tree moves folders in and out of tar streams. It trusts neither the folder nor the stream.
package tree

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// KeepOwner, as a Writer's Owner, leaves new files to this process's user.
var KeepOwner = Owner{-1, -1}

// Give hands over a path, and not what a link there names.
func (o Owner) Give(full string) error { return os.Lchown(full, o.UID, o.GID) }

const (
	maxPathBytes = 4096
	pageBytes    = 4096
	chunkBytes   = 16 * pageBytes
)

// Writer changes what is under Root, and nothing else, whatever links it meets. Nothing else may be changing it.
//
// It checks each path itself, and then uses it whole. The methods of os.Root will not do: they rely on
// O_NOFOLLOW, which gVisor ignores beside O_DIRECTORY, and they open every folder of every path.
type Writer struct {
	Root *os.Root
	// Owner gets all that it makes.
	Owner Owner
}

// Unpack lays out folders, regular files and links, with their permissions and modification times.
func (w Writer) Unpack(archive io.Reader) error {
	_, err := w.Restore(archive)
	return err
}

// Restore is Unpack for a tree that files are then laid over.
func (w Writer) Restore(archive io.Reader) (Overlay, error) {
	u := unpacker{Overlay: Overlay{writer: w}, horizon: time.Now().Add(maxClockSkew)}
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			err = u.leaveFor(".")
			return u.Overlay, err
		}
		if err != nil {
			return Overlay{}, fmt.Errorf("the archive is damaged: %w", err)
		}
		if header.Typeflag == tar.TypeXGlobalHeader { // git archive writes one.
			continue
		}
		name, err := localPath(header.Name)
		if err != nil {
			return Overlay{}, err
		}
		if err := u.leaveFor(name); err != nil {
			return Overlay{}, err
		}
		if err := u.unpack(name, header, entries); err != nil {
			return Overlay{}, describe("lay out", name, err)
		}
	}
}

// unpacker follows an archive, which lists each folder just before what is in it.
type unpacker struct {
	Overlay
	// horizon is the latest time that counts as a clock's, and not as one that a program made up.
	horizon time.Time
	// open are the archive's folders above the current entry, outermost first. None is a link.
	open []openFolder
}

type openFolder struct {
	name     string
	mode     fs.FileMode
	modified time.Time
}

// leaveFor finishes the open folders that name is not in. That cannot be done earlier, because
// filling a folder changes its time, and may need permissions that it will not keep.
func (u *unpacker) leaveFor(name string) error {
	for ; len(u.open) > 0; u.open = u.open[:len(u.open)-1] {
		folder := u.open[len(u.open)-1]
		if strings.HasPrefix(name, folder.name+"/") {
			break
		}
		full := u.writer.full(folder.name)
		if err := errors.Join(setTime(full, folder.modified), os.Chmod(full, folder.mode)); err != nil {
			return describe("lay out", folder.name, err)
		}
	}
	return nil
}

func (u *unpacker) unpack(name string, header *tar.Header, content io.Reader) (err error) {
	w, known := u.writer, "."
	if len(u.open) > 0 {
		known = u.open[len(u.open)-1].name
	}
	full, mode := w.full(name), header.FileInfo().Mode().Perm()
	if header.Typeflag == tar.TypeDir {
		if name != "." {
			u.open = append(u.open, openFolder{name, mode, header.ModTime})
		}
		return w.makeFolders(w.full(known), full)
	}
	if name == "." {
		return unix.EISDIR
	}
	if err := w.makeFolders(w.full(known), filepath.Dir(full)); err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeReg:
		if header.ModTime.After(u.newest) && header.ModTime.Before(u.horizon) {
			u.newest = header.ModTime
		}
		err = w.createFile(full, mode, content, header.Size)
	case tar.TypeSymlink:
		err = w.createLink(full, header.Linkname)
	case tar.TypeLink:
		first, err := w.locate(header.Linkname)
		if err != nil {
			return err
		}
		return replace(full, func() error { return unix.Linkat(unix.AT_FDCWD, first, unix.AT_FDCWD, full, 0) })
	default:
		return errors.New("it is not a folder, a regular file or a link")
	}
	if err != nil {
		return err
	}
	return setTime(full, header.ModTime)
}

func (w Writer) full(name string) string { return filepath.Join(w.Root.Name(), name) }

// locate gives the whole path of a name, with the links above its last element followed.
func (w Writer) locate(name string) (string, error) {
	name, err := localPath(name)
	if err != nil {
		return "", err
	}
	if name == "." {
		return "", unix.EISDIR
	}
	folder, err := resolve(w.full("."), path.Dir(name))
	return filepath.Join(folder, path.Base(name)), err
}

// makeFolders sees to it that all from known, which is a folder, down to full are folders and not links.
func (w Writer) makeFolders(known, full string) error {
	if full == known {
		return nil
	}
	if err := w.makeFolders(known, filepath.Dir(full)); err != nil {
		return err
	}
	err := os.Mkdir(full, 0o755)
	if errors.Is(err, fs.ErrExist) {
		if info, err := os.Lstat(full); err != nil || !info.IsDir() {
			return unix.ENOTDIR
		}
		return nil
	}
	if err != nil {
		return err
	}
	return w.Owner.Give(full)
}

func (w Writer) createLink(full, target string) error {
	if err := replace(full, func() error { return os.Symlink(target, full) }); err != nil {
		return err
	}
	return w.Owner.Give(full)
}

func (w Writer) createFile(full string, mode fs.FileMode, content io.Reader, size int64) error {
	var file *os.File
	err := replace(full, func() (err error) {
		file, err = openFile(full, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_NOFOLLOW)
		return err
	})
	if err != nil {
		return err
	}
	return errors.Join(copySparse(file, content, size), file.Chown(w.Owner.UID, w.Owner.GID), file.Chmod(mode), file.Close())
}

// replace tries create again after removing the file or link that is in the way. A folder stays.
func replace(full string, create func() error) error {
	if err := create(); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := unix.Unlink(full); err != nil {
		return err
	}
	return create()
}

// setTime, unlike os.Chtimes, sets a link's own time.
func setTime(full string, modified time.Time) error {
	at, err := unix.TimeToTimespec(modified)
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, full, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}

// copySparse leaves holes for pages of zeros, so that a file needs no more room than where it came from.
func copySparse(to *os.File, from io.Reader, size int64) error {
	if size == 0 {
		return nil
	}
	var zeros [pageBytes]byte
	buffer := make([]byte, min(size, chunkBytes))
	for offset := int64(0); offset < size; offset += int64(len(buffer)) {
		buffer = buffer[:min(int64(len(buffer)), size-offset)]
		if _, err := io.ReadFull(from, buffer); err != nil {
			return err
		}
		for start := 0; start < len(buffer); start += pageBytes {
			end := start
			for end < len(buffer) && !bytes.HasPrefix(zeros[:], buffer[end:min(end+pageBytes, len(buffer))]) {
				end = min(end+pageBytes, len(buffer))
			}
			if _, err := to.WriteAt(buffer[start:end], offset+int64(start)); err != nil {
				return err
			}
			start = end
		}
	}
	return to.Truncate(size)
}

func localPath(name string) (string, error) {
	if len(name) > maxPathBytes || !filepath.IsLocal(name) {
		return "", fmt.Errorf("the path %.200q is too long, or leads out of its folder", name)
	}
	return path.Clean(name), nil
}

// describe names the path once, without the system call that met it.
func describe(action, name string, err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		err = errno
	}
	return fmt.Errorf("cannot %s %.200q: %w", action, name, err)
}
