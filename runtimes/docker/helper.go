package docker

import (
	"context"
	"errors"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
)

const (
	helperMaxAge   = time.Hour
	cleanUpTimeout = 30 * time.Second
)

// withHelper lends a container that is never started: Docker copies files only to and from containers.
func (e *Engine) withHelper(ctx context.Context, imageID string, mounts []mount.Mount, use func(id string) error) error {
	name := newContainerName()
	_, err := e.client.ContainerCreate(ctx,
		&container.Config{Image: imageID, Entrypoint: []string{"never-started"}, NetworkDisabled: true, Labels: e.helperLabels()},
		&container.HostConfig{Mounts: mounts, NetworkMode: "none"}, nil, nil, name)
	if err != nil {
		err = e.failed("create a helper container", err)
	} else {
		err = use(name)
	}
	return errors.Join(err, e.discard(ctx, name))
}

// discard removes a container even if ctx has ended.
func (e *Engine) discard(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	return e.removeContainer(ctx, id)
}
