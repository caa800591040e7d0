package docker

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/mount"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

const guestPath = "/.sandpit/sandpit-guest"

// kit is what turns one image into a sandbox: the guest, and the files of /etc that the image lacks.
type kit []mount.Mount

// mounts also gives the paths that show each volume to be complete.
func (e *Engine) mounts(ctx context.Context, image imageInfo, spec runtimes.Spec) (mounts []mount.Mount, expect []string, err error) {
	base, err := e.kits.get(ctx, image.id, func() (kit, error) { return e.makeKit(ctx, image) })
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
		mounts, expect = append(mounts, e.volumeMount(filled.name, target)), append(expect, path.Join(target, completeMark))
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

// checkGuest gives the digest of a guest binary that is fit for use.
func (e *Engine) checkGuest(ctx context.Context) (string, error) {
	return e.guestDigest.get(ctx, "", func() (string, error) {
		if err := guest.CheckBinary(e.config.GuestPath); err != nil {
			return "", err
		}
		binary, err := os.ReadFile(e.config.GuestPath)
		return fmt.Sprintf("%x", sha256.Sum256(binary)), err
	})
}

func (e *Engine) makeKit(ctx context.Context, image imageInfo) (kit, error) {
	digest, err := e.checkGuest(ctx)
	if err != nil {
		return nil, err
	}
	var made kit
	var files map[string]string
	err = e.withHelper(ctx, image.id, nil, func(id string) (err error) {
		made = e.bypassFUSE(ctx, id, image)
		files, err = e.etcFiles(ctx, id)
		return err
	})
	if err != nil {
		return nil, err
	}
	filled, err := e.volume(ctx, volumeContent{
		key: fmt.Sprintf("guest:%x", sha256.Sum256(fmt.Appendf(nil, "%s %q", digest, files))), imageID: image.id,
		write: func(archive *tar.Writer) error {
			binary, err := os.ReadFile(e.config.GuestPath)
			for name, content := range files {
				err = errors.Join(err, addFile(archive, name, 0o644, []byte(content)))
			}
			return errors.Join(err, addFile(archive, path.Base(guestPath), 0o755, binary))
		},
	})
	if err != nil {
		return nil, fmt.Errorf("prepare the guest: %w", err)
	}
	made = append(made, e.volumeMount(filled.name, path.Dir(guestPath)))
	for name := range files {
		// Before Engine 26 a volume can only be mounted whole. A bind also fails if the volume is gone.
		made = append(made, mount.Mount{Type: mount.TypeBind, Source: path.Join(filled.hostPath, name), Target: "/etc/" + name, ReadOnly: true})
	}
	return made, nil
}

// etcFiles gives the files of /etc that must be replaced. With its network disabled, Docker leaves hosts empty.
func (e *Engine) etcFiles(ctx context.Context, helperID string) (map[string]string, error) {
	files := map[string]string{"hosts": guest.Hosts}
	for name, complete := range map[string]func(string) string{"passwd": guest.Passwd, "group": guest.Group} {
		original, err := e.readFile(ctx, helperID, "/etc/"+name)
		if err != nil {
			return nil, e.failed("read the image's /etc/"+name, err)
		}
		if completed := complete(original); completed != original {
			files[name] = completed
		}
	}
	return files, nil
}

// bypassFUSE mounts /usr straight from the image's only layer. Through fuse-overlayfs, each
// container would read it anew into a page cache of its own.
func (e *Engine) bypassFUSE(ctx context.Context, helperID string, image imageInfo) []mount.Mount {
	if image.fuseLayer == "" {
		return nil
	}
	if usr, err := e.client.ContainerStatPath(ctx, helperID, "/usr"); err != nil || !usr.Mode.IsDir() {
		return nil
	}
	return []mount.Mount{{Type: mount.TypeBind, Source: path.Join(image.fuseLayer, "usr"), Target: "/usr", ReadOnly: true}}
}

// readFile gives nothing for what is missing or is not a regular file.
func (e *Engine) readFile(ctx context.Context, id, name string) (string, error) {
	const maxBytes = 1 << 20
	archive, _, err := e.client.CopyFromContainer(ctx, id, name)
	if errdefs.IsNotFound(err) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	defer func() { _ = archive.Close() }()
	entries := tar.NewReader(archive)
	if _, err := entries.Next(); err != nil {
		return "", err
	}
	var content strings.Builder
	_, err = io.Copy(&content, io.LimitReader(entries, maxBytes))
	return content.String(), err
}
