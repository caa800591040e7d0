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
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/mount"

	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// guestMounts add to an image what every sandbox needs: the guest, and the files of /etc that the image lacks.
type guestMounts []mount.Mount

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

func (e *Engine) makeGuestMounts(ctx context.Context, image imageInfo) (guestMounts, error) {
	digest, err := e.checkGuest(ctx)
	if err != nil {
		return nil, err
	}
	files, hasUsr, err := e.inspectImageFiles(ctx, image)
	if err != nil {
		return nil, err
	}
	var made guestMounts
	if image.fuseLayer != "" && hasUsr {
		// Through fuse-overlayfs, each container would read /usr anew into a page cache of its own.
		made = guestMounts{{Type: mount.TypeBind, Source: path.Join(image.fuseLayer, "usr"), Target: "/usr", ReadOnly: true}}
	}
	filled, err := e.volume(ctx, volumeContent{
		key: fmt.Sprintf("guest:%x", sha256.Sum256(fmt.Appendf(nil, "%s %q", digest, files))), imageID: image.id,
		write: func(archive *tar.Writer) error {
			binary, err := os.ReadFile(e.config.GuestPath)
			for name, content := range files {
				err = errors.Join(err, addFile(archive, name, 0o644, []byte(content)))
			}
			return errors.Join(err, addFile(archive, path.Base(guest.Path), 0o755, binary))
		},
	})
	if err != nil {
		return nil, fmt.Errorf("prepare the guest: %w", err)
	}
	made = append(made, e.volumeMount(filled.name, path.Dir(guest.Path)))
	for name := range files {
		// Before Engine 26 a volume can only be mounted whole. A bind also fails if the volume is gone.
		made = append(made, mount.Mount{Type: mount.TypeBind, Source: path.Join(filled.hostPath, name), Target: "/etc/" + name, ReadOnly: true})
	}
	return made, nil
}

// inspectImageFiles gives the files of /etc that must be replaced, and whether /usr is a folder.
// Looking into an image costs more than starting a sandbox, so a default one is taken as it was built.
func (e *Engine) inspectImageFiles(ctx context.Context, image imageInfo) (files map[string]string, hasUsr bool, err error) {
	files = map[string]string{"hosts": guest.Hosts} // With its network disabled, Docker leaves that empty.
	if image.isDefault {
		return files, true, nil
	}
	err = e.withHelper(ctx, image.id, nil, func(id string) error {
		usr, err := e.client.ContainerStatPath(ctx, id, "/usr")
		hasUsr = err == nil && usr.Mode.IsDir()
		for name, complete := range map[string]func(string) string{"passwd": guest.Passwd, "group": guest.Group} {
			original, err := e.readFile(ctx, id, "/etc/"+name)
			if err != nil {
				return e.failed("read the image's /etc/"+name, err)
			}
			if completed := complete(original); completed != original {
				files[name] = completed
			}
		}
		return nil
	})
	return files, hasUsr, err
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
