//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell/disk"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// dataSystem is the one file system for all that a layered cell writes.
type dataSystem interface {
	mount() int
	// resize changes nothing if it fails with errNoRoom.
	resize(size runtimes.Size) error
	// fault tells of a write that was lost.
	fault() error
	close()
}

func (s *spawner) newDataSystem(onDisk bool, size runtimes.Size) (dataSystem, error) {
	if !onDisk {
		mount, err := newTmpfs(guest.LayeredTmpfs(size))
		if err != nil {
			return nil, fmt.Errorf("make the cell's storage: %w", err)
		}
		return inMemory(mount), nil
	}
	if err := unlockSysfs(); err != nil {
		return nil, fmt.Errorf("reach the quotas of disks: %w", err)
	}
	made, err := disk.New(s.store.disks, diskMB(size))
	if err != nil {
		return nil, fmt.Errorf("make the cell's disk: %w", err)
	}
	return ownDisk{made}, nil
}

// unlockSysfs lets a new mount of sysfs be written. All those of one network namespace are one file system, which
// Docker has made read-only. Its own mount, which cells get, stays so.
var unlockSysfs = sync.OnceValue(func() error {
	context, err := unix.Fspick(unix.AT_FDCWD, "/sys", unix.FSPICK_CLOEXEC)
	if err != nil {
		return err
	}
	defer closeAll(context)
	return errors.Join(unix.FsconfigSetFlag(context, "rw"), unix.FsconfigReconfigure(context))
})

type inMemory int

func (m inMemory) mount() int   { return int(m) }
func (m inMemory) fault() error { return nil }
func (m inMemory) close()       { closeAll(int(m)) }

func (m inMemory) resize(size runtimes.Size) error {
	return resizeTmpfs(int(m), guest.LayeredTmpfs(size))
}

type ownDisk struct{ *disk.Disk }

func diskMB(size runtimes.Size) int {
	bytes, _ := guest.LayeredRoom(size)
	return int(bytes >> 20)
}

func (d ownDisk) mount() int   { return d.Mount() }
func (d ownDisk) fault() error { return d.Err() }
func (d ownDisk) close()       { _ = d.Close() }

func (d ownDisk) resize(size runtimes.Size) error {
	err := d.Resize(diskMB(size))
	if errors.Is(err, disk.ErrDoesNotFit) {
		return errNoRoom
	}
	return err
}
