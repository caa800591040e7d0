package gateway

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/gateway/intake"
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
	if err := g.ledger.Broker.Check(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.request.Context(), 3*time.Second)
	defer cancel()
	// The whole error can name the server, and this route is open.
	if err := g.ledger.Store.Ready(ctx); err != nil {
		return refuse(http.StatusServiceUnavailable, "", "%s", store.Cause(err))
	}
	return alive(c)
}
