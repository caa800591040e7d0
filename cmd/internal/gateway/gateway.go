// Package gateway serves Sandpit over HTTP. It stores nothing, so any number of gateways can serve one deployment.
//
// The packages api, mcp, fusion and e2b each give a list of routes, and dashboard gives a handler. This package joins them.
// They share web (requests, replies and errors), access (tokens), upload (request bodies), intake (submitting jobs),
// ports (servers inside sandboxes), results (loading results), search (filters of history) and memory (budgets for large bodies and results).
package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/e2b"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/mcp"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/queues"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// Ledger is what the gateway's packages need of the ledger. The gateway also runs it, for every queue.
type Ledger interface {
	api.Ledger
	intake.Ledger
	results.Ledger
	Run(ctx context.Context, served *queues.Activity, ready func()) error
}

// Broker is what the gateway's packages need of NATS.
type Broker interface {
	api.Broker
	e2b.Broker
	fusion.Broker
	intake.Broker
	mcp.Broker
	OnResting(resting func(queue, id string)) (stop func(), err error)
	Queues(ctx context.Context) ([]string, error)
	CheckQueue(ctx context.Context, queue string) error
}

// Store is what the gateway's packages need of Postgres.
type Store interface {
	access.TokenFinder
	api.Store
	e2b.Store
	intake.Store
	intake.WorkerLister
	Ready(ctx context.Context) error
}

// Sandboxes is what the gateway's packages need of live sandboxes. The gateway also runs it.
type Sandboxes interface {
	api.Sandboxes
	Run(ctx context.Context, served *queues.Activity, ready func()) error
}

// Config sets up a gateway. Ledger, Broker, Store and Log are required, and the database must have been migrated.
type Config struct {
	Ledger  Ledger
	Broker  Broker
	Store   Store
	Log     *slog.Logger
	Version string
	// Sandboxes serves live sandboxes. Without it there are no routes for them.
	Sandboxes Sandboxes
	// Queues serves /v1/queues. Without it there are no such routes.
	Queues *admin.Admin
	// Budgets has jobs refused at once, which workers would reject. The gateway keeps its catalog fresh.
	Budgets *quotas.Budgets
	E2B     e2b.Settings
	// BodiesMB is the size of each of four memory budgets: for decoding bodies, for MCP calls, for results and for templates' contexts. It defaults to 128.
	BodiesMB int
	// Patience is how long a client may stall while it sends or reads, and how long it waits for memory. It defaults to 10 s.
	Patience time.Duration
	// Grace is how long requests get to finish when the gateway stops. It defaults to 5 s.
	Grace time.Duration

	// WorkerReady, if set, is the readiness of a worker in the same process. /readyz answers for it too.
	WorkerReady func() error
	// Dashboard gets every path that belongs to no route. It checks its callers itself, as it has a login form.
	Dashboard http.Handler
	// Metrics serves /metrics, to operators' tokens.
	Metrics http.Handler
	// Observe is called after each request. Route is a pattern such as "GET /v1/jobs/{id}", or "dashboard" or "unknown".
	Observe func(route string, status int, took time.Duration)
}

// Gateway serves HTTP.
type Gateway struct {
	config    Config
	handler   http.Handler
	shares    fusion.Shares
	stopping  atomic.Bool
	readiness singleflight.Group
}

// New starts nothing.
func New(config Config) (*Gateway, error) {
	config.Patience = cmp.Or(config.Patience, 10*time.Second)
	config.Grace = cmp.Or(config.Grace, 5*time.Second)
	budgetBytes := int64(cmp.Or(config.BodiesMB, 128)) << 20
	bodies, err := upload.NewReceiver(budgetBytes, config.Patience)
	if err != nil {
		return nil, err
	}
	// An MCP call keeps its memory while its job runs, and a result while its client reads. Separate budgets keep them from starving each other.
	newBudget := func() *memory.Budget { return memory.NewBudget(budgetBytes, budgetBytes/2, config.Patience) }

	g := &Gateway{config: config}
	offers := &intake.Offers{Store: config.Store}
	submitter := intake.Submitter{Ledger: config.Ledger, Broker: config.Broker, Store: config.Store, Offers: offers, Budgets: config.Budgets}
	routes := slices.Concat(
		api.API{Submitter: submitter, Ledger: config.Ledger, Broker: config.Broker, Store: config.Store, Uploads: newBudget()}.Routes(),
		fusion.API{Submitter: submitter, Broker: config.Broker, Shares: &g.shares, Log: config.Log}.Routes(),
		mcp.Server{Broker: config.Broker, Languages: offers.Languages, Budgets: config.Budgets, Version: config.Version, Log: config.Log}.Routes(newBudget()),
		g.healthRoutes(),
	)
	if config.Queues != nil {
		routes = append(routes, api.QueueRoutes(config.Queues)...)
	}
	tokens := access.NewAuthenticator(config.Store)
	if config.Sandboxes != nil {
		door := &e2b.API{Settings: config.E2B, Sandboxes: config.Sandboxes, Broker: config.Broker, Store: config.Store, Submitter: submitter, Tokens: tokens, Log: config.Log}
		routes = slices.Concat(door.Routes(), routes, api.SandboxRoutes(config.Sandboxes, offers))
	}
	router := &web.Router{
		Tokens: tokens, Bodies: bodies, Results: results.Loader{Ledger: config.Ledger, Budget: newBudget()},
		StallTimeout: config.Patience, Log: config.Log, Observe: config.Observe, Rewrite: fusion.TakeTokenFromPath,
	}
	g.handler = router.Handler(api.WithDescription(routes, config.Version), config.Dashboard)
	return g, nil
}

var errStopping = web.Refuse(http.StatusServiceUnavailable, "", "this gateway is stopping")

// Run serves on the listener, which it closes, until ctx ends. Requests then get the grace period, and those
// that still wait are told to try again. It calls ready, if that is set, once the gateway is serving.
func (g *Gateway) Run(ctx context.Context, listener net.Listener, ready func()) error {
	unsubscribe, err := g.config.Broker.OnResting(g.shares.Rested)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	defer unsubscribe()
	requests, endRequests := context.WithCancelCause(context.WithoutCancel(ctx))
	defer endRequests(errStopping)
	server := &http.Server{
		Handler:           g.handler,
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: g.config.Patience,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10,
		ErrorLog:          slog.NewLogLogger(g.config.Log.Handler(), slog.LevelWarn),
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var group sync.WaitGroup
	var serveErr, ledgerErr, sandboxesErr error
	if budgets := g.config.Budgets; budgets != nil {
		_ = budgets.Catalog.Refresh(ctx) // Run tries again, and workers check too.
		group.Go(func() { budgets.Catalog.Run(requests, g.config.Log) })
	}
	if g.config.Sandboxes != nil {
		group.Go(func() {
			defer stop()
			sandboxesErr = g.config.Sandboxes.Run(requests, nil, func() {})
		})
	}
	group.Go(func() {
		defer stop()
		ledgerErr = g.config.Ledger.Run(requests, nil, ready)
	})
	group.Go(func() {
		defer stop()
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			serveErr = err
		}
	})
	<-ctx.Done()

	g.stopping.Store(true)
	defer time.AfterFunc(g.config.Grace, func() { endRequests(errStopping) }).Stop()
	const timeForLastReplies = 3 * time.Second
	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), g.config.Grace+timeForLastReplies)
	defer cancel()
	if server.Shutdown(closing) != nil {
		// Only clients that stall are left.
		_ = server.Close()
	}
	endRequests(errStopping)
	group.Wait()
	return errors.Join(serveErr, ledgerErr, sandboxesErr)
}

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
