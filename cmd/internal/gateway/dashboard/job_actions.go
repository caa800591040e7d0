package dashboard

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/jobs"
)

func (d *dashboard) cancel(v *visit) error {
	result, err := v.find(d.ledger.State)
	if err != nil {
		return err
	}
	if !result.Status.Finished() {
		if err := d.broker.Cancel(v.ctx, result.Queue, result.ID); err != nil {
			return err
		}
		// Most cancels take effect at once. If this one does not, the page says that it is under way.
		ctx, stop := context.WithTimeout(v.ctx, time.Second)
		defer stop()
		_, _ = d.broker.Wait(ctx, result.Queue, result.ID, d.ledger.State)
	}
	return v.redirect(jobPath(result.Queue, result.ID))
}

// output sends frames as JSON Lines for one pageTimeout. The page then asks for more, and so is admitted anew.
func (d *dashboard) output(v *visit) error {
	after, err := strconv.ParseUint(cmp.Or(v.request.URL.Query().Get("after"), "0"), 10, 63)
	if err != nil {
		return &refusal{http.StatusBadRequest, "after: must be the seq of a frame"}
	}
	result, err := v.find(d.ledger.State)
	if err != nil {
		return err
	}
	v.writer.Header().Set("Content-Type", "application/jsonl")
	v.writer.Header().Set("X-Accel-Buffering", "no")
	encoder, control := json.NewEncoder(v.writer), http.NewResponseController(v.writer)
	// After the end frame the page is loaded again, so needs none of the result's output here.
	err = d.broker.Follow(v.ctx, result.Queue, result.ID, after, d.ledger.State, func(frame jobs.Frame) error {
		return cmp.Or(encoder.Encode(frame), control.Flush())
	})
	if err != nil && v.ctx.Err() == nil {
		d.ledger.Log.Debug("live output was cut short", "error", err)
	}
	return nil
}

// artifact takes its path from the query, where no browser or router tidies it.
func (d *dashboard) artifact(v *visit) error {
	name := v.request.URL.Query().Get("path")
	content, size, err := d.openArtifact(v, name)
	if err != nil {
		return err
	}
	defer content.Close()
	if err := gateway.Download(v.writer, v.request, name, size, content); err != nil {
		d.ledger.Log.Debug("a download was cut short", "error", err)
	}
	return nil
}

func (d *dashboard) openArtifact(v *visit, name string) (content io.ReadCloser, size int64, err error) {
	if err := d.loads.Acquire(v.ctx, 1); err != nil {
		return nil, 0, err
	}
	defer d.loads.Release(1)
	result, err := v.find(d.ledger.Get)
	if err != nil {
		return nil, 0, err
	}
	if result.OutputExpired {
		return nil, 0, &refusal{http.StatusGone, "The job's artifacts have passed their retention."}
	}
	// A download may take longer than a page.
	return d.broker.OpenArtifact(v.request.Context(), result, name)
}
