package docker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"path"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	dockerclient "github.com/docker/docker/client"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

const (
	defaultLayerBudgetMB = 20 << 10
	// maxLayerBytes bounds what one layer, or one image, may unpack to.
	maxLayerBytes = 64 << 30
)

// needsStore reports whether only a spawner with the host's store of layers can make the sandbox.
func needsStore(spec runtimes.Spec) bool { return spec.Storage.Layered() || spec.User != "" }

// mountsStore reports whether the sandbox's spawner has that store, through which checkpoints go too.
func (r runtime) mountsStore(spec runtimes.Spec) bool { return needsStore(spec) || r.savesMemory(spec) }

// ownsRoot reports whether the sandbox's root is an overlay of its own. In the container's, no file belongs to a user of a cell.
func ownsRoot(spec runtimes.Spec) bool {
	return len(spec.Storage.Root) > 0 || spec.Storage.WritableRoot || spec.User != ""
}

// storeVolume is where a deployment's spawners on one host keep layers and disks.
func (e *Engine) storeVolume() string {
	return fmt.Sprintf("sandpit-layers-%.8x", sha256.Sum256([]byte(e.config.Deployment)))
}

// addStore gives a spawner what cells with a storage need, and no more than this kind does.
func (r runtime) addStore(spec runtimes.Spec, settings *cell.Config, host *container.HostConfig) {
	config := r.engine.config
	settings.Store = &cell.StoreConfig{BudgetMB: cmp.Or(config.LayerBudgetMB, defaultLayerBudgetMB)}
	for _, cache := range spec.Caches {
		settings.Store.Caches = append(settings.Store.Caches, path.Join(runtimes.CachesDir, cache.Name))
	}
	for _, shared := range spec.Mounts {
		settings.Store.Mounts = append(settings.Store.Mounts, shared.Target)
	}
	host.Mounts = append(host.Mounts, mount.Mount{
		Type: mount.TypeVolume, Source: r.engine.storeVolume(), Target: cell.StoreDir,
		VolumeOptions: &mount.VolumeOptions{NoCopy: true, Labels: map[string]string{labelLayers: config.Deployment}},
	})
	// An overlay copies files up with the rights of whoever mounted it.
	host.CapAdd = append(host.CapAdd, "CHOWN", "FOWNER", "FSETID", "SETFCAP")
	if r.name == runtimes.Docker {
		// No process can get rid of that, so the spawner sets it for each cell in which setuid programs must not work.
		host.SecurityOpt = slices.DeleteFunc(host.SecurityOpt, func(option string) bool { return option == "no-new-privileges" })
	}
	if spec.Storage.OnDisk {
		const loopControl, loopDevices = "c 10:237 rwm", "b 7:* rwm"
		host.CapAdd, host.DeviceCgroupRules = append(host.CapAdd, "MKNOD"), []string{loopControl, loopDevices}
	}
}

// hostLayer is a layer that a cell needs its host to have.
type hostLayer struct {
	tree  runtimes.Tree
	key   string
	write func(ctx context.Context, to io.Writer) error
}

// layers gives each tree's lowest first.
func (r runtime) layers(made makings) (all []hostLayer) {
	spec := made.guest.Spec
	// Docker's mount of an image cannot be given other owners. gVisor needs none.
	if ownsRoot(spec) && r.name == runtimes.Docker {
		all = append(all, hostLayer{runtimes.TreeRoot, fmt.Sprintf("%x", sha256.Sum256([]byte("image "+made.image.id))),
			func(ctx context.Context, to io.Writer) error { return r.engine.ExportImage(ctx, made.image.id, to) }})
	}
	add := func(tree runtimes.Tree, layers []runtimes.Layer) {
		for _, layer := range layers {
			all = append(all, hostLayer{tree, layer.Key, func(ctx context.Context, to io.Writer) error {
				content, err := layer.Open(ctx)
				if err != nil {
					return err
				}
				_, err = io.Copy(to, content)
				return errors.Join(err, content.Close())
			}})
		}
	}
	add(runtimes.TreeRoot, spec.Storage.Root)
	add(runtimes.TreeWorkspace, spec.Storage.Workspace)
	if spec.Memory != nil {
		add(cell.TreeMemory, []runtimes.Layer{*spec.Memory})
	}
	return all
}

