package worker

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// packWindow is the zstd window of a kept workspace, which is a tar archive compressed with zstd.
const packWindow = 1 << 20

// unpacker bounds its memory, as a queue's publishers can write to its bucket.
func unpacker(packed io.Reader) (*zstd.Decoder, error) {
	return zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8*packWindow))
}

// fetchOrigin downloads the workspace that the job starts from, or gives nil if there is none.
func (r *run) fetchOrigin(ctx context.Context) (*spool, error) {
	if r.order.origin == "" {
		return nil, nil
	}
	defer r.lap("load")
	origin := &spool{}
	err := r.persist(ctx, "fetch the kept workspace", 0, func(ctx context.Context) error {
		origin.discard()
		content, size, err := r.config.Broker.OpenObject(ctx, r.claim.Queue, r.order.origin)
		if err != nil {
			return err
		}
		defer func() { _ = content.Close() }()
		// An archive's headers can outweigh its files, but not by this much.
		if size > 2*r.order.inputBytes+int64(r.config.WorkspaceMB)<<20 {
			return broker.ErrObjectDamaged
		}
		_, err = io.Copy(origin, io.LimitReader(content, size+1))
		return err
	}, broker.ErrNotFound, broker.ErrObjectDamaged, errSpool)
	if err == nil {
		return origin, nil
	}
	origin.discard()
	from := r.submission.Job.From
	switch {
	case errors.Is(err, broker.ErrNotFound):
		err = &jobs.InvalidError{Field: "from", Problem: fmt.Sprintf("job %q kept a workspace that has expired, or was released", from)}
	case errors.Is(err, broker.ErrObjectDamaged):
		err = fmt.Errorf("the workspace of job %q cannot be read: %w", from, err)
	}
	return nil, err
}
