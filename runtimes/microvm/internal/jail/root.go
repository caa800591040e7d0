package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// systemPaths hold programs and their libraries. Each is shown if the host has it.
var systemPaths = []string{"/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"}

// Root is all that a program sees of the host's files, read-only, and the user that it runs as.
type Root struct {
	// Dir becomes the root folder.
	Dir string
	UID int
	// Devices are given besides /dev/null and /dev/urandom.
	Devices []string
}

// enter confines the calling thread, and so whatever it starts.
func (r *Root) enter() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	unix.Umask(0o022) // The thread has its own by now.
	if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount(r.Dir, r.Dir, "", unix.MS_BIND, "")); err != nil {
		return fmt.Errorf("mount %s: %w", r.Dir, err)
	}
	for _, path := range systemPaths {
		if err := r.show(path); err != nil {
			return fmt.Errorf("mount %s: %w", path, err)
		}
	}
	if err := r.makeDevices(); err != nil {
		return fmt.Errorf("make devices: %w", err)
	}
	if err := r.pivot(); err != nil {
		return fmt.Errorf("change the root folder: %w", err)
	}
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break
		} else if err != nil {
			return fmt.Errorf("drop capabilities: %w", err)
		}
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}

func (r *Root) show(path string) error {
	found, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	target := filepath.Join(r.Dir, path)
	if found.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else if err = os.MkdirAll(filepath.Dir(target), 0o755); err == nil {
		err = os.WriteFile(target, nil, 0o600)
	}
	if err == nil {
		err = unix.Mount(path, target, "", unix.MS_BIND, "")
	}
	if err != nil {
		return err
	}
	return makeReadOnly(target, unix.MS_NODEV)
}

func (r *Root) makeDevices() error {
	dir := filepath.Join(r.Dir, "dev")
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NOEXEC, "mode=755,size=4k"); err != nil {
		return err
	}
	for _, path := range append([]string{"/dev/null", "/dev/urandom"}, r.Devices...) {
		var device unix.Stat_t
		if err := unix.Stat(path, &device); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		node := filepath.Join(r.Dir, path)
		if err := errors.Join(unix.Mknod(node, unix.S_IFCHR|0o600, int(device.Rdev)), os.Chown(node, r.UID, r.UID)); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return makeReadOnly(dir, unix.MS_NOEXEC)
}

func (r *Root) pivot() error {
	if err := errors.Join(os.Chmod(r.Dir, 0o755), makeReadOnly(r.Dir, unix.MS_NODEV|unix.MS_NOEXEC), unix.Chdir(r.Dir)); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	return unix.Unmount(".", unix.MNT_DETACH)
}

func makeReadOnly(mountPoint string, flags uintptr) error {
	return unix.Mount("", mountPoint, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID|flags, "")
}
