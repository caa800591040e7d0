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
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// files acts with one user's rights, as programs can change any path while it is being used.
type files struct {
	*agent
	user account
}

var readingKinds = []wire.Kind{wire.KindReadFile, wire.KindStat, wire.KindList, wire.KindPack, wire.KindWatch, wire.KindAttributes}

func (a *agent) fileOperation(r *request, operation wire.FileRequest) (reply wire.Reply, err error) {
	kind := r.first.Kind
	if kind == wire.KindReadFile || kind == wire.KindPack {
		r.last = []wire.Frame{wire.EndOfBody}
	}
	if !slices.Contains(readingKinds, kind) {
		if err := a.share(); err != nil {
			return reply, err
		}
		// So a watch has seen the change by the time of the reply.
		defer a.notifiers.catchUp()
	}
	f := files{agent: a}
	if err := a.oneAtATime(func() (err error) { f.user, err = a.accountOf(operation.User); return err }); err != nil {
		return reply, refused(err)
	}
	switch path := f.locate(string(operation.Path)); kind {
	case wire.KindReadFile:
		err = f.readFile(r, path, operation.MaxBytes)
	case wire.KindWriteFile:
		err = f.writeFile(path, operation.Mode.Perm(), r.Body())
	case wire.KindStat:
		err = f.act(func() (err error) { reply.Entry, err = stat(path); return err })
	case wire.KindList:
		err = f.list(r, path)
	case wire.KindMakeFolder:
		err = f.act(func() error { return os.MkdirAll(path, 0o755) })
	case wire.KindMove:
		err = f.act(func() error { return f.move(path, f.locate(string(operation.To))) })
	case wire.KindRemove:
		err = f.act(func() error { return f.remove(path) })
	case wire.KindPack:
		err = f.pack(r, path)
	case wire.KindUnpack:
		err = f.unpack(r, path)
	case wire.KindWatch:
		err = f.watchFolder(r, path, operation.Recursive)
	case wire.KindAttributes:
		err = f.act(func() (err error) {
			reply.Attributes, err = readAttributes(path, inUserNamespace(operation.Prefix))
			return err
		})
	default:
		err = f.act(func() error { return writeAttributes(path, inUserNamespace(operation.Prefix), operation.Attributes) })
	}
	return reply, refused(err)
}

// locate gives the whole path. An unconfined guest takes its own folder for the root.
func (f files) locate(path string) string {
	if root := f.setup.Root; root != "" && strings.HasPrefix(path, root+"/") {
		path = path[len(root):]
	}
	if f.setup.Live && (path == "~" || strings.HasPrefix(path, "~/")) {
		path = f.user.Home + path[1:]
	}
	if !filepath.IsAbs(path) {
		path = runtimes.WorkspaceDir + "/" + path
	}
	return filepath.Clean(f.setup.Root + filepath.Clean(path))
}

func (f files) act(work func() error) error {
	leave, err := f.enter()
	if err == nil {
		err = work()
	}
	return errors.Join(err, leave())
}

// enter takes the turn and the user's rights. The same goroutine must call leave, also after an error.
func (f files) enter() (leave func() error, err error) {
	f.fileCalls.Lock()
	becomeRoot, err := f.children.become(f.user)
	return func() error {
		defer f.fileCalls.Unlock()
		return becomeRoot()
	}, err
}

func (a *agent) oneAtATime(act func() error) error {
	a.fileCalls.Lock()
	defer a.fileCalls.Unlock()
	return act()
}

// bootID is in /proc, but says nothing of the guest, and no program can put another file in its place.
const bootID = "/proc/sys/kernel/random/boot_id"

// open refuses files that lie in /proc, where the guest's own memory is open to any of its threads.
func (f files) open(path string, flags int) (file *os.File, err error) {
	err = f.act(func() error {
		// A FIFO would block, and a terminal would become the guest's.
		fd, err := unix.Open(path, flags|unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
		if err != nil {
			return &fs.PathError{Op: "open", Path: path, Err: err}
		}
		file = os.NewFile(uintptr(fd), path)
		var system unix.Statfs_t
		if unix.Fstatfs(fd, &system) == nil && system.Type == unix.PROC_SUPER_MAGIC && path != bootID {
			return errors.Join(fmt.Errorf("%s is in /proc: %w", path, fs.ErrPermission), file.Close())
		}
		return nil
	})
	return file, err
}

func (f files) readFile(r *request, path string, maxBytes int64) error {
	file, err := f.open(path, 0)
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
		return notRegular(path, info)
	case info.Size() > maxBytes:
		return tooLarge
	}
	buffer := make([]byte, min(max(info.Size()+1, 4<<10), wire.ChunkBytes))
	for left := maxBytes; ; {
		var n int
		err := f.oneAtATime(func() (err error) { n, err = file.Read(buffer); return err })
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
		if r.isCancelled() {
			return errCancelled
		}
	}
}

