package egress

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// The default caps.
const (
	DefaultConnections = 10000
	DefaultOpen        = 128
	DefaultBytes       = 2 << 30
	DefaultIdle        = 2 * time.Minute
)

// Limits cap one job's use of the proxy, over all its steps. A zero field takes its default.
type Limits struct {
	// Connections is how many tunnels and plain requests a job may make, and Open how many at once.
	Connections int
	Open        int
	// Bytes counts both directions.
	Bytes int64
	// Idle is how long a connection may carry nothing.
	Idle time.Duration
}

// Config is the operator's part of the policy that is the same for every queue.
type Config struct {
	// Private lists the non-public ranges that may be dialled.
	Private []netip.Prefix
	// Upstream is the URL of an http or https proxy to go through, with any credentials.
	Upstream string
	// UpstreamResolves hands names to the upstream proxy unresolved, so the address check for them is its task.
	UpstreamResolves bool
	Limits           Limits
	// Observe, if set, is told of each attempt as it ends, with a Count of 1. It is called concurrently.
	// Reason has few values and suits a metric's label; Host is the job's choice and does not.
	Observe func(jobs.Egress)

	// Resolve and Dial replace the system's resolver and dialer.
	Resolve func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
}

// Proxy makes the sessions of one worker. It is safe for concurrent use.
type Proxy struct {
	limits  Limits
	observe func(jobs.Egress)
	dialer  dialer
}

// New checks the configuration. It reads no proxy variables from the environment.
func New(config Config) (*Proxy, error) {
	limits := Limits{
		Connections: cmp.Or(config.Limits.Connections, DefaultConnections),
		Open:        cmp.Or(config.Limits.Open, DefaultOpen),
		Bytes:       cmp.Or(config.Limits.Bytes, DefaultBytes),
		Idle:        cmp.Or(config.Limits.Idle, DefaultIdle),
	}
	if limits.Connections < 0 || limits.Open < 0 || limits.Bytes < 0 || limits.Idle < 0 {
		return nil, errors.New("an egress limit cannot be negative")
	}
	dialer, err := newDialer(config)
	if err != nil {
		return nil, err
	}
	return &Proxy{limits: limits, observe: config.Observe, dialer: dialer}, nil
}

// Session starts the account of one attempt at a job. It holds nothing that needs closing.
func (p *Proxy) Session(operatorAllow []string) *Session {
	return &Session{proxy: p, operatorAllow: operatorAllow}
}