// cellStorage is nil for a plain cell.
func (r runtime) cellStorage(made makings) *cell.Storage {
	spec := made.guest.Spec
	if !needsStore(spec) {
		return nil
	}
	storage := &cell.Storage{
		OwnRoot: ownsRoot(spec), Layered: spec.Storage.Layered(), WritableRoot: spec.Storage.WritableRoot, RootTmp: spec.Storage.RootTmp && spec.Storage.WritableRoot,
		OnDisk: spec.Storage.OnDisk, User: spec.User, SharedUser: made.sharesUser(),
	}
	for _, layer := range r.layers(made) {
		switch layer.tree {
		case runtimes.TreeRoot:
			storage.Root = append(storage.Root, layer.key)
		case runtimes.TreeWorkspace:
			storage.Workspace = append(storage.Workspace, layer.key)
		}
	}
	return storage
}

// holdLayers has the host unpack those that it lacks, and keep them all until release, which is never nil.
func (s *spawner) holdLayers(ctx context.Context, layers []hostLayer) (release func(), err error) {
	var held []net.Conn
	release = func() {
		for _, conn := range held {
			_ = conn.Close()
		}
	}
	for _, layer := range layers {
		// No patience applies, as another worker may be unpacking it.
		conn, reply, err := exchange(ctx, s.dial, cell.Request{Operation: cell.Hold, Tree: layer.tree, Layer: layer.key, MaxBytes: maxLayerBytes})
		if err == nil {
			if held = append(held, conn); reply.Missing {
				err = sendLayer(ctx, conn, layer)
			}
		}
		if err != nil {
			return release, fmt.Errorf("prepare a layer of the %s: %w", layer.tree, err)
		}
	}
	return release, nil
}

// sendLayer reads the reply meanwhile, as a refusal can come before the end.
func sendLayer(ctx context.Context, conn net.Conn, layer hostLayer) error {
	sending, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	unwatch := context.AfterFunc(sending, func() { _ = conn.Close() })
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if err := cell.WriteBody(conn, func(body io.Writer) error { return layer.write(sending, body) }); err != nil {
			stop(err)
		}
	}()
	var reply cell.Reply
	if err := cell.Receive(conn, &reply); err != nil {
		stop(fmt.Errorf("the spawner was lost: %w", err))
	} else if reply.Error != "" {
		stop(fmt.Errorf("%w: %s", errAnswered, client.Printable(reply.Error)))
	}
	<-sent
	unwatch()
	return context.Cause(sending)
}

// Prepare is part of runtimes.Layering.
func (r runtime) Prepare(ctx context.Context, spec runtimes.Spec) error {
	if !needsStore(spec) {
		return nil
	}
	if err := r.CheckStorage(ctx, spec); err != nil {
		return err
	}
	return r.withSpawner(ctx, spec, func(s *spawner, made makings) error {
		release, err := s.holdLayers(ctx, r.layers(made))
		release()
		return err
	})
}

func (r runtime) withSpawner(ctx context.Context, spec runtimes.Spec, use func(*spawner, makings) error) error {
	return r.afresh(func() error {
		made, err := r.gather(ctx, spec)
		if err != nil {
			return err
		}
		s, err := r.holdSpawner(ctx, made)
		if err != nil {
			return fmt.Errorf("%w: %w", errNoSpawner, err)
		}
		defer s.release()
		return use(s, made)
	})
}

var errNoSpawner = errors.New("start a spawner")

// refuseStorage gives the reasons that need no look at the host.
func (r runtime) refuseStorage(spec runtimes.Spec) error {
	switch {
	case r.engine.config.NoCells:
		return fmt.Errorf("%w: that needs cells, which SANDPIT_CELLS turns off", runtimes.ErrNoStorage)
	case !r.usesCells(spec.Image):
		return fmt.Errorf("%w: that needs cells, which this host refuses", runtimes.ErrNoStorage)
	case max(len(spec.Storage.Root), len(spec.Storage.Workspace)) > runtimes.MaxLayers:
		return fmt.Errorf("%w: a tree has at most %d layers", runtimes.ErrNoStorage, runtimes.MaxLayers)
	}
	return nil
}

// CheckStorage is part of runtimes.Layering. Each trial costs a container, so on most hosts one with a disk answers for all.
func (r runtime) CheckStorage(ctx context.Context, spec runtimes.Spec) error {
	if !needsStore(spec) {
		return nil
	}
	if err := r.refuseStorage(spec); err != nil {
		return err
	}
	err := r.tryStorage(ctx, spec.Image, true)
	if errors.Is(err, runtimes.ErrNoStorage) && !spec.Storage.OnDisk {
		return r.tryStorage(ctx, spec.Image, false)
	}
	return err
}

