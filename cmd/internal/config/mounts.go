package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

var (
	// systemTrees may not be shared, nor anything in them, nor any folder that holds them.
	systemTrees = strings.Fields(`/bin /boot /dev /etc /lib /lib32 /lib64 /libx32 /proc /run /sbin /snap /sys /usr
		/var/backups /var/lib /var/log /var/mail /var/run /var/snap /var/spool`)
	// multiUserFolders hold other people's files. A folder in one may be shared, but not the whole.
	multiUserFolders = strings.Fields("/home /root /tmp /var/cache /var/tmp")
	// sandboxTrees are the sandbox's own.
	sandboxTrees = []string{runtimes.WorkspaceDir, runtimes.CachesDir, "/tmp", "/proc", "/sys", "/dev", "/etc", "/run"}
	// imageFolders hold what every program needs to start.
	imageFolders = strings.Fields("/bin /lib /lib64 /sbin /usr /usr/bin /usr/lib /usr/lib64 /usr/sbin")
)

// resolveMounts checks the mounts, and gives them with every link in their sources followed.
// They must not overlap each other, or the ones beside them.
func resolveMounts(field string, mounts, beside []runtimes.Mount) ([]runtimes.Mount, error) {
	var resolved []runtimes.Mount
	for i, mount := range mounts {
		source, err := resolveSource(mount.Source)
		if err != nil {
			return nil, fmt.Errorf("%s[%d].source: %w", field, i, err)
		}
		if err := checkTarget(mount.Target, slices.Concat(beside, resolved)); err != nil {
			return nil, fmt.Errorf("%s[%d].target: %w", field, i, err)
		}
		resolved = append(resolved, runtimes.Mount{Source: source, Target: filepath.Clean(mount.Target)})
	}
	return resolved, nil
}

func resolveSource(written string) (string, error) {
	if !filepath.IsAbs(written) {
		return "", fmt.Errorf("%q is not an absolute path", written)
	}
	// The path as written is judged too, as it may not exist, or lead elsewhere, for the Docker daemon.
	if err := checkExposure(filepath.Clean(written)); err != nil {
		return "", err
	}
	source, err := filepath.EvalSymlinks(written)
	if err != nil {
		return "", err
	}
	if err := checkExposure(source); err != nil {
		return "", fmt.Errorf("%s is a link: %w", written, err)
	}
	return source, checkContent(source)
}

func checkExposure(source string) error {
	for _, socket := range dockerSockets() {
		if within(socket, source) {
			return fmt.Errorf("%s would expose the Docker socket %s", source, socket)
		}
	}
	isSystem := slices.ContainsFunc(systemTrees, func(tree string) bool { return overlap(source, tree) })
	if isSystem || slices.Contains(multiUserFolders, source) {
		return fmt.Errorf("%s is a system folder of the host; copy what jobs need to a folder of its own, such as /srv/data", source)
	}
	inHome, ok := strings.CutPrefix(source, "/root")
	if user, isUser := strings.CutPrefix(source, "/home/"); isUser {
		inHome, ok = strings.TrimLeftFunc(user, func(c rune) bool { return c != '/' }), true
	}
	if ok && (inHome == "" || strings.HasPrefix(inHome, "/.")) {
		return fmt.Errorf("%s is a home folder, or a hidden folder in one, where keys are kept", source)
	}
	return nil
}

func dockerSockets() []string {
	sockets := []string{"/var/run/docker.sock", "/run/docker.sock"}
	if socket, ok := strings.CutPrefix(os.Getenv("DOCKER_HOST"), "unix://"); ok {
		sockets = append(sockets, filepath.Clean(socket))
	}
	return sockets
}

// checkContent looks for sockets under any name: a read-only mount does not stop a connection to one.
func checkContent(source string) error {
	return filepath.WalkDir(source, func(name string, entry fs.DirEntry, err error) error {
		switch {
		case name != source && errors.Is(err, fs.ErrPermission):
			return nil
		case err != nil:
			return err
		case entry.Type()&(fs.ModeSocket|fs.ModeDevice|fs.ModeNamedPipe) != 0:
			return fmt.Errorf("%s is a socket, a pipe or a device, which jobs could use even when it is read-only", name)
		case name == source && !entry.IsDir():
			return fmt.Errorf("%s is not a folder", source)
		}
		return nil
	})
}

func checkTarget(written string, others []runtimes.Mount) error {
	if !filepath.IsAbs(written) {
		return fmt.Errorf("%q is not an absolute path", written)
	}
	target := filepath.Clean(written)
	isOurs := slices.ContainsFunc(sandboxTrees, func(tree string) bool { return overlap(target, tree) })
	if isOurs || slices.Contains(imageFolders, target) || strings.HasPrefix(target, "/.") {
		return fmt.Errorf("the sandbox needs %s for itself; choose a path such as /data", target)
	}
	for _, other := range others {
		if overlap(target, other.Target) {
			return fmt.Errorf("%s overlaps the mount at %s", target, other.Target)
		}
	}
	return nil
}

func overlap(a, b string) bool { return within(a, b) || within(b, a) }

func within(name, folder string) bool {
	return strings.HasPrefix(name+"/", strings.TrimSuffix(folder, "/")+"/")
}
