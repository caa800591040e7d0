package tree

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// maxClockSkew is how far the clock that stamped an archive's files may have been ahead of this one.
const maxClockSkew = 24 * time.Hour

// Overlay edits a restored tree as its owner would. It follows the links that stay inside.
type Overlay struct {
	writer Writer
	// newest is the latest time of a restored file.
	newest time.Time
}

// Remove deletes a path and all below it, if it is there. Of a link, it deletes the link.
func (o Overlay) Remove(name string) error {
	full, err := o.writer.locate(name)
	if err == nil {
		err = RemoveAll(full)
	}
	if errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return describe("remove", name, err)
}

// WriteFile makes the folders above the file. A file that is there keeps its mode, and its time too if
// the content is the same. A link of that name is replaced, unless it names a file in the tree.
func (o Overlay) WriteFile(name string, executable bool, content io.Reader, size int64) error {
	return describe("lay out", name, o.writeFile(name, executable, content, size))
}

func (o Overlay) writeFile(name string, executable bool, content io.Reader, size int64) error {
	full, old, err := o.destination(name)
	if err != nil {
		return err
	}
	mode, edited := fs.FileMode(0o644), old != nil && old.Mode().IsRegular()
	if edited {
		mode = old.Mode().Perm()
	}
	if executable && mode&0o100 == 0 {
		// Whoever may read it may run it.
		mode |= 0o100 | mode&0o044>>2
	}
	if edited && old.Size() == size {
		file, err := os.Open(full)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		var same bool
		if content, same, err = compare(file, content, size); err != nil {
			return err
		}
		if same && mode == old.Mode().Perm() {
			return nil // Even a chmod that changes nothing would copy a file up from a layer.
		} else if same {
			return file.Chmod(mode)
		}
		if hasBytecode(full) {
			// Python takes its compiled copy for current if the source has the same size and the same whole second.
			leaveSecond(old.ModTime())
		}
	}
	if old == nil {
		if err := o.writer.makeFolders(o.writer.full("."), filepath.Dir(full)); err != nil {
			return err
		}
	}
	if err := o.writer.createFile(full, mode, content, size); err != nil {
		return err
	}
	return o.makeNewest(full)
}

// destination gives the whole path to write, and what is there now, if anything.
func (o Overlay) destination(name string) (string, fs.FileInfo, error) {
	full, err := o.writer.locate(name)
	if err != nil {
		return "", nil, err
	}
	// What stops Lstat stops the write too, which then reports it.
	old, _ := os.Lstat(full)
	if old != nil && old.Mode()&fs.ModeSymlink != 0 {
		if target, err := resolve(o.writer.full("."), name); err == nil {
			if info, _ := os.Lstat(target); info == nil || !info.IsDir() {
				return target, info, nil
			}
		}
	}
	return full, old, nil
}

// compare reads content for as long as it equals file. If they differ, whole gives all of content again.
func compare(file *os.File, content io.Reader, size int64) (whole io.Reader, same bool, err error) {
	ours, theirs := make([]byte, min(size, chunkBytes)), make([]byte, min(size, chunkBytes))
	for offset := int64(0); offset < size; offset += chunkBytes {
		count := min(size-offset, chunkBytes)
		if _, err := io.ReadFull(file, ours[:count]); err != nil {
			return nil, false, err
		}
		if _, err := io.ReadFull(content, theirs[:count]); err != nil {
			return nil, false, err
		}
		if !bytes.Equal(ours[:count], theirs[:count]) {
			return io.MultiReader(io.NewSectionReader(file, 0, offset), bytes.NewReader(theirs[:count]), content), false, nil
		}
	}
	return nil, true, nil
}

// hasBytecode reports a Python source that may have a compiled copy.
func hasBytecode(full string) bool {
	if filepath.Ext(full) != ".py" {
		return false
	}
	_, err := os.Lstat(filepath.Join(filepath.Dir(full), "__pycache__"))
	return err == nil
}

// leaveSecond waits until new files no longer get that whole second. A time in the future would save the
// wait, but make warns of one.
func leaveSecond(of time.Time) {
	const tick = 20 * time.Millisecond // The clock that stamps files lags by up to this.
	if wait := time.Until(of.Truncate(time.Second).Add(time.Second + tick)); wait <= time.Second+tick {
		time.Sleep(wait)
	}
}

// makeNewest has build tools see a change even if this clock is behind the one that stamped their output.
func (o Overlay) makeNewest(full string) error {
	if o.newest.IsZero() {
		return nil
	}
	info, err := os.Lstat(full)
	if err != nil || info.ModTime().After(o.newest) {
		return err
	}
	return setTime(full, o.newest.Add(time.Millisecond))
}
