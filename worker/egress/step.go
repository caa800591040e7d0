package egress

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	maxHeaderBytes = 64 << 10
	// headerTimeout is how long a request's head may take, unless the idle limit is shorter.
	headerTimeout = 30 * time.Second
)

// discardLog drops net/http's complaints about a sandbox's traffic, with which a job could flood the worker's log.
var discardLog = log.New(io.Discard, "", 0)

// step serves the connections of one command.
type step struct {
	session       *Session
	job, operator allowList

	mu      sync.Mutex
	ended   bool
	running sync.WaitGroup
}

// Step opens the proxy to one command, which may reach the hosts in allow. Give serve to Exec.Proxy and add env
// to Exec.Env. Call end once the command is over: it closes what is open, and returns when all is recorded.
// With an empty list there is no network, and serve and env are nil.
func (s *Session) Step(allow []string) (serve func(net.Conn), env []string, end func()) {
	if len(allow) == 0 {
		return nil, nil, func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	current := &step{session: s, job: parseList(allow), operator: parseList(s.operatorAllow)}
	serve = func(conn net.Conn) { current.serve(ctx, conn) }
	end = func() {
		current.mu.Lock()
		current.ended = true
		current.mu.Unlock()
		cancel()
		current.running.Wait()
	}
	return serve, proxyEnv(current.job), end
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

	limits := s.session.proxy.limits
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if !s.track() {
				panic(http.ErrAbortHandler)
			}
			defer s.running.Done()
			// WriteTimeout is for what the server writes by itself. While a request is proxied, its own idle timer applies.
			_ = client.SetWriteDeadline(time.Time{})
			defer func() { _ = client.SetWriteDeadline(time.Now().Add(limits.Idle)) }()
			s.handle(ctx, client, w, request)
		}),
		ReadHeaderTimeout:            min(headerTimeout, limits.Idle),
		WriteTimeout:                 limits.Idle,
		IdleTimeout:                  limits.Idle,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     discardLog,
	}
	_ = server.Serve(&onceListener{client: client}) // It fails when the connection closes.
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
	if refusal := s.checkAllowLists(current.to); refusal != nil {
		return refusal
	}
	if refusal := s.session.admit(); refusal != nil {
		return refusal
	}
	defer s.session.release()

	tunnel := request.Method == http.MethodConnect
	conn, refusal := s.session.proxy.dialer.connect(ctx, current.to, tunnel)
	if refusal != nil {
		return refusal
	}
	origin := current.meter(conn)
	defer origin.stop()
	defer context.AfterFunc(ctx, origin.stop)()
	if tunnel {
		current.tunnel(w, origin)
		return nil
	}
	return current.forward(w, request, origin)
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

func (s *step) checkAllowLists(to target) *verdict {
	const jobList, operatorList = "the job's network.allow", "the operator's SANDPIT_EGRESS_ALLOW"
	inJob, inOperator := s.job.allows(to), s.operator.allows(to)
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
