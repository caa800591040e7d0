package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// maxJobImages is how many names of images the engine remembers things about.
	maxJobImages = 1024
	// With manySpawners, a new image ends those that are idle at once.
	manySpawners = 32
)

type imageInfo struct {
	id, pinned string
	env        []string
	dir        string
	// expires is zero for the operator's images.
	expires time.Time
	// volumes are the paths of the image's VOLUME lines, which Docker would make writable.
	volumes []string
	// fuseLayer is the folder of its only layer, if fuse-overlayfs stores it.
	fuseLayer string
	// isDefault goes by the name, as any image can carry our label.
	isDefault bool
}

// HasImage reports whether the daemon has the image.
func (e *Engine) HasImage(ctx context.Context, ref string) (bool, error) {
	_, err := e.client.ImageInspect(ctx, ref)
	switch {
	case errdefs.IsNotFound(err):
		return false, nil
	case err != nil:
		return false, e.failed("look for the image "+ref, err)
	}
	return true, nil
}

// ImportImage makes one of our default images from a tar stream of its root file system.
func (e *Engine) ImportImage(ctx context.Context, ref string, rootfs io.Reader, env []string) error {
	changes := []string{"LABEL " + labelImage + "=default"}
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		changes = append(changes, "ENV "+name+"="+strings.ReplaceAll(strconv.Quote(value), "$", `\$`))
	}
	progress, err := e.client.ImageImport(ctx, image.ImportSource{Source: rootfs, SourceName: "-"}, ref, image.ImportOptions{Changes: changes})
	if err == nil {
		err = awaitProgress(progress, math.MaxInt64)
	}
	if err != nil {
		return e.failed("import the image "+ref, err)
	}
	e.images.forget(ref)
	return nil
}

// Image gives the image's digest and environment. It builds or pulls the image if it is missing.
func (e *Engine) Image(ctx context.Context, ref string) (digest string, env []string, err error) {
	info, err := e.image(ctx, ref)
	if err != nil {
		return "", nil, err
	}
	// An operator may have removed it since. While Docker is away, what is remembered stands.
	if present, err := e.HasImage(ctx, info.id); present || err != nil {
		return info.id, info.env, nil
	}
	e.images.forget(ref)
	info, err = e.image(ctx, ref)
	return info.id, info.env, err
}

// ExportImage writes the root file system of an image that Image has named, as a tar stream whose names begin with "./".
func (e *Engine) ExportImage(ctx context.Context, digest string, rootfsTar io.Writer) error {
	return e.withHelper(ctx, digest, nil, func(id string) error {
		// After ContainerExport, some releases keep the container's mount and so the image's files for good (moby/moby#48516).
		rootfs, _, err := e.client.CopyFromContainer(ctx, id, "/.")
		if err == nil {
			_, err = io.Copy(rootfsTar, rootfs)
			err = errors.Join(err, rootfs.Close())
		}
		if err != nil {
			return e.failed("export the image "+digest, err)
		}
		return nil
	})
}

// DescribeImage builds or pulls the image if it is missing, and counts as a use of it.
// Its error is runtimes.ErrBadImage if the name or the image is to blame, and is fit for a job's result.
func (e *Engine) DescribeImage(ctx context.Context, ref string) (runtimes.ImageConfig, error) {
	if _, err := parseName(ref); err != nil {
		return runtimes.ImageConfig{}, fmt.Errorf("%w: %w", runtimes.ErrNoImage, err)
	}
	info, err := e.image(ctx, ref)
	if err == nil && !e.isOperators(ref) {
		err = e.vet(ctx, ref, info)
	}
	return runtimes.ImageConfig{Pinned: info.pinned, ID: info.id, Env: slices.Clone(info.env), Dir: info.dir}, err
}

// image looks again from time to time at one that a job has brought. That tells janitors of its use, and notices a removal or a new tag.
func (e *Engine) image(ctx context.Context, ref string) (imageInfo, error) {
	look := func() (imageInfo, error) { return e.findImage(ctx, ref) }
	info, err := e.images.get(ctx, ref, look)
	isOld := func(info imageInfo) bool { return !info.expires.IsZero() && time.Now().After(info.expires) }
	if err == nil && isOld(info) {
		e.images.forgetIf(func(_ string, info imageInfo) bool { return isOld(info) })
		return e.images.get(ctx, ref, look)
	}
	return info, err
}

