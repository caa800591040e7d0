// Package egress is the only way out of a sandbox: an HTTP and CONNECT proxy that runs in the worker.
//
// A request passes these checks in order, and the first that fails is its recorded reason:
//
//  1. The host and port are in the step's list and in the operator's. Nothing is resolved before that,
//     as a lookup can itself carry data out.
//  2. The job is within its caps.
//  3. The name is resolved once, and only addresses that pass the address check are dialled.
//  4. In a tunnel, the TLS server name or the Host header names the host that was asked for.
package egress

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// These are the defaults of Limits.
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
	// Observe, if set, is given each tunnel or request as it ends, with a Count of 1. It is called concurrently.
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

// Session starts to count the traffic of one attempt at a job. It holds nothing that needs closing.
func (p *Proxy) Session(operatorAllow []string) *Session {
	return &Session{proxy: p, operatorAllow: operatorAllow}
}

// maxRecords applies to allowed and to denied records, each, so a flood of one kind cannot hide the other.
const maxRecords = 100

// Session holds one job to its caps, and records what it tried.
type Session struct {
	proxy         *Proxy
	operatorAllow []string

	mu          sync.Mutex
	connections int
	open        int
	bytes       int64
	records     []jobs.Egress
	dropped     int
}

// Records sums up the exchanges that have ended, and counts those beyond maxRecords. Call it once the steps are over.
func (s *Session) Records() (records []jobs.Egress, dropped int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.records), s.dropped
}

func (s *Session) record(exchange jobs.Egress) {
	if s.proxy.observe != nil {
		s.proxy.observe(exchange)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	sameKind := 0
	for i := range s.records {
		known := &s.records[i]
		if known.Allowed != exchange.Allowed {
			continue
		}
		if known.Host == exchange.Host && known.Port == exchange.Port && known.Reason == exchange.Reason {
			known.Count++
			known.BytesSent += exchange.BytesSent
			known.BytesReceived += exchange.BytesReceived
			return
		}
		sameKind++
	}
	if sameKind >= maxRecords {
		s.dropped++
		return
	}
	s.records = append(s.records, exchange)
}

// admit counts one more connection against the limits. Unless it refuses, call release afterwards.
func (s *Session) admit() *verdict {
	limits := s.proxy.limits
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.bytes >= limits.Bytes:
		return denied(ReasonByteLimit, "the job has used its limit of %d bytes of network traffic", limits.Bytes)
	case s.connections >= limits.Connections:
		return denied(ReasonConnectionLimit, "the job has used its limit of %d connections", limits.Connections)
	case s.open >= limits.Open:
		return denied(ReasonConnectionLimit, "the job is at its limit of %d open connections", limits.Open)
	}
	s.connections++
	s.open++
	return nil
}

func (s *Session) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open--
}

// takeBytes returns how many of the wanted bytes the job may still move.
func (s *Session) takeBytes(wanted int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	granted := min(int64(wanted), s.proxy.limits.Bytes-s.bytes)
	s.bytes += granted
	return int(granted)
}
