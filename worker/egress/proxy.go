// Package egress is the only way out of a sandbox: an HTTP and CONNECT proxy that runs in the worker.
//
// A request passes these checks in order, and the first that fails is its recorded reason:
//
//  1. The host and port are in the step's list and in the operator's. Nothing is resolved before that,
//     as a lookup can itself carry data out.
//  2. The job is within its caps.
//  3. The name is resolved once, and only addresses that pass the address check are dialled.
//  4. In a tunnel, the TLS server name or the Host header names the host that was asked for.
//
// For the hosts of a job's secrets, and no others, the proxy ends TLS and adds the secrets to each request.
package egress

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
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
	// Roots vouch for the hosts of secrets. Nil stands for the system's.
	Roots *x509.CertPool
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
	roots   *x509.CertPool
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
	hideUnsolicited()
	return &Proxy{limits: limits, observe: config.Observe, dialer: dialer, roots: config.Roots}, nil
}

// Session starts to count the traffic of one attempt at a job. It holds nothing that needs closing.
func (p *Proxy) Session(operatorAllow []string) *Session {
	return &Session{proxy: p, operatorAllow: func() []string { return operatorAllow }}
}

// Follow has the session ask for the operator's list at each new connection. Call it before Step.
func (s *Session) Follow(operatorAllow func() []string) { s.operatorAllow = operatorAllow }

// maxRecords applies to allowed and to denied records, each, so a flood of one kind cannot hide the other.
const maxRecords = 100

// Session holds one job to its caps, and records what it tried.
type Session struct {
	proxy         *Proxy
	operatorAllow func() []string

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

const (
	maxHeaderBytes = 64 << 10
	// headerTimeout is how long a request's head may take, unless the idle limit is shorter.
	headerTimeout = 30 * time.Second
)

// discardLog drops net/http's complaints about a sandbox's traffic, with which a job could flood the worker's log.
var discardLog = log.New(io.Discard, "", 0)

// step serves the connections of one command.
type step struct {
	session *Session
	job     allowList
	// secrets is nil if the job names none. With reachesSecrets their hosts count as the job's.
	secrets        Secrets
	reachesSecrets bool

	mu      sync.Mutex
	ended   bool
	running sync.WaitGroup
}

// Step opens the proxy to one command, which may reach the hosts in allow. Give serve to Exec.Proxy and add env
// to Exec.Env. Call end once the command is over: it closes what is open, and returns when all is recorded.
// With an empty list there is no network, and serve and env are nil.
func (s *Session) Step(allow []string) (serve func(net.Conn), env []string, end func()) {
	return s.StepWithSecrets(allow, nil, false)
}

// StepWithSecrets is Step for a command whose requests get the secrets, unless those are nil. With reach, it may reach their hosts too.
func (s *Session) StepWithSecrets(allow []string, secrets Secrets, reach bool) (serve func(net.Conn), env []string, end func()) {
	if len(allow) == 0 && !reach {
		return nil, nil, func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	current := &step{session: s, job: parseList(allow), secrets: secrets, reachesSecrets: reach}
	serve = func(conn net.Conn) { current.serve(ctx, conn) }
	end = func() {
		current.mu.Lock()
		current.ended = true
		current.mu.Unlock()
		cancel()
		current.running.Wait()
	}
	if secrets == nil {
		return serve, proxyEnv(current.job), end
	}
	if reach {
		for _, secret := range secrets.Current(ctx) {
			allow = slices.Concat(allow, secret.Hosts)
		}
	}
	authority := base64.StdEncoding.EncodeToString(secrets.Authority().certificate.Raw)
	return serve, append(proxyEnv(parseList(allow)), runtimes.AuthorityVariable+"="+authority), end
}

// proxyEnv keeps the sandbox's own localhost away from the proxy, under each of its names that the step does not list.
func proxyEnv(job allowList) []string {
	local := slices.DeleteFunc([]string{"localhost", "127.0.0.1", "::1", "0.0.0.0"}, job.hasHost)
	env := []string{"NODE_USE_ENV_PROXY=1"}
	set := func(name, value string) { env = append(env, name+"="+value, strings.ToLower(name)+"="+value) }
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"} {
		set(name, "http://"+runtimes.ProxyAddress)
	}
	set("NO_PROXY", strings.Join(local, ","))
	return env
}

// track adds a goroutine to those that the step's end waits for. It reports false if the step has ended.
func (s *step) track() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.ended {
		s.running.Add(1)
	}
	return !s.ended
}

