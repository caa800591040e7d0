package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/caches"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// Servers holds a command's connections. One that the command did not ask for is nil.
type Servers struct {
	Broker *broker.Broker
	Store  *store.Store
	// Get returns a job's state.
	Get broker.Lookup

	process *Process
}

// Needs says what a command cannot do without.
type Needs struct {
	NATS, Database bool
	// Migrated brings the database up to date, for a command that may run before any worker has.
	Migrated bool
	// Worker starts a worker if the embedded stack is used, with WorkerEnv added to its variables.
	Worker    bool
	WorkerEnv []string
}

// NeedsBoth asks for both servers, with the database up to date.
var NeedsBoth = Needs{NATS: true, Database: true, Migrated: true}

// Embedded reports whether no server is named, so that the embedded stack is used.
func (s ClientSettings) Embedded() bool { return s.NATSURL == "" && s.DatabaseURL == "" }

// Connect connects to the servers that are named, or else to the embedded stack, which it starts if
// need be. The returned context also ends if the embedded stack stops.
func (s ClientSettings) Connect(ctx context.Context, p *Process, needs Needs) (_ context.Context, _ *Servers, err error) {
	if s.Embedded() {
		if ctx, s.ServerSettings, err = s.useEmbedded(ctx, p, needs); err != nil {
			return nil, nil, err
		}
	}
	servers, err := s.connect(ctx, p, needs)
	return ctx, servers, err
}

func (s ServerSettings) connect(ctx context.Context, p *Process, needs Needs) (_ *Servers, err error) {
	servers := &Servers{process: p}
	servers.Get = s.lookup(servers)
	if needs.NATS {
		servers.Broker, err = s.openBroker(p)
	}
	if err == nil && needs.Database {
		servers.Store, err = s.openStore(ctx, p)
	}
	if err == nil && needs.Migrated {
		_, err = servers.Store.Migrate(ctx)
	}
	return servers, err
}

// lookup asks for a job over NATS, and then in the database if there is one. While no worker or
// gateway is up to answer over NATS, only the database knows the older jobs.
func (s ServerSettings) lookup(servers *Servers) broker.Lookup {
	return func(ctx context.Context, queue, id string) (jobs.Result, error) {
		result, err := servers.Broker.Get(ctx, queue, id)
		if !errors.Is(err, broker.ErrNotFound) || s.DatabaseURL == "" {
			return result, err
		}
		if servers.Store == nil {
			if servers.Store, err = s.openStore(ctx, servers.process); err != nil {
				return result, err
			}
		}
		return servers.Ledger("").Get(ctx, queue, id)
	}
}

// Ledger returns a ledger that records name as the worker of the jobs that it settles.
func (s *Servers) Ledger(name string) *ledger.Ledger {
	return &ledger.Ledger{Broker: s.Broker, Store: s.Store, Name: name, Log: s.process.Log, OnSettled: s.process.Metrics.JobSettled}
}

// Admin returns what creates, changes and removes queues.
func (s *Servers) Admin() *admin.Admin {
	ledger := s.Ledger("")
	control := &sandboxes.Control{Broker: s.Broker, Store: s.Store, Ledger: ledger, Log: s.process.Log, OnChange: s.process.Metrics.SandboxChanged}
	return &admin.Admin{Broker: s.Broker, Store: s.Store, Ledger: ledger, Sandboxes: control}
}

// Caches returns the catalog of package caches.
func (s *Servers) Caches() *caches.Catalog { return caches.New(s.Store, s.Broker.JetStream()) }

const devHint = "`sandpit dev` runs a private one"

func (s ServerSettings) openStore(ctx context.Context, p *Process) (*store.Store, error) {
	if s.DatabaseURL == "" {
		return nil, errors.New("SANDPIT_DATABASE_URL is not set: give it the URL of a Postgres database; " + devHint)
	}
	opened, err := store.Open(ctx, s.DatabaseURL)
	if err != nil {
		return nil, fmt.Errorf("%w; start Postgres, or check SANDPIT_DATABASE_URL", err)
	}
	p.onClose(opened.Close)
	return opened, nil
}

