//go:build linux

package disk

import (
	"context"
	"errors"
	"math"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	trimEvery = 250 * time.Millisecond
	// trimAbove is how many bytes of removed files the host may hold.
	trimAbove = 64 << 20
)

// keepTrimmed gives the blocks of removed files back to the host, where a program that writes and removes could otherwise
// take far more than its quota. The mount option discard would do that too, but makes each removal wait for the device.
func (d *Disk) keepTrimmed(ctx context.Context) {
	// Inodes take blocks on the host that no trim frees.
	var stays int64
	for {
		// All disks are looked at together, or hundreds of idle ones would keep waking the process.
		select {
		case <-ctx.Done():
			return
		case <-time.After(trimEvery - time.Duration(time.Now().UnixNano())%trimEvery):
		}
		if d.excess() > stays+trimAbove {
			_ = d.trim() // If the host cannot take blocks back and fills up, Err says so.
			stays = min(max(d.excess(), 0), hostSpareMB<<20)
		}
	}
}

// excess is what the host holds beyond the files, in bytes.
func (d *Disk) excess() int64 {
	var own unix.Statfs_t
	var backing unix.Stat_t
	if errors.Join(unix.Fstatfs(d.Mount(), &own), unix.Fstat(int(d.backing.Fd()), &backing)) != nil {
		return 0
	}
	return backing.Blocks*512 - int64(own.Blocks-own.Bfree)*blockBytes
}

func (d *Disk) trim() error {
	root, err := os.Open(pathOf(d.mount))
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	const fitrim = 0xc0185879
	whole := struct{ start, length, leastLength uint64 }{length: math.MaxUint64}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, root.Fd(), fitrim, uintptr(unsafe.Pointer(&whole))); errno != 0 {
		return errno
	}
	return nil
}
