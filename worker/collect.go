package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
)

// An artifact beyond the inline limits, each or together, goes to the object store.
const (
	maxArtifacts         = 1000
	inlineArtifactBytes  = 1 << 20
	inlineArtifactsBytes = 4 << 20
)

// upload is a part of the spool that is to become an object.
type upload struct {
	name         string
	offset, size int64
}

// collect takes the artifacts and the workspace out of the sandbox, and stores what is large.
// Objects are named by epoch and stored before the commit, so a lost claim can overwrite nothing.
func (r *run) collect(ctx context.Context) error {
	job := r.submission.Job
	if len(job.Artifacts) == 0 && !job.KeepWorkspace {
		return nil
	}
	if r.sandbox == nil {
		const gone = "the limit ended the whole sandbox, and the workspace with it"
		if len(job.Artifacts) > 0 {
			r.result.ArtifactsOmitted = gone
		}
		if job.KeepWorkspace {
			r.result.Workspace.Reason = gone
		}
		return nil
	}
	defer r.lap("collect")
	r.sandbox.SetDeadline(time.Now().Add(transferTime))
	readCtx, cancel := context.WithTimeout(ctx, transferTime)
	defer cancel()
	// All is read out before anything is stored, so that an outage of NATS cannot cost the sandbox's content.
	var held spool
	defer held.discard()
	artifacts, uploads, err := r.readArtifacts(readCtx, &held)
	if err != nil {
		return fmt.Errorf("the artifacts could not be read: %w", err)
	}
	workspace, err := r.readWorkspace(readCtx, &held)
	if err != nil {
		return fmt.Errorf("the workspace could not be read: %w", err)
	}
	if err := r.storeArtifacts(ctx, &held, artifacts, uploads); err != nil {
		return err
	}
	return r.storeWorkspace(ctx, &held, workspace)
}

func (r *run) objectName(kind broker.ObjectKind, part string) string {
	return kind.Name(r.claim.ID, strconv.FormatInt(r.claim.Epoch, 10)+part)
}

func (r *run) readArtifacts(ctx context.Context, held *spool) (artifacts []jobs.Artifact, uploads map[string]upload, err error) {
	globs := r.submission.Job.Artifacts
	if len(globs) == 0 {
		return nil, nil, nil
	}
	uploads = map[string]upload{}
	inlineRoom := int64(inlineArtifactsBytes)
	collect := runtimes.Collect{Globs: globs, MaxFiles: maxArtifacts, MaxBytes: int64(r.config.ArtifactsMB) << 20}
	r.result.ArtifactsOmitted, err = r.sandbox.Collect(ctx, collect, func(path string, size int64, content io.Reader) (err error) {
		artifact := jobs.Artifact{Path: path, Size: size}
		if size <= min(inlineArtifactBytes, inlineRoom) {
			inlineRoom -= size
			artifact.Base64 = make([]byte, size)
			_, err = io.ReadFull(content, artifact.Base64)
		} else {
			artifact.Object = r.objectName(broker.ObjectArtifact, "-"+strconv.Itoa(len(artifacts)))
			uploads[artifact.Object] = upload{name: artifact.Object, offset: held.size, size: size}
			_, err = io.CopyN(held, content, size)
		}
		artifacts = append(artifacts, artifact)
		return err
	})
	return artifacts, uploads, err
}

func (r *run) storeArtifacts(ctx context.Context, held *spool, artifacts []jobs.Artifact, uploads map[string]upload) error {
	for _, artifact := range artifacts {
		if artifact.Object != "" {
			err := r.store(ctx, held, uploads[artifact.Object])
			if errors.Is(err, broker.ErrBucketFull) {
				r.result.ArtifactsOmitted = "large files were left out, as " + broker.ErrBucketFull.Error()
				continue
			}
			if err != nil {
				return err
			}
		}
		r.result.Artifacts = append(r.result.Artifacts, artifact)
	}
	return nil
}

// readWorkspace gives an upload with no name if there is nothing to store.
func (r *run) readWorkspace(ctx context.Context, held *spool) (upload, error) {
	if !r.submission.Job.KeepWorkspace {
		return upload{}, nil
	}
	kept, limit := r.result.Workspace, int64(r.config.WorkspaceMB)<<20
	kept.Bytes = r.workspaceBytes
	offset := held.size
	packer, err := zstd.NewWriter(held, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(packWindow))
	if err != nil {
		return upload{}, err
	}
	if err = runtimes.ErrTooLarge; kept.Bytes <= limit {
		err = r.sandbox.Export(ctx, packer, limit)
	}
	if errors.Is(err, runtimes.ErrTooLarge) {
		kept.Reason = fmt.Sprintf("the workspace is larger than the limit of %d MB", r.config.WorkspaceMB)
		if refusal, ok := errors.AsType[*runtimes.ExportError](err); ok {
			kept.Reason = refusal.Problem
		} else if kept.Bytes <= limit {
			kept.Reason += ", counting the holes in sparse files and a header for each entry"
		}
		return upload{}, packer.Close()
	}
	if err = errors.Join(err, packer.Close()); err != nil {
		return upload{}, err
	}
	return upload{name: r.objectName(broker.ObjectWorkspace, ".tar.zst"), offset: offset, size: held.size - offset}, nil
}

func (r *run) storeWorkspace(ctx context.Context, held *spool, workspace upload) error {
	if workspace.name == "" {
		return nil
	}
	kept := r.result.Workspace
	err := r.store(ctx, held, workspace)
	if errors.Is(err, broker.ErrBucketFull) {
		kept.Reason = broker.ErrBucketFull.Error()
		return nil
	}
	if err != nil {
		return err
	}
	expires := time.Now().Add(r.config.WorkspaceLifetime).UTC().Truncate(time.Millisecond)
	kept.Kept, kept.ExpiresAt, kept.Reason, r.keptObject = true, &expires, "", workspace.name
	return nil
}

func (r *run) store(ctx context.Context, held *spool, part upload) error {
	return r.persist(ctx, "store "+part.name, transferTime, func(ctx context.Context) error {
		return r.config.Broker.PutObject(ctx, r.claim.Queue, part.name, held.section(part.offset, part.size))
	}, broker.ErrBucketFull)
}
