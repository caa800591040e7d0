package tree

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
)

// What Pack cannot write.
var (
	ErrTooDeep    = errors.New("a path in the workspace is longer than the 4,095 bytes that Linux takes in one piece")
	ErrUnreadable = errors.New("a file or folder in the workspace may not be read")
)

// Pack writes the folders, regular files and links below dir. Sockets and FIFOs mean nothing without their processes, and are left out.
// An archive that would pass maxBytes ends with runtimes.ErrTooLarge.
//
// Programs may change the tree meanwhile, and cannot lead Pack out of it. What goes is left out, and a file keeps the length that it had when it was opened.
func Pack(to io.Writer, dir string, maxBytes int64) error {
	folder, err := openFile(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return explainPack(err)
	}
	defer func() { _ = folder.Close() }()
	return explainPack(PackOpen(to, folder, "", maxBytes))
}

func explainPack(err error) error {
	switch {
	case errors.Is(err, syscall.ENAMETOOLONG):
		return ErrTooDeep
	case errors.Is(err, fs.ErrPermission):
		return ErrUnreadable
	}
	return err
}

// PackOpen is Pack for a folder that is open, or for a regular file, which gets the name. Its errors name their path.
func PackOpen(to io.Writer, top *os.File, name string, maxBytes int64) error {
	p := packer{room: &cappedWriter{to, maxBytes}, firstNames: map[fileID]string{}}
	p.archive = tar.NewWriter(p.room)
	info, err := top.Stat()
	if err == nil && info.IsDir() {
		err = p.packFolder(top, "")
	} else if err == nil {
		err = p.packOpen(top, name)
	}
	if err != nil {
		return err
	}
	return p.archive.Close()
}

type packer struct {
	archive    *tar.Writer
	room       *cappedWriter
	firstNames map[fileID]string
}

// packFolder is given the start of its entries' names.
func (p *packer) packFolder(folder *os.File, prefix string) error {
	names, err := folder.Readdirnames(-1)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if err := p.packEntry(folder, name, prefix+name); err != nil {
			return err
		}
	}
	return nil
}

// packEntry reaches an entry only from its open folder, so that it follows no link.
func (p *packer) packEntry(folder *os.File, base, name string) error {
	full, at := folder.Name()+"/"+base, int(folder.Fd())
	if len(full) >= maxPathBytes {
		return describe("pack", name, unix.ENAMETOOLONG)
	}
	var stat unix.Stat_t
	err := unix.Fstatat(at, base, &stat, unix.AT_SYMLINK_NOFOLLOW)
	switch kind := stat.Mode & unix.S_IFMT; {
	case err != nil:
	case kind == unix.S_IFLNK:
		var n int
		target := make([]byte, maxPathBytes)
		if n, err = unix.Readlinkat(at, base, target); err == nil {
			return p.archive.WriteHeader(&tar.Header{
				Typeflag: tar.TypeSymlink, Name: name, Linkname: string(target[:n]), Mode: int64(stat.Mode) & 0o777, ModTime: time.Unix(stat.Mtim.Unix()), Format: tar.FormatPAX,
			})
		}
	case kind == unix.S_IFDIR, kind == unix.S_IFREG:
		var file *os.File
		// With O_DIRECTORY, gVisor would follow a link.
		if file, err = openAt(at, base, full, packFlags); err == nil {
			defer func() { _ = file.Close() }()
			return p.packOpen(file, name)
		}
		if kind == unix.S_IFREG && stat.Size == 0 && errors.Is(err, fs.ErrPermission) {
			return p.packEmpty(&stat, name)
		}
	}
	if hasChanged(err) {
		return nil
	}
	return describe("pack", name, err)
}

// packEmpty needs no right to read the file.
func (p *packer) packEmpty(stat *unix.Stat_t, name string) error {
	header := &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: int64(stat.Mode) & 0o777, ModTime: time.Unix(stat.Mtim.Unix()), Format: tar.FormatPAX}
	id := fileID{uint64(stat.Dev), stat.Ino} //nolint:unconvert // The device's type differs between systems.
	if first := p.firstNames[id]; first != "" {
		header.Typeflag, header.Linkname = tar.TypeLink, first
	} else if stat.Nlink > 1 {
		p.firstNames[id] = name
	}
	return p.archive.WriteHeader(header)
}

// packFlags open nothing else, and never wait, if a file has become a link, a FIFO or a terminal.
const packFlags = unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY

// hasChanged is true of the errors for a file that has gone, or has become one of another kind.
func hasChanged(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EINVAL, unix.ENXIO}, errno)
}

func (p *packer) packOpen(file *os.File, name string) error {
	info, err := file.Stat()
	if err != nil {
		return describe("pack", name, err)
	}
	// PAX keeps fractions of a second, which build tools compare.
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	switch id, links := identify(info); {
	case info.IsDir():
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		if err := p.archive.WriteHeader(header); err != nil || isKernels(file) {
			return err
		}
		return p.packFolder(file, header.Name)
	case !info.Mode().IsRegular():
		return nil
	case links > 1 && p.firstNames[id] != "":
		header.Typeflag, header.Linkname = tar.TypeLink, p.firstNames[id]
		return p.archive.WriteHeader(header)
	case links > 1:
		p.firstNames[id] = name
	}
	// A huge sparse file is refused before a gigabyte of its zeros has been sent.
	if header.Size = info.Size(); header.Size > p.room.left {
		return runtimes.ErrTooLarge
	}
	return packFile(p.archive, header, file)
}

// isKernels is true of /proc and /sys, whose content is no files of anybody's.
func isKernels(folder *os.File) bool { return folder.Name() == "//proc" || folder.Name() == "//sys" }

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

// packFile makes up with zeros for a file that shrinks, as tar does.
func packFile(archive *tar.Writer, header *tar.Header, file *os.File) error {
	header.Typeflag = tar.TypeReg
	if err := archive.WriteHeader(header); err != nil || header.Size == 0 {
		return err
	}
	_, err := io.CopyN(archive, io.MultiReader(file, zeroes{}), header.Size)
	return err
}

type zeroes struct{}

func (zeroes) Read(into []byte) (int, error) {
	clear(into)
	return len(into), nil
}

// openFile saves the system calls with which os.OpenFile tries to poll a file. On gVisor they add up.
func openFile(full string, flags int) (*os.File, error) {
	return openAt(unix.AT_FDCWD, full, full, flags)
}

func openAt(folder int, name, full string, flags int) (*os.File, error) {
	for {
		fd, err := unix.Openat(folder, name, flags|unix.O_CLOEXEC, 0o600)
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
