//go:build linux

package agent

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	// maxWatchedFolders is for all of a sandbox's watches together.
	maxWatchedFolders = 32768
	watchedChanges    = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO |
		unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
)

// notifiers are the watches on folders.
type notifiers struct {
	mutex   sync.Mutex
	all     map[*notifier]bool
	folders int
}

// notifier reports the changes below one folder. It uses inotify itself, as fsnotify neither recurses nor can be made to catch up.
type notifier struct {
	files
	request   *request
	top       string
	recursive bool
	inotify   *os.File
	// turn is full while someone reads the kernel's queue, and guards all below. It stays full after the watch's end.
	turn  chan struct{}
	ended chan struct{}

	buffer []byte
	// folders has the names of those that are watched, by the kernel's numbers for them.
	folders map[int32]string
	// found holds what a look at a new folder has reported, and the kernel may yet report too.
	found map[string]bool
	// replacing holds the temporary name between the two halves of the move with which WriteFile ends.
	replacing map[uint32]string
	pending   []wire.Event
	failure   error
}

// watchFolder returns only with an error.
func (f files) watchFolder(r *request, top string, recursive bool) error {
	folder, err := f.open(top, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	_ = folder.Close()
	var fd int
	if err := f.act(func() (err error) { fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); return err }); err != nil {
		return fmt.Errorf("watch %s: %w", top, err)
	}
	n := &notifier{
		files: f, request: r, top: top, recursive: recursive, inotify: os.NewFile(uintptr(fd), "inotify"), buffer: make([]byte, 16<<10),
		turn: make(chan struct{}, 1), ended: make(chan struct{}), folders: map[int32]string{}, found: map[string]bool{}, replacing: map[uint32]string{},
	}
	defer n.close()
	if err := n.cover(fd, ".", false); err != nil {
		return err
	}
	f.notifiers.add(n)
	if err := r.Send(wire.Frame{Kind: wire.KindStarted}); err != nil {
		return err
	}
	go func() {
		select {
		case <-r.Discard():
			n.interrupt()
		case <-n.ended:
		}
	}()
	raw, err := n.inotify.SyscallConn()
	if err != nil {
		return err
	}
	_ = raw.Read(func(uintptr) bool {
		n.turn <- struct{}{}
		n.report()
		return false
	})
	n.turn <- struct{}{}
	return cmp.Or(n.failure, errCancelled)
}

func (n *notifier) interrupt() { _ = n.inotify.SetReadDeadline(time.Now()) }

func (n *notifier) close() {
	close(n.ended)
	_ = n.inotify.Close()
	n.notifiers.mutex.Lock()
	defer n.notifiers.mutex.Unlock()
	delete(n.notifiers.all, n)
	n.notifiers.folders -= len(n.folders)
}

func (s *notifiers) add(n *notifier) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.all == nil {
		s.all = map[*notifier]bool{}
	}
	s.all[n] = true
}

// count gives the new total.
func (s *notifiers) count(moreFolders int) int {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.folders += moreFolders
	return s.folders
}

// catchUp has all changes so far sent, and new folders watched. It waits only briefly for a watch that is behind.
func (s *notifiers) catchUp() {
	s.mutex.Lock()
	all := slices.Collect(maps.Keys(s.all))
	s.mutex.Unlock()
	if len(all) == 0 {
		return
	}
	late := make(chan struct{})
	defer time.AfterFunc(time.Second, func() { close(late) }).Stop()
	for _, n := range all {
		select {
		case n.turn <- struct{}{}:
		case <-n.ended:
			continue
		case <-late:
			return
		}
		reported := make(chan struct{})
		go func() {
			defer close(reported)
			n.report()
		}()
		select {
		case <-reported:
		case <-late:
		}
	}
}

// report takes over the turn, and sends all that the kernel has queued.
func (n *notifier) report() {
	defer func() { <-n.turn }()
	withDescriptor(n.inotify, func(fd int) {
		for n.failure == nil {
			size, err := unix.Read(fd, n.buffer)
			if errors.Is(err, unix.EAGAIN) {
				clear(n.found)
				return
			}
			for rest := n.buffer[:max(0, size)]; len(rest) > 0 && err == nil; {
				field := func(place int) uint32 { return binary.NativeEndian.Uint32(rest[4*place:]) }
				end := unix.SizeofInotifyEvent + field(3)
				err = n.translate(fd, int32(field(0)), field(1), field(2), unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end]))
				rest = rest[end:]
			}
			if err = cmp.Or(err, n.flush()); n.request.isCancelled() {
				err = errCancelled
			}
			if !errors.Is(err, unix.EINTR) {
				n.failure = err
			}
		}
		n.interrupt()
	})
}

