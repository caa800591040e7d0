package docker

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/image"

	"github.com/sandpit-run/sandpit/runtimes"
)

// A pulled image can take no label, so a further tag says that this deployment pulled it, by which name, and when it last used it:
//
//	sandpit/pulled-<hash of the deployment>:<hash of the name>-<Unix time in ms>
//
// Docker keeps that, so a janitor needs no worker and no database. Janitors of earlier releases leave such an image alone.
type mark struct {
	tag, nameHash string
	used          time.Time
}

func shortHash(text string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(text))) }

const markRepository = "sandpit/pulled-"

func (e *Engine) markPrefix() string { return markRepository + shortHash(e.config.Deployment) + ":" }

// marks splits an image's tags into this deployment's marks, the latest first, and the rest.
func (e *Engine) marks(tags []string) (marks []mark, others []string) {
	prefix := e.markPrefix()
	for _, tag := range tags {
		rest, isMark := strings.CutPrefix(tag, prefix)
		nameHash, stamp, _ := strings.Cut(rest, "-")
		if ms, err := strconv.ParseInt(stamp, 10, 64); isMark && err == nil {
			marks = append(marks, mark{tag, nameHash, time.UnixMilli(ms)})
		} else {
			others = append(others, tag)
		}
	}
	slices.SortFunc(marks, func(a, b mark) int { return b.used.Compare(a.used) })
	return marks, others
}

func (e *Engine) addMark(ctx context.Context, id, nameHash string) error {
	return e.client.ImageTag(ctx, id, fmt.Sprintf("%s%s-%d", e.markPrefix(), nameHash, time.Now().UnixMilli()))
}

// markPulled leaves the image to the operator if a profile names it, or if the host had it before under another name.
func (e *Engine) markPulled(ctx context.Context, ref string, before []image.Summary) error {
	if e.isOperators(ref) {
		return nil
	}
	// An image with no mark would stay for good.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	found, err := e.client.ImageInspect(ctx, ref)
	if err == nil {
		marks, _ := e.marks(found.RepoTags)
		if len(marks) == 0 && slices.ContainsFunc(before, func(old image.Summary) bool { return old.ID == found.ID }) {
			return nil
		}
		err = e.addMark(ctx, found.ID, shortHash(ref))
	}
	if err != nil {
		return e.failed("mark the image "+ref+" as pulled", err)
	}
	return nil
}

// markUse renews a pulled image's latest mark. If that fails, the image may only go sooner, and be pulled again.
func (e *Engine) markUse(ctx context.Context, found image.InspectResponse) {
	marks, _ := e.marks(found.RepoTags)
	if len(marks) == 0 || time.Since(marks[0].used) <= e.recheck {
		return
	}
	if err := e.addMark(ctx, found.ID, marks[0].nameHash); err != nil {
		e.config.Log.Warn("cannot record the use of an image", "image", found.ID, "error", err)
		return
	}
	for _, old := range marks {
		if old.nameHash == marks[0].nameHash {
			_, _ = e.client.ImageRemove(ctx, old.tag, image.RemoveOptions{}) // Another replica may have been first.
		}
	}
}

// asPulled is false unless the deployment pulled the image, and nobody has tagged it or named it in a profile since.
func (e *Engine) asPulled(id string, tags, digests []string) (_ runtimes.PulledImage, ours bool) {
	marks, names := e.marks(tags)
	isForeign := func(tag string) bool {
		return !slices.ContainsFunc(marks, func(m mark) bool { return m.nameHash == shortHash(fullName(tag)) })
	}
	if len(marks) == 0 || slices.ContainsFunc(names, isForeign) {
		return runtimes.PulledImage{}, false
	}
	// The containerd store gives each tag a digest, also a mark.
	names = slices.DeleteFunc(slices.Concat(names, digests), func(name string) bool { return strings.HasPrefix(name, markRepository) })
	return runtimes.PulledImage{ID: id, Name: append(names, id)[0], LastUsed: marks[0].used}, !slices.ContainsFunc(names, e.isOperators)
}

// PulledImages is part of runtimes.Pulling.
func (e *Engine) PulledImages(ctx context.Context) (pulled []runtimes.PulledImage, _ error) {
	all, err := e.client.ImageList(ctx, image.ListOptions{})
	if err != nil {
		return nil, e.failed("list images", err)
	}
	for _, found := range all {
		if each, ours := e.asPulled(found.ID, found.RepoTags, found.RepoDigests); ours {
			each.Bytes = found.Size
			pulled = append(pulled, each)
		}
	}
	if len(pulled) == 0 {
		return nil, nil
	}
	containers, err := e.client.ContainerList(ctx, container.ListOptions{All: true})
	if err != nil {
		return nil, e.failed("list containers", err)
	}
	for i := range pulled {
		pulled[i].InUse = slices.ContainsFunc(containers, func(c container.Summary) bool { return c.ImageID == pulled[i].ID })
	}
	return pulled, nil
}

// RemovePulled is part of runtimes.Pulling. Only a forced removal takes all of an image's names at once, and that spares
// only what running containers use. So it looks again first.
func (e *Engine) RemovePulled(ctx context.Context, listed runtimes.PulledImage) (err error) {
	defer func() { err = e.removal(runtimes.KindImage, listed.Name, err) }()
	users, err := e.client.ContainerList(ctx, container.ListOptions{All: true, Filters: filters.NewArgs(filters.Arg("ancestor", listed.ID))})
	if err != nil {
		return err
	}
	found, err := e.client.ImageInspect(ctx, listed.ID)
	if err != nil {
		return err
	}
	if now, ours := e.asPulled(found.ID, found.RepoTags, found.RepoDigests); !ours || now.LastUsed.After(listed.LastUsed) || len(users) > 0 {
		return runtimes.ErrInUse
	}
	_, err = e.client.ImageRemove(ctx, listed.ID, image.RemoveOptions{Force: true})
	return err
}
