package egress

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
)

// fakeUpstream is a proxy that wants a password, and notes each request. It tunnels through the fixture's dialer.
func fakeUpstream(r *fixture, secure bool) (seen func() []string) {
	var mu sync.Mutex
	var requests []string
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Header.Get("Proxy-Authorization") != "Basic bWU6c2VjcmV0" {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		mu.Lock()
		requests = append(requests, request.Method+" "+request.RequestURI)
		mu.Unlock()
		if request.Method != http.MethodConnect {
			hello(w, request)
			return
		}
		origin, err := r.dial(request.Context(), "tcp", "127.0.0.1:"+request.URL.Port())
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		conn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = conn.Write([]byte("HTTP/1.0 200 OK\r\nVia: test\r\n\r\n"))
		go func() { _, _ = relay(origin, conn), origin.Close() }()
		_, _ = relay(conn, origin), conn.Close()
	}))
	if secure {
		server.StartTLS()
		r.session.proxy.dialer.upstream.tls.RootCAs = server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	} else {
		server.Start()
	}
	r.t.Cleanup(server.Close)
	r.host(3128, server.Listener.Addr().String())
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return requests
	}
}

func TestAnUpstreamProxyCarriesEverything(t *testing.T) {
	t.Parallel()
	for _, scheme := range []string{"http", "https"} {
		for resolves, want := range map[bool][]string{
			false: {"CONNECT 127.0.0.1:80", "CONNECT 127.0.0.1:443"},
			true:  {"GET http://example.com/", "CONNECT example.com:443"},
		} {
			r := newFixture(t, Config{Upstream: scheme + "://me:secret@127.0.0.1:3128", UpstreamResolves: resolves}, "example.com")
			client, seen := r.website(hello), fakeUpstream(r, scheme == "https")
			for _, address := range []string{"http://example.com/", "https://example.com/"} {
				if _, body, err := get(t, client, address); body != "hello from example.com" {
					t.Errorf("%s gave %q, %v", address, body, err)
				}
			}
			r.expect("example.com:80 true allowed 1", "example.com:443 true allowed 1")
			if !slices.Equal(seen(), want) || resolves != (len(r.resolved) == 0) {
				t.Errorf("the %s upstream saw %q, want %q; resolved here: %q", scheme, seen(), want, r.resolved)
			}
		}
	}
}

func TestAnUpstreamProxyDoesNotLiftTheAddressCheck(t *testing.T) {
	t.Parallel()
	for resolves, address := range map[bool]string{false: "example.com:80", true: "169.254.169.254:80"} {
		r := newFixture(t, Config{Upstream: "http://127.0.0.1:3128", UpstreamResolves: resolves, Private: []netip.Prefix{}}, address)
		r.ask(connectTo(address))
		r.expect(address + " false address_denied 1")
		if len(r.dialed) > 0 {
			t.Errorf("dialled %q", r.dialed)
		}
	}
}

func TestAnUpstreamRefusalIsReported(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{Upstream: "http://me:wrong@127.0.0.1:3128"}, "example.com")
	fakeUpstream(r, false)
	if answer := r.ask(connectTo("example.com:443")); !strings.Contains(answer, "the upstream proxy answered 407") || strings.Contains(answer, "wrong") {
		t.Errorf("got %q", answer)
	}
	r.expect("example.com:443 true connect_failed 1")
}

func TestTheWorkersProxyVariablesAreIgnored(t *testing.T) {
	t.Setenv("HTTP_PROXY", "http://127.0.0.1:3128")
	t.Setenv("HTTPS_PROXY", "http://127.0.0.1:3128")
	r := newFixture(t, Config{}, "example.com")
	r.website(func(w http.ResponseWriter, request *http.Request) {
		_, _ = w.Write([]byte("asked for " + request.RequestURI))
	})
	answer := r.ask("GET http://example.com/page HTTP/1.0\r\n\r\n")
	r.tunnel("example.com:443")
	r.end()
	if !strings.HasSuffix(answer, "asked for /page") || !slices.Equal(r.dialed, []string{"127.0.0.1:80", "127.0.0.1:443"}) {
		t.Errorf("got %q and dialled %q", answer, r.dialed)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for _, config := range []Config{
		{Upstream: "proxy.example.com:3128"}, {Upstream: "socks5://me:secret@proxy.example.com"}, {Upstream: "http://me:secret@"},
		{Upstream: "http://me:secret@%"}, {UpstreamResolves: true}, {Limits: Limits{Open: -1}},
	} {
		if _, err := New(config); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%+v gave %v", config, err)
		}
	}
}
