//go:build linux

// Package disk gives a cell a file system of its own on the host's disk: an ext4 on a loop device, over a sparse file that has no name.
// The kernel frees the device and the file with the last mount, so a spawner that is killed leaves nothing.
//
// The file system is larger than its quota, and the rest is held back through ext4's reserved_clusters, which not even root can use.
// So in statfs, f_blocks-f_bfree is what is used and f_bavail is what is left, while f_blocks alone says nothing.
//
// The caller needs /proc, CAP_SYS_ADMIN, CAP_MKNOD, and the devices c 10:237 and b 7:*.
package disk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// MaxMB is the largest size that a disk can start with.
	MaxMB = 1 << 20
	// A disk can grow to growth times its first size, and at least to leastCeilingMB. It has 64 inodes for each megabyte of that.
	growth         = 4
	leastCeilingMB = 16 << 10
	// hostSpareMB is left to the host, and covers a disk's inodes.
	hostSpareMB = 512

	blocksPerMB = 1 << 20 / blockBytes
)

var (
	// ErrHostFull means that the host's disk has less room than programs would be allowed to fill.
	ErrHostFull = errors.New("the host's disk is too full")
	// ErrDoesNotFit is the cause of a refused Resize to less than the files take, or to more than the disk can grow to.
	ErrDoesNotFit = errors.New("the disk cannot have that size")
)

// Disk is a mounted file system with a quota.
type Disk struct {
	backing, mount *os.File
	// device is the loop device's name.
	device       string
	megabytes    int
	stopTrimming func()
	trimming     sync.WaitGroup
}

// New makes an empty disk whose blocks come from the file system of dir, as they are written.
func New(dir string, megabytes int) (_ *Disk, err error) {
	if megabytes < 1 || megabytes > MaxMB {
		return nil, fmt.Errorf("a disk can have 1 to %d MB, and not %d", MaxMB, megabytes)
	}
	ctx, stop := context.WithCancel(context.Background())
	d := &Disk{stopTrimming: stop}
	defer func() {
		if errors.Is(err, unix.ENOSPC) {
			err = fmt.Errorf("%w: %w", ErrHostFull, err)
		}
		if err != nil {
			_ = d.Close()
			err = fmt.Errorf("make a disk of %d MB: %w", megabytes, err)
		}
	}()
	if d.backing, err = os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE|os.O_EXCL, 0o600); err != nil {
		return nil, err
	}
	// One group rounds up, and one makes up for the superblock and the descriptors.
	groups := max(growth*megabytes, leastCeilingMB)*blocksPerMB/(groupBlocks-groupOverhead) + 2
	if err := errors.Join(d.backing.Truncate(int64(groups)*groupMB<<20), format(d.backing, groups)); err != nil {
		return nil, err
	}
	loop, device, err := attach(d.backing)
	if err != nil {
		return nil, fmt.Errorf("set up a loop device: %w", err)
	}
	defer func() { _ = loop.Close() }()
	d.device = device
	// Nothing here outlasts a crash, so the host need never flush.
	if d.mount, err = mountDetached("ext4", pathOf(loop), unix.MOUNT_ATTR_NODEV, "nobarrier", "noauto_da_alloc"); err != nil {
		return nil, err
	}
	if err := d.Resize(megabytes); err != nil {
		return nil, err
	}
	d.trimming.Go(func() { d.keepTrimmed(ctx) })
	return d, nil
}

// Mount is the descriptor of a mount that is attached nowhere yet. It is valid until Close.
func (d *Disk) Mount() int { return int(d.mount.Fd()) }

// Resize sets the quota. Calls must not overlap.
func (d *Disk) Resize(megabytes int) error {
	var own, host unix.Statfs_t
	if err := errors.Join(unix.Fstatfs(d.Mount(), &own), unix.Fstatfs(int(d.backing.Fd()), &host)); err != nil {
		return fmt.Errorf("measure the disk: %w", err)
	}
	total, used, wanted := int64(own.Blocks), int64(own.Blocks-own.Bfree), int64(megabytes)*blocksPerMB
	if wanted < used || wanted > total {
		return fmt.Errorf("%w: it holds %d MB, and can grow to %d MB", ErrDoesNotFit, used/blocksPerMB, total/blocksPerMB)
	}
	free, needed := int64(host.Bavail)*host.Bsize>>20, (wanted-used)/blocksPerMB+hostSpareMB
	if megabytes > d.megabytes && free < needed {
		return fmt.Errorf("%w: it has %d MB free, and needs %d MB", ErrHostFull, free, needed)
	}
	err := withSysfs(func(sys string) error {
		return os.WriteFile(sys+"/fs/ext4/"+d.device+"/reserved_clusters", strconv.AppendInt(nil, total-wanted, 10), 0)
	})
	if err != nil {
		return fmt.Errorf("set the disk's quota: %w", err)
	}
	d.megabytes = megabytes
	return nil
}

// Err fails once the disk has lost a write, which a program may never notice. Disks are sparse, so together they can fill the host's.
func (d *Disk) Err() error {
	return withSysfs(func(sys string) error {
		// Lost data is a warning to ext4, and lost metadata an error.
		for _, counter := range []string{"warning_count", "errors_count"} {
			count, err := os.ReadFile(sys + "/fs/ext4/" + d.device + "/" + counter)
			if err != nil {
				return err
			}
			if strings.TrimSpace(string(count)) != "0" {
				return fmt.Errorf("the sandbox's disk has lost a write, as the host's disk is full or failing: see the kernel's log for %s", d.device)
			}
		}
		return nil
	})
}

// Close lets go of the disk, once no program writes to it. It lasts while it is mounted anywhere. If it is not, this waits for its dirty pages to be written.
func (d *Disk) Close() error {
	d.stopTrimming()
	d.trimming.Wait()
	return errors.Join(d.mount.Close(), d.backing.Close())
}