// The names of the files that writeFile fills. They tell a watch whether the file is a new one.
const newFilePrefix, replacementPrefix = ".sandpit-new-", ".sandpit-next-"

func isTemporary(name string) bool {
	return strings.HasPrefix(name, newFilePrefix) || strings.HasPrefix(name, replacementPrefix)
}

func notRegular(path string, info fs.FileInfo) error {
	refusal := &runtimes.RefusedError{Problem: path + " is not a regular file"}
	if info.IsDir() {
		refusal.Kind = unix.EISDIR
	}
	return refusal
}

// writeFile fills a new file beside the old one, so that a write which fails loses nothing.
func (f files) writeFile(path string, mode fs.FileMode, content io.Reader) (err error) {
	var file *os.File
	err = f.act(func() error {
		if target, err := filepath.EvalSymlinks(path); err == nil {
			path = target
		}
		prefix := newFilePrefix
		if old, err := os.Stat(path); err == nil && !old.Mode().IsRegular() {
			return notRegular(path, old)
		} else if err == nil {
			mode, prefix = cmp.Or(mode, old.Mode().Perm()), replacementPrefix
		}
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if err == nil {
			file, err = os.CreateTemp(filepath.Dir(path), prefix)
			err = withPath(err, path)
		}
		return err
	})
	if err != nil {
		return err
	}
	f.notifiers.catchUp() // The folder may be a new one.
	_, err = io.CopyBuffer(diskWriter{f.agent, file}, content, make([]byte, wire.ChunkBytes))
	return f.act(func() error {
		if err = withPath(cmp.Or(err, file.Chmod(cmp.Or(mode, 0o644)), file.Close()), path); err == nil {
			err = os.Rename(file.Name(), path)
		}
		if err != nil {
			_ = os.Remove(file.Name())
		}
		return err
	})
}

// withPath names the file that was asked for, in place of the temporary one.
func withPath(err error, path string) error {
	if errno, fromKernel := errors.AsType[unix.Errno](err); fromKernel {
		return &fs.PathError{Op: "write", Path: path, Err: errno}
	}
	return err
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
	entry := describe(info, readOwners())
	entry.Path = []byte(path)
	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := os.Readlink(path)
		entry.Target = []byte(target)
		return &entry, err
	}
	return &entry, nil
}

func describe(info fs.FileInfo, owners owners) wire.Entry {
	ids, _ := info.Sys().(*syscall.Stat_t)
	return wire.Entry{
		Name: []byte(info.Name()), Size: max(0, info.Size()), Mode: info.Mode(), Modified: info.ModTime().UnixMilli(),
		Owner: nameOr(owners.users[int(ids.Uid)], ids.Uid), Group: nameOr(owners.groups[int(ids.Gid)], ids.Gid),
	}
}

func (f files) list(r *request, path string) error {
	folder, err := f.open(path, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer func() { _ = folder.Close() }()
	var names []string
	var owners owners
	err = f.act(func() (err error) {
		owners = readOwners()
		names, err = folder.Readdirnames(wire.MaxEntries + 1)
		return err
	})
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if len(names) > wire.MaxEntries {
		return &runtimes.RefusedError{Problem: fmt.Sprintf("%s has more than %d entries", path, wire.MaxEntries), Kind: runtimes.ErrTooLarge}
	}
	// A name that was moved meanwhile can be read twice.
	slices.Sort(names)
	const entriesPerFrame = 64 // So many fit with the longest names.
	for part := range slices.Chunk(slices.Compact(names), entriesPerFrame) {
		var entries []wire.Entry
		err := f.act(func() error {
			for _, name := range part {
				if info, err := os.Lstat(filepath.Join(path, name)); err == nil && len(name) <= wire.MaxNameBytes {
					entries = append(entries, describe(info, owners))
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

func (f files) checkRemovable(path string) error {
	if path == f.storage.workspace.path || path == f.storage.tmp.path || path == f.locate("/") {
		return fmt.Errorf("%s itself cannot be removed or moved: %w", path, fs.ErrPermission)
	}
	return nil
}

func (f files) move(from, to string) error {
	if err := f.checkRemovable(from); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func (f files) remove(path string) error {
	if err := f.checkRemovable(path); err != nil {
		return err
	}
	if _, err := os.Lstat(path); err != nil {
		return err
	}
	return tree.RemoveAll(path)
}
