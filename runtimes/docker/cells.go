package docker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	dockerclient "github.com/docker/docker/client"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

// usualSize is what cells start with. A job under the default limits then needs no change but its CPU weight.
var usualSize = runtimes.Size{MemoryMB: runtimes.UsualMemoryMB, CPUs: 0.5, Pids: 128, DiskMB: 128, CarryMB: 1}

// imageOn is a key of Engine.cellsWork.
type imageOn struct{ runtime, image string }

func (r runtime) usesCells(image string) bool {
	works, tried := r.engine.cellsWork.Load(imageOn{r.name, image})
	return !r.engine.config.NoCells && (!tried || works == true)
}

// Yields is part of runtimes.Resizing.
func (r runtime) Yields() bool { return !r.engine.config.NoCells && !r.engine.anyRefused.Load() }

// Generalize is part of runtimes.Resizing.
func (r runtime) Generalize(spec runtimes.Spec) runtimes.Spec {
	if !r.usesCells(spec.Image) || spec.Memory != nil {
		return spec
	}
	asked := spec.Size
	spec.Size = usualSize
	// gVisor cannot resize a tmpfs of its own, and a disk can grow only so far.
	if spec.Storage.OnDisk || (r.name == runtimes.GVisor && !spec.Storage.Layered()) {
		spec.Size.DiskMB, spec.Size.CarryMB, spec.Size.CarryEntries = asked.DiskMB, asked.CarryMB, asked.CarryEntries
	}
	if r.name != runtimes.GVisor && !needsStore(spec) && spec.Ahead != nil && spec.Ahead.Interpreter == "python" {
		ahead := *spec.Ahead
		ahead.Queue, ahead.Preload = spec.Queue, slices.Compact(slices.Sorted(slices.Values(slices.Concat(ahead.Preload, spec.Imports))))
		spec.Ahead = &ahead
	}
	return spec
}

// enclose starts the sandbox in a cell, or in a container if cells are off or the host refuses them.
// A refusal has many forms, so it is known by this: no cell has ever started, two fail, and a container works.
func (r runtime) enclose(ctx context.Context, s *sandbox, made makings) error {
	if made.guest.Spec.Memory != nil {
		return r.restore(ctx, s, made)
	}
	if needsStore(made.guest.Spec) {
		return r.startStored(ctx, s, made)
	}
	key := imageOn{r.name, made.guest.Spec.Image}
	if !r.usesCells(key.image) {
		return r.startContainer(ctx, s, made)
	}
	err := r.startCell(ctx, s, made)
	_, tried := r.engine.cellsWork.Load(key)
	mayBeRefusal := func() bool {
		return err != nil && !tried && ctx.Err() == nil && !dockerclient.IsErrConnectionFailed(err) && !errors.Is(err, client.ErrIncomplete)
	}
	// The news of a spawner's death comes later than that of its cells'. The second try gets another.
	if mayBeRefusal() || errors.Is(err, errGivenUp) {
		err = r.startCell(ctx, s, made)
	}
	if err == nil {
		r.engine.cellsWork.Store(key, true)
	}
	if _, registered := made.daemon.Runtimes[runscName]; !mayBeRefusal() || (s.gvisor && !registered) {
		return err
	}
	if err := r.startContainer(ctx, s, made); err != nil {
		return err
	}
	if _, known := r.engine.cellsWork.LoadOrStore(key, false); !known {
		if r.engine.isOperators(key.image) {
			r.engine.anyRefused.Store(true)
		}
		r.engine.config.Log.Warn("this host refuses cells, so each sandbox gets a container of its own, which costs about 400 ms of CPU time for each job "+
			"and competes with running jobs; set SANDPIT_CELLS=off to accept that", "runtime", r.name, "image", key.image, "cause", err)
	}
	return nil
}

// cellEnclosure is a cell in one of the engine's spawners.
type cellEnclosure struct {
	spawner *spawner
	name    string
	// mounted is the room in a workspace inside gVisor, which cannot change. It is 0 for others.
	mounted runtimes.Size
	release func()
}

