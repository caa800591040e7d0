package gateway

import (
	"context"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/jobs"
)

// runCode serves SandboxFusion's API. Its callers know no ids, so a job that they cannot wait for is dropped.
func (g *Gateway) runCode(c *call) error {
	var asked fusion.Call
	shed := refuse(http.StatusGatewayTimeout, "", "no worker was free in time, so the job was dropped; send it again")
	ticket, err := g.enqueue(c, true, func(body io.Reader) (job jobs.Job, err error) {
		if job, asked, err = fusion.Read(body); err == nil && time.Since(c.began) > asked.Patience {
			err = shed
		}
		return job, err
	})
	if err != nil {
		return inFusionTerms(err)
	}
	defer ticket.Close()
	c.Header().Set("Location", locationOf(ticket))
	ctx, cancel := context.WithDeadlineCause(c.request.Context(), c.began.Add(asked.Patience), shed)
	defer cancel()
	result, err := ticket.Result(ctx, c.answer.load)
	if err != nil {
		g.drop(ctx, ticket.Queue, ticket.ID)
		return err
	}
	if result.Status == jobs.StatusExpired {
		return shed
	}
	if err := c.answer.reserve(c.request.Context(), weigh(result)); err != nil {
		return err
	}
	response, wanted := fusion.Respond(result), asked.Fetched(result)
	if len(wanted) == 0 {
		return c.replyLarge(response)
	}
	files := map[string]io.Reader{}
	for name, artifact := range wanted {
		content, _, err := g.config.Broker.OpenArtifact(c.request.Context(), result, artifact.Path)
		if err != nil {
			return err
		}
		defer content.Close()
		files[name] = content
	}
	c.Header().Set("Content-Type", "application/json")
	return response.Stream(c, files)
}

func inFusionTerms(err error) error {
	problem := explain(err)
	if problem == nil || fusion.Field(problem.Field) == problem.Field {
		return err
	}
	return refuse(problem.Status, fusion.Field(problem.Field), "%s", strings.TrimPrefix(problem.Detail, problem.Field+": "))
}

// drop is brief, as the caller is about to give up. If it fails, the job's start_within_s still ends it.
func (g *Gateway) drop(ctx context.Context, queue, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	if err := g.config.Broker.Cancel(ctx, queue, id); err != nil {
		g.log.Warn("cannot drop a job whose caller was turned away", "queue", queue, "job", id, "error", err)
	}
}
