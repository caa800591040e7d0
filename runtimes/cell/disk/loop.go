//go:build linux

package disk

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// attach gives a loop device that reads and writes the file past the host's page cache. It is free again once nothing has it open or mounted.
func attach(backing *os.File) (loop *os.File, name string, err error) {
	// A container's /dev does not get the host's new devices, and cells must not see them.
	nodes, err := mountDetached("tmpfs", "tmpfs", 0)
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = nodes.Close() }()
	const miscMajor, loopControlMinor = 10, 237
	control, err := openDevice(nodes, "loop-control", unix.S_IFCHR, miscMajor, loopControlMinor)
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = control.Close() }()

	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Size: blockBytes, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO}}
	// All who ask at the same moment are offered the same device, and one of them gets it.
	const tries = 1000
	for range tries {
		var number int
		if number, err = unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE); err != nil {
			break
		}
		name = fmt.Sprint("loop", number)
		if loop, err = openLoop(nodes, name); err == nil {
			if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
				return loop, name, nil
			}
			_ = loop.Close()
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return nil, "", err
}

// openLoop looks the device's number up, as that depends on how many partitions the host allows.
func openLoop(nodes *os.File, name string) (*os.File, error) {
	var major, minor uint32
	err := withSysfs(func(sys string) error {
		number, err := os.ReadFile(sys + "/block/" + name + "/dev")
		if err == nil {
			_, err = fmt.Sscanf(string(number), "%d:%d", &major, &minor)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return openDevice(nodes, name, unix.S_IFBLK, major, minor)
}

func openDevice(nodes *os.File, name string, kind, major, minor uint32) (*os.File, error) {
	if err := unix.Mknodat(int(nodes.Fd()), name, kind|0o600, int(unix.Mkdev(major, minor))); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("make the device %s: %w", name, err)
	}
	return os.OpenFile(pathOf(nodes)+"/"+name, os.O_RDWR, 0)
}

// withSysfs lends a sysfs that can be written, which a container's cannot.
func withSysfs(use func(path string) error) error {
	sys, err := mountDetached("sysfs", "sysfs", unix.MOUNT_ATTR_NODEV)
	if err != nil {
		return err
	}
	return errors.Join(use(pathOf(sys)), sys.Close())
}

// mountDetached gives a mount that is in no mount table, and so in no cell.
func mountDetached(kind, source string, attributes int, flags ...string) (_ *os.File, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("mount %s: %w", kind, err)
		}
	}()
	context, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(context) }()
	err = unix.FsconfigSetString(context, "source", source)
	for _, flag := range flags {
		err = errors.Join(err, unix.FsconfigSetFlag(context, flag))
	}
	if err := errors.Join(err, unix.FsconfigCreate(context)); err != nil {
		return nil, err
	}
	fd, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, attributes|unix.MOUNT_ATTR_NOSUID)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), kind), nil
}

func pathOf(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }
