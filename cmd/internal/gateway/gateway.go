// Package gateway is Sandpit's HTTP door. It holds no state, so any number can serve one deployment.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/tools"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

// What a zero field of Config means.
const (
	DefaultBodiesMB = 128
	DefaultPatience = 10 * time.Second
	DefaultGrace    = 5 * time.Second
)

// Config sets up a gateway. Ledger, Broker and Store are required, and the database must have been migrated.
type Config struct {
	// Ledger is run beside the gateway, for every queue. Its Log is the gateway's.
	Ledger  *ledger.Ledger
	Broker  *broker.Broker
	Store   *store.Store
	Version string
	// BodiesMB bounds, each by itself, the large bodies being decoded, the large MCP calls in progress, and the large answers.
	BodiesMB int
	// Patience is how long a client may stall while it sends or reads, and how long it waits for that memory.
	Patience time.Duration
	// Grace is how long requests get to finish when the gateway stops.
	Grace time.Duration

	// WorkerReady, if set, is the readiness of a worker in the same process. /readyz answers for it too.
	WorkerReady func() error
	// Dashboard gets every path that is not the API's. It checks its callers itself, as it has a login form.
	Dashboard http.Handler
	// Metrics serves /metrics, to operators' tokens.
	Metrics http.Handler
	// Observe hears of each answered request. Route is a pattern such as "GET /v1/jobs/{id}", "dashboard" or "unknown".
	Observe func(route string, status int, took time.Duration)
}

// Gateway serves HTTP.
type Gateway struct {
	config    Config
	log       *slog.Logger
	ledger    *ledger.Ledger
	auth      *access.Authenticator
	desk      intake.Desk
	dock      *upload.Dock
	tools     tools.Endpoint
	mux       *http.ServeMux
	stopping  atomic.Bool
	readiness singleflight.Group

	// These are held for as long as a job or a reader takes, so are apart from the dock and from each other.
	toolCalls, answers *upload.Room
}

// New starts nothing.
func New(config Config) (*Gateway, error) {
	config.Patience = cmp.Or(config.Patience, DefaultPatience)
	config.Grace = cmp.Or(config.Grace, DefaultGrace)
	memory := int64(cmp.Or(config.BodiesMB, DefaultBodiesMB)) << 20
	dock, err := upload.NewDock(memory, config.Patience)
	if err != nil {
		return nil, err
	}
	g := &Gateway{
		config: config, log: config.Ledger.Log, ledger: config.Ledger, dock: dock,
		toolCalls: upload.NewRoom(memory, config.Patience), answers: upload.NewRoom(memory, config.Patience),
		auth: access.NewAuthenticator(config.Store),
		desk: intake.Desk{Ledger: config.Ledger, Broker: config.Broker, Store: config.Store, Offers: &intake.Offers{Store: config.Store}},
	}
	g.tools = (&tools.Toolbox{Broker: g.config.Broker, Languages: g.desk.Offers.Languages, Version: config.Version, Log: g.log}).Endpoint()
	g.mux = g.newMux()
	return g, nil
}

var errStopping = errors.New("this gateway is stopping")

// Run serves on the listener, which it closes, until ctx ends. Requests then get the grace period,
// and those that still wait are told to come back. It calls ready, if that is set, once all is served.
func (g *Gateway) Run(ctx context.Context, listener net.Listener, ready func()) error {
	requests, endRequests := context.WithCancelCause(context.WithoutCancel(ctx))
	defer endRequests(errStopping)
	server := &http.Server{
		Handler:           http.HandlerFunc(g.serve),
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: g.config.Patience,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10,
		ErrorLog:          slog.NewLogLogger(g.log.Handler(), slog.LevelWarn),
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var group sync.WaitGroup
	var serveErr, ledgerErr error
	group.Go(func() {
		defer stop()
		ledgerErr = g.ledger.Run(requests, nil, ready)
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
	const lastAnswers = 3 * time.Second
	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), g.config.Grace+lastAnswers)
	defer cancel()
	if server.Shutdown(closing) != nil {
		// Only clients that stall are left.
		_ = server.Close()
	}
	endRequests(errStopping)
	group.Wait()
	return errors.Join(serveErr, ledgerErr)
}