// tryStorage remembers the kernel's answer, which is the same for every image and runtime.
func (r runtime) tryStorage(ctx context.Context, image string, onDisk bool) error {
	refusal, err := r.engine.storageChecks.get(ctx, fmt.Sprint(onDisk), func() (error, error) {
		spec := runtimes.Spec{Image: image, Storage: runtimes.Storage{WritableRoot: true, OnDisk: onDisk}}
		var used *spawner
		try := func() error {
			return r.withSpawner(ctx, spec, func(s *spawner, made makings) error {
				used = s
				_, err := r.engine.askPatiently(ctx, s.dial, cell.Request{Operation: cell.Check, Size: runtimes.Size{DiskMB: 1}, Storage: r.cellStorage(made)})
				return err
			})
		}
		mayBeRefusal := func(err error) bool {
			return (errors.Is(err, errAnswered) || errors.Is(err, errNoSpawner)) && ctx.Err() == nil && !dockerclient.IsErrConnectionFailed(err)
		}
		// A refusal has many forms, so it is known by coming twice.
		err := try()
		if err != nil {
			err = try()
		}
		if used != nil {
			used.stopIfIdle()
		}
		// What a job's image does must not be held against the host.
		if mayBeRefusal(err) && r.engine.isOperators(image) {
			return fmt.Errorf("%w: this host refuses it: %s", runtimes.ErrNoStorage, strings.TrimPrefix(err.Error(), errAnswered.Error()+": ")), nil
		}
		return nil, err
	})
	return cmp.Or(err, refusal)
}

// startStored never falls back on a container.
func (r runtime) startStored(ctx context.Context, s *sandbox, made makings) error {
	if err := r.refuseStorage(made.guest.Spec); err != nil {
		return err
	}
	err := r.startCell(ctx, s, made)
	if errors.Is(err, errGivenUp) {
		err = r.startCell(ctx, s, made)
	}
	if _, badUser := errors.AsType[*runtimes.UserError](err); err != nil && !badUser {
		r.tryPlainCell(ctx, made.guest.Spec.Image)
		if refusal := r.CheckStorage(ctx, made.guest.Spec); errors.Is(refusal, runtimes.ErrNoStorage) {
			return refusal
		}
	}
	return err
}

// tryPlainCell finds out whether the host refuses all cells, unless that is known. The caller has an error of its own to report.
func (r runtime) tryPlainCell(ctx context.Context, image string) {
	if _, tried := r.engine.cellsWork.Load(imageOn{r.name, image}); tried {
		return
	}
	if plain, err := r.start(ctx, runtimes.Spec{Image: image, Size: usualSize}); err == nil {
		_ = plain.Destroy(context.WithoutCancel(ctx))
	}
}

// layeredSandbox is a cell whose storage is layered.
type layeredSandbox struct {
	*sandbox
	cell    *cellEnclosure
	storage runtimes.Storage
}

// Exec gives no outcome that rests on a disk which has lost a write.
func (s layeredSandbox) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	outcome, err := s.sandbox.Exec(ctx, exec)
	if err == nil && s.storage.OnDisk {
		checking, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.cell.spawner.engine.patience)
		defer cancel()
		_, err = s.cell.ask(checking, cell.Request{Operation: cell.CheckCell})
	}
	return outcome, err
}

// Changes is part of runtimes.Changing.
func (s layeredSandbox) Changes(ctx context.Context, tree runtimes.Tree, to io.Writer, maxBytes int64) error {
	if tree == runtimes.TreeRoot && !s.storage.WritableRoot {
		const emptyArchive = 1 << 10
		_, err := to.Write(make([]byte, emptyArchive))
		return err
	}
	conn, err := s.cell.spawner.dial(ctx)
	if err != nil {
		return fmt.Errorf("reach the spawner: %w", err)
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	err = cell.Send(conn, cell.Request{Operation: cell.Changes, Cell: s.cell.name, Tree: tree, MaxBytes: maxBytes})
	body := cell.ReadBody(conn)
	if err == nil {
		_, err = io.Copy(to, io.LimitReader(body, maxBytes))
	}
	var reply cell.Reply
	if err == nil {
		if more, _ := io.CopyN(io.Discard, body, 1); more > 0 {
			return runtimes.ErrTooLarge
		}
		err = cell.Receive(conn, &reply)
	}
	switch {
	case err != nil:
		return fmt.Errorf("read the changes: %w", cmp.Or(ctx.Err(), err))
	case reply.Problem != "":
		return &runtimes.ExportError{Problem: client.Printable(reply.Problem)}
	case reply.NoRoom:
		return runtimes.ErrTooLarge
	case reply.Error != "":
		return errors.New(client.Printable(reply.Error))
	}
	return nil
}