func (e *Engine) findImage(ctx context.Context, ref string) (imageInfo, error) {
	found, err := e.client.ImageInspect(ctx, ref)
	if errdefs.IsNotFound(err) {
		if err := e.buildOrPull(ctx, ref); err != nil {
			return imageInfo{}, fmt.Errorf("%w: %w", runtimes.ErrNoImage, err)
		}
		found, err = e.client.ImageInspect(ctx, ref)
	}
	if err != nil {
		return imageInfo{}, e.failed("inspect the image "+ref, err)
	}
	info := imageInfo{id: found.ID, pinned: ref, isDefault: slices.Contains(e.config.CurrentImages, ref)}
	if found.Config != nil {
		info.env, info.dir = found.Config.Env, found.Config.WorkingDir
		info.volumes = slices.Sorted(maps.Keys(found.Config.Volumes))
	}
	if found.GraphDriver.Name == "fuse-overlayfs" && len(found.RootFS.Layers) == 1 {
		info.fuseLayer = found.GraphDriver.Data["UpperDir"]
	}
	if !info.isDefault {
		info.pinned = pin(ref, found.RepoDigests)
	}
	if !e.isOperators(ref) {
		e.markUse(ctx, found)
		e.makeRoomFor(ref)
		info.expires = time.Now().Add(e.recheck)
	}
	return info, nil
}

// pin takes no digest of another repository, which a job might not be allowed, or another host not be able to pull.
func pin(ref string, digests []string) string {
	asked, err := parseName(ref)
	if _, isPinned := asked.(reference.Digested); err != nil || isPinned {
		return ref
	}
	for _, digest := range slices.Sorted(slices.Values(digests)) {
		if pinned, err := parseName(digest); err == nil && pinned.Name() == asked.Name() {
			return pinned.String()
		}
	}
	return ref
}

// isOperators is true of a default image's name and of a profile's, however they are spelt.
func (e *Engine) isOperators(ref string) bool { return e.operators[fullName(ref)] }

func (e *Engine) buildOrPull(ctx context.Context, ref string) error {
	if e.config.BuildImage != nil {
		ours, err := e.config.BuildImage(ctx, ref)
		if err != nil {
			return fmt.Errorf("build the image %s: %w", ref, err)
		}
		if ours {
			return nil
		}
	}
	return e.pull(ctx, ref)
}

// nameSet is safe for concurrent use.
type nameSet struct {
	mutex sync.Mutex
	names map[string]bool
}

// add starts anew once there are more than limit, and then gives those that it has dropped.
func (s *nameSet) add(name string, limit int) (isNew bool, dropped map[string]bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.names[name] {
		return false, nil
	}
	if s.names == nil || len(s.names) >= limit {
		dropped, s.names = s.names, map[string]bool{}
	}
	s.names[name] = true
	return true, dropped
}

// makeRoomFor bounds what the engine holds for images, of which a benchmark brings thousands. All of it can be found or made again.
func (e *Engine) makeRoomFor(ref string) {
	isNew, dropped := e.jobImages.add(ref, maxJobImages)
	if !isNew {
		return
	}
	if len(dropped) > 0 {
		e.images.forgetIf(func(name string, _ imageInfo) bool { return dropped[name] })
		e.guestMounts.forgetAll()
		e.volumes.forgetAll()
		e.vetted.forgetAll()
		for key := range e.cellsWork.Range {
			if on, ok := key.(imageOn); ok && dropped[on.image] {
				e.cellsWork.Delete(key)
			}
		}
	}
	var spawners []*spawner
	for each := range e.running.Range {
		spawners = append(spawners, each.(*spawner))
	}
	if len(spawners) >= manySpawners {
		for _, s := range spawners {
			go s.stopIfIdle()
		}
	}
}

// awaitProgress reads a progress stream to its end. Docker reports late failures only in there.
// It gives up, and so Docker does, once the layers that are being downloaded come to over maxBytes.
func awaitProgress(progress io.ReadCloser, maxBytes int64) error {
	defer func() { _ = progress.Close() }()
	sizes, total := map[string]int64{}, int64(0)
	for decoder := json.NewDecoder(progress); ; {
		var message struct {
			ID, Status, Error string
			ProgressDetail    struct{ Current, Total int64 }
		}
		switch err := decoder.Decode(&message); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case message.Error != "":
			return errors.New(message.Error)
		case message.Status == "Downloading":
			grown := max(0, max(message.ProgressDetail.Current, message.ProgressDetail.Total)-sizes[message.ID])
			if grown > maxBytes-total {
				return errLargeDownload
			}
			sizes[message.ID], total = sizes[message.ID]+grown, total+grown
		}
	}
}