// serve returns once the connection is closed. The sandbox's stream bounds how many there are.
func (s *step) serve(ctx context.Context, conn net.Conn) {
	client := newClientConn(conn)
	if !s.track() {
		client.abort()
		return
	}
	defer s.running.Done()
	defer context.AfterFunc(ctx, client.abort)()

	server := s.newServer(client, func(w http.ResponseWriter, request *http.Request) { s.handle(ctx, client, w, request) })
	_ = server.Serve(&onceListener{client: client}) // It fails when the connection closes.
}

// newServer gives a server for one connection.
func (s *step) newServer(client *clientConn, handle http.HandlerFunc) *http.Server {
	limits := s.session.proxy.limits
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if !s.track() {
				panic(http.ErrAbortHandler)
			}
			defer s.running.Done()
			// WriteTimeout is for what the server writes by itself. While a request is proxied, its own idle timer applies.
			_ = client.SetWriteDeadline(time.Time{})
			defer func() { _ = client.SetWriteDeadline(time.Now().Add(limits.Idle)) }()
			handle(w, request)
		}),
		ReadHeaderTimeout:            min(headerTimeout, limits.Idle),
		WriteTimeout:                 limits.Idle,
		IdleTimeout:                  limits.Idle,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     discardLog,
	}
}

func (s *step) handle(ctx context.Context, client *clientConn, w http.ResponseWriter, request *http.Request) {
	current := &exchange{session: s.session, client: client}
	defer current.record()

	refusal := s.proxyRequest(ctx, current, w, request)
	if refusal == nil {
		return
	}
	current.setVerdict(refusal)
	if _, _, err := http.NewResponseController(w).Hijack(); err != nil {
		client.abort()
		return
	}
	client.reply(refusal)
}

// proxyRequest takes a request through the checks and to its end. It returns a verdict only if nothing was answered yet.
func (s *step) proxyRequest(ctx context.Context, current *exchange, w http.ResponseWriter, request *http.Request) *verdict {
	var refusal *verdict
	if current.to, refusal = requestTarget(request); refusal != nil {
		return refusal
	}
	tunnel := request.Method == http.MethodConnect
	bound, refusal := s.check(ctx, current.to)
	if refusal == nil && !tunnel {
		refusal = addSecrets(request, bound, false)
	}
	if refusal != nil {
		return refusal
	}
	if refusal := s.session.admit(); refusal != nil {
		return refusal
	}
	defer s.session.release()

	conn, refusal := s.session.proxy.dialer.connect(ctx, current.to, tunnel)
	if refusal != nil {
		return refusal
	}
	origin := current.meter(conn)
	defer origin.stop()
	defer context.AfterFunc(ctx, origin.stop)()
	switch {
	case !tunnel:
		return current.forward(w, request, origin)
	case len(bound) > 0:
		s.intercept(ctx, current, w, origin)
	default:
		current.tunnel(w, origin)
	}
	return nil
}

func requestTarget(request *http.Request) (target, *verdict) {
	defaultPort := httpPort
	if request.URL.Scheme != "http" {
		defaultPort = httpsPort
	}
	to, err := parseTarget(request.URL.Host, defaultPort)
	switch {
	case request.URL.Host == "":
		return target{}, malformed("this is a proxy: send CONNECT host:port, or a request with a whole http:// URL")
	case err != nil:
		return target{}, malformed("the request's host is not valid: " + err.Error())
	case request.Method != http.MethodConnect && request.URL.Scheme != "http":
		return to, malformed("only http:// URLs are forwarded: use CONNECT for anything else")
	}
	return to, nil
}

// check holds a target to the allow lists, and gives the secrets that are bound to it just now.
func (s *step) check(ctx context.Context, to target) (bound []Secret, _ *verdict) {
	if s.secrets != nil {
		bound = slices.DeleteFunc(slices.Clone(s.secrets.Current(ctx)), func(secret Secret) bool { return !parseList(secret.Hosts).allows(to) })
	}
	return bound, s.checkAllowLists(to, s.reachesSecrets && len(bound) > 0)
}

func (s *step) checkAllowLists(to target, bySecret bool) *verdict {
	const jobList, operatorList = "the job's network.allow", "the operator's SANDPIT_EGRESS_ALLOW"
	inJob, inOperator := bySecret || s.job.allows(to), parseList(s.session.operatorAllow()).allows(to)
	switch {
	case !inJob && !inOperator:
		return denied(ReasonNotInJobList, "%s is not in %s, nor in %s", to, jobList, operatorList)
	case !inJob:
		return denied(ReasonNotInJobList, "%s is not in %s", to, jobList)
	case !inOperator:
		return denied(ReasonNotInOperatorList, "%s is not in %s", to, operatorList)
	}
	return nil
}
