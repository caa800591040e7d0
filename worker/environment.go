package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// Images pulls an image if the host lacks it. One that does not exist is a runtimes.ErrBadImage.
type Images interface {
	DescribeImage(ctx context.Context, ref string) (runtimes.ImageConfig, error)
}

// errNoImage marks a failed pull that another try may mend.
var errNoImage = errors.New("its image could not be pulled")

// findEnvironment says where a job runs, and from which stored files. What an image says of itself is left to describe.
func (a *admitter) findEnvironment(ctx context.Context, job jobs.Job, parent store.Workspace) (env plan.Environment, base store.Workspace, err error) {
	if len(parent.Environment) > 0 {
		if err := json.Unmarshal(parent.Environment, &env); err != nil {
			return env, base, badOrigin(job.From, "kept an environment that this worker cannot read: "+err.Error())
		}
	}
	inherits, err := a.offer().Inherits(job, env)
	switch base = parent; {
	case err != nil:
		return env, base, err
	case inherits:
	case job.Template != "":
		var files store.Workspace
		if env, files, err = a.findTemplate(ctx, job); err != nil {
			return env, base, err
		}
		if base.Root, base.TemplateBytes = files.Root, layers.Unpacked(files.Root); job.From == "" {
			base.Layers = files.Layers
		}
	default:
		name := plan.FullImageName(job.Image)
		env, base.Root, base.TemplateBytes = plan.Environment{Image: name, Named: name}, nil, 0
	}
	env.Image, env.Root = currentImage(env.Image), a.layers.Mountable(job.Queue, base.Root)
	return env, base, nil
}

// findTemplate answers alike for another queue's template and for none.
func (a *admitter) findTemplate(ctx context.Context, job jobs.Job) (plan.Environment, store.Workspace, error) {
	name, version := jobs.SplitTemplate(job.Template)
	found, err := a.store.Template(ctx, job.Queue, name, version)
	if errors.Is(err, store.ErrNotFound) {
		problem := fmt.Sprintf("%q is unknown in queue %q; `sandpit template list` shows its templates", job.Template, job.Queue)
		err = &jobs.InvalidError{Field: "template", Problem: problem}
	}
	env := plan.Environment{Image: found.Image, Named: found.Named, Template: found.Ref(), Env: found.Env, Dir: found.Dir}
	return env, store.Workspace{Root: found.Root, Layers: found.Workspace}, err
}

// currentImages spares each job the hashing of all recipes.
var currentImages = sync.OnceValue(images.Refs)

// currentImage gives this release's version of a default image, and any other as it is.
func currentImage(image string) string {
	if !plan.IsDefaultImage(image) {
		return image
	}
	name, _, _ := strings.Cut(image, ":")
	for _, ref := range currentImages() {
		if strings.HasPrefix(ref, name+":") {
			return ref
		}
	}
	return image
}

// planInImage plans a job again, now with its image's ENV and WORKDIR. It lasts as long as a pull.
func (a *admitter) planInImage(ctx context.Context, admitted *admitted) error {
	if admitted.template != nil {
		return a.describeBase(ctx, admitted)
	}
	request := &admitted.request
	env, err := a.describe(ctx, plan.EnvironmentField(admitted.Job), request.Environment)
	if err != nil {
		return err
	}
	steps, err := plan.MakeIn(admitted.Job, a.offer(), env)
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
			if found[i] = (plan.StorageOffer{Layers: layersErr == nil, Disk: layersErr == nil && diskErr == nil}); layersErr != nil {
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
