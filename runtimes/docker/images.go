package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/image"

	"github.com/sandpit-run/sandpit/runtimes"
)

type imageInfo struct {
	id  string
	env []string
	// volumes are the paths of the image's VOLUME lines, which Docker would make writable.
	volumes []string
	// fuseLayer is the folder of its only layer, if fuse-overlayfs stores it.
	fuseLayer string
	// isDefault goes by the name, as any image can carry our label.
	isDefault bool
}

// HasImage reports whether the daemon has the image.
func (e *Engine) HasImage(ctx context.Context, ref string) (bool, error) {
	_, err := e.client.ImageInspect(ctx, ref)
	switch {
	case errdefs.IsNotFound(err):
		return false, nil
	case err != nil:
		return false, e.failed("look for the image "+ref, err)
	}
	return true, nil
}

// ImportImage makes one of our default images from a tar stream of its root file system.
func (e *Engine) ImportImage(ctx context.Context, ref string, rootfs io.Reader, env []string) error {
	changes := []string{"LABEL " + labelImage + "=default"}
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		changes = append(changes, "ENV "+name+"="+strings.ReplaceAll(strconv.Quote(value), "$", `\$`))
	}
	progress, err := e.client.ImageImport(ctx, image.ImportSource{Source: rootfs, SourceName: "-"}, ref, image.ImportOptions{Changes: changes})
	if err == nil {
		err = awaitProgress(progress)
	}
	if err != nil {
		return e.failed("import the image "+ref, err)
	}
	e.images.forget(ref)
	return nil
}

// Image gives the image's digest and environment. It builds or pulls the image if it is missing.
func (e *Engine) Image(ctx context.Context, ref string) (digest string, env []string, err error) {
	info, err := e.image(ctx, ref)
	if err != nil {
		return "", nil, err
	}
	// An operator may have removed it since. While Docker is away, what is remembered stands.
	if present, err := e.HasImage(ctx, info.id); present || err != nil {
		return info.id, info.env, nil
	}
	e.images.forget(ref)
	info, err = e.image(ctx, ref)
	return info.id, info.env, err
}

// ExportImage writes the root file system of an image that Image has named, as a tar stream.
func (e *Engine) ExportImage(ctx context.Context, digest string, rootfsTar io.Writer) error {
	return e.withHelper(ctx, digest, nil, func(id string) error {
		rootfs, err := e.client.ContainerExport(ctx, id)
		if err == nil {
			_, err = io.Copy(rootfsTar, rootfs)
			err = errors.Join(err, rootfs.Close())
		}
		if err != nil {
			return e.failed("export the image "+digest, err)
		}
		return nil
	})
}

func (e *Engine) image(ctx context.Context, ref string) (imageInfo, error) {
	return e.images.get(ctx, ref, func() (imageInfo, error) {
		found, err := e.client.ImageInspect(ctx, ref)
		if errdefs.IsNotFound(err) {
			if err := e.buildOrPull(ctx, ref); err != nil {
				return imageInfo{}, fmt.Errorf("%w: %w", runtimes.ErrNoImage, err)
			}
			found, err = e.client.ImageInspect(ctx, ref)
		}
		if err != nil {
			return imageInfo{}, e.failed("inspect the image "+ref, err)
		}
		info := imageInfo{id: found.ID, isDefault: slices.Contains(e.config.CurrentImages, ref)}
		if found.Config != nil {
			info.env = found.Config.Env
			info.volumes = slices.Sorted(maps.Keys(found.Config.Volumes))
		}
		if found.GraphDriver.Name == "fuse-overlayfs" && len(found.RootFS.Layers) == 1 {
			info.fuseLayer = found.GraphDriver.Data["UpperDir"]
		}
		return info, nil
	})
}

func (e *Engine) buildOrPull(ctx context.Context, ref string) error {
	if e.config.BuildImage != nil {
		ours, err := e.config.BuildImage(ctx, ref)
		if err != nil {
			return fmt.Errorf("build the image %s: %w", ref, err)
		}
		if ours {
			return nil
		}
	}
	e.config.Log.Info("pulling an image", "image", ref)
	progress, err := e.client.ImagePull(ctx, ref, image.PullOptions{})
	if err == nil {
		err = awaitProgress(progress)
	}
	if err != nil {
		return e.failed(fmt.Sprintf("pull the image %s (if it needs a login, run `docker pull %[1]s` on this host)", ref), err)
	}
	return nil
}

// awaitProgress reads a progress stream to its end. Docker reports late failures only in there.
func awaitProgress(progress io.ReadCloser) error {
	defer func() { _ = progress.Close() }()
	for decoder := json.NewDecoder(progress); ; {
		var message struct{ Error string }
		switch err := decoder.Decode(&message); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case message.Error != "":
			return errors.New(message.Error)
		}
	}
}
