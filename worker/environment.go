package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// Images pulls an image if the host lacks it. One that does not exist is a runtimes.ErrBadImage.
type Images interface {
	DescribeImage(ctx context.Context, ref string) (runtimes.ImageConfig, error)
}

// errNoImage marks a failed pull that another try may mend.
var errNoImage = errors.New("its image could not be pulled")

// findEnvironment says where a job runs. What an image says of itself is left to describe.
func (a *admitter) findEnvironment(job jobs.Job) (plan.Environment, error) {
	if job.Template != "" {
		return plan.Environment{}, &jobs.InvalidError{Field: "template", Problem: fmt.Sprintf("%q is unknown in queue %q", job.Template, job.Queue)}
	}
	name := plan.FullImageName(job.Image)
	return plan.Environment{Image: name, Named: name}, nil
}

// planInImage plans a job again, now with its image's ENV and WORKDIR. It lasts as long as a pull.
func (a *admitter) planInImage(ctx context.Context, admitted *admitted) error {
	request := &admitted.request
	env, err := a.describe(ctx, plan.EnvironmentField(admitted.Job), request.Environment)
	if err != nil {
		return err
	}
	steps, err := plan.MakeIn(admitted.Job, a.offer, env)
	if err != nil {
		return err
	}
	steps.Storage, steps.CarriedEntries = request.Storage, request.CarriedEntries
	request.Plan = steps
	return nil
}

// describe waits until the host has the environment's image, pins it, and lays the environment's variables over the image's.
func (a *admitter) describe(ctx context.Context, field string, env plan.Environment) (plan.Environment, error) {
	if a.images == nil {
		return env, &jobs.InvalidError{Field: field, Problem: "this worker can pull no image"}
	}
	config, err := a.images.DescribeImage(ctx, env.Image)
	switch {
	case ctx.Err() != nil:
		return env, context.Cause(ctx)
	case errors.Is(err, runtimes.ErrBadImage):
		return env, &jobs.InvalidError{Field: field, Problem: err.Error()}
	case err != nil:
		return env, fmt.Errorf("%w: %w", errNoImage, err)
	}
	own := map[string]bool{}
	name := func(entry string) string { return strings.SplitN(entry, "=", 2)[0] }
	for _, entry := range env.Env {
		own[name(entry)] = true
	}
	below := slices.DeleteFunc(slices.Clone(config.Env), func(entry string) bool { return own[name(entry)] })
	env.Image, env.Env, env.Dir = config.Pinned, append(below, env.Env...), cmp.Or(env.Dir, config.Dir)
	return env, nil
}

// findStorage asks each runtime what it can give on this host.
func findStorage(ctx context.Context, offered []runtimes.Runtime, image string) (map[string]plan.StorageOffer, error) {
	image = cmp.Or(image, images.Ref("bash"))
	found := make([]plan.StorageOffer, len(offered))
	var group errgroup.Group
	for i, runtime := range offered {
		layering, ok := runtime.(runtimes.Layering)
		if !ok {
			continue
		}
		group.Go(func() error {
			layersErr := layering.CheckStorage(ctx, runtimes.Spec{Image: image, Storage: runtimes.Storage{WritableRoot: true}})
			diskErr := layering.CheckStorage(ctx, runtimes.Spec{Image: image, Storage: runtimes.Storage{OnDisk: true}})
			for _, err := range []error{layersErr, diskErr} {
				if err != nil && !errors.Is(err, runtimes.ErrNoStorage) {
					return fmt.Errorf("runtime %s: %w", runtime.Name(), err)
				}
			}
			if found[i] = (plan.StorageOffer{Layers: layersErr == nil, Disk: diskErr == nil}); layersErr != nil {
				found[i].Lacks = layersErr.Error()
			}
			return nil
		})
	}
	err := group.Wait()
	storage := map[string]plan.StorageOffer{}
	for i, runtime := range offered {
		storage[runtime.Name()] = found[i]
	}
	return storage, err
}
