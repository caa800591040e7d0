package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/store"
)

func (g *Gateway) healthRoutes() []web.Route {
	text := map[int]any{200: web.MediaType("text/plain")}
	return []web.Route{
		{Pattern: "GET /metrics", Name: "metrics", Summary: "Prometheus metrics, for an operator's token", Handle: g.metrics, Audience: web.Operators, Replies: text},
		{Pattern: "GET /healthz", Name: "alive", Summary: "Whether the process lives", Handle: alive, Audience: web.Everyone, Replies: text},
		{Pattern: "GET /readyz", Name: "ready", Summary: "Whether a job would be taken and recorded", Handle: g.ready, Audience: web.Everyone, Replies: text},
	}
}

func (g *Gateway) metrics(c *web.Call) error {
	if g.config.Metrics == nil {
		return web.Refuse(http.StatusNotFound, "", "this gateway keeps no metrics")
	}
	g.config.Metrics.ServeHTTP(c, c.Request)
	return nil
}

func alive(c *web.Call) error {
	c.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, err := io.WriteString(c, "ok\n")
	return err
}

func (g *Gateway) ready(c *web.Call) error {
	if g.stopping.Load() {
		return errStopping
	}
	if err := g.config.Broker.Check(); err != nil {
		return err
	}
	// The route needs no token, so callers that come together share one check.
	if _, err, _ := g.readiness.Do("", func() (any, error) { return nil, g.checkServices() }); err != nil {
		return web.Refuse(http.StatusServiceUnavailable, "", "%s", err)
	}
	return alive(c)
}

// checkServices returns only the innermost cause of a failure, as the whole error can name a server or a tenant's queue.
func (g *Gateway) checkServices() error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	if err := g.config.Store.Ready(ctx); err != nil {
		return errors.New(store.Cause(err))
	}
	if err := g.checkQueues(ctx); err != nil {
		g.config.Log.Warn("no queue would take a job", "error", err)
		causes := strings.Split(err.Error(), ": ")
		return fmt.Errorf("no queue in JetStream would take a job: %s", causes[len(causes)-1])
	}
	if g.config.WorkerReady != nil {
		return g.config.WorkerReady()
	}
	return nil
}

// checkQueues succeeds if any queue works, so that one tenant's broken queue does not take the gateway from the others.
func (g *Gateway) checkQueues(ctx context.Context) error {
	queues, err := g.config.Broker.Queues(ctx)
	if err == nil && len(queues) == 0 {
		return errors.New("there is none; a worker or sandpit migrate creates them")
	}
	for _, queue := range queues {
		if err = g.config.Broker.CheckQueue(ctx, queue); err == nil {
			break
		}
	}
	return err
}
