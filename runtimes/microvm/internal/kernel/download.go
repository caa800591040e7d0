package kernel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
)

const (
	// debianPackage depends on the newest kernel for virtual machines.
	debianPackage = "linux-image-cloud-amd64"
	debianSource  = "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] " +
		"http://deb.debian.org/debian-security bookworm-security main\n"
)

var kernelDependency = regexp.MustCompile(`Depends: (linux-image-\S+)`)

// download has apt fetch the kernel's package and check its signature. It tries the host's own
// sources first, which on other systems than Debian lack the package.
func download(ctx context.Context, file *os.File) error {
	dir, err := os.MkdirTemp("", "sandpit-kernel-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	fromHost := apt{dir: dir}.fetch(ctx, file)
	if fromHost == nil {
		return nil
	}
	private, err := privateApt(ctx, dir)
	if err == nil {
		err = private.fetch(ctx, file)
	}
	if err != nil {
		return fmt.Errorf("download Debian's %s (it takes apt and debian-archive-keyring; or name a kernel in SANDPIT_MICROVM_KERNEL): %w; and from Debian's archive: %w",
			debianPackage, fromHost, err)
	}
	return nil
}

// apt downloads into dir.
type apt struct {
	dir     string
	options []string
}

// privateApt knows only Debian's archive, and leaves the host's package lists as they are.
func privateApt(ctx context.Context, dir string) (apt, error) {
	sources, lists := filepath.Join(dir, "sources.list"), filepath.Join(dir, "lists")
	if err := errors.Join(os.WriteFile(sources, []byte(debianSource), 0o600), os.Mkdir(lists, 0o700)); err != nil {
		return apt{}, err
	}
	private := apt{dir: dir, options: []string{
		"-oDir::Etc::SourceList=" + sources, "-oDir::Etc::SourceParts=-", "-oDir::State::Lists=" + lists,
		"-oDir::State::Status=/dev/null", "-oDir::Cache=" + dir, "-oAcquire::Languages=none",
	}}
	_, err := private.run(ctx, "apt-get", "update", "--error-on=any")
	return private, err
}

func (a apt) run(ctx context.Context, program string, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, program, slices.Concat(a.options, args)...)
	cmd.Dir = a.dir
	return run(cmd)
}

func (a apt) fetch(ctx context.Context, file *os.File) error {
	dependencies, err := a.run(ctx, "apt-cache", "depends", debianPackage)
	if err != nil {
		return err
	}
	match := kernelDependency.FindSubmatch(dependencies)
	if match == nil {
		return errors.New("apt knows no such kernel")
	}
	name := string(match[1])
	if _, err := a.run(ctx, "apt-get", "download", name); err != nil {
		return err
	}
	saved, _ := filepath.Glob(filepath.Join(a.dir, name+"_*.deb")) // Package names hold no wildcards.
	if len(saved) != 1 {
		return fmt.Errorf("apt saved no file for %s", name)
	}
	content, err := os.Open(saved[0])
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	_, err = io.Copy(file, content)
	return err
}
