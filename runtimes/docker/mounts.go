package docker

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/docker/docker/api/types/mount"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// mounts gives a sandbox's mounts, and for each volume the path of the file that shows it to be complete.
func (e *Engine) mounts(ctx context.Context, image imageInfo, spec runtimes.Spec) (mounts []mount.Mount, expect []string, err error) {
	base, err := e.guestMounts.get(ctx, image.id, func() (guestMounts, error) { return e.makeGuestMounts(ctx, image) })
	if err != nil {
		return nil, nil, err
	}
	mounts = slices.Clone(base)
	for _, shared := range spec.Mounts {
		// Not recursive, because mounts below the folder would stay writable.
		mounts = append(mounts, mount.Mount{
			Type: mount.TypeBind, Source: shared.Source, Target: shared.Target, ReadOnly: true, BindOptions: &mount.BindOptions{NonRecursive: true},
		})
	}
	contents := map[string]volumeContent{}
	for _, dir := range imageVolumes(image, spec) {
		contents[dir] = volumeContent{key: image.id + dir, imageID: image.id, imagePath: dir}
	}
	for _, cache := range spec.Caches {
		contents[path.Join(runtimes.CachesDir, cache.Name)] = volumeContent{
			key: "cache:" + cache.Name + "@" + cache.Version, imageID: image.id,
			write: func(archive *tar.Writer) error { return copyCache(ctx, archive, cache) },
		}
	}
	for target, content := range contents {
		filled, err := e.volume(ctx, content)
		if err != nil {
			return nil, nil, fmt.Errorf("prepare %s: %w", target, err)
		}
		mounts = append(mounts, e.volumeMount(filled.name, target))
		// In a root of the cell's own, an image's volume is a folder like any other.
		if content.imagePath == "" || !ownsRoot(spec) {
			expect = append(expect, path.Join(target, completeMark))
		}
	}
	return mounts, expect, nil
}

// imageVolumes are the image's VOLUME lines, for which Docker would make writable volumes with no
// size limit. Sandboxes get a read-only copy instead.
func imageVolumes(image imageInfo, spec runtimes.Spec) []string {
	var folders []string
	for _, dir := range image.volumes {
		dir = path.Join("/", dir)
		_, isTmpfs := guest.Tmpfs(spec.Size)[dir]
		if !isTmpfs && !slices.ContainsFunc(spec.Mounts, func(shared runtimes.Mount) bool { return path.Clean(shared.Target) == dir }) {
			folders = append(folders, dir)
		}
	}
	return folders
}

func copyCache(ctx context.Context, to *tar.Writer, cache runtimes.Cache) error {
	content, err := cache.Open(ctx)
	if err != nil {
		return err
	}
	return errors.Join(tree.CopyReadable(to, content), content.Close())
}
