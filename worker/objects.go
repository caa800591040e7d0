package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

type objectStore interface {
	layers.Buckets
	OpenObject(ctx context.Context, queue, name string) (content io.ReadCloser, size int64, err error)
	PutObject(ctx context.Context, queue, name string, content io.Reader) error
}

type layerRecords interface {
	layers.Records
	SaveWorkspace(ctx context.Context, claim store.Claim, workspace store.Workspace) (name string, err error)
}

// objects moves one attempt's workspaces and large artifacts to and from its queue's buckets.
// What it stores is named by the claim's epoch, so an attempt that has lost its claim can overwrite nothing.
type objects struct {
	store   objectStore
	records layerRecords
	retrier retrier
	claim   store.Claim
}

func objectPatience(error) time.Duration { return 30 * time.Second }

// holdBase keeps the layers that the job starts from until it has finished, whatever becomes of their workspace or template.
func (o objects) holdBase(ctx context.Context, job admitted) error {
	base := job.request.Base.All()
	if len(base) == 0 {
		return nil
	}
	err := o.retrier.do(ctx, "hold the job's layers", sqlPatience, func() error {
		ctx, cancel := context.WithTimeout(ctx, queryTimeout)
		defer cancel()
		return o.records.HoldLayers(ctx, o.claim.Holder(), base)
	}, store.ErrLayerGone)
	switch {
	case !errors.Is(err, store.ErrLayerGone):
		return err
	case job.Job.Template != "":
		return &jobs.InvalidError{Field: "template", Problem: fmt.Sprintf("%q has been removed", job.Job.Template)}
	}
	return badOrigin(job.Job.From, originExpired)
}

// fetchOrigin downloads a workspace that was kept as one archive.
func (o objects) fetchOrigin(ctx context.Context, job admitted, workspaceMB int) (*spool.Spool, error) {
	origin := &spool.Spool{}
	err := o.retrier.do(ctx, "fetch the kept workspace", objectPatience, func() error {
		origin.Close()
		content, size, err := o.store.OpenObject(ctx, o.claim.Queue, job.origin)
		if err != nil {
			return err
		}
		defer content.Close()
		// An archive's headers can outweigh its files, but not by this much.
		if size > 2*job.request.InputBytes+int64(workspaceMB)<<20 {
			return broker.ErrObjectDamaged
		}
		_, err = io.Copy(origin, io.LimitReader(content, size+1))
		return err
	}, broker.ErrNotFound, broker.ErrObjectDamaged, spool.ErrWrite)
	switch {
	case err == nil:
		return origin, nil
	case errors.Is(err, broker.ErrNotFound):
		err = badOrigin(job.Job.From, originExpired)
	case errors.Is(err, broker.ErrObjectDamaged):
		err = fmt.Errorf("the workspace of job %q cannot be read: %w", job.Job.From, err)
	}
	origin.Close()
	return nil, err
}

// storeArtifacts lists the artifacts in the result, and stores those that are too large to travel in it.
func (o objects) storeArtifacts(ctx context.Context, artifacts []runner.Artifact, result *jobs.Result) (err error) {
	for i, artifact := range artifacts {
		if artifact.Content != nil {
			artifact.Object, err = o.put(ctx, broker.ObjectArtifact, "-"+strconv.Itoa(i), artifact.Content)
			if errors.Is(err, broker.ErrBucketFull) {
				result.ArtifactsOmitted = "large files were left out, as " + broker.ErrBucketFull.Error()
				continue
			}
			if err != nil {
				return err
			}
		}
		result.Artifacts = append(result.Artifacts, artifact.Artifact)
	}
	return nil
}

// storeWorkspace stores what the run has kept, if anything, and notes in kept whether it could.
func (o objects) storeWorkspace(ctx context.Context, run *runner.Run, kept *jobs.Workspace, lifetime time.Duration) (name string, err error) {
	switch {
	case run.Workspace != nil:
		name, err = o.put(ctx, broker.ObjectWorkspace, ".tar.zst", run.Workspace)
	case run.Keepable():
		err = o.retrier.do(ctx, "store the workspace", objectPatience, func() error {
			workspace, err := run.Keep(ctx, o.claim.Holder())
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(ctx, queryTimeout)
			defer cancel()
			name, err = o.records.SaveWorkspace(ctx, o.claim, workspace)
			return err
		}, layers.Refusals()...)
	default:
		return "", nil
	}
	if reason, refused := layers.WhyRefused(err); refused {
		kept.Reason = reason
		return "", nil
	} else if err != nil {
		return "", err
	}
	expires := time.Now().Add(lifetime).UTC().Truncate(time.Millisecond)
	kept.Kept, kept.ExpiresAt, kept.Reason = true, &expires, ""
	return name, nil
}

func (o objects) put(ctx context.Context, kind broker.ObjectKind, suffix string, content *io.SectionReader) (name string, err error) {
	name = kind.Name(o.claim.ID, strconv.FormatInt(o.claim.Epoch, 10)+suffix)
	return name, o.retrier.do(ctx, "store "+name, objectPatience, func() error {
		ctx, cancel := context.WithTimeout(ctx, runner.TransferTimeout)
		defer cancel()
		return o.store.PutObject(ctx, o.claim.Queue, name, io.NewSectionReader(content, 0, content.Size()))
	}, broker.ErrBucketFull)
}
