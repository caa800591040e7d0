package egress_test

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/worker/egress"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// sandboxFixture is a real sandbox, a proxy for which every name is at loopback, and a site there over HTTP and TLS.
type sandboxFixture struct {
	t             *testing.T
	sandbox       runtimes.Sandbox
	proxy         *egress.Proxy
	site          *http.ServeMux
	plain, secure int
}

func newSandboxFixture(t *testing.T, runtime runtimes.Runtime, language string) *sandboxFixture {
	t.Helper()
	var registry localregistry.Registry
	registry.AddWheel(localregistry.Package{Name: "greeting", Version: "1.0", Files: map[string]string{"greeting.py": "print('hello')"}})
	registry.AddNPM(localregistry.Package{Name: "greeting", Version: "1.0.0", Files: map[string]string{"index.js": "hello"}})
	b := &sandboxFixture{t: t, site: http.NewServeMux()}
	b.site.Handle("/", &registry)
	b.site.HandleFunc("/hello", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") })
	plain, secure := httptest.NewServer(b.site), httptest.NewUnstartedServer(b.site)
	secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	secure.StartTLS()
	t.Cleanup(plain.Close)
	t.Cleanup(secure.Close)
	b.plain, b.secure = plain.Listener.Addr().(*net.TCPAddr).Port, secure.Listener.Addr().(*net.TCPAddr).Port

	var err error
	b.proxy, err = egress.New(egress.Config{
		Private: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")},
		Resolve: func(context.Context, string) ([]netip.Addr, error) {
			return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	b.sandbox, err = runtime.Start(t.Context(), runtimes.Spec{
		Image: testenv.Image(t, language), Size: runtimes.Size{MemoryMB: 512, CPUs: 1, Pids: 128, DiskMB: 64, CarryMB: 1},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = b.sandbox.Destroy(context.Background()) })
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw})
	if err := b.sandbox.Load(t.Context(), runtimes.Load{Files: []runtimes.File{{Path: "ca.pem", Content: ca}}}); err != nil {
		t.Fatal(err)
	}
	return b
}

// allowed names the site as httptest's certificate does.
func (b *sandboxFixture) allowed() []string {
	return []string{fmt.Sprint("example.com:", b.plain), fmt.Sprint("example.com:", b.secure)}
}

func (b *sandboxFixture) run(script string, allow []string, onOutput func(bool, []byte)) (output string, exitCode int, records []jobs.Egress) {
	b.t.Helper()
	session := b.proxy.Session(allow)
	serve, env, end := session.Step(allow)
	outcome, err := b.sandbox.Exec(b.t.Context(), runtimes.Exec{
		Argv: []string{"sh", "-ec", script}, Env: env, Proxy: serve, OnOutput: onOutput, Timeout: 5 * time.Minute, OutputBytes: 1 << 20,
	})
	end()
	if err != nil || outcome.Limit != "" || outcome.Signal != "" {
		b.t.Fatalf("%s: %+v, %v", script, outcome, err)
	}
	records, _ = session.Records()
	return string(outcome.Stdout.Data) + string(outcome.Stderr.Data), outcome.ExitCode, records
}

// clients each print "hello", which they fetch from the site at $URL.
var clients = map[string]string{
	"curl":   `curl -fsS --cacert ca.pem $URL/hello`,
	"urllib": `SSL_CERT_FILE=ca.pem python3 -c "import urllib.request as r; print(r.urlopen('$URL/hello').read())"`,
	"pip": `cd $(mktemp -d); pip download -v --retries 0 --cert /workspace/ca.pem $TRUST -i $URL/pip/ greeting -v
		unzip -p greeting*.whl greeting.py`,
	"npm": `cd $(mktemp -d); npm install --fetch-retries 0 --cache cache --cafile /workspace/ca.pem --registry $URL/npm/ greeting
		cat node_modules/greeting/index.js`,
}

func (b *sandboxFixture) checkClient(client string) {
	b.t.Helper()
	for _, c := range []struct {
		scheme, host string
		port         int
		reason       string
	}{
		{"http", "example.com", b.plain, egress.ReasonAllowed},
		{"https", "example.com", b.secure, egress.ReasonAllowed},
		{"https", "other.example.com", b.secure, egress.ReasonNotInJobList},
	} {
		script := fmt.Sprintf("URL=%s://%s:%d TRUST='--trusted-host example.com:%d'\n%s", c.scheme, c.host, c.port, b.plain, clients[client])
		output, exitCode, records := b.run(script, b.allowed(), nil)
		allowed := c.reason == egress.ReasonAllowed
		if want := map[bool]string{true: "hello", false: "403"}[allowed]; (exitCode == 0) != allowed || !strings.Contains(output, want) {
			b.t.Errorf("%s\nexited with %d, want %q in: %s", script, exitCode, want, output)
		}
		if len(records) != 1 || records[0].Host != c.host || records[0].Port != c.port || records[0].Reason != c.reason ||
			(records[0].BytesReceived > 0) != allowed {
			b.t.Errorf("%s\nis recorded as %+v", script, records)
		}
	}
}

// onContainers runs each check in a new sandbox of each runtime.
func onContainers(t *testing.T, language string, checks map[string]func(*sandboxFixture)) {
	t.Parallel()
	engine := testenv.Engine(t)
	for _, runtime := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			for name, check := range checks {
				t.Run(name, func(t *testing.T) { check(newSandboxFixture(t, engine.Runtime(runtime), language)) })
			}
		})
	}
}

