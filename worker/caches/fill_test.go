package caches

import (
	"context"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
)

// fillFixture fills from one site of the test's own, which is on loopback under every name, over HTTP and TLS.
type fillFixture struct {
	t                   *testing.T
	filler              Filler
	plainURL, secureURL string
	ca                  []byte
}

func newFillFixture(t *testing.T, catalog *Catalog, runtime runtimes.Runtime, site http.Handler) fillFixture {
	t.Helper()
	plain, secure := httptest.NewServer(site), httptest.NewTLSServer(site)
	t.Cleanup(plain.Close)
	t.Cleanup(secure.Close)
	proxy, err := egress.New(egress.Config{
		Private: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")},
		Resolve: func(context.Context, string) ([]netip.Addr, error) {
			return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
		},
	})
	must.Succeed(t, err)
	secureHost := fmt.Sprint("example.com:", secure.Listener.Addr().(*net.TCPAddr).Port)
	return fillFixture{
		t: t, plainURL: plain.URL, secureURL: "https://" + secureHost,
		ca:     pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}),
		filler: Filler{Catalog: catalog, Runtime: runtime, Proxy: proxy, Allow: []string{plain.Listener.Addr().String(), secureHost}},
	}
}

// fill reads one file, with no other beside it. An error comes with the tool's output.
func (r fillFixture) fill(fill Fill, name, content string) (store.Cache, error) {
	r.t.Helper()
	var err error
	fill.Manifest, err = ReadManifest(filepath.Join(folderWith(r.t, texts{name: content}), name))
	must.Succeed(r.t, err)
	fill.Image = testenv.Image(r.t, fill.Manifest.Language())
	var mu sync.Mutex
	var output []byte
	r.filler.OnOutput = func(data []byte) {
		mu.Lock()
		defer mu.Unlock()
		output = append(output, data...)
	}
	cache, err := r.filler.Fill(r.t.Context(), fill)
	if err != nil {
		err = fmt.Errorf("%w\n%s", err, output)
	}
	return cache, err
}

// offlineSandbox mounts a cache, and runs scripts beside the project's files with no network.
func offlineSandbox(t *testing.T, catalog *Catalog, runtime runtimes.Runtime, cache store.Cache, files texts) (run func(script string) (string, bool)) {
	t.Helper()
	mounts, env, err := catalog.Resolve(t.Context(), []string{cache.Name})
	must.Succeed(t, err)
	tool, _ := toolNamed(cache.Tool)
	sandbox, err := runtime.Start(t.Context(), runtimes.Spec{
		Image: testenv.Image(t, tool.language), Caches: mounts,
		Size: runtimes.Size{MemoryMB: 1024, CPUs: 1, Pids: 512, DiskMB: 256, CarryMB: 1},
	})
	must.Succeed(t, err)
	t.Cleanup(func() { _ = sandbox.Destroy(context.Background()) })
	var load runtimes.Load
	for name, content := range files {
		load.Files = append(load.Files, runtimes.File{Path: name, Content: []byte(content)})
	}
	must.Succeed(t, sandbox.Load(t.Context(), load))
	return func(script string) (string, bool) {
		outcome, err := sandbox.Exec(t.Context(), runtimes.Exec{
			Argv: []string{"sh", "-c", "exec 2>&1; " + script}, Env: env(nil, []string{"NODE_OPTIONS=--max-old-space-size=512"}),
			Timeout: 5 * time.Minute, OutputBytes: 1 << 20,
		})
		if err != nil || outcome.Limit != "" {
			t.Fatalf("%s: limit %q, %v: %s", script, outcome.Limit, err, outcome.Stdout.Data)
		}
		return string(outcome.Stdout.Data), outcome.ExitCode == 0 && outcome.Signal == ""
	}
}

// Each tool's cache is filled from a lock file over HTTP, and from a manifest over TLS.
func TestRealToolsBuildFromACacheWithNoNetwork(t *testing.T) {
	t.Parallel()
	for name, publish := range projects {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var registry localregistry.Registry
			project, engine := publish(&registry), testenv.Engine(t)
			here, there := twoReplicas(t)
			rig := newFillFixture(t, here, engine.Runtime(runtimes.Docker), &registry)
			for _, c := range []struct {
				fill         Fill
				file, script string
			}{
				{Fill{Name: "locked", Registry: rig.plainURL + project.registryPath}, project.lock, project.build},
				{Fill{Name: "resolved", Registry: rig.secureURL + project.registryPath, CA: rig.ca}, project.manifest, project.resolve},
			} {
				cache, err := rig.fill(c.fill, c.file, project.files[c.file])
				must.Succeed(t, err)
				if len(cache.Hosts) != 1 || !strings.Contains(c.fill.Registry, cache.Hosts[0]) {
					t.Errorf("the fill reached %q", cache.Hosts)
				}
				run := offlineSandbox(t, there, engine.Runtime(runtimes.Docker), cache, project.files)
				if output, ok := run(c.script); !ok || !strings.Contains(output, "hello from inner") {
					t.Errorf("%s: %s", c.script, output)
				}
				const write = `cd /caches/*; f=$(find . -type f -size +0 | head -n 1); test -s "$f" || exit 0; touch new || mv "$f" new || chmod +w "$f" || echo x >>"$f"`
				if output, ok := run(write); ok {
					t.Errorf("the cache could be changed: %s", output)
				}
				if c.file != project.lock {
					continue
				}
				if output, ok := run(project.missing); ok || !strings.Contains(output, project.missingError) {
					t.Errorf("%s: %s", project.missing, output)
				}
			}
		})
	}
}

func TestAFailedFillSaysWhyAndStoresNothing(t *testing.T) {
	t.Parallel()
	site := http.NewServeMux()
	site.Handle("/moved/", http.RedirectHandler("http://downloads.test/", http.StatusFound))
	site.HandleFunc("/stuck/", func(_ http.ResponseWriter, request *http.Request) { <-request.Context().Done() })
	catalog, _ := twoReplicas(t)
	rig := newFillFixture(t, catalog, testenv.Engine(t).Runtime(runtimes.Docker), site)
	const needsOne = "module app\nrequire modules.test/outer v1.0.0\n"
	for _, c := range []struct {
		path, manifest, want string
		timeout              time.Duration
	}{
		{"/moved", needsOne, "go failed with exit code 1; downloads.test:80 is not in SANDPIT_EGRESS_ALLOW", 0},
		{"/empty", needsOne, "404 Not Found", 0},
		{"/stuck", needsOne, "go did not finish in 500ms", 500 * time.Millisecond},
		{"/empty", "not a manifest", "errors parsing go.mod", 0},
		{"/empty", "module app\n", "nothing to cache", 0},
	} {
		_, err := rig.fill(Fill{Name: "deps", Registry: rig.plainURL + c.path, Timeout: c.timeout}, "go.mod", c.manifest)
		wantError(t, err, c.want)
	}
	if listed, err := catalog.List(t.Context()); err != nil || len(listed) > 0 {
		t.Errorf("the list is %+v, %v", listed, err)
	}
}

func TestACacheIsReadOnlyOnGVisor(t *testing.T) {
	t.Parallel()
	catalog, _ := twoReplicas(t)
	run := offlineSandbox(t, catalog, testenv.Engine(t).Runtime(runtimes.GVisor), add(t, catalog, "deps", "pip", "content"), nil)
	if output, ok := run(`cd "$PIP_FIND_LINKS" && cat package && ! touch new && ! rm -f package`); !ok || !strings.HasPrefix(output, "content") {
		t.Errorf("got %q", output)
	}
}
