package disk

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes"
	guesttree "github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// Cache is a package cache as a disk that all may read.
func Cache(cache runtimes.Cache) Disk {
	return newDisk("disk of the cache "+cache.Name, cache.Version, func(ctx context.Context, tree *tree) error {
		stream, err := cache.Open(ctx)
		if err != nil {
			return err
		}
		defer func() { _ = stream.Close() }()
		return throughPipe(func(to io.Writer) error {
			readable := tar.NewWriter(to)
			if err := guesttree.CopyReadable(readable, stream); err != nil {
				return err
			}
			return readable.Close()
		}, func(from io.Reader) error { return eachEntry(from, tree.add) })
	})
}

// Folder is a copy of a host folder as it is now. Links in it stay links.
func Folder(dir string) (Disk, error) {
	state := sha256.New()
	err := walk(dir, func(_ *os.Root, name string, file fs.FileInfo) error {
		// The change time moves with the content, the mode and the owner, and cannot be set back.
		_, err := fmt.Fprintf(state, "%q %d %v\n", name, file.Size(), file.Sys().(*syscall.Stat_t).Ctim)
		return err
	})
	if err != nil {
		return Disk{}, fmt.Errorf("read the shared folder %s: %w", dir, err)
	}
	return newDisk("disk of the folder "+dir, fmt.Sprintf("%x", state.Sum(nil)), func(_ context.Context, tree *tree) error {
		return walk(dir, tree.addFile)
	}), nil
}

func walk(dir string, visit func(root *os.Root, name string, file fs.FileInfo) error) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	// This does not go through root.FS, which refuses names that are not UTF-8.
	return filepath.WalkDir(dir+"/", func(full string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, err := filepath.Rel(dir, full)
		if err != nil {
			return err
		}
		file, err := root.Lstat(name)
		if err != nil {
			return err
		}
		return visit(root, name, file)
	})
}

func (t *tree) addFile(root *os.Root, name string, file fs.FileInfo) error {
	stat := file.Sys().(*syscall.Stat_t)
	header := &tar.Header{Name: name, Mode: int64(stat.Mode), Uid: int(stat.Uid), Gid: int(stat.Gid), ModTime: file.ModTime()}
	switch file.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		return t.add(header, nil)
	case fs.ModeSymlink:
		target, err := root.Readlink(name)
		if err != nil {
			return err
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
		return t.add(header, nil)
	case 0:
		content, err := root.Open(name)
		if err != nil {
			return err
		}
		defer func() { _ = content.Close() }()
		header.Typeflag, header.Size = tar.TypeReg, file.Size()
		return t.add(header, content)
	default:
		return nil
	}
}
