package egress

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
)

const secretValue = "s3cr3t-value"

type fixedSecrets struct {
	list      atomic.Pointer[[]Secret]
	authority *Authority
}

func (f *fixedSecrets) Current(context.Context) []Secret { return *f.list.Load() }
func (f *fixedSecrets) Authority() *Authority            { return f.authority }
func (f *fixedSecrets) set(list ...Secret)               { f.list.Store(&list) }

var apiKey = Secret{Name: "KEY", Header: "X-Api-Key", Hosts: []string{"example.com", "127.0.0.1"}, Value: secretValue}

// secretFixture is a step that has apiKey, and may reach other.example.com too.
type secretFixture struct {
	*fixture
	secrets *fixedSecrets
	// trust is the sandbox's, which has only the proxy's authority.
	trust  *x509.CertPool
	client *http.Client
}

func newSecretFixture(t *testing.T, config Config, handler http.HandlerFunc) *secretFixture {
	t.Helper()
	if config.Roots == nil {
		sample := httptest.NewTLSServer(nil)
		config.Roots = x509.NewCertPool()
		config.Roots.AddCert(sample.Certificate())
		sample.Close()
	}
	r := &secretFixture{fixture: newFixture(t, config), secrets: &fixedSecrets{}, trust: x509.NewCertPool()}
	certificate, key, err := GenerateAuthority()
	if err == nil {
		r.secrets.authority, err = ParseAuthority(certificate, key)
	}
	if err != nil {
		t.Fatal(err)
	}
	r.secrets.set(apiKey)
	r.trust.AddCert(r.secrets.authority.certificate)
	serve, _, end := r.session.StepWithSecrets([]string{"other.example.com"}, r.secrets, true)
	r.address, r.end = listen(t, serve), end
	r.website(handler)
	r.client = &http.Client{Timeout: patience, Transport: &http.Transport{
		Proxy: http.ProxyURL(&url.URL{Scheme: "http", Host: r.address}), TLSClientConfig: &tls.Config{RootCAs: r.trust},
	}}
	return r
}

// secure opens a tunnel to example.com, and sends text over TLS in it.
func (r *secretFixture) secure(text string) net.Conn {
	r.t.Helper()
	conn := tls.Client(r.tunnel("example.com:443"), &tls.Config{ServerName: "example.com", RootCAs: r.trust})
	if _, err := io.WriteString(conn, text); err != nil {
		r.t.Fatal(err)
	}
	return conn
}

func (r *secretFixture) want(address string, wantStatus int, wantBody string) {
	r.t.Helper()
	if status, body, err := get(r.t, r.client, address); err != nil || status != wantStatus || !strings.Contains(body, wantBody) {
		r.t.Fatalf("%s gave %d %q, %v; want %d %q", address, status, body, err, wantStatus, wantBody)
	}
}

func showKey(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintf(w, "[%s]", r.Header.Get("X-Api-Key"))
}

func TestWhereTheValueGoesInAHeader(t *testing.T) {
	basic := func(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }
	p := Placeholder("KEY")
	for _, c := range []struct{ value, sent, want string }{
		{"v", "", "v"},
		{"v", p, "v"},
		{"v", "Bearer " + p, "Bearer v"},
		{"v", basic("me:" + p), basic("me:v")},
		{"v", basic(p + ":"), basic("v:")},
		{"v", p + "," + p, "v," + p},
		{"v", "Bearer own", "Bearer own"},
		{"v", basic("me:own"), basic("me:own")},
		{"v", Placeholder("KEY2"), Placeholder("KEY2")},
		{"two words", basic("me:" + p), basic("me:two words")},
		{"Bearer v", "", "Bearer v"},
		{"Bearer v", p, "Bearer v"},
		{"Bearer v", "Bearer " + p, "Bearer v"},
		{"Bearer v", basic("me:" + p), basic("me:v")},
	} {
		request := &http.Request{Header: http.Header{"X-Other": {p}}}
		if c.sent != "" {
			request.Header.Set("Authorization", c.sent)
		}
		refusal := addSecrets(request, []Secret{{Name: "KEY", Header: "authorization", Value: c.value}}, true)
		if got := request.Header.Get("Authorization"); refusal != nil || got != c.want || request.Header.Get("X-Other") != p {
			t.Errorf("%q in %q gave %v, %v; want %q", c.value, c.sent, request.Header, refusal, c.want)
		}
	}
}

