package tree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// CopyFolder lays an archive over a folder as a Dockerfile's COPY does. Unlike Unpack, it follows links to
// folders wherever they lead below Root, and keeps setuid, setgid and sticky bits. A folder that is there keeps its content.
func (w Writer) CopyFolder(archive io.Reader, to string) error {
	top, err := w.reachFolder(to)
	if err != nil {
		return describe("make the folder", to, err)
	}
	c := copier{Writer: w, open: []copiedFolder{{name: ".", full: top}}}
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return c.leaveFor(".")
		}
		if err != nil {
			return fmt.Errorf("the archive is damaged: %w", err)
		}
		name, err := localPath(header.Name)
		if err != nil {
			return err
		}
		if err := errors.Join(c.leaveFor(name), c.copy(name, header, entries)); err != nil {
			return describe("copy to", path.Join(to, name), err)
		}
	}
}

// CopyFile copies an archive's one file to a path, or into it if it is a folder.
func (w Writer) CopyFile(archive io.Reader, to string) error {
	entries := tar.NewReader(archive)
	header, err := entries.Next()
	if err != nil {
		return fmt.Errorf("the archive has no file: %w", err)
	}
	full, err := resolve(w.full("."), to)
	if err != nil {
		return describe("copy to", to, err)
	}
	if info, err := os.Lstat(full); err == nil && info.IsDir() {
		full = filepath.Join(full, path.Base(path.Clean("/"+header.Name)))
	}
	if err = w.makeFolders(w.full("."), filepath.Dir(full)); err == nil {
		err = w.copyEntry(full, header, entries)
	}
	if _, more := entries.Next(); err == nil && !errors.Is(more, io.EOF) {
		err = errors.New("the archive holds more than one file")
	}
	return describe("copy to", to, err)
}

// reachFolder follows all links in a path, and makes the folders that are then missing.
func (w Writer) reachFolder(name string) (string, error) {
	full, err := resolve(w.full("."), name)
	if err != nil {
		return "", err
	}
	return full, w.makeFolders(w.full("."), full)
}

// copier follows an archive, which lists each folder before what is in it.
type copier struct {
	Writer
	// open are the destination and the archive's folders above the current entry, outermost first.
	open []copiedFolder
}

type copiedFolder struct {
	name, full string
	// header is nil for a folder that keeps its own owner, mode and time.
	header *tar.Header
}

// leaveFor finishes the open folders that name is not in.
func (c *copier) leaveFor(name string) error {
	for ; len(c.open) > 1; c.open = c.open[:len(c.open)-1] {
		folder := c.open[len(c.open)-1]
		if strings.HasPrefix(name, folder.name+"/") {
			break
		}
		if header := folder.header; header != nil {
			if err := errors.Join(c.Owner.Give(folder.full), os.Chmod(folder.full, wholeMode(header)), setTime(folder.full, header.ModTime)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *copier) copy(name string, header *tar.Header, content io.Reader) error {
	if name == "." && header.Typeflag == tar.TypeDir {
		return nil
	}
	full, err := c.place(name)
	if err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeDir:
		reached, err := c.reachFolder(c.relative(full))
		if reached != full {
			header = nil // It is another folder, which a link names.
		}
		c.open = append(c.open, copiedFolder{name, reached, header})
		return err
	case tar.TypeLink:
		first, err := localPath(header.Linkname)
		if err != nil {
			return err
		}
		first = filepath.Join(c.open[0].full, first)
		if first, err = c.locate(c.relative(first)); err != nil {
			return err
		}
		return replace(full, func() error { return unix.Linkat(unix.AT_FDCWD, first, unix.AT_FDCWD, full, 0) })
	}
	return c.copyEntry(full, header, content)
}

// place gives the whole path of an entry, in a folder that exists.
func (c *copier) place(name string) (full string, err error) {
	folder := c.open[len(c.open)-1]
	if full = folder.full; folder.name != path.Dir(name) {
		full, err = c.reachFolder(c.relative(filepath.Join(c.open[0].full, path.Dir(name))))
	}
	return filepath.Join(full, path.Base(name)), err
}

func (w Writer) relative(full string) string {
	return strings.TrimPrefix(strings.TrimPrefix(full, w.full(".")), "/")
}

func (w Writer) copyEntry(full string, header *tar.Header, content io.Reader) (err error) {
	switch header.Typeflag {
	case tar.TypeReg:
		err = w.createFile(full, wholeMode(header), content, header.Size)
	case tar.TypeSymlink:
		err = w.createLink(full, header.Linkname)
	default:
		err = errors.New("it is not a folder, a regular file or a link")
	}
	if err != nil {
		return err
	}
	return setTime(full, header.ModTime)
}

func wholeMode(header *tar.Header) fs.FileMode {
	return header.FileInfo().Mode() & (fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky)
}
