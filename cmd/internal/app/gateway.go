package app

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/dashboard"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/e2b"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/mcp"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues"
	"github.com/sandpit-run/sandpit/worker/quotas"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// newGateway creates the HTTP gateway. workerReady is nil unless a worker runs in the same process.
func (s gatewaySettings) newGateway(p *Process, servers *Servers, ledger *ledger.Ledger, workerReady func() error) (*gateway.Gateway, error) {
	p.Metrics.WatchDeployment(servers.Store)
	budgets := &quotas.Budgets{Catalog: queues.NewCatalog(servers.Store), Store: servers.Store, Broker: servers.Broker, OnRefused: p.Metrics.Refused}
	return gateway.New(gateway.Config{
		Budgets: budgets,
		Ledger:  ledger, Broker: servers.Broker, Store: servers.Store, Log: p.Log, Version: p.Version, BodiesMB: s.BodiesMB, Patience: s.Patience, Grace: s.Grace,
		Sandboxes: &sandboxes.Control{Broker: servers.Broker, Store: servers.Store, Ledger: ledger, Budgets: budgets, Log: p.Log, OnChange: p.Metrics.SandboxChanged},
		Metrics:   p.Metrics.Handler(), Observe: p.Metrics.Request, E2B: e2b.Settings{Domain: s.E2BDomain, PublicPorts: s.E2BPublicPorts},
		Dashboard: dashboard.New(ledger, servers.Broker, servers.Store, p.Log), WorkerReady: workerReady, Queues: servers.Admin(),
	})
}

// RunGateway serves HTTP until ctx ends.
func RunGateway(ctx context.Context, p *Process, s ServeSettings) error {
	collectEarly()
	servers, err := s.Servers.connect(ctx, p, NeedsBoth)
	if err != nil {
		return ignoreShutdown(ctx, err)
	}
	server, err := s.Gateway.newGateway(p, servers, servers.Ledger(worker.NewID()), nil)
	if err != nil {
		return err
	}
	listener, scheme, err := s.listen()
	if err != nil {
		return err
	}
	return server.Run(ctx, listener, func() { p.Log.Info("ready", "url", scheme+listener.Addr().String()) })
}

func (s ServeSettings) listen() (listener net.Listener, scheme string, err error) {
	if s.TLSCert == "" && s.TLSKey == "" {
		listener, err = listen(s.Listen)
		return listener, "http://", err
	}
	if s.TLSCert == "" || s.TLSKey == "" {
		return nil, "", errors.New("SANDPIT_TLS_CERT and SANDPIT_TLS_KEY go together, and only one is set")
	}
	certificate, err := tls.LoadX509KeyPair(s.TLSCert, s.TLSKey)
	if err != nil {
		return nil, "", fmt.Errorf("SANDPIT_TLS_CERT and SANDPIT_TLS_KEY: %w", err)
	}
	if listener, err = listen(s.Listen); err != nil {
		return nil, "", err
	}
	return tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}), "https://", nil
}

// RunMCP serves the Model Context Protocol on stdin and stdout, and runs its jobs in queue.
func RunMCP(ctx context.Context, p *Process, s ClientSettings, queue string) error {
	if s.Embedded() && os.Getenv("SANDPIT_URL") != "" {
		return errors.New("SANDPIT_URL is set, but this command needs SANDPIT_NATS_URL; to use the gateway, give the MCP client its URL with /mcp at the end")
	}
	database := s.Embedded() || s.DatabaseURL != ""
	serving, servers, err := s.Connect(ctx, p, Needs{NATS: true, Database: database, Worker: true, WorkerEnv: []string{"SANDPIT_QUEUES=" + queue + ",*"}})
	if err != nil {
		return ignoreShutdown(ctx, err)
	}
	server := mcp.Server{Broker: servers.Broker, Languages: builtInLanguages, Version: p.Version, Log: p.Log}
	if database {
		server.Languages = (&intake.Offers{Store: servers.Store}).Languages
	}
	err = server.ServeStream(serving, mcp.Client{Queue: queue, Runtime: RuntimeFromEnv()}, p.Stdin, p.Stdout)
	return ignoreShutdown(ctx, errors.Join(err, context.Cause(serving)))
}

// builtInLanguages is used without a database, which alone knows the languages that the workers offer.
func builtInLanguages(context.Context, string) ([]intake.Language, error) {
	return intake.Languages(plan.Offer{Policy: plan.DefaultPolicy()}), nil
}

// operatorToken returns the embedded stack's token, which stays the same from run to run unless it is revoked.
func (d dataDir) operatorToken(ctx context.Context, tokens *store.Store) (secret string, err error) {
	saved, err := os.ReadFile(d.path("token"))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return "", err
	}
	secret = strings.TrimSpace(string(saved))
	_, err = access.NewAuthenticator(tokens).Authenticate(ctx, secret)
	if !errors.Is(err, access.ErrNoToken) && !errors.Is(err, access.ErrBadToken) {
		return secret, err
	}
	if _, secret, err = access.Create(ctx, tokens, store.Token{Name: "dev", Operator: true}); err != nil {
		return "", err
	}
	return secret, os.WriteFile(d.path("token"), []byte(secret+"\n"), 0o600)
}

// printLoginLink prints the dashboard's link to stdout, apart from the log, as the link is a credential.
func printLoginLink(ctx context.Context, p *Process, servers *Servers, url, token string) error {
	path, err := dashboard.LoginPath(ctx, servers.Store, token)
	if err != nil {
		return err
	}
	return p.Println("Dashboard: " + url + path)
}
