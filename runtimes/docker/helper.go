package docker

import (
	"context"
	"errors"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
)

const (
	helperMaxAge = time.Hour
	// createTimeout allows for Docker copying a large folder of the image into a volume.
	createTimeout  = 5 * time.Minute
	cleanUpTimeout = 30 * time.Second
)

// withHelper calls use with a container that is never started, as Docker copies files only to and from containers.
func (e *Engine) withHelper(ctx context.Context, imageID string, mounts []mount.Mount, use func(id string) error) error {
	id, err := e.create(ctx, newName(),
		&container.Config{Image: imageID, Entrypoint: []string{"never-started"}, NetworkDisabled: true, Labels: e.helperLabels()},
		&container.HostConfig{Mounts: mounts, NetworkMode: "none"})
	if err != nil {
		return err
	}
	return errors.Join(use(id), e.discard(ctx, id))
}

// discard removes a container even if ctx has ended.
func (e *Engine) discard(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	return e.removeContainer(ctx, id)
}
