package microvm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Resources lists the deployment's machines, and as images the disks and kernels that a host's deployments share.
func (r *Runtime) Resources(context.Context) ([]runtimes.Resource, error) {
	listed, err := os.ReadDir(r.recordsDir())
	if errors.Is(err, fs.ErrPermission) {
		return nil, nil // Only root starts machines, so they are those of another user's workers.
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list microVMs: %w", err)
	}
	var resources []runtimes.Resource
	for _, found := range listed {
		if !strings.HasPrefix(found.Name(), r.idPrefix()) {
			continue
		}
		resource, err := r.record(found.Name()).resource()
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("list microVMs: %w", err)
		}
		resources = append(resources, resource)
	}
	entries, err := r.cache.Entries()
	if err != nil {
		return nil, fmt.Errorf("list microVM disks: %w", err)
	}
	for _, entry := range entries {
		resources = append(resources, runtimes.Resource{
			Kind: runtimes.KindImage, ID: entry.Name, Name: entry.Name, Created: entry.LastUsed, InUse: entry.Needed,
		})
	}
	return resources, nil
}

// Remove kills and removes a machine, or removes a cached file. Machines that use the file keep it.
func (r *Runtime) Remove(ctx context.Context, resource runtimes.Resource) error {
	var err error
	switch {
	case resource.Kind == runtimes.KindSandbox && strings.HasPrefix(resource.ID, r.idPrefix()) && !strings.Contains(resource.ID, "/"):
		err = r.record(resource.ID).remove(ctx)
	case resource.Kind == runtimes.KindImage:
		err = r.cache.Remove(resource.ID)
	default:
		err = errors.New("it is not one of this deployment's microVMs")
	}
	if err != nil {
		return fmt.Errorf("remove the %s %s: %w", resource.Kind, resource.Name, err)
	}
	return nil
}
