// Package kernel provides what a virtual machine boots: a Linux kernel, Debian's unless the operator
// names another, and an initramfs with the guest and the kernel's drivers. Nothing is installed on the host.
package kernel

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
)

// Source is where the kernel comes from.
type Source struct {
	// Path is a Debian kernel package or a kernel image. If it is empty, Debian's is downloaded.
	Path string
	// Modules is the image's folder of modules. It is empty if the drivers are built in.
	Modules string
}

// Files gives the kernel, and an initramfs in which the guest is init and finds the drivers.
func (s Source) Files(ctx context.Context, cache filecache.Cache, guestPath string, drivers []string) (kernel, initramfs filecache.Item, err error) {
	if s.Path == "" {
		if s.Path, err = cache.Path(ctx, filecache.Item{Family: "kernel package", Version: debianPackage, Build: download}); err != nil {
			return kernel, initramfs, err
		}
	}
	version, err := fileVersion(s.Path)
	if err != nil {
		return kernel, initramfs, fmt.Errorf("read the microVM kernel: %w", err)
	}
	guestVersion, err := fileVersion(guestPath)
	if err != nil {
		return kernel, initramfs, fmt.Errorf("read the guest: %w", err)
	}
	kernel = filecache.Item{Family: "kernel", Version: version, Build: func(ctx context.Context, file *os.File) error {
		return s.unpacked(ctx, func(image, _ string) error { return writeELF(ctx, image, file) })
	}}
	version = fmt.Sprintf("%s %q %s %q", version, s.Modules, guestVersion, drivers)
	initramfs = filecache.Item{Family: "initramfs", Version: version, Build: func(ctx context.Context, file *os.File) error {
		return s.unpacked(ctx, func(_, modulesDir string) error {
			modules, err := findModules(ctx, modulesDir, drivers)
			if err != nil {
				return err
			}
			return writeInitramfs(file, guestPath, modules)
		})
	}}
	return kernel, initramfs, nil
}

// fileVersion is cheap enough to ask at every boot.
func fileVersion(path string) (string, error) {
	file, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%q %d %d", path, file.Size(), file.ModTime().UnixNano()), nil
}

// unpacked gives the kernel's image and its folder of modules to a function, for the length of that call.
func (s Source) unpacked(ctx context.Context, use func(image, modules string) error) error {
	if !startsWith(s.Path, "!<arch>\ndebian-binary") {
		return use(s.Path, s.Modules)
	}
	dir, err := os.MkdirTemp("", "sandpit-kernel-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if _, err := run(exec.CommandContext(ctx, "dpkg-deb", "--extract", s.Path, dir)); err != nil {
		return err
	}
	images, _ := filepath.Glob(filepath.Join(dir, "boot", "vmlinuz-*")) // The pattern is well formed.
	if len(images) != 1 {
		return fmt.Errorf("the package %s holds no kernel: name one such as linux-image-6.1.0-40-cloud-amd64", s.Path)
	}
	return use(images[0], dir)
}

func startsWith(path, magic string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	start := make([]byte, len(magic))
	_, err = file.ReadAt(start, 0)
	return err == nil && string(start) == magic
}

func run(cmd *exec.Cmd) ([]byte, error) {
	var complaint bytes.Buffer
	cmd.Stderr, cmd.Env = &complaint, append(os.Environ(), "LC_ALL=C")
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd.Args[0], err, strings.TrimSpace(complaint.String()))
	}
	return output, nil
}