func TestAConnectionThatIsKeptAliveFollowsItsSecret(t *testing.T) {
	r := newSecretFixture(t, Config{}, showKey)
	r.want("https://example.com/", 200, "["+secretValue+"]")
	changed := apiKey
	changed.Value = "changed"
	r.secrets.set(changed)
	r.want("https://example.com/", 200, "[changed]")
	r.secrets.set()
	r.want("https://example.com/", 403, "not in the job's network.allow")
	changed.Value, changed.Problem = "", "is away"
	r.secrets.set(changed)
	r.want("https://127.0.0.1/", 502, "the secret KEY is away")
	r.expect("example.com:443 false not_in_job_list 1", "127.0.0.1:443 true secret_unavailable 1")
}

func TestOnlyTheHostsOfASecretGetIt(t *testing.T) {
	r := newSecretFixture(t, Config{}, func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/away" {
			http.Redirect(w, request, "http://other.example.com/", http.StatusFound)
		}
		showKey(w, request)
	})
	r.want("https://example.com/away", 200, "[]")
	if _, _, err := get(t, r.client, "https://other.example.com/"); err == nil || !strings.Contains(err.Error(), "unknown authority") {
		t.Errorf("a host without a secret must show its own certificate, but got %v", err)
	}
	serve, _, end := r.session.StepWithSecrets([]string{"other.example.com"}, r.secrets, false)
	defer end()
	r.address = listen(t, serve)
	if answer := r.ask(connectTo("example.com:443")); !strings.Contains(answer, ReasonNotInJobList) {
		t.Errorf("a step with a network of its own got %q", answer)
	}
}

func TestPlainHTTPGetsAValueOnlyIfTheSecretSaysSo(t *testing.T) {
	r := newSecretFixture(t, Config{}, showKey)
	both := func(header, want string) {
		t.Helper()
		request := "/ HTTP/1.1\r\nHost: example.com\r\nConnection: close\r\n" + header + "\r\n"
		for _, start := range []string{"GET http://example.com", connectTo("example.com:80") + "GET "} {
			if answer := r.ask(start + request); !strings.Contains(answer, want) {
				t.Errorf("%q gave %q, want %q", start+request, answer, want)
			}
		}
	}
	both("", "[]")
	both("X-Api-Key: "+Placeholder("KEY")+"\r\n", "is not sent over plain HTTP")
	plain := apiKey
	plain.PlainHTTP = true
	r.secrets.set(plain)
	both("", "["+secretValue+"]")
}

func TestRequestsThatCouldLeadAValueAstrayAreRefused(t *testing.T) {
	var arrived atomic.Int32
	r := newSecretFixture(t, Config{}, func(http.ResponseWriter, *http.Request) { arrived.Add(1) })
	const good = "GET / HTTP/1.1\r\nHost: example.com\r\n\r\n"
	refused := map[string]string{
		"GET / HTTP/1.1\r\nHost: other.example.com": ReasonNameMismatch,
		"GET / HTTP/1.1\r\nHost: example.com:8443":  ReasonNameMismatch,
		"GET / HTTP/1.0": ReasonNameMismatch,
		"GET https://other.example.com/ HTTP/1.1\r\nHost: example.com":   ReasonNameMismatch,
		"GET x:https://other.example.com/ HTTP/1.1\r\nHost: example.com": ReasonBadRequest,
		"GET https://example\u3002com/ HTTP/1.1\r\nHost: example.com":    ReasonBadRequest,
		"CONNECT example.com:443 HTTP/1.1\r\nHost: example.com":          ReasonBadRequest,
		"TRACE / HTTP/1.1\r\nHost: example.com":                          ReasonSecretRefused,
		"track / HTTP/1.1\r\nHost: example.com":                          ReasonSecretRefused,
	}
	for request, reason := range refused {
		if answer := readToEnd(t, r.secure(good+request+"\r\n\r\n"+good)); !strings.Contains(answer, "X-Sandpit-Reason: "+reason) {
			t.Errorf("%q gave %q", request, answer)
		}
	}
	if got := int(arrived.Load()); got != len(refused) {
		t.Errorf("%d requests arrived, want only the first of each of %d connections", got, len(refused))
	}
	if err := tls.Client(r.tunnel("example.com:443"), &tls.Config{ServerName: "other.example.com", InsecureSkipVerify: true}).HandshakeContext(t.Context()); err == nil {
		t.Error("another server name got a certificate")
	}
	r.expect("example.com:443 false server_name_mismatch 5", "example.com:443 false bad_request 3", "example.com:443 false secret_refused 2")
}

