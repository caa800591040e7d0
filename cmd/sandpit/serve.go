package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/dashboard"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

type serveCommand struct {
	Listen  string          `env:"SANDPIT_LISTEN" default:"127.0.0.1:8080" help:"The HTTP gateway's address. Port 0 picks a free one."`
	TLSCert string          `name:"tls-cert" env:"SANDPIT_TLS_CERT" placeholder:"FILE" help:"A certificate chain in PEM. With it the gateway speaks HTTPS."`
	TLSKey  string          `name:"tls-key" env:"SANDPIT_TLS_KEY" placeholder:"FILE" help:"The key of that certificate."`
	Servers serverSettings  `embed:"" group:"Servers"`
	Gateway gatewaySettings `embed:"" group:"HTTP"`
}

type gatewaySettings struct {
	BodiesMB int           `name:"http-bodies-mb" env:"SANDPIT_HTTP_BODIES_MB" default:"128" min:"1" max:"1048576" help:"How much of large request bodies may be decoded at once; the rest wait in TMPDIR."`
	Patience time.Duration `name:"http-patience" env:"SANDPIT_HTTP_PATIENCE" default:"10s" min:"100ms" help:"How long a client may stall while it sends or reads."`
	Grace    time.Duration `name:"http-grace" env:"SANDPIT_HTTP_GRACE" default:"5s" min:"1ms" help:"How long requests get to finish when the gateway stops. Their jobs run on."`
}

func (s gatewaySettings) build(console *console, servers *servers, ledger *ledger.Ledger, workerReady func() error) (*gateway.Gateway, error) {
	console.metrics.WatchDeployment(servers.store)
	return gateway.New(gateway.Config{
		Ledger: ledger, Broker: servers.broker, Store: servers.store, Log: ledger.Log, Version: buildVersion(), BodiesMB: s.BodiesMB, Patience: s.Patience, Grace: s.Grace,
		Metrics: console.metrics.Handler(), Observe: console.metrics.Request,
		Dashboard: dashboard.New(ledger, servers.broker, servers.store, ledger.Log), WorkerReady: workerReady,
	})
}

func (*serveCommand) Help() string {
	return `It needs NATS and Postgres, but not Docker. It keeps no state, so any number can run behind a load balancer. Callers need a token: see sandpit token.

Examples:

	export SANDPIT_NATS_URL=nats://localhost:4222 SANDPIT_DATABASE_URL=postgres://localhost/sandpit
	sandpit serve
	sandpit serve --listen :8443 --tls-cert chain.pem --tls-key key.pem`
}

func (c *serveCommand) Run(ctx context.Context, console *console) error {
	collectEarly()
	servers, err := c.Servers.connect(ctx, console.log)
	if err != nil {
		return stoppedCleanly(ctx, err)
	}
	defer servers.Close()
	door, err := c.Gateway.build(console, servers, servers.ledger(worker.NewID(), console), nil)
	if err != nil {
		return err
	}
	listener, scheme, err := c.listen()
	if err != nil {
		return err
	}
	return door.Run(ctx, listener, func() { console.log.Info("ready", "url", scheme+listener.Addr().String()) })
}

func (c *serveCommand) listen() (listener net.Listener, scheme string, err error) {
	if c.TLSCert == "" && c.TLSKey == "" {
		listener, err = listen(c.Listen)
		return listener, "http://", err
	}
	if c.TLSCert == "" || c.TLSKey == "" {
		return nil, "", errors.New("SANDPIT_TLS_CERT and SANDPIT_TLS_KEY go together, and only one is set")
	}
	certificate, err := tls.LoadX509KeyPair(c.TLSCert, c.TLSKey)
	if err != nil {
		return nil, "", fmt.Errorf("SANDPIT_TLS_CERT and SANDPIT_TLS_KEY: %w", err)
	}
	if listener, err = listen(c.Listen); err != nil {
		return nil, "", err
	}
	return tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}), "https://", nil
}

// collectEarly is for a heap that is mostly waiting callers or large jobs, which the collector's default would let double.
func collectEarly() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}
