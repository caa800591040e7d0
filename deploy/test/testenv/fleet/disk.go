package fleet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Disk is a tmpfs that holds one server's data, and that the test may fill. Mounting it needs root.
type Disk struct {
	t   testing.TB
	dir string
}

// roomyBytes only caps a disk, which takes no more memory than its files do.
const roomyBytes = 4 << 30

// newDisk is to be called before its server starts, so that it outlasts that.
func newDisk(t testing.TB) *Disk {
	d := &Disk{t: t, dir: t.TempDir()}
	must.Succeed(t, syscall.Mount("tmpfs", d.dir, "tmpfs", 0, fmt.Sprint("mode=700,size=", roomyBytes)))
	t.Cleanup(func() { must.Succeed(t, syscall.Unmount(d.dir, syscall.MNT_DETACH)) })
	return d
}

// Fill shrinks the disk to a little more than it holds, and takes the rest with a file.
func (d *Disk) Fill() {
	const margin = 4 << 20
	testenv.Eventually(d.t, "the disk is full", func() bool {
		var stat syscall.Statfs_t
		must.Succeed(d.t, syscall.Statfs(d.dir, &stat))
		return d.resize(int64(stat.Blocks-stat.Bfree)*stat.Bsize+margin) == nil &&
			errors.Is(os.WriteFile(d.filler(), make([]byte, 4*margin), 0o600), syscall.ENOSPC)
	})
}

// Free ends a Fill.
func (d *Disk) Free() { must.Succeed(d.t, os.Remove(d.filler()), d.resize(roomyBytes)) }

func (d *Disk) filler() string { return filepath.Join(d.dir, "filler") }

func (d *Disk) resize(bytes int64) error {
	return syscall.Mount("", d.dir, "", syscall.MS_REMOUNT, fmt.Sprint("size=", bytes))
}