func TestAHostWithoutAValidCertificateGetsNoRequest(t *testing.T) {
	never := func(http.ResponseWriter, *http.Request) { t.Error("a request arrived") }
	r := newSecretFixture(t, Config{Roots: x509.NewCertPool()}, never)
	r.want("https://example.com/", 502, "no valid certificate")
	r.expect("example.com:443 true certificate_invalid 1")

	r = newSecretFixture(t, Config{}, never)
	r.secrets.set(Secret{Name: "KEY", Header: "X-Api-Key", Hosts: []string{"a.b.example.com"}, Value: secretValue})
	r.want("https://a.b.example.com/", 502, "no valid certificate")
}

func TestBodiesAndUpgradesFlowBothWaysAtOnce(t *testing.T) {
	r := newSecretFixture(t, Config{}, func(w http.ResponseWriter, request *http.Request) {
		control := http.NewResponseController(w)
		if request.Header.Get("X-Api-Key") != secretValue {
			t.Error("the request lacks the value")
		}
		if request.Header.Get("Upgrade") == "websocket" {
			conn, _, _ := control.Hijack()
			defer func() { _ = conn.Close() }()
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
			echo(conn)
			return
		}
		_, _ = control.EnableFullDuplex(), control.Flush()
		for lines := bufio.NewScanner(request.Body); lines.Scan(); _ = control.Flush() {
			fmt.Fprintln(w, lines.Text())
		}
	})
	for head, form := range map[string]string{
		"POST / HTTP/1.1\r\nTransfer-Encoding: chunked":               "4\r\n%s\n\r\n",
		"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket": "%s\n",
	} {
		conn := r.secure(head + "\r\nHost: example.com\r\n\r\n")
		if answer, err := readHead(conn); err != nil {
			t.Fatalf("%q gave %q, %v", head, answer, err)
		}
		lines := bufio.NewScanner(conn)
		for _, word := range []string{"one", "two"} {
			fmt.Fprintf(conn, form, word)
			for lines.Text() != word {
				if !lines.Scan() {
					t.Fatalf("%q: %q did not come back: %v", head, word, lines.Err())
				}
			}
		}
	}
	r.expect("example.com:443 true allowed 2")
}

func TestAnInterceptedTunnelHasTheLimitsOfAnyOther(t *testing.T) {
	const limit = 1 << 20
	r := newSecretFixture(t, Config{Limits: Limits{Bytes: limit}}, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 2*limit)) })
	if _, body, err := get(t, r.client, "https://example.com/"); err == nil || len(body) > limit {
		t.Errorf("got %d bytes, %v", len(body), err)
	}
	if record := r.expect("example.com:443 true byte_limit 1")[0]; record.BytesSent+record.BytesReceived != limit {
		t.Errorf("the record is %+v", record)
	}
}

func TestATunnelEndsWithTheHostsConnection(t *testing.T) {
	var logged bytes.Buffer
	hideUnsolicited()
	filter := log.Writer().(withoutUnsolicited)
	defer log.SetOutput(filter)
	log.SetOutput(withoutUnsolicited{&logged})
	r := newSecretFixture(t, Config{}, func(w http.ResponseWriter, request *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok%s", request.Header.Get("X-Api-Key"))
		_ = conn.Close()
	})
	if answer := readToEnd(t, r.secure("GET / HTTP/1.1\r\nHost: example.com\r\n\r\n")); !strings.HasSuffix(answer, "\r\n\r\nok") {
		t.Errorf("got %q", answer)
	}
	r.expect("example.com:443 true allowed 1")
	if log.SetOutput(filter); logged.Len() > 0 {
		t.Errorf("the log has %q", &logged)
	}
}
