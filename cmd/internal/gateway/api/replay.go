package api

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
)

// Ledger is what the API needs of the ledger.
type Ledger interface {
	Replay(ctx context.Context, queue, id string, reserve func(ctx context.Context, size int64) error) (jobs.Job, error)
}

// replayTimeout leaves time to fetch the largest job.
const replayTimeout = 2 * time.Minute

func (a API) replayRoute() web.Route {
	newID := web.Parameter{Name: "new_id", Type: "", Doc: "The id of the new job, which makes the request safe to repeat. By default one is made up."}
	return web.Route{
		Pattern: "POST /v1/jobs/{id}/replay", Name: "replayJob", Summary: "Run a job again, under a new id", Handle: a.replay,
		Query: append([]web.Parameter{newID}, waitParameters...), Replies: map[int]any{200: jobs.Result{}, 202: Receipt{}},
	}
}

func (a API) replay(c *web.Call) error {
	wait, done, err := waitContext(c)
	if err != nil {
		return err
	}
	defer done()
	job, err := a.submitReplay(c, wait != nil)
	if err != nil {
		return err
	}
	defer job.Close()
	return replySubmitted(c, job, wait)
}

// submitReplay holds memory for the job only until it is queued.
func (a API) submitReplay(c *web.Call, subscribe bool) (*intake.Submitted, error) {
	queue, id, err := named(c)
	if err != nil {
		return nil, err
	}
	newID := c.Query.Get("new_id")
	if problem := web.Explain(jobs.CheckID(newID)); problem != nil && c.Query.Has("new_id") {
		return nil, web.Refuse(http.StatusBadRequest, "new_id", "%s", strings.TrimPrefix(problem.Detail, "id: "))
	}
	ctx, cancel := context.WithTimeout(c.Context(), replayTimeout)
	defer cancel()
	defer c.Results.Release()
	job, err := a.Ledger.Replay(ctx, queue, id, c.Results.Reserve)
	if err != nil {
		return nil, err
	}
	job.ID = newID
	return a.Submitter.Send(c, job, subscribe)
}