func (s ServerSettings) openBroker(p *Process, extra ...nats.Option) (*broker.Broker, error) {
	hosts, err := natsHosts(s.NATSURL)
	if err != nil {
		return nil, err
	}
	options, err := s.natsOptions(p.Log)
	if err != nil {
		return nil, err
	}
	conn, err := broker.Dial(s.NATSURL, append(options, extra...)...)
	if errors.Is(err, nats.ErrAuthorization) || (err != nil && strings.Contains(strings.ToLower(err.Error()), "authorization")) {
		return nil, fmt.Errorf("NATS at %s refuses the login: check the credentials in SANDPIT_NATS_URL or SANDPIT_NATS_CREDS", hosts)
	}
	if err != nil {
		return nil, fmt.Errorf("%w (at %s); start nats-server -js, or check SANDPIT_NATS_URL", err, hosts)
	}
	p.onClose(conn.Close)
	return broker.New(conn)
}

// natsHosts checks the URLs, and returns their hosts for use in messages. The NATS client's own error
// for a bad URL would quote the password.
func natsHosts(urls string) (string, error) {
	if urls == "" {
		return "", errors.New("SANDPIT_NATS_URL is not set: give it the URL of a NATS server with JetStream; " + devHint)
	}
	var hosts []string
	for entry := range strings.SplitSeq(strings.Trim(urls, ", "), ",") {
		if entry = strings.TrimSpace(entry); !strings.Contains(entry, "://") {
			entry = "nats://" + entry
		}
		parsed, err := url.Parse(entry)
		// A comma or slash in a password makes a part of it look like a host.
		if err != nil || parsed.Host == "" || (parsed.User == nil && strings.Contains(urls, "@") && (len(hosts) == 0 || strings.Contains(entry, "@"))) {
			return "", errors.New("SANDPIT_NATS_URL cannot be read: its form is nats://user:password@host:4222, with signs such as / and , in the password written as %2F and %2C")
		}
		hosts = append(hosts, parsed.Host)
	}
	return strings.Join(hosts, ", "), nil
}

func (s ServerSettings) natsOptions(log *slog.Logger) ([]nats.Option, error) {
	options := []nats.Option{
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Warn("NATS reports a fault", "error", err) }),
	}
	if (s.NATSCert == "") != (s.NATSKey == "") {
		return nil, errors.New("SANDPIT_NATS_CERT and SANDPIT_NATS_KEY go together, and only one is set")
	}
	for _, file := range []struct {
		setting, path string
		option        nats.Option
	}{
		{"SANDPIT_NATS_CREDS", s.NATSCreds, nats.UserCredentials(s.NATSCreds)},
		{"SANDPIT_NATS_CA", s.NATSCA, nats.RootCAs(s.NATSCA)},
		{"SANDPIT_NATS_CERT", s.NATSCert, nats.ClientCert(s.NATSCert, s.NATSKey)},
	} {
		if file.path == "" {
			continue
		}
		// Each option reads its file as it is applied.
		if err := file.option(&nats.Options{}); err != nil {
			return nil, fmt.Errorf("%s: %w", file.setting, err)
		}
		options = append(options, file.option)
	}
	return options, nil
}

func (s QueueSettings) topology() broker.Topology {
	return broker.Topology{
		Replicas: s.NATSReplicas, MaxJobs: s.QueueMaxJobs, MaxBytes: s.QueueMaxMB << 20, MaxObjectBytes: s.ObjectsMaxMB << 20,
		ResultRetention: s.ResultRetention, Lease: s.Lease,
	}
}

// create makes the queues that are named, and registers all that NATS has.
func (s QueueSettings) create(ctx context.Context, servers *Servers) error {
	return servers.Admin().Ensure(ctx, s.Queues.Names(), s.topology())
}

// Migrate brings the database up to date, creates the queues if NATS is named, and prints what it did.
func Migrate(ctx context.Context, p *Process, s ServerSettings, queues QueueSettings) error {
	servers, err := s.connect(ctx, p, Needs{Database: true})
	if err != nil {
		return err
	}
	version, err := servers.Store.Migrate(ctx)
	if err != nil {
		return err
	}
	if err := p.Println(fmt.Sprint("schema version: ", version)); err != nil {
		return err
	}
	if s.NATSURL == "" {
		p.Note("no queue was created, as SANDPIT_NATS_URL is not set")
		return nil
	}
	if servers.Broker, err = s.openBroker(p); err != nil {
		return err
	}
	if err := queues.create(ctx, servers); err != nil {
		return err
	}
	all, err := servers.Broker.Queues(ctx)
	if err != nil {
		return err
	}
	return p.Println("queues: " + cmp.Or(strings.Join(all, ", "), "none"))
}
