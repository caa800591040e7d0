// Package python_test builds the Python client's wheel, installs it, and runs its tests against a real gateway.
package python_test

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

// systemPython is the one that the set-up script gives httpx and the wheel tools.
const systemPython = "/usr/bin/python3"

func TestMain(m *testing.M) { testenv.Main(m) }

func python(t *testing.T, env []string, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), systemPython, args...)
	command.Env = append(env, "PATH=/usr/bin:/bin", "HOME="+t.TempDir(), "PYTHONDONTWRITEBYTECODE=1", "PIP_DISABLE_PIP_VERSION_CHECK=1")
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("python %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return string(output)
}

func installWheel(t *testing.T) (site string) {
	source, wheels, site := t.TempDir(), t.TempDir(), t.TempDir()
	// The build writes beside its source.
	must.Succeed(t, os.CopyFS(source, os.DirFS(".")))
	python(t, nil, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", wheels, source)
	python(t, nil, "-m", "pip", "install", "--no-index", "--no-deps", "--find-links", wheels, "--target", site, "sandpit")
	_, err := os.Stat(filepath.Join(site, "sandpit", "py.typed"))
	must.Succeed(t, err)
	return site
}

func serve(t *testing.T) (address *url.URL, token string) {
	r := rig.New(t)
	testenv.Image(t, "bash")
	testenv.Image(t, "python")
	r.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}})
	create := exec.Command(testenv.Sandpit(t), "token", "create", "--reuse")
	create.Env = testenv.Environ("SANDPIT_NATS_URL="+r.NATSURL, "SANDPIT_DATABASE_URL="+r.DatabaseURL)
	secret, err := create.Output()
	must.Succeed(t, err)
	address, err = url.Parse(fleet.StartGateway(t, r.NATSURL, r.DatabaseURL))
	must.Succeed(t, err)
	return address, strings.TrimSpace(string(secret))
}

// cutWriter drops the connection once some bytes of the answer have gone out.
type cutWriter struct {
	http.ResponseWriter
	left int
}

func (w *cutWriter) Write(data []byte) (int, error) {
	n, err := w.ResponseWriter.Write(data[:min(len(data), w.left)])
	_ = http.NewResponseController(w.ResponseWriter).Flush()
	if w.left -= n; w.left == 0 {
		panic(http.ErrAbortHandler)
	}
	return n, err
}

func flakyProxy(t *testing.T, target *url.URL) string {
	var requests atomic.Int64
	proxy := httputil.NewSingleHostReverseProxy(target)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1)%2 == 1 {
			// In the middle of a stream's third frame, and of any result.
			w = &cutWriter{ResponseWriter: w, left: 230}
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestTheInstalledWheel(t *testing.T) {
	site := installWheel(t)
	address, token := serve(t)
	env := []string{"PYTHONPATH=" + site, "SANDPIT_URL=" + address.String(), "SANDPIT_TOKEN=" + token, "FLAKY_URL=" + flakyProxy(t, address)}
	if report := python(t, env, "-m", "unittest", "discover", "-v", "-s", "tests"); strings.Contains(report, "Ran 0 tests") {
		t.Fatal(report)
	}

	page, err := os.ReadFile(filepath.Join(testenv.Root(t), "docs", "python.md"))
	must.Succeed(t, err)
	for heading, want := range map[string]string{
		"# Python client":   "succeeded 42\n\n1\n2\n3\n[True, False, True, False]\n",
		"## Live sandboxes": "index.html\n42\nhello\n",
	} {
		_, section, _ := strings.Cut(string(page), heading)
		_, example, _ := strings.Cut(section, "```python\n")
		example, _, _ = strings.Cut(example, "```")
		// A writable root would cost a copy of the image.
		example = strings.Replace(example, "client.sandbox(", "client.sandbox(writable_root=False, ", 1)
		if got := python(t, env, "-c", example); got != want {
			t.Errorf("the example under %q printed %q", heading, got)
		}
	}
}
