package docker

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/containerd/errdefs"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// maxVolumeFolders bounds the folders on the paths of an image's volumes, as each costs a look.
const maxVolumeFolders = 64

// vet fails with runtimes.ErrBadImage if an image could steer what Docker mounts on it. The image is also its spawner's root,
// where a link or a volume in the wrong place would put its own program in the spawner's.
func (e *Engine) vet(ctx context.Context, ref string, image imageInfo) error {
	problem, err := e.vetted.get(ctx, image.id, func() (problem string, err error) {
		way, problem := wayToVolumes(image.volumes)
		if problem != "" {
			return problem, nil
		}
		err = e.withHelper(ctx, image.id, nil, func(id string) error {
			problem, err = e.findObstacle(ctx, id, way)
			return err
		})
		return problem, err
	})
	if err != nil {
		return e.failed("look into the image "+ref, err)
	}
	if problem != "" {
		return fmt.Errorf("%w: %w: in %s, %s", runtimes.ErrNoImage, runtimes.ErrBadImage, ref, problem)
	}
	return nil
}

// ownFolders are those in which we mount programs and other content.
func ownFolders() []string {
	return []string{path.Dir(guest.Path), cell.PrivateDir, runtimes.CachesDir}
}

// wayToVolumes gives the volumes and the folders above them, the outer ones first.
func wayToVolumes(volumes []string) (way []string, problem string) {
	for _, volume := range volumes {
		volume = path.Join("/", volume)
		// The sandbox's own tmpfs takes the place of these.
		if _, replaced := guest.Tmpfs(runtimes.Size{})[volume]; replaced {
			continue
		}
		top, _, _ := strings.Cut(volume[1:], "/")
		if slices.Contains(append(ownFolders(), "/", "/dev", "/proc", "/sys", "/tmp", runtimes.WorkspaceDir), "/"+top) {
			return nil, fmt.Sprintf("the VOLUME %.200q lies where a sandbox has mounts of its own", volume)
		}
		dir := ""
		for name := range strings.SplitSeq(volume[1:], "/") {
			if dir += "/" + name; !slices.Contains(way, dir) {
				way = append(way, dir)
			}
			if len(way) > maxVolumeFolders {
				return nil, fmt.Sprintf("the VOLUME lines name more than %d folders", maxVolumeFolders)
			}
		}
	}
	return way, ""
}

// findObstacle looks into a container of the image.
func (e *Engine) findObstacle(ctx context.Context, id string, way []string) (problem string, err error) {
	for _, dir := range ownFolders() {
		if vacant, err := e.isVacant(ctx, id, dir); err != nil || !vacant {
			return dir + " must be absent or an empty folder", err
		}
	}
	for _, dir := range append([]string{"/tmp", runtimes.WorkspaceDir}, way...) {
		switch found, err := e.client.ContainerStatPath(ctx, id, dir); {
		case errdefs.IsNotFound(err):
		case err != nil:
			return "", err
		case found.Mode.Type() != fs.ModeDir:
			return fmt.Sprintf("%.200q must be a folder, not a link or a file, as something is mounted there", dir), nil
		}
	}
	return "", nil
}

func (e *Engine) isVacant(ctx context.Context, id, dir string) (bool, error) {
	archive, found, err := e.client.CopyFromContainer(ctx, id, dir)
	if errdefs.IsNotFound(err) {
		return true, nil
	} else if err != nil {
		return false, err
	}
	defer func() { _ = archive.Close() }()
	entries := tar.NewReader(archive)
	if _, err := entries.Next(); err != nil || found.Mode.Type() != fs.ModeDir {
		return false, err
	}
	if _, err = entries.Next(); errors.Is(err, io.EOF) {
		return true, nil
	}
	return false, err
}
