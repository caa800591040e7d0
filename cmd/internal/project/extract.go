package project

import (
	"archive/tar"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// maxExtracted is the most files, folders and links in one archive.
const maxExtracted = 1_000_000

// ErrTooLarge reports files that come to more than Extractor.MaxBytes.
var ErrTooLarge = errors.New("the files come to more than the limit")

// Extractor saves what comes out of a sandbox, and trusts none of it. Nothing lands outside the folder or
// is written through a link, no link leads out, and there are no devices and no setuid bits.
type Extractor struct {
	// MaxBytes bounds the files' sizes together. It falls as they are saved.
	MaxBytes int64
	// Git lets .git folders through. Git runs what it finds there.
	Git bool
	// Skipped is called for each entry that is left out, but not for what is in a .git folder.
	Skipped func(path, why string)
}

// SaveFile saves one file under a name that the user chose.
func (e *Extractor) SaveFile(name string, mode fs.FileMode, content io.Reader) error {
	// Such as /dev/null or a pipe, which must not be replaced.
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() {
		file, err := os.OpenFile(name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return errors.Join(e.Copy(file, content), file.Close())
	}
	root, err := os.OpenRoot(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer root.Close()
	return e.saveFile(root, filepath.Base(name), mode, content)
}

// Copy is io.Copy within MaxBytes.
func (e *Extractor) Copy(to io.Writer, content io.Reader) error {
	size, err := io.Copy(to, io.LimitReader(content, e.MaxBytes+1))
	if e.MaxBytes -= size; e.MaxBytes < 0 {
		return ErrTooLarge
	}
	return err
}

// Extract lays a tar stream over a folder, which it makes if need be.
func (e *Extractor) Extract(folder string, archive io.Reader) error {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	entries, checked := tar.NewReader(archive), "."
	for count := 0; ; count++ {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			// A fault of the sender's can follow the last entry.
			return e.Copy(io.Discard, archive)
		}
		if err != nil {
			return err
		}
		if count == maxExtracted {
			return fmt.Errorf("there are more than %d files and folders", maxExtracted)
		}
		name := path.Clean(header.Name)
		if !filepath.IsLocal(name) {
			return fmt.Errorf("the path %.200q leads out of the folder", header.Name)
		}
		if parts := strings.Split(strings.ToLower(name), "/"); !e.Git && slices.Contains(parts, ".git") {
			if slices.Index(parts, ".git") == len(parts)-1 {
				e.Skipped(name, "Git runs what it finds there; --git copies it")
			}
			continue
		}
		parent := path.Dir(name)
		if header.Typeflag == tar.TypeDir {
			parent = name
		}
		if err = makeFolders(root, checked, parent); err == nil {
			checked, err = parent, e.extract(root, name, header, entries)
		}
		if err != nil {
			return fmt.Errorf("%.200q: %w", name, err)
		}
	}
}

// makeFolders sees to it that a folder and all above it are folders, and not links. That is known of checked.
func makeFolders(root *os.Root, checked, folder string) error {
	if folder == "." || strings.HasPrefix(checked+"/", folder+"/") {
		return nil
	}
	if err := makeFolders(root, checked, path.Dir(folder)); err != nil {
		return err
	}
	err := root.Mkdir(folder, 0o777)
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if info, err := root.Lstat(folder); err != nil || !info.IsDir() {
		return fmt.Errorf("%.200q is in the way, as it is no folder", folder)
	}
	return nil
}

func (e *Extractor) extract(root *os.Root, name string, header *tar.Header, content io.Reader) error {
	switch header.Typeflag {
	case tar.TypeDir:
	case tar.TypeReg:
		if header.Size > e.MaxBytes {
			return ErrTooLarge
		}
		return e.saveFile(root, name, header.FileInfo().Mode(), content)
	case tar.TypeSymlink:
		// A clean target climbs only at its start, through folders that are known to be no links. So it leads where it seems to.
		target := path.Clean(header.Linkname)
		if !path.IsAbs(target) && filepath.IsLocal(path.Join(path.Dir(name), target)) {
			return replace(root, name, func(partial string) error { return root.Symlink(target, partial) })
		}
		e.Skipped(name, "it is a link that leads out of the folder")
	case tar.TypeLink:
		// A second name for a symbolic link would lead elsewhere than the first.
		if first, err := root.Lstat(header.Linkname); err == nil && first.Mode().IsRegular() {
			return replace(root, name, func(partial string) error { return root.Link(header.Linkname, partial) })
		}
		e.Skipped(name, "it is a hard link to something that was not copied")
	default:
		e.Skipped(name, "it is no file, folder or link")
	}
	return nil
}

func (e *Extractor) saveFile(root *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	return replace(root, name, func(partial string) error {
		file, err := root.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm()|0o400)
		if err != nil {
			return err
		}
		return errors.Join(e.Copy(file, content), file.Close())
	})
}

// replace makes an entry under another name first. The rename replaces a link instead of following it, never
// replaces a folder, and leaves no half-written file under the real name.
func replace(root *os.Root, name string, create func(partial string) error) error {
	partial := path.Join(path.Dir(name), ".sandpit-"+rand.Text())
	// It also stays if the rename finds that both names are of one file.
	defer func() { _ = root.Remove(partial) }()
	if err := create(partial); err != nil {
		return err
	}
	return root.Rename(partial, name)
}
