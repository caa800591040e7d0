package docker

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/docker/docker/api/types/mount"

	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// runsc gives the mount that brings gVisor's program into a spawner, and its command there.
// A registered one keeps its flags, and is mounted with its folder, as recent releases have more programs beside it.
func (r runtime) runsc(ctx context.Context, made makings) (program mount.Mount, command []string, err error) {
	config := r.engine.config
	registered, isRegistered := made.daemon.Runtimes[runscName]
	source := registered.Path
	switch {
	case path.IsAbs(source) && (config.Runsc == "" || config.RunscOnlyFound):
		program = mount.Mount{Type: mount.TypeBind, Source: path.Dir(source), Target: cell.RunscDir, ReadOnly: true}
	case config.Runsc != "":
		source = config.Runsc
		if program, err = r.engine.copyRunsc(ctx, made.image); err != nil {
			return program, nil, fmt.Errorf("prepare runsc: %w", err)
		}
	case isRegistered:
		return program, nil, errors.New("runsc is registered with Docker without its full path: set SANDPIT_RUNSC")
	}
	command = append([]string{path.Join(cell.RunscDir, path.Base(source))}, registered.Args...)
	if config.RunscPlatform != "" {
		command = append(command, "--platform="+config.RunscPlatform)
	}
	return program, command, nil
}

var runscFlag = regexp.MustCompile(`(?:^| )--?(network|platform)[= ](\S+)`)

// lastFlag gives the value that runsc takes for one of those flags, or nothing.
func lastFlag(args []string, name string) (value string) {
	for _, flag := range runscFlag.FindAllStringSubmatch(strings.Join(args, " "), -1) {
		if flag[1] == name {
			value = flag[2]
		}
	}
	return value
}

// copyRunsc puts this machine's runsc in a volume, as the daemon may not see our files.
func (e *Engine) copyRunsc(ctx context.Context, image imageInfo) (mount.Mount, error) {
	if err := guest.CheckBinary(e.config.Runsc); err != nil {
		return mount.Mount{}, fmt.Errorf("%s is not a statically linked program", e.config.Runsc)
	}
	found, err := os.Stat(e.config.Runsc)
	if err != nil {
		return mount.Mount{}, err
	}
	filled, err := e.volume(ctx, volumeContent{
		key: fmt.Sprintf("runsc:%x", sha256.Sum256(fmt.Append(nil, e.config.Runsc, found.Size(), found.ModTime().UnixNano()))), imageID: image.id,
		write: func(archive *tar.Writer) error {
			program, err := os.ReadFile(e.config.Runsc)
			if err != nil {
				return err
			}
			if err := addFile(archive, path.Base(e.config.Runsc), 0o755, program); err != nil {
				return err
			}
			helpers, _ := filepath.Glob(filepath.Join(filepath.Dir(e.config.Runsc), "gvisor-bin", "*"))
			for _, helper := range helpers {
				program, readErr := os.ReadFile(helper)
				err = errors.Join(err, readErr, addFile(archive, "gvisor-bin/"+path.Base(helper), 0o755, program))
			}
			return err
		},
	})
	return e.volumeMount(filled.name, cell.RunscDir), err
}
