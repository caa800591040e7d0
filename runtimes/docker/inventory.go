package docker

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/volume"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// Resources lists the deployment's containers, cells and volumes, and the default images.
func (e *Engine) Resources(ctx context.Context) ([]runtimes.Resource, error) {
	// All containers are listed, because anyone's may use one of our images.
	containers, err := e.client.ContainerList(ctx, container.ListOptions{All: true})
	if err != nil {
		return nil, e.failed("list containers", err)
	}
	var resources []runtimes.Resource
	var spawners []container.Summary
	used := map[string]bool{}
	for _, found := range containers {
		used[found.ImageID] = true
		for _, mounted := range found.Mounts {
			used[mounted.Name], used[mounted.Source] = true, true
		}
		if deployment, labelled := found.Labels[labelDeployment]; labelled && deployment == e.config.Deployment {
			resources = append(resources, sandboxResource(found))
		}
		if deployment, labelled := found.Labels[labelSpawner]; labelled && deployment == e.config.Deployment {
			spawners = append(spawners, found)
		}
	}
	volumes, err := e.volumeResources(ctx, used)
	if err != nil {
		return nil, err
	}
	images, err := e.imageResources(ctx, used)
	if err != nil {
		return nil, err
	}
	return slices.Concat(resources, e.cellResources(ctx, spawners), volumes, e.socketDirResources(used), images), nil
}

func sandboxResource(found container.Summary) runtimes.Resource {
	name := found.ID
	if len(found.Names) > 0 {
		name = strings.TrimPrefix(found.Names[0], "/")
	}
	created := time.Unix(found.Created, 0)
	// On a busy host a start can take far longer than a janitor waits for its second look.
	starting := found.State == container.StateCreated && time.Since(created) < time.Minute
	return runtimes.Resource{
		Kind: runtimes.KindSandbox, ID: found.ID, Name: name, Created: created,
		InUse:    starting || found.State == container.StateRunning || found.State == container.StatePaused || found.Labels[labelHelper] != "",
		Deadline: deadlineOf(name, found.Labels, created),
	}
}

func (e *Engine) volumeResources(ctx context.Context, used map[string]bool) ([]runtimes.Resource, error) {
	ours := filters.NewArgs(filters.Arg("label", labelDeployment+"="+e.config.Deployment))
	list, err := e.client.VolumeList(ctx, volume.ListOptions{Filters: ours})
	if err != nil {
		return nil, e.failed("list volumes", err)
	}
	var resources []runtimes.Resource
	for _, found := range list.Volumes {
		created, err := time.Parse(time.RFC3339, found.CreatedAt)
		if err != nil {
			created = time.Now() // A volume of unknown age gets every grace period.
		}
		resources = append(resources, runtimes.Resource{
			Kind: runtimes.KindVolume, ID: found.Name, Name: found.Name, Created: created, InUse: used[found.Name],
		})
	}
	return resources, nil
}

func (e *Engine) imageResources(ctx context.Context, used map[string]bool) ([]runtimes.Resource, error) {
	list, err := e.client.ImageList(ctx, image.ListOptions{Filters: filters.NewArgs(filters.Arg("label", labelImage))})
	if err != nil {
		return nil, e.failed("list images", err)
	}
	var resources []runtimes.Resource
	for _, found := range list {
		name := found.ID
		if len(found.RepoTags) > 0 && found.RepoTags[0] != "<none>:<none>" {
			name = found.RepoTags[0]
		}
		// With no name to go by, ours are told by being imported: they have neither a parent nor a registry's digest.
		// A tag must decide alone, as the containerd store gives every tagged image a digest.
		foreign := name == found.ID && (found.ParentID != "" || slices.ContainsFunc(found.RepoDigests, isPulled))
		resources = append(resources, runtimes.Resource{
			Kind: runtimes.KindImage, ID: found.ID, Name: name, Created: time.Unix(found.Created, 0),
			InUse: used[found.ID] || foreign || !e.superseded(name, found.RepoTags),
		})
	}
	return resources, nil
}

func isPulled(digest string) bool { return !strings.HasPrefix(digest, "<none>") }

// superseded is true of an image that has lost its name, or has only older tags of a current image's
// name. An operator's image that is built on one of ours inherits the label, but has another name.
func (e *Engine) superseded(name string, tags []string) bool {
	if len(e.config.CurrentImages) == 0 {
		return false
	}
	if strings.HasPrefix(name, "sha256:") {
		return true
	}
	for _, tag := range tags {
		repository := tag[:strings.LastIndex(tag, ":")+1]
		hasSuccessor := slices.ContainsFunc(e.config.CurrentImages, func(current string) bool { return strings.HasPrefix(current, repository) })
		if !hasSuccessor || slices.Contains(e.config.CurrentImages, tag) {
			return false
		}
	}
	return true
}

// Remove kills and removes a sandbox. It refuses a volume or an image that has come into use, with runtimes.ErrInUse.
func (e *Engine) Remove(ctx context.Context, resource runtimes.Resource) error {
	var err error
	switch resource.Kind {
	case runtimes.KindSandbox:
		if spawnerID, name, isCell := strings.Cut(resource.ID, "/"); isCell {
			return e.removeCell(ctx, spawnerID, name)
		}
		return e.removeContainer(ctx, resource.ID)
	case runtimes.KindVolume:
		if e.isSocketDir(resource.ID) {
			return os.RemoveAll(resource.ID)
		}
		err = e.client.VolumeRemove(ctx, resource.ID, false)
	case runtimes.KindImage:
		_, err = e.client.ImageRemove(ctx, resource.ID, image.RemoveOptions{PruneChildren: true})
	default:
		return fmt.Errorf("remove %s: Docker holds no resources of the kind %q", resource.Name, resource.Kind)
	}
	return e.removal(resource.Kind, resource.Name, err)
}

// removal judges Docker's answer to the removal of a volume or an image.
func (e *Engine) removal(kind runtimes.ResourceKind, name string, err error) error {
	if err == nil || errdefs.IsNotFound(err) {
		return nil
	}
	if errdefs.IsConflict(err) {
		err = runtimes.ErrInUse
	}
	return e.failed(fmt.Sprintf("remove the %s %s", kind, name), err)
}

// removeContainer returns once the container is gone, whoever removes it.
func (e *Engine) removeContainer(ctx context.Context, id string) error {
	var err error
	// A conflict means that its removal is already in progress. If ctx ends first, err holds that conflict.
	_ = poll.Every(ctx, 20*time.Millisecond, func() (bool, error) {
		err = e.client.ContainerRemove(ctx, id, container.RemoveOptions{Force: true, RemoveVolumes: true})
		return !errdefs.IsConflict(err), nil
	})
	if err != nil && !errdefs.IsNotFound(err) {
		return e.failed("remove the container "+id, err)
	}
	return nil
}
