package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	maxArtifacts = 1000
	// An artifact beyond the inline limits, each or together, does not travel in the result.
	inlineArtifactBytes  = 1 << 20
	inlineArtifactsBytes = 4 << 20
	// archiveWindow is the zstd window of a kept workspace, which is a tar archive compressed with zstd.
	archiveWindow = 1 << 20
)

// Artifact is a file that the job asked for. Content is nil if its bytes are inline.
type Artifact struct {
	jobs.Artifact
	Content *io.SectionReader
}

// collect reads the artifacts and the workspace out of the sandbox. They wait in the spool, so that an
// outage of the object store cannot cost the sandbox's content.
func (r *Run) collect(ctx context.Context) error {
	wantsArtifacts, wantsWorkspace := len(r.request.Artifacts) > 0, r.request.KeepWorkspace
	if !wantsArtifacts && !wantsWorkspace {
		return nil
	}
	if r.sandbox == nil {
		const gone = "the limit ended the whole sandbox, and the workspace with it"
		if wantsArtifacts {
			r.result.ArtifactsOmitted = gone
		}
		if wantsWorkspace {
			r.result.Workspace.Reason = gone
		}
		return nil
	}
	r.sandbox.SetDeadline(time.Now().Add(TransferTimeout))
	ctx, cancel := context.WithTimeout(ctx, TransferTimeout)
	defer cancel()
	if wantsArtifacts {
		if err := r.readArtifacts(ctx); err != nil {
			return fmt.Errorf("the artifacts could not be read: %w", err)
		}
	}
	if wantsWorkspace {
		if err := r.readWorkspace(ctx); err != nil {
			return fmt.Errorf("the workspace could not be read: %w", err)
		}
	}
	return nil
}

func (r *Run) readArtifacts(ctx context.Context) (err error) {
	inlineRoom := int64(inlineArtifactsBytes)
	collect := runtimes.Collect{Globs: r.request.Artifacts, MaxFiles: maxArtifacts, MaxBytes: int64(r.runner.ArtifactsMB) << 20}
	r.result.ArtifactsOmitted, err = r.sandbox.Collect(ctx, collect, func(path string, size int64, content io.Reader) (err error) {
		artifact := Artifact{Artifact: jobs.Artifact{Path: path, Size: size}}
		if size <= min(inlineArtifactBytes, inlineRoom) {
			inlineRoom -= size
			artifact.Base64 = make([]byte, size)
			_, err = io.ReadFull(content, artifact.Base64)
		} else {
			start := r.spool.Size()
			_, err = io.CopyN(&r.spool, content, size)
			artifact.Content = r.spool.Section(start)
		}
		r.Artifacts = append(r.Artifacts, artifact)
		return err
	})
	return err
}

// readWorkspace says in the result why a workspace cannot be kept.
func (r *Run) readWorkspace(ctx context.Context) error {
	kept, limit, start := r.result.Workspace, int64(r.runner.WorkspaceMB)<<20, r.spool.Size()
	tooLarge := fmt.Sprintf("the workspace is larger than the limit of %d MB", r.runner.WorkspaceMB)
	if kept.Bytes = r.workspaceBytes; kept.Bytes > limit {
		kept.Reason = tooLarge
		return nil
	}
	compressor, err := zstd.NewWriter(&r.spool, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(archiveWindow))
	if err != nil {
		return err
	}
	err = r.sandbox.Export(ctx, compressor, limit)
	if refusal, ok := errors.AsType[*runtimes.ExportError](err); ok {
		kept.Reason = refusal.Problem
		return compressor.Close()
	}
	if errors.Is(err, runtimes.ErrTooLarge) {
		kept.Reason = tooLarge + ", counting the holes in sparse files and a header for each entry"
		return compressor.Close()
	}
	if err = errors.Join(err, compressor.Close()); err == nil {
		r.Workspace = r.spool.Section(start)
	}
	return err
}

// decompress reads a kept workspace from its start. It bounds its memory, as a queue's publishers can write to its bucket.
func decompress(archive *io.SectionReader) (*zstd.Decoder, error) {
	return zstd.NewReader(io.NewSectionReader(archive, 0, archive.Size()), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8*archiveWindow))
}