func (n *notifier) translate(fd int, watch int32, mask, cookie uint32, base string) error {
	folder, known := n.folders[watch]
	name := path.Join(folder, base)
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return &runtimes.RefusedError{Problem: "files in " + n.top + " have changed faster than the changes were read", Kind: runtimes.ErrTooLarge}
	case folder == "." && mask&(unix.IN_IGNORED|unix.IN_MOVE_SELF) != 0:
		return fmt.Errorf("%s has been removed or moved: %w", n.top, fs.ErrNotExist)
	case !known: // It was moved out of the tree.
		_, _ = unix.InotifyRmWatch(fd, uint32(watch))
	case mask&unix.IN_IGNORED != 0:
		n.forget(watch)
	case base == "": // The folder above it reports this too.
	case isTemporary(base):
		if mask&unix.IN_MOVED_FROM != 0 && len(n.replacing) < wire.MaxTransfers {
			n.replacing[cookie] = base
		}
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		return n.arrived(fd, name, mask, cookie)
	case mask&unix.IN_MODIFY != 0:
		n.note(name, wire.OpWrite)
	case mask&unix.IN_ATTRIB != 0:
		n.note(name, wire.OpChmod)
	case mask&unix.IN_DELETE != 0:
		delete(n.found, name)
		n.note(name, wire.OpRemove)
	case mask&unix.IN_MOVED_FROM != 0:
		delete(n.found, name)
		n.note(name, wire.OpRename)
		if mask&unix.IN_ISDIR != 0 {
			n.forgetBelow(name)
		}
	}
	return nil
}

// arrived shows a WriteFile as if it had written in place.
func (n *notifier) arrived(fd int, name string, mask, cookie uint32) error {
	temporary, wasFound := n.replacing[cookie], n.found[name]
	delete(n.replacing, cookie)
	delete(n.found, name)
	switch {
	case strings.HasPrefix(temporary, replacementPrefix):
		n.note(name, wire.OpWrite)
	case wasFound:
	case temporary != "":
		n.note(name, wire.OpCreate, wire.OpChmod, wire.OpWrite)
	default:
		n.note(name, wire.OpCreate)
	}
	if mask&unix.IN_ISDIR == 0 || !n.recursive || wasFound {
		return nil
	}
	return n.cover(fd, name, mask&unix.IN_CREATE != 0)
}

// cover watches a folder, and those below it if the watch is recursive. What is in a new one came too soon for the kernel to tell, and is reported here.
func (n *notifier) cover(fd int, name string, isNew bool) error {
	var watch int
	var entries []os.DirEntry
	full, flags := path.Join(n.top, name), uint32(watchedChanges)
	if name != "." {
		flags |= unix.IN_DONT_FOLLOW
	}
	err := n.act(func() (err error) {
		if watch, err = unix.InotifyAddWatch(fd, full, flags); err == nil && n.recursive && !isKernels(full) {
			entries, _ = os.ReadDir(full)
		}
		return err
	})
	switch {
	case errors.Is(err, unix.ENOSPC):
		return &runtimes.RefusedError{Problem: "the host lets no more folders be watched", Kind: runtimes.ErrTooLarge}
	case err != nil && (name == "." || errors.Is(err, unix.ENOMEM)):
		return fmt.Errorf("watch %s: %w", full, err)
	case err != nil: // It has gone, or is not the user's to read.
		return nil
	}
	before, known := n.folders[int32(watch)]
	if before == "." {
		return nil
	}
	if n.folders[int32(watch)] = name; !known && n.notifiers.count(1) > maxWatchedFolders {
		return &runtimes.RefusedError{Problem: fmt.Sprintf("a sandbox watches at most %d folders", maxWatchedFolders), Kind: runtimes.ErrTooLarge}
	}
	for _, entry := range entries {
		inner := path.Join(name, entry.Name())
		if isNew && !isTemporary(entry.Name()) && !n.found[inner] {
			err = n.noteFound(inner, entry)
		}
		if err == nil && entry.IsDir() {
			err = n.cover(fd, inner, isNew)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isKernels(folder string) bool { return folder == "/proc" || folder == "/sys" }

func (n *notifier) noteFound(name string, entry os.DirEntry) error {
	n.found[name] = true
	n.note(name, wire.OpCreate)
	if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
		n.note(name, wire.OpWrite)
	}
	if len(n.pending) < 1<<10 {
		return nil
	}
	return n.flush()
}

func (n *notifier) forget(watch int32) {
	delete(n.folders, watch)
	n.notifiers.count(-1)
}

// forgetBelow leaves the kernel's watches, so that a folder which moves within the tree loses no change.
func (n *notifier) forgetBelow(top string) {
	for watch, name := range n.folders {
		if name == top || strings.HasPrefix(name, top+"/") {
			n.forget(watch)
		}
	}
}

func (n *notifier) note(name string, ops ...string) {
	for _, op := range ops {
		n.pending = append(n.pending, wire.Event{Name: []byte(name), Op: op})
	}
}

func (n *notifier) flush() error {
	const eventsPerFrame = 8 // So many fit with the longest names.
	var frames []wire.Frame
	for events := range slices.Chunk(n.pending, eventsPerFrame) {
		frames = append(frames, wire.Message(wire.KindEntries, events))
	}
	n.pending = nil
	return n.request.Send(frames...)
}
