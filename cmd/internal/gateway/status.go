package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/store"
)

// Languages is what the live workers of a queue offer.
type Languages struct {
	Languages []intake.Language `json:"languages"`
}

func (g *Gateway) languages(c *call) error {
	queue, err := c.caller.Queue(c.query.Get("queue"))
	if err != nil {
		return err
	}
	offered, err := g.desk.Offers.Languages(c.request.Context(), queue)
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, Languages{offered})
}

func (g *Gateway) metrics(c *call) error {
	if g.config.Metrics == nil {
		return refuse(http.StatusNotFound, "", "this gateway keeps no metrics")
	}
	g.config.Metrics.ServeHTTP(c, c.request)
	return nil
}

func alive(c *call) error {
	c.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, err := io.WriteString(c, "ok\n")
	return err
}

func (g *Gateway) ready(c *call) error {
	if g.stopping.Load() {
		return errStopping
	}
	if err := g.config.Broker.Check(); err != nil {
		return err
	}
	// The route is open, so callers that come together share one check.
	if _, err, _ := g.readiness.Do("", func() (any, error) { return nil, g.checkServices() }); err != nil {
		return refuse(http.StatusServiceUnavailable, "", "%s", err)
	}
	return alive(c)
}

// checkServices gives only the root of a cause, as the whole error can name a server or a tenant's queue.
func (g *Gateway) checkServices() error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	if err := g.config.Store.Ready(ctx); err != nil {
		return errors.New(store.Cause(err))
	}
	if err := g.checkQueues(ctx); err != nil {
		g.log.Warn("no queue would take a job", "error", err)
		causes := strings.Split(err.Error(), ": ")
		return fmt.Errorf("no queue in JetStream would take a job: %s", causes[len(causes)-1])
	}
	if g.config.WorkerReady != nil {
		return g.config.WorkerReady()
	}
	return nil
}

// checkQueues succeeds if any queue is whole, so that one tenant's trouble does not take the gateway from the others.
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
