//go:build linux

package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// fileOperation acts with the programs' rights, as they can change any path while it is being used.
func (a *agent) fileOperation(r *request, operation wire.FileRequest) (reply wire.Reply, err error) {
	path, kind := a.locate(string(operation.Path)), r.first.Kind
	if kind != wire.KindReadFile && kind != wire.KindStat && kind != wire.KindList {
		if err := a.share(); err != nil {
			return reply, err
		}
	}
	switch kind {
	case wire.KindReadFile:
		err = a.readFile(r, path, operation.MaxBytes)
		r.last = []wire.Frame{wire.EndOfBody}
	case wire.KindWriteFile:
		err = a.writeFile(path, operation.Mode.Perm(), r.Body())
	case wire.KindStat:
		err = a.withUsersRights(func() (err error) { reply.Entry, err = stat(path); return err })
	case wire.KindList:
		err = a.list(r, path)
	case wire.KindMakeFolder:
		err = a.withUsersRights(func() error { return os.MkdirAll(path, 0o755) })
	case wire.KindMove:
		err = a.withUsersRights(func() error { return os.Rename(path, a.locate(string(operation.To))) })
	default:
		err = a.withUsersRights(func() error { return a.remove(path) })
	}
	return reply, refused(err)
}

// locate gives the whole path. An unconfined guest takes its own folder for the root.
func (a *agent) locate(path string) string {
	if root := a.setup.Root; root != "" && strings.HasPrefix(path, root+"/") {
		path = path[len(root):]
	}
	if !filepath.IsAbs(path) {
		path = runtimes.WorkspaceDir + "/" + path
	}
	return filepath.Clean(a.setup.Root + filepath.Clean(path))
}

func (a *agent) withUsersRights(act func() error) error {
	return a.oneAtATime(func() error { return a.children.asProgramsUser(act) })
}

func (a *agent) oneAtATime(act func() error) error {
	a.fileCalls.Lock()
	defer a.fileCalls.Unlock()
	return act()
}

// open refuses files that lie in /proc, where the guest's own memory is open to any of its threads.
func (a *agent) open(path string, flags int) (file *os.File, err error) {
	err = a.withUsersRights(func() error {
		// A FIFO would block, and a terminal would become the guest's.
		fd, err := unix.Open(path, flags|unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
		if err != nil {
			return &fs.PathError{Op: "open", Path: path, Err: err}
		}
		file = os.NewFile(uintptr(fd), path)
		var system unix.Statfs_t
		if unix.Fstatfs(fd, &system) == nil && system.Type == unix.PROC_SUPER_MAGIC {
			return errors.Join(fmt.Errorf("%s is in /proc: %w", path, fs.ErrPermission), file.Close())
		}
		return nil
	})
	return file, err
}

func (a *agent) readFile(r *request, path string, maxBytes int64) error {
	file, err := a.open(path, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	tooLarge := &runtimes.RefusedError{Problem: fmt.Sprintf("%s has more than %d bytes", path, maxBytes), Kind: runtimes.ErrTooLarge}
	info, err := file.Stat()
	switch {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", path)
	case info.Size() > maxBytes:
		return tooLarge
	}
	cancelled, buffer := r.Discard(), make([]byte, wire.ChunkBytes)
	for left := maxBytes; ; {
		var n int
		err := a.oneAtATime(func() (err error) { n, err = file.Read(buffer); return err })
		switch left -= int64(n); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case left < 0: // It has grown.
			return tooLarge
		}
		if err := r.Send(wire.Frame{Kind: wire.KindBody, Payload: buffer[:n]}); err != nil {
			return err
		}
		select {
		case <-cancelled:
			return errors.New("the read was cancelled")
		default:
		}
	}
}

// writeFile fills a new file beside the old one, so that a write which fails loses nothing.
func (a *agent) writeFile(path string, mode fs.FileMode, content io.Reader) (err error) {
	var file *os.File
	err = a.withUsersRights(func() error {
		if target, err := filepath.EvalSymlinks(path); err == nil {
			path = target
		}
		if old, err := os.Stat(path); err == nil && !old.Mode().IsRegular() {
			return fmt.Errorf("%s is not a regular file", path)
		} else if err == nil {
			mode = cmp.Or(mode, old.Mode().Perm())
		}
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if err == nil {
			file, err = os.CreateTemp(filepath.Dir(path), ".sandpit-")
		}
		return err
	})
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(diskWriter{a, file}, content, make([]byte, wire.ChunkBytes))
	return a.withUsersRights(func() error {
		if err = errors.Join(err, file.Chmod(cmp.Or(mode, 0o644)), file.Close()); err == nil {
			err = os.Rename(file.Name(), path)
		}
		if err != nil {
			_ = os.Remove(file.Name())
		}
		return err
	})
}

// diskWriter refuses what would pass the disk limit, for which the monitor would kill the programs.
type diskWriter struct {
	agent *agent
	file  *os.File
}

func (w diskWriter) Write(data []byte) (n int, err error) {
	err = w.agent.oneAtATime(func() error {
		usage, err := w.agent.storage.usage()
		if err == nil && usage.left < int64(len(data)) {
			err = unix.ENOSPC
		}
		if err == nil {
			n, err = w.file.Write(data)
		}
		return err
	})
	return n, err
}

func stat(path string) (*wire.Entry, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	entry := describe(info)
	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := os.Readlink(path)
		entry.Target = []byte(target)
		return &entry, err
	}
	return &entry, nil
}

func describe(info fs.FileInfo) wire.Entry {
	return wire.Entry{Name: []byte(info.Name()), Size: max(0, info.Size()), Mode: info.Mode(), Modified: info.ModTime().UnixMilli()}
}

func (a *agent) list(r *request, path string) error {
	folder, err := a.open(path, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer func() { _ = folder.Close() }()
	var names []string
	err = a.withUsersRights(func() (err error) { names, err = folder.Readdirnames(wire.MaxEntries + 1); return err })
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if len(names) > wire.MaxEntries {
		return &runtimes.RefusedError{Problem: fmt.Sprintf("%s has more than %d entries", path, wire.MaxEntries), Kind: runtimes.ErrTooLarge}
	}
	// A name that was moved meanwhile can be read twice.
	slices.Sort(names)
	const entriesPerFrame = 128 // So many fit with the longest names.
	for part := range slices.Chunk(slices.Compact(names), entriesPerFrame) {
		var entries []wire.Entry
		err := a.withUsersRights(func() error {
			for _, name := range part {
				if info, err := os.Lstat(filepath.Join(path, name)); err == nil && len(name) <= wire.MaxNameBytes {
					entries = append(entries, describe(info))
				} else if !errors.Is(err, fs.ErrNotExist) {
					return cmp.Or(err, error(unix.ENAMETOOLONG))
				}
			}
			return nil
		})
		if err == nil && len(entries) > 0 {
			err = r.Send(wire.Message(wire.KindEntries, entries))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (a *agent) remove(path string) error {
	if path == a.storage.workspace.path || path == a.storage.tmp.path || path == a.locate("/") {
		return fmt.Errorf("%s itself cannot be removed: %w", path, fs.ErrPermission)
	}
	if _, err := os.Lstat(path); err != nil {
		return err
	}
	return tree.RemoveAll(path)
}