func TestInThePythonImage(t *testing.T) {
	onContainers(t, "python", map[string]func(*sandboxFixture){
		"curl":                                  func(b *sandboxFixture) { b.checkClient("curl") },
		"urllib":                                func(b *sandboxFixture) { b.checkClient("urllib") },
		"pip":                                   func(b *sandboxFixture) { b.checkClient("pip") },
		"the proxy is the only way out":         (*sandboxFixture).checkOnlyWayOut,
		"the sandbox's own localhost works":     (*sandboxFixture).checkOwnLocalhost,
		"a stalled download holds up no output": (*sandboxFixture).checkStalledDownload,
	})
}

func TestInTheNodeImage(t *testing.T) {
	onContainers(t, "node", map[string]func(*sandboxFixture){"npm": func(b *sandboxFixture) { b.checkClient("npm") }})
}

func TestCurlInAMicroVM(t *testing.T) {
	t.Parallel()
	vms, err := microvm.New(microvm.Config{
		Images: testenv.Engine(t), Deployment: testenv.Deployment(t), GuestPath: testenv.Guest(t), LongestJob: time.Hour, Monitor: microvm.Emulation,
	})
	if err != nil {
		t.Fatal(err)
	}
	newSandboxFixture(t, vms, "bash").checkClient("curl")
}

func (b *sandboxFixture) checkOnlyWayOut() {
	const noConnection, noName = 7, 6
	site := fmt.Sprint("127.0.0.1:", b.plain)
	allow := append(b.allowed(), site)
	if output, _, _ := b.run("curl -fsS http://"+site+"/hello", allow, nil); output != "hello" {
		b.t.Errorf("a listed loopback address gave %q", output)
	}
	for _, c := range []struct {
		script   string
		allow    []string
		exitCode int
	}{
		{"curl --noproxy '*' http://" + site + "/hello", allow, noConnection},
		{"curl --noproxy '*' http://site.invalid/hello", allow, noName},
		{"curl --proxy " + runtimes.ProxyAddress + " http://" + site + "/hello", nil, noConnection},
	} {
		if output, exitCode, records := b.run(c.script, c.allow, nil); exitCode != c.exitCode || len(records) > 0 {
			b.t.Errorf("%s exited with %d, and left %+v: %s", c.script, exitCode, records, output)
		}
	}
	script := fmt.Sprintf("curl -sS --cacert ca.pem --connect-to ::example.com: https://other.example.com:%d/hello", b.secure)
	if output, exitCode, records := b.run(script, allow, nil); exitCode == 0 || len(records) != 1 || records[0].Reason != egress.ReasonNameMismatch {
		b.t.Errorf("another server name exited with %d, and left %+v: %s", exitCode, records, output)
	}
}

func (b *sandboxFixture) checkOwnLocalhost() {
	const script = `python3 - <<'END'
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in "localhost", "127.0.0.1":
    assert b"CERTIFICATE" in urllib.request.urlopen(f"http://{host}:{server.server_port}/ca.pem").read()
END`
	if output, exitCode, records := b.run(script, b.allowed(), nil); exitCode != 0 || len(records) > 0 {
		b.t.Errorf("exited with %d, and left %+v: %s", exitCode, records, output)
	}
}

// The download cannot end before the output has arrived, and the step ends with another tunnel still open.
func (b *sandboxFixture) checkStalledDownload() {
	printed, closed := make(chan struct{}), make(chan struct{})
	b.site.HandleFunc("/endless", func(w http.ResponseWriter, _ *http.Request) {
		defer close(closed)
		for err := error(nil); err == nil; {
			_, err = w.Write(make([]byte, 64<<10))
		}
	})
	b.site.HandleFunc("/slow", func(w http.ResponseWriter, request *http.Request) {
		select {
		case <-printed:
			_, _ = io.WriteString(w, "late")
		case <-request.Context().Done():
		}
	})
	script := fmt.Sprintf(`mkfifo started
			curl -s --cacert ca.pem https://example.com:%d/endless | { head -c 1000000 >/dev/null; echo >started; sleep 1000; } &
			cat started >/dev/null
			curl -s http://example.com:%d/slow >answer & slow=$!
			echo early; wait $slow; cat answer`, b.secure, b.plain)
	signal := sync.OnceFunc(func() { close(printed) })
	output, _, records := b.run(script, b.allowed(), func(bool, []byte) { signal() })
	<-closed
	if output != "early\nlate" || !slices.ContainsFunc(records, func(e jobs.Egress) bool { return e.BytesReceived > 1000000 }) {
		b.t.Errorf("got %q and %+v", output, records)
	}
}
