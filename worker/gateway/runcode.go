package gateway

import (
	"context"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/gateway/fusion"
)

// runCode serves SandboxFusion's API. Its callers know no ids, so a job that they cannot wait for is dropped.
func (g *Gateway) runCode(c *call) error {
	var asked fusion.Call
	shed := refuse(http.StatusGatewayTimeout, "", "no worker was free in time, so the job was dropped; send it again")
	ticket, err := g.enqueue(c, true, func(data []byte) (job jobs.Job, err error) {
		if job, asked, err = fusion.Read(data); err == nil && time.Since(c.began) > asked.Patience {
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
	result, err := ticket.Result(ctx, g.lookupFor(c))
	if err != nil {
		g.drop(ctx, ticket.Queue, ticket.ID)
		return err
	}
	if result.Status == jobs.StatusExpired {
		return shed
	}
	response := fusion.Respond(result)
	if err := g.fetch(c, result, asked.Fetched(result), response.Files); err != nil {
		return err
	}
	return c.reply(http.StatusOK, response)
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
	if err := g.ledger.Broker.Cancel(ctx, queue, id); err != nil {
		g.log.Warn("cannot drop a job whose caller was turned away", "queue", queue, "job", id, "error", err)
	}
}

// fetch reads artifacts into files. With the output, they count against the memory for answers.
func (g *Gateway) fetch(c *call, result jobs.Result, wanted map[string]jobs.Artifact, files map[string][]byte) error {
	total := weigh(result)
	for _, artifact := range wanted {
		total += artifact.Size
	}
	ctx := c.request.Context()
	if err := g.reserveAnswer(ctx, c, total); err != nil {
		return err
	}
	for name, artifact := range wanted {
		content, _, err := g.ledger.Broker.OpenArtifact(ctx, result, artifact.Path)
		if err == nil {
			files[name], err = io.ReadAll(content)
			_ = content.Close() // It has been read.
		}
		if err != nil {
			return err
		}
	}
	return nil
}
