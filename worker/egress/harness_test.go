package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// patience bounds waits that end at once unless the proxy is broken.
const patience = time.Minute

var loopback = netip.MustParseAddr("127.0.0.1")

// fakeNetwork is a resolver and a dialer that record what they are asked, and connect only to the test's own servers.
type fakeNetwork struct {
	mu sync.Mutex
	// answers are given one a lookup, the last for ever. With none, every name is at loopback.
	answers          [][]netip.Addr
	servers          map[string]string
	resolved, dialed []string
}

func (n *fakeNetwork) resolve(_ context.Context, host string) ([]netip.Addr, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.resolved = append(n.resolved, host)
	if len(n.answers) == 0 {
		return []netip.Addr{loopback}, nil
	}
	return n.answers[min(len(n.resolved), len(n.answers))-1], nil
}

func (n *fakeNetwork) dial(ctx context.Context, network, address string) (net.Conn, error) {
	n.mu.Lock()
	n.dialed = append(n.dialed, address)
	server, ours := n.servers[address]
	n.mu.Unlock()
	if !ours {
		return nil, net.ErrClosed
	}
	return new(net.Dialer).DialContext(ctx, network, server)
}

// fixture is one step's proxy on a loopback port, where a sandbox's guest would be.
type fixture struct {
	*fakeNetwork
	t       *testing.T
	session *Session
	address string
	end     func()
}

// newFixture lets the operator allow every host under example.com, the name in httptest's certificate.
func newFixture(t *testing.T, config Config, allow ...string) *fixture {
	t.Helper()
	r := &fixture{t: t, fakeNetwork: &fakeNetwork{servers: map[string]string{}}}
	config.Resolve, config.Dial = r.resolve, r.dial
	if config.Private == nil {
		config.Private = []netip.Prefix{netip.PrefixFrom(loopback, 32)}
	}
	proxy, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	r.session = proxy.Session([]string{"example.com", "*.example.com", "example.com:2222", "127.0.0.1", "169.254.169.254"})
	r.step(allow...)
	return r
}

func (r *fixture) step(allow ...string) {
	serve, _, end := r.session.Step(allow)
	r.address, r.end = listen(r.t, serve), end
	r.t.Cleanup(end)
}

// host puts a server of the test's behind a port, at every name.
func (r *fixture) host(port int, server string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.servers[target{host: loopback.String(), port: port}.String()] = server
}

// website serves the handler on 80 and 443, and returns a client that trusts it and uses the proxy.
func (r *fixture) website(handler http.HandlerFunc) *http.Client {
	plain, secure := httptest.NewServer(handler), httptest.NewUnstartedServer(handler)
	secure.Config.ErrorLog = discardLog
	secure.StartTLS()
	r.t.Cleanup(plain.Close)
	r.t.Cleanup(secure.Close)
	r.t.Cleanup(func() { r.end() })
	r.host(httpPort, plain.Listener.Addr().String())
	r.host(httpsPort, secure.Listener.Addr().String())
	client := secure.Client()
	client.Timeout = patience
	client.Transport = &http.Transport{
		Proxy:           func(*http.Request) (*url.URL, error) { return url.Parse("http://" + r.address) },
		TLSClientConfig: client.Transport.(*http.Transport).TLSClientConfig,
	}
	return client
}

func (r *fixture) send(text string) (*net.TCPConn, *bufio.Reader) {
	r.t.Helper()
	conn, err := new(net.Dialer).DialContext(r.t.Context(), "tcp", r.address)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, _ = io.WriteString(conn, text)
	return conn.(*net.TCPConn), bufio.NewReader(conn)
}

// ask returns all that the proxy answers before it closes the connection.
func (r *fixture) ask(text string) string {
	r.t.Helper()
	_, answer := r.send(text)
	return readToEnd(r.t, answer)
}

func connectTo(address string) string {
	return fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", address)
}

func (r *fixture) tunnel(address string) *net.TCPConn {
	r.t.Helper()
	conn, _ := r.send(connectTo(address))
	if head, err := readHead(conn); err != nil || head != "HTTP/1.1 200 Connection established\r\n\r\n" {
		r.t.Fatalf("CONNECT %s gave %q, %v", address, head, err)
	}
	return conn
}

// expect ends the step and compares its records, each as "host:port allowed reason count", in any order.
func (r *fixture) expect(want ...string) []jobs.Egress {
	r.t.Helper()
	r.end()
	records, _ := r.session.Records()
	var got []string
	for _, record := range records {
		got = append(got, fmt.Sprintf("%s:%d %t %s %d", record.Host, record.Port, record.Allowed, record.Reason, record.Count))
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		r.t.Fatalf("records are %q, want %q", got, want)
	}
	return records
}

func listen(t *testing.T, serve func(net.Conn)) (address string) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				serve(conn)
				_ = conn.Close()
			}()
		}
	}()
	return listener.Addr().String()
}

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

func hello(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "hello from "+r.Host) }

// readToEnd takes a reset for an end too, but not a timeout.
func readToEnd(t *testing.T, from io.Reader) string {
	t.Helper()
	data, err := io.ReadAll(from)
	if failure, ok := err.(net.Error); ok && failure.Timeout() { //nolint:errorlint // A connection's own error.
		t.Fatalf("the connection stayed open after %.200q", data)
	}
	return string(data)
}

func get(t *testing.T, client *http.Client, address string) (status int, body string, err error) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address, nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer func() { _ = response.Body.Close() }()
	data, err := io.ReadAll(response.Body)
	return response.StatusCode, string(data), err
}

// clientHello is what a TLS client sends first.
func clientHello(serverName string) []byte {
	near, far := net.Pipe()
	defer func() { _ = far.Close() }()
	go func() {
		_ = tls.Client(near, &tls.Config{ServerName: serverName, InsecureSkipVerify: true}).Handshake()
	}()
	data := make([]byte, maxHeaderBytes)
	n, _ := far.Read(data)
	return data[:n]
}
