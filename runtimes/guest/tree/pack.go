package tree

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/bmatcuk/doublestar/v4"
)

// ErrTooDeep reports a path too long for the kernel to take in one piece.
var ErrTooDeep = errors.New("a path is too long")

// Pack writes the folders, regular files and links below dir. Nothing may be changing them.
// Sockets and FIFOs mean nothing without their processes, and are left out.
func Pack(to io.Writer, dir string) error {
	archive := tar.NewWriter(to)
	firstNames := map[uint64]string{}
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
		stat, _ := info.Sys().(*syscall.Stat_t)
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
		case firstNames[stat.Ino] != "":
			header.Typeflag, header.Linkname = tar.TypeLink, firstNames[stat.Ino]
		default:
			if stat.Nlink > 1 {
				firstNames[stat.Ino] = header.Name
			}
			header.Size = info.Size()
			return packFile(archive, header, full)
		}
		return archive.WriteHeader(header)
	})
	if errors.Is(err, syscall.ENAMETOOLONG) {
		return ErrTooDeep
	}
	if err != nil {
		return err
	}
	return archive.Close()
}

func packFile(archive *tar.Writer, header *tar.Header, full string) error {
	file, err := os.Open(full)
	if err != nil {
		return err
	}
	header.Typeflag = tar.TypeReg
	if err = archive.WriteHeader(header); err == nil {
		_, err = io.CopyN(archive, file, header.Size)
	}
	return errors.Join(err, file.Close())
}

// Matches reports whether any of the globs matches a relative path.
func Matches(globs []string, name string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool {
		matched, _ := doublestar.Match(strings.TrimPrefix(glob, "./"), name)
		return matched
	})
}

// PackMatches writes, in path order, the regular files below dir that match, and counts those
// that do not fit. A link stands for its target if that is a regular file below dir.
func PackMatches(to io.Writer, dir string, globs []string, maxFiles int, maxBytes int64) (omitted int, err error) {
	var names []string
	// What cannot be walked, such as a path too long to name, matches nothing.
	_ = filepath.WalkDir(dir, func(full string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && full != dir && Matches(globs, full[len(dir)+1:]) {
			names = append(names, full[len(dir)+1:])
		}
		return nil
	})
	slices.Sort(names)
	archive := tar.NewWriter(to)
	for _, name := range names {
		target, size, found := regularFileBelow(dir, name)
		if !found {
			continue
		}
		if maxFiles <= 0 || size > maxBytes {
			omitted++
			continue
		}
		maxFiles, maxBytes = maxFiles-1, maxBytes-size
		if err := packFile(archive, &tar.Header{Name: name, Size: size}, target); err != nil {
			return omitted, err
		}
	}
	return omitted, archive.Close()
}

func regularFileBelow(dir, name string) (target string, size int64, found bool) {
	target, err := filepath.EvalSymlinks(filepath.Join(dir, name))
	if err != nil || !strings.HasPrefix(target, dir+"/") {
		return "", 0, false
	}
	info, err := os.Lstat(target)
	if err != nil || !info.Mode().IsRegular() {
		return "", 0, false
	}
	return target, info.Size(), true
}
