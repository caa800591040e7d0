package docker

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/volume"
)

const (
	// completeMark is a volume's last file. Docker silently makes an empty volume in place of a
	// removed one, and a worker can die while it fills one.
	completeMark = ".sandpit-complete"
	fillDir      = "/.sandpit-fill"
)

// filledVolume is a volume whose content is complete, and never changes. Replicas find each other's by label.
// Those that miss at the same moment fill one each, so they need no lock. The janitor removes any that falls out of use.
type filledVolume struct {
	name, hostPath string
}

// volumeContent says how to make a volume.
type volumeContent struct {
	// key names the content.
	key     string
	imageID string
	// imagePath, if set, is a folder of the image that Docker copies in.
	imagePath string
	// write, if set, adds files.
	write func(*tar.Writer) error
}

func (e *Engine) volume(ctx context.Context, content volumeContent) (filledVolume, error) {
	return e.volumes.get(ctx, content.key, func() (filledVolume, error) {
		name, err := e.findVolume(ctx, content)
		if err == nil && name == "" {
			name, err = e.fillVolume(ctx, content)
		}
		if err != nil {
			return filledVolume{}, err
		}
		found, err := e.client.VolumeInspect(ctx, name)
		if err != nil {
			return filledVolume{}, e.failed("inspect a volume", err)
		}
		return filledVolume{name, found.Mountpoint}, nil
	})
}

// volumeMount labels the volume, should Docker have to make it, so that the janitor finds it.
func (e *Engine) volumeMount(name, target string) mount.Mount {
	return mount.Mount{
		Type: mount.TypeVolume, Source: name, Target: target, ReadOnly: true,
		VolumeOptions: &mount.VolumeOptions{NoCopy: true, Labels: map[string]string{labelDeployment: e.config.Deployment}},
	}
}

func (e *Engine) findVolume(ctx context.Context, content volumeContent) (name string, err error) {
	list, err := e.client.VolumeList(ctx, volume.ListOptions{Filters: filters.NewArgs(
		filters.Arg("label", labelDeployment+"="+e.config.Deployment), filters.Arg("label", labelContent+"="+content.key))})
	if err != nil {
		return "", e.failed("list volumes", err)
	}
	slices.SortFunc(list.Volumes, func(a, b *volume.Volume) int { return strings.Compare(a.Name, b.Name) })
	for _, candidate := range list.Volumes {
		err := e.withHelper(ctx, content.imageID, []mount.Mount{e.volumeMount(candidate.Name, fillDir)}, func(id string) error {
			_, err := e.client.ContainerStatPath(ctx, id, path.Join(fillDir, completeMark))
			return err
		})
		if !errdefs.IsNotFound(err) {
			return candidate.Name, err
		}
	}
	return "", nil
}

// RemoveUnusedVolumes removes those of the deployment that no container mounts. An engine that needs one makes it again.
func (e *Engine) RemoveUnusedVolumes(ctx context.Context) (err error) {
	for _, label := range []string{labelDeployment, labelLayers} {
		list, listErr := e.client.VolumeList(ctx, volume.ListOptions{Filters: filters.NewArgs(
			filters.Arg("label", label+"="+e.config.Deployment), filters.Arg("dangling", "true"))})
		err = errors.Join(err, listErr)
		for _, unused := range list.Volumes {
			err = errors.Join(err, e.client.VolumeRemove(ctx, unused.Name, false))
		}
	}
	return err
}

// fillVolume has Docker make the volume along with its helper, so that no janitor sees it unused.
func (e *Engine) fillVolume(ctx context.Context, content volumeContent) (name string, err error) {
	target := e.volumeMount(newName(), fillDir)
	target.ReadOnly, target.VolumeOptions.Labels[labelContent] = false, content.key
	if content.imagePath != "" {
		target.Target, target.VolumeOptions.NoCopy = content.imagePath, false
	}
	err = e.withHelper(ctx, content.imageID, []mount.Mount{target}, func(id string) error {
		reader, writer := io.Pipe()
		written := make(chan error, 1)
		go func() {
			err := writeVolume(tar.NewWriter(writer), content)
			written <- err
			_ = writer.CloseWithError(err)
		}()
		err := e.client.CopyToContainer(ctx, id, target.Target, reader, container.CopyToContainerOptions{})
		_ = reader.Close()
		if writeErr := <-written; writeErr != nil && !errors.Is(writeErr, io.ErrClosedPipe) {
			return writeErr
		}
		if err != nil {
			return e.failed("fill a volume", err)
		}
		return nil
	})
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
		defer cancel()
		_ = e.client.VolumeRemove(ctx, target.Source, false) // Or else the janitor does.
	}
	return target.Source, err
}

func writeVolume(archive *tar.Writer, content volumeContent) error {
	if content.write != nil {
		if err := content.write(archive); err != nil {
			return err
		}
	}
	if err := addFile(archive, completeMark, 0o644, nil); err != nil {
		return err
	}
	return archive.Close()
}

func addFile(archive *tar.Writer, name string, mode int64, content []byte) error {
	if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(content))}); err != nil {
		return err
	}
	_, err := archive.Write(content)
	return err
}
