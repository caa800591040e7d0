package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

// serverSettings say where NATS and Postgres are.
type serverSettings struct {
	NATSURL     string `name:"nats-url" env:"SANDPIT_NATS_URL" placeholder:"URL" help:"NATS, as nats://user:password@host:4222. Commas part the nodes of a cluster."`
	NATSCreds   string `name:"nats-creds" env:"SANDPIT_NATS_CREDS" placeholder:"FILE" help:"A NATS credentials file."`
	NATSCA      string `name:"nats-ca" env:"SANDPIT_NATS_CA" placeholder:"FILE" help:"The authority that signed the NATS server's certificate. It turns TLS on."`
	NATSCert    string `name:"nats-cert" env:"SANDPIT_NATS_CERT" placeholder:"FILE" help:"A client certificate for NATS."`
	NATSKey     string `name:"nats-key" env:"SANDPIT_NATS_KEY" placeholder:"FILE" help:"The key of that certificate."`
	DatabaseURL string `name:"database-url" env:"SANDPIT_DATABASE_URL" placeholder:"URL" help:"Postgres, as postgres://user:password@host:5432/database. TLS is set by sslmode and sslrootcert in it."`
}

// servers holds a command's connections. One that it did not ask for is nil.
type servers struct {
	broker *broker.Broker
	store  *store.Store
	// get gives a job's state. Only clientSettings.open sets it.
	get broker.Lookup
	// release frees the embedded stack, for a command that uses it.
	release func()
}

func (s *servers) Close() {
	if s.broker != nil {
		s.broker.JetStream().Conn().Close()
	}
	if s.store != nil {
		s.store.Close()
	}
	if s.release != nil {
		s.release()
	}
}

// ledger settles jobs under the given name.
func (s *servers) ledger(name string, console *console) *ledger.Ledger {
	return &ledger.Ledger{Broker: s.broker, Store: s.store, Name: name, Log: console.log, OnSettled: console.metrics.JobSettled}
}

// records is a ledger for lookups, which settles nothing.
func (s *servers) records() *ledger.Ledger { return &ledger.Ledger{Broker: s.broker, Store: s.store} }

// connect opens both servers, and brings the database up to date.
func (s serverSettings) connect(ctx context.Context, log *slog.Logger) (*servers, error) {
	opened := &servers{}
	var err error
	if opened.broker, err = s.openBroker(log); err == nil {
		opened.store, err = s.openStore(ctx)
	}
	if err == nil {
		_, err = opened.store.Migrate(ctx)
	}
	if err != nil {
		opened.Close()
		return nil, err
	}
	return opened, nil
}

const devHint = "`sandpit dev` runs a private one"

func (s serverSettings) openStore(ctx context.Context) (*store.Store, error) {
	if s.DatabaseURL == "" {
		return nil, errors.New("SANDPIT_DATABASE_URL is not set: give it the URL of a Postgres database; " + devHint)
	}
	opened, err := store.Open(ctx, s.DatabaseURL)
	if err != nil {
		return nil, fmt.Errorf("%w; start Postgres, or check SANDPIT_DATABASE_URL", err)
	}
	return opened, nil
}

func (s serverSettings) openBroker(log *slog.Logger, extra ...nats.Option) (*broker.Broker, error) {
	hosts, err := natsHosts(s.NATSURL)
	if err != nil {
		return nil, err
	}
	options, err := s.natsOptions(log)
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
	return broker.New(conn)
}

// natsHosts names the servers without their credentials, which the client's own complaint about a URL would quote.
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

func (s serverSettings) natsOptions(log *slog.Logger) ([]nats.Option, error) {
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

// queueSettings name and size the queues. A size that is not set leaves an existing queue as it is.
type queueSettings struct {
	Queues          queueList     `env:"SANDPIT_QUEUES" default:"default" help:"The queues to create and serve, as name[:weight[:cap]],... The cap is the most slots that a queue may hold."`
	QueueMaxJobs    int64         `env:"SANDPIT_QUEUE_MAX_JOBS" min:"1" placeholder:"N" help:"The most unfinished jobs in a queue; 1000000 for a new one."`
	QueueMaxMB      int64         `name:"queue-max-mb" env:"SANDPIT_QUEUE_MAX_MB" min:"1" max:"1073741824" placeholder:"MB" help:"The most that a queue's unfinished jobs may take; 512 for a new one."`
	ObjectsMaxMB    int64         `name:"objects-max-mb" env:"SANDPIT_OBJECTS_MAX_MB" min:"1" max:"1073741824" placeholder:"MB" help:"The most that a queue's large jobs, artifacts and workspaces may take; a new one has only the server's limit."`
	ResultRetention time.Duration `env:"SANDPIT_RESULT_RETENTION" min:"1s" placeholder:"TIME" help:"How long results stay in their NATS stream; 24h for a new queue."`
	Lease           time.Duration `env:"SANDPIT_LEASE" min:"1s" placeholder:"TIME" help:"How long a job stays with a silent worker; 15s. Give every replica the same."`
	NATSReplicas    int           `name:"nats-replicas" env:"SANDPIT_NATS_REPLICAS" min:"1" max:"5" placeholder:"N" help:"How many nodes of a NATS cluster hold each stream; 1 for a new queue."`
}

func (s queueSettings) topology() broker.Topology {
	return broker.Topology{
		Replicas: s.NATSReplicas, MaxJobs: s.QueueMaxJobs, MaxBytes: s.QueueMaxMB << 20, MaxObjectBytes: s.ObjectsMaxMB << 20,
		ResultRetention: s.ResultRetention, Lease: s.Lease,
	}
}

// create makes the queues, and lists them in the view queue_status.
func (s queueSettings) create(ctx context.Context, servers *servers) error {
	for _, queue := range s.Queues {
		if err := servers.broker.Ensure(ctx, queue.Name, s.topology()); err != nil {
			return err
		}
		if _, err := servers.records().Observe(ctx, queue.Name); err != nil {
			return err
		}
	}
	return nil
}

type queueList []worker.Queue

// UnmarshalText reads name[:weight[:cap]],...
func (l *queueList) UnmarshalText(text []byte) (err error) {
	*l, err = worker.ParseQueues(string(text))
	return err
}

func (l queueList) names() []string {
	names := make([]string, len(l))
	for i, queue := range l {
		names[i] = queue.Name
	}
	return names
}
