// Package tree moves folders in and out of tar streams. It trusts neither the folder nor the stream.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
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
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// KeepOwner, as a Writer's Owner, leaves new files to this process's user.
const KeepOwner = -1

const (
	maxPathBytes = 4096
	pageBytes    = 4096
)

// Writer changes what is under Root, and nothing else, whatever links it meets.
type Writer struct {
	Root *os.Root
	// Owner is the user and group of all that it makes.
	Owner int
}

// Unpack lays out folders, regular files and links, with their permissions and modification times.
func (w Writer) Unpack(archive io.Reader) error {
	var folders []*tar.Header
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("the archive is damaged: %w", err)
		}
		if header.Name, err = localPath(header.Name); err != nil {
			return err
		}
		if err := w.unpackEntry(header, entries); err != nil {
			return describe(header.Name, err)
		}
		if header.Typeflag == tar.TypeDir && header.Name != "." {
			folders = append(folders, &tar.Header{Name: header.Name, Mode: header.Mode, ModTime: header.ModTime})
		}
	}
	// Last, because filling a folder changes its time, and may need permissions that it will not keep.
	for _, folder := range slices.Backward(folders) {
		if err := errors.Join(w.setTime(folder.Name, folder.ModTime), w.Root.Chmod(folder.Name, folder.FileInfo().Mode().Perm())); err != nil {
			return describe(folder.Name, err)
		}
	}
	return nil
}

func (w Writer) unpackEntry(header *tar.Header, content io.Reader) error {
	var err error
	switch header.Typeflag {
	case tar.TypeDir:
		return w.makeFolder(header.Name)
	case tar.TypeReg:
		err = w.writeFile(header.Name, header.FileInfo().Mode().Perm(), content, header.Size)
	case tar.TypeSymlink:
		if err = w.create(header.Name, func() error { return w.Root.Symlink(header.Linkname, header.Name) }); err == nil {
			err = w.Root.Lchown(header.Name, w.Owner, w.Owner)
		}
	case tar.TypeLink:
		return w.create(header.Name, func() error { return w.Root.Link(header.Linkname, header.Name) })
	default:
		return errors.New("it is not a folder, a regular file or a link")
	}
	if err != nil {
		return err
	}
	return w.setTime(header.Name, header.ModTime)
}

// WriteFile makes the folders above the file, and replaces a file or link of that name.
func (w Writer) WriteFile(name string, mode fs.FileMode, content io.Reader, size int64) error {
	name, err := localPath(name)
	if err != nil {
		return err
	}
	return describe(name, w.writeFile(name, mode, content, size))
}

// Remove deletes a path and all below it, if it is there.
func (w Writer) Remove(name string) error {
	name, err := localPath(name)
	if err != nil {
		return err
	}
	if err := w.Root.RemoveAll(name); !errors.Is(err, unix.ENOTDIR) {
		return describe(name, err)
	}
	return nil
}

func (w Writer) writeFile(name string, mode fs.FileMode, content io.Reader, size int64) error {
	var file *os.File
	err := w.create(name, func() (err error) {
		file, err = w.Root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		return err
	})
	if err != nil {
		return err
	}
	return errors.Join(copySparse(file, content, size), file.Chown(w.Owner, w.Owner), file.Chmod(mode), file.Close())
}

// create tries again after making the missing folders, or removing the file that is in the way.
func (w Writer) create(name string, attempt func() error) error {
	err := attempt()
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = w.makeFolder(path.Dir(name))
	case errors.Is(err, fs.ErrExist):
		if info, statErr := w.Root.Lstat(name); statErr == nil && info.IsDir() {
			return unix.EISDIR
		}
		err = w.Root.Remove(name)
	default:
		return err
	}
	if err != nil {
		return err
	}
	return attempt()
}

func (w Writer) makeFolder(name string) error {
	err := w.Root.Mkdir(name, 0o755)
	if errors.Is(err, fs.ErrNotExist) && name != "." {
		if err = w.makeFolder(path.Dir(name)); err == nil {
			err = w.Root.Mkdir(name, 0o755)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		if info, err := w.Root.Stat(name); err != nil || !info.IsDir() {
			return unix.ENOTDIR
		}
		return nil
	}
	if err != nil {
		return err
	}
	return w.Root.Lchown(name, w.Owner, w.Owner)
}

// setTime, unlike os.Root's Chtimes, sets a link's own time.
func (w Writer) setTime(name string, modified time.Time) error {
	at, err := unix.TimeToTimespec(modified)
	if err != nil {
		return err
	}
	folder, err := w.Root.Open(path.Dir(name))
	if err != nil {
		return err
	}
	return errors.Join(unix.UtimesNanoAt(int(folder.Fd()), path.Base(name), []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW), folder.Close())
}

// copySparse leaves holes for pages of zeros, so that a file needs no more room than where it came from.
func copySparse(to *os.File, from io.Reader, size int64) error {
	var zeros [pageBytes]byte
	buffer := make([]byte, min(size, 16*pageBytes))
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
func describe(name string, err error) error {
	if err == nil {
		return nil
	}
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathError.Err
	}
	return fmt.Errorf("cannot lay out %.200q: %w", name, err)
}
