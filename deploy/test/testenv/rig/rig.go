// Package rig gives a test its own NATS and database, and starts workers on them in the test's process.
package rig

import (
	"context"
	"log/slog"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// Rig is a migrated database, and a NATS server with its queues. Nothing runs on them yet.
type Rig struct {
	NATSURL, DatabaseURL string
	Conn                 *nats.Conn
	Broker               *broker.Broker
	Store                *store.Store
	Ledger               *ledger.Ledger
	// Budgets knows only the quotas that SetQuotas has set, unless a gateway runs with it.
	Budgets *quotas.Budgets
	Log     *slog.Logger
}

// New makes a rig with the queue "default" and any others named.
func New(t testing.TB, others ...string) *Rig {
	t.Helper()
	return Open(t, testenv.NATS(t), testenv.Postgres(t), others...)
}

// Open is New on servers that may hold data already.
func Open(t testing.TB, natsURL, databaseURL string, others ...string) *Rig {
	t.Helper()
	r := &Rig{NATSURL: natsURL, DatabaseURL: databaseURL}
	r.Log = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	var err error
	r.Conn, err = broker.Dial(r.NATSURL)
	must.Succeed(t, err)
	t.Cleanup(r.Conn.Close)
	r.Broker, err = broker.New(r.Conn)
	must.Succeed(t, err)
	r.Store, err = store.Open(t.Context(), r.DatabaseURL)
	must.Succeed(t, err)
	t.Cleanup(r.Store.Close)
	_, err = r.Store.Migrate(t.Context())
	must.Succeed(t, err)
	for _, queue := range append([]string{jobs.DefaultQueue}, others...) {
		must.Succeed(t, r.Broker.Ensure(t.Context(), queue, broker.Topology{}))
	}
	r.Ledger = &ledger.Ledger{Broker: r.Broker, Store: r.Store, Name: "rig", Log: r.Log}
	r.Budgets = &quotas.Budgets{Catalog: queues.NewCatalog(r.Store), Store: r.Store, Broker: r.Broker}
	return r
}

// SetQuotas replaces a queue's settings. A worker that is running learns of them within a second.
func (r *Rig) SetQuotas(t testing.TB, settings store.QueueSettings) {
	t.Helper()
	_, err := r.Store.SaveQueueSettings(t.Context(), settings)
	must.Succeed(t, err)
	must.Succeed(t, r.Budgets.Catalog.Refresh(t.Context()))
}

// Worker starts a worker, of which config need name only the runtimes. Stop drains it, as the test's end does.
func (r *Rig) Worker(t testing.TB, config worker.Config) (w *worker.Worker, stop func()) {
	t.Helper()
	config.Broker, config.Store = r.Broker, r.Store
	if config.Log == nil {
		config.Log = r.Log
	}
	if config.Offer.Profiles == nil {
		config.Offer.Policy = plan.DefaultPolicy()
	}
	started, ended := make(chan struct{}), make(chan error, 1)
	config.Hooks.Started = func() { close(started) }
	w, err := worker.New(t.Context(), config)
	must.Succeed(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	go func() { ended <- w.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Errorf("worker: %v", err)
		}
	})
	select {
	case <-started:
	case err := <-ended:
		cancel()
		t.Fatalf("worker: %v", err)
	}
	t.Cleanup(stop)
	return w, stop
}

// Start publishes a job, and gives a function that waits for its answer.
func (r *Rig) Start(t testing.TB, job jobs.Job) (wait func() jobs.Result) {
	t.Helper()
	message, err := broker.NewMessage(job)
	must.Succeed(t, err)
	return r.StartMessage(t, message)
}

// StartMessage is Start for a body that may be invalid.
func (r *Rig) StartMessage(t testing.TB, message broker.Message) (wait func() jobs.Result) {
	t.Helper()
	pending, err := r.Broker.Start(t.Context(), message)
	must.Succeed(t, err)
	t.Cleanup(pending.Close)
	return func() jobs.Result {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		defer cancel()
		result, err := pending.Result(ctx)
		must.Succeed(t, err)
		return result
	}
}

// Run publishes a job and waits for its answer.
func (r *Rig) Run(t testing.TB, job jobs.Job) jobs.Result {
	t.Helper()
	return r.Start(t, job)()
}
