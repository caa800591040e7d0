//go:build linux

package agent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// scrub wipes all that a job can change, and fails unless the sandbox then looks new.
func (a *agent) scrub() error {
	a.turn.Lock()
	defer a.turn.Unlock()
	a.exclusive.Lock()
	defer a.exclusive.Unlock()
	if a.children.shared.Swap(false) {
		if err := a.children.kill(everyTree); err != nil {
			return err
		}
	}
	if err := a.empty(a.storage.workspace.path); err != nil {
		return err
	}
	if err := a.checkClean(); err != nil {
		return err
	}
	if err := a.startForkServer(); err != nil {
		return err
	}
	return a.readyForJob()
}

// empty removes what programs have left outside the workspace, and in the places given.
func (a *agent) empty(places ...string) error {
	if err := a.dropAhead(); err != nil {
		return err
	}
	if !a.setup.RootTmp {
		places = append(places, a.storage.tmp.path)
	} else if !a.storage.keepsHome {
		if err := tree.RemoveAll(a.storage.home); err != nil {
			return err
		}
	}
	if a.children.confined {
		if places = append(places, "/dev/shm"); a.setup.Kernel == wire.Linux {
			places = append(places, "/dev/mqueue")
		}
		// Root can leave objects of any user's. They count against the next step, and such a sandbox is never reused.
		if err := a.children.removeIPC(); err != nil && !a.children.hasRoot {
			return err
		}
	}
	for _, place := range places {
		if err := wipe(place); err != nil {
			return fmt.Errorf("wipe %s: %w", place, err)
		}
	}
	return a.storage.makeReady()
}

func (a *agent) checkClean() error {
	usage, err := a.storage.usage()
	if err != nil {
		return err
	}
	if usage.files != usage.filler {
		return errors.New("a deleted file is still held open")
	}
	if socketState(a.setup.Kernel) != a.cleanSockets {
		return errors.New("a socket may have outlived the job")
	}
	return nil
}

// wipe empties a folder, and clears what its owner can attach to the folder itself.
func wipe(path string) error {
	dir, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) && strings.HasPrefix(path, "/dev/") {
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	names, err := dir.Readdirnames(-1)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := tree.RemoveAll(filepath.Join(path, name)); err != nil {
			return err
		}
	}
	fd := int(dir.Fd())
	if flags, err := unix.IoctlGetUint32(fd, unix.FS_IOC_GETFLAGS); err == nil && flags&(noDumpFlag|noAccessTimeFlag) != 0 {
		if err := unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, int(flags&^(noDumpFlag|noAccessTimeFlag))); err != nil {
			return err
		}
	}
	return errors.Join(removeAttributes(fd), unix.UtimesNano(path, nil))
}

// The flags of chattr that an owner may set on a tmpfs.
const (
	noDumpFlag       = 0x40
	noAccessTimeFlag = 0x80
)

// removeAttributes removes extended attributes, which include access control lists.
func removeAttributes(fd int) error {
	list := make([]byte, 4<<10)
	n, err := unix.Flistxattr(fd, list)
	if errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	if err != nil {
		return err
	}
	for name := range strings.SplitSeq(string(list[:n]), "\x00") {
		if strings.HasPrefix(name, "user.") || strings.HasPrefix(name, "system.posix_acl") {
			if err := unix.Fremovexattr(fd, name); err != nil && !errors.Is(err, unix.ENODATA) {
				return err
			}
		}
	}
	return nil
}

// socketState changes when a socket is left, such as one that still holds a port.
func socketState(kernel wire.Kernel) string {
	var state []string
	switch kernel {
	case wire.Linux:
		text, _ := os.ReadFile("/proc/net/sockstat")
		words := strings.Fields(string(text))
		for i := 1; i < len(words); i++ {
			if key := words[i-1]; key == "used" || key == "inuse" || key == "tw" { // The others count the whole host.
				state = append(state, words[i])
			}
		}
	case wire.GVisor:
		// It does not list closed connections that linger, so any use of TCP counts as a change.
		text, _ := os.ReadFile("/proc/net/snmp")
		for line := range bytes.Lines(text) {
			if bytes.HasPrefix(line, []byte("Tcp:")) {
				state = append(state, string(line))
			}
		}
		text, _ = os.ReadFile("/proc/net/unix")
		for line := range strings.Lines(string(text)) {
			// The second column counts references, and a call that waits on the fork server's socket holds one.
			if columns := strings.Fields(line); len(columns) > 2 {
				state = append(state, strings.Join(columns[2:], " "))
			}
		}
		slices.Sort(state) // It lists them in no fixed order.
	case wire.Unconfined:
	}
	return strings.Join(state, " ")
}
