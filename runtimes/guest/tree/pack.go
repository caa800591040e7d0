package tree

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
)

// What Pack cannot write.
var (
	ErrTooDeep    = errors.New("a path in the workspace is longer than the 4,095 bytes that Linux takes in one piece")
	ErrUnreadable = errors.New("a file or folder in the workspace may not be read")
)

// Pack writes the folders, regular files and links below dir. Nothing may be changing them.
// Sockets and FIFOs mean nothing without their processes, and are left out.
// An archive that would pass maxBytes ends with runtimes.ErrTooLarge.
func Pack(to io.Writer, dir string, maxBytes int64) error {
	room := &cappedWriter{to, maxBytes}
	archive := tar.NewWriter(room)
	firstNames := map[fileID]string{}
	err := filepath.WalkDir(dir, func(full string, entry fs.DirEntry, err error) error {
		if err != nil || full == dir {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		// PAX keeps fractions of a second, which build tools compare.
		header := &tar.Header{Name: full[len(dir)+1:], Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
		id, links := identify(info)
		switch {
		case info.IsDir():
			header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		case info.Mode()&fs.ModeSymlink != 0:
			header.Typeflag = tar.TypeSymlink
			if header.Linkname, err = os.Readlink(full); err != nil {
				return err
			}
		case !info.Mode().IsRegular():
			return nil
		case firstNames[id] != "":
			header.Typeflag, header.Linkname = tar.TypeLink, firstNames[id]
		default:
			if links > 1 {
				firstNames[id] = header.Name
			}
			// A huge sparse file is refused before a gigabyte of its zeros has been sent.
			if header.Size = info.Size(); header.Size > room.left {
				return runtimes.ErrTooLarge
			}
			return packFile(archive, header, full)
		}
		return archive.WriteHeader(header)
	})
	if errors.Is(err, syscall.ENAMETOOLONG) {
		return ErrTooDeep
	}
	if errors.Is(err, fs.ErrPermission) {
		return ErrUnreadable
	}
	if err != nil {
		return err
	}
	return archive.Close()
}

// fileID has the device too, as the layers of an overlay can repeat each other's inode numbers.
type fileID struct{ device, inode uint64 }

func identify(info fs.FileInfo) (id fileID, links int) {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return fileID{uint64(stat.Dev), stat.Ino}, int(stat.Nlink) //nolint:unconvert // The device's type differs between systems.
}

// Measure gives the room and the number of what is below dir, as far as its first entries go.
func Measure(dir string, mostEntries int) (bytes int64, entries int) {
	const blockBytes = 512
	seen := map[fileID]bool{}
	var visit func(dir string)
	visit = func(dir string) {
		folder, err := openFile(dir, unix.O_RDONLY|unix.O_DIRECTORY)
		if err != nil {
			return
		}
		names, _ := folder.Readdirnames(mostEntries)
		_ = folder.Close()
		for _, name := range names {
			if mostEntries--; mostEntries < 0 {
				return
			}
			info, err := os.Lstat(dir + "/" + name)
			if err != nil {
				continue
			}
			if id, _ := identify(info); !seen[id] {
				stat, _ := info.Sys().(*syscall.Stat_t)
				seen[id], bytes = true, bytes+stat.Blocks*blockBytes
			}
			if info.IsDir() && mostEntries > 0 {
				visit(dir + "/" + name)
			}
		}
	}
	if info, err := os.Lstat(dir); err == nil && info.IsDir() {
		visit(dir)
	}
	return bytes, len(seen)
}

func packFile(archive *tar.Writer, header *tar.Header, full string) error {
	if header.Typeflag = tar.TypeReg; header.Size == 0 {
		return archive.WriteHeader(header)
	}
	file, err := openFile(full, unix.O_RDONLY)
	if err != nil {
		return err
	}
	if err = archive.WriteHeader(header); err == nil {
		_, err = io.CopyN(archive, file, header.Size)
	}
	return errors.Join(err, file.Close())
}

// openFile saves the system calls with which os.OpenFile tries to poll a file. On gVisor they add up.
func openFile(full string, flags int) (*os.File, error) {
	for {
		fd, err := unix.Open(full, flags|unix.O_CLOEXEC, 0o600)
		if err == nil {
			return os.NewFile(uintptr(fd), full), nil
		}
		if !errors.Is(err, unix.EINTR) {
			return nil, &fs.PathError{Op: "open", Path: full, Err: err}
		}
	}
}

type cappedWriter struct {
	to   io.Writer
	left int64
}

func (c *cappedWriter) Write(data []byte) (int, error) {
	if c.left -= int64(len(data)); c.left < 0 {
		return 0, runtimes.ErrTooLarge
	}
	return c.to.Write(data)
}