func (r runtime) startCell(ctx context.Context, s *sandbox, made makings) error {
	spawner, err := r.holdSpawner(ctx, made)
	if err != nil {
		return err
	}
	spec := made.guest.Spec
	c := &cellEnclosure{spawner: spawner, name: newName(), release: sync.OnceFunc(spawner.release)}
	request := cell.Request{
		Operation: cell.Create, Cell: c.name, Size: spec.Size, Spare: spec.Spare, Storage: r.cellStorage(made),
		Deadline: time.Now().Add(runtimes.MaxIdle + r.engine.config.LongestJob), Live: spec.Live,
	}
	if r.savesMemory(spec) {
		request.Makings = made.identify()
	}
	if spec.Memory != nil {
		request.Memory = spec.Memory.Key
	}
	if s.gvisor && !spec.Storage.Layered() {
		c.mounted = spec.Size
	} else if ahead := made.guest.WholeAhead(); !needsStore(spec) && mayForkFromOutside(ahead, made) {
		request.ForkServer = ahead
	}
	s.enclosure = c
	conn, reply, err := spawner.open(ctx, request)
	if err != nil && reply.Missing {
		var release func()
		if release, err = spawner.holdLayers(ctx, r.layers(made)); err == nil {
			conn, reply, err = spawner.open(ctx, request)
		}
		release()
	}
	if err == nil {
		made.guest.Limit, made.guest.Starved, made.guest.Forks = c.limit, c.starved, reply.Forks
		s.Client, err = client.Connect(ctx, conn, made.guest)
	}
	switch {
	case err == nil:
		return nil
	case reply.Stale:
		err = runtimes.ErrStaleMemory
	case spec.Memory != nil && errors.Is(err, client.ErrLost):
		err = explainRestore(err, s.inquest(ctx))
	default:
		err = s.explainLoss(ctx, err)
	}
	err = fmt.Errorf("start a cell: %w", err)
	cleanUp, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	_ = c.remove(cleanUp) // Or else the spawner does, once the cell has ended.
	c.release()
	if errors.Is(err, client.ErrIncomplete) {
		spawner.retire()
	}
	return err
}

// mayForkFromOutside is false unless Python's start reads only a default image: no other image, no cache and no mount.
// That server has the spawner's privileges.
func mayForkFromOutside(ahead *runtimes.Ahead, made makings) bool {
	spec := made.guest.Spec
	if ahead == nil || ahead.Interpreter != "python" || !made.image.isDefault {
		return false
	}
	var targets []string
	if len(spec.Caches) > 0 {
		targets = []string{runtimes.CachesDir}
	}
	for _, shared := range spec.Mounts {
		targets = append(targets, shared.Target)
	}
	named := strings.Join(slices.Concat(ahead.Argv, ahead.Env), " ")
	return !slices.ContainsFunc(targets, func(target string) bool {
		top, _, _ := strings.Cut(strings.TrimPrefix(target, "/"), "/")
		return strings.Contains(named, "/"+top) || slices.Contains([]string{"usr", "lib", "lib64", "etc", "bin", "tmp"}, top)
	})
}

func (c *cellEnclosure) id() string { return c.spawner.id + "/" + c.name }

func (c *cellEnclosure) ask(ctx context.Context, request cell.Request) (cell.Reply, error) {
	request.Cell = c.name
	return ask(ctx, c.spawner.dial, request)
}

func (c *cellEnclosure) limit(ctx context.Context, size runtimes.Size, used bool) error {
	if m := c.mounted; m.DiskMB > 0 && (size.DiskMB > m.DiskMB || size.DiskMB+size.CarryMB > m.DiskMB+m.CarryMB) {
		return runtimes.ErrFixedSize
	}
	ctx, cancel := context.WithTimeout(ctx, c.spawner.engine.patience)
	defer cancel()
	reply, err := c.ask(ctx, cell.Request{Operation: cell.Resize, Size: size, Used: used})
	if reply.NoRoom {
		return runtimes.ErrFixedSize
	}
	return err
}

func (c *cellEnclosure) setLimits(ctx context.Context, size runtimes.Size) (unsettled bool, err error) {
	reply, err := c.spawner.engine.askPatiently(ctx, c.spawner.dial, cell.Request{Operation: cell.SetLimits, Cell: c.name, Size: size})
	return reply.Unsettled, err
}

func (c *cellEnclosure) starved(ctx context.Context, watch runtimes.Watch) (time.Duration, error) {
	reply, err := c.ask(ctx, cell.Request{Operation: cell.WatchStep, Watch: watch})
	return reply.Starved, err
}

func (c *cellEnclosure) showDeadline(ctx context.Context, deadline time.Time) error {
	_, err := c.ask(ctx, cell.Request{Operation: cell.SetDeadline, Deadline: deadline})
	return err
}

func (c *cellEnclosure) ending(ctx context.Context) *ending {
	reply, err := c.ask(ctx, cell.Request{Operation: cell.Inspect, Wait: true})
	if err != nil {
		return nil
	}
	return &ending{exitCode: reply.State.ExitCode, oomKilled: reply.State.OutOfMemory, lastWords: reply.State.LastWords}
}

func (c *cellEnclosure) cpuUsed(ctx context.Context) (time.Duration, error) {
	reply, err := c.ask(ctx, cell.Request{Operation: cell.Inspect})
	if err != nil {
		return 0, err
	}
	return reply.State.CPU, nil
}

// remove succeeds once the spawner has gone, as it takes its cells with it.
func (c *cellEnclosure) remove(ctx context.Context) error {
	if _, err := c.ask(ctx, cell.Request{Operation: cell.Remove}); err != nil && !c.spawner.awaitEnd(ctx, err) {
		return fmt.Errorf("remove the cell %s: %w", c.name, err)
	}
	c.release()
	return nil
}
