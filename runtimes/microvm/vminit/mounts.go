package vminit

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	safe     = unix.MS_NOSUID | unix.MS_NODEV
	dataOnly = safe | unix.MS_NOEXEC
)

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

func (p Plan) mountAll() error {
	disks, err := disksByLabel()
	if err != nil {
		return err
	}
	// The initramfs goes out of sight, so its /dev is reached through a descriptor from here on.
	devices, err := os.Open("/dev")
	if err != nil {
		return err
	}
	defer func() { _ = devices.Close() }()
	const staging = "/disk"
	if err := disks.mount("/dev", p.RootLabel, staging); err != nil {
		return err
	}
	if err := errors.Join(os.Chdir(staging), mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/")); err != nil {
		return err
	}
	err = errors.Join(
		mount("proc", "/proc", "proc", dataOnly, ""),
		mount("sysfs", "/sys", "sysfs", dataOnly|unix.MS_RDONLY, ""),
		mount("tmpfs", runtimes.CachesDir, "tmpfs", dataOnly, "mode=755"),
		makeDevices())
	for _, planned := range p.Mounts {
		if planned.Label == "" {
			err = errors.Join(err, mount("tmpfs", planned.Target, "tmpfs", safe, planned.Options))
		} else {
			err = errors.Join(err, disks.mount(fmt.Sprint("/proc/self/fd/", devices.Fd()), planned.Label, planned.Target))
		}
	}
	return errors.Join(err, mount("", runtimes.CachesDir, "", unix.MS_REMOUNT|unix.MS_RDONLY|dataOnly, ""))
}

// disks holds device names by label, so the order in which a monitor shows them does not matter.
type disks map[string]string

func disksByLabel() (disks, error) {
	devices, _ := filepath.Glob("/dev/vd*") // The pattern is well formed.
	found := disks{}
	for _, device := range devices {
		disk, err := os.Open(device)
		if err != nil {
			return nil, err
		}
		var label [16]byte
		_, err = disk.ReadAt(label[:], LabelOffset)
		if err := errors.Join(err, disk.Close()); err != nil {
			return nil, err
		}
		found[string(label[:])] = filepath.Base(device)
	}
	return found, nil
}

func (d disks) mount(devicesDir, label, target string) error {
	device, found := d[label]
	if !found {
		return fmt.Errorf("there is no disk for %s: the kernel needs virtio_mmio and virtio_blk", target)
	}
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	return mount(filepath.Join(devicesDir, device), target, "ext4", safe|unix.MS_RDONLY, "")
}

// makeDevices gives programs the devices that a container has: no disk, console or port.
func makeDevices() error {
	defer unix.Umask(unix.Umask(0))
	problems := []error{mount("tmpfs", "/dev", "tmpfs", unix.MS_NOSUID|unix.MS_NOEXEC, "mode=755,size=1m")}
	for name, number := range map[string][2]uint32{"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "tty": {5, 0}} {
		problems = append(problems, unix.Mknod("/dev/"+name, unix.S_IFCHR|0o666, int(unix.Mkdev(number[0], number[1]))))
	}
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2", "ptmx": "pts/ptmx",
	} {
		problems = append(problems, os.Symlink(target, "/dev/"+name))
	}
	return errors.Join(append(problems,
		os.Mkdir("/dev/shm", 0o755), os.Mkdir("/dev/pts", 0o755), os.Mkdir("/dev/mqueue", 0o755),
		mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620"),
		mount("mqueue", "/dev/mqueue", "mqueue", dataOnly, ""))...)
}
