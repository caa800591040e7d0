package bench

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry"
	"github.com/sandpit-run/sandpit/jobs"
)

// The real project is the profiler pprof. Go's own sources, which the image has, hold a copy of it and of its dependency.
const (
	pprofModule    = "github.com/google/pprof"
	demangleModule = "github.com/ianlancetaylor/demangle"
	copiedVersion  = "v0.1.0"
	pprofManifest  = "module profiler\n\ngo 1.22\n\nrequire (\n\t" +
		pprofModule + " " + copiedVersion + "\n\t" + demangleModule + " " + copiedVersion + " // indirect\n)\n"
	pprofMain = "package main\n\nimport \"" + pprofModule + "/driver\"\n\nfunc main() { driver.PProf(&driver.Options{}) }\n"
)

// packageCaches builds pprof with its modules from a registry and from a cache, and with a build's limits and a script's.
func packageCaches(ctx context.Context, s *stack) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	var registry localregistry.Registry
	server := &http.Server{Handler: &registry, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }() // a failure shows as a failed download
	defer server.Close()
	host := listener.Addr().String()
	settings := []string{"SANDPIT_EGRESS_ALLOW=" + host, "SANDPIT_EGRESS_PRIVATE=127.0.0.1", "SANDPIT_RUNTIME=" + s.Runtime, "SANDPIT_WARM=none"}
	if _, err := s.service(ctx, "worker", settings...); err != nil {
		return err
	}
	sums, err := s.publishPprof(ctx, &registry)
	if err != nil {
		return err
	}
	lock := filepath.Join(s.dir, "go.sum")
	if err := os.WriteFile(lock, []byte(sums), 0o600); err != nil {
		return err
	}
	fill := exec.CommandContext(ctx, s.Program, "cache", "fill", "pprof", lock, "--registry", "http://"+host+localregistry.GoPath)
	fill.Env = s.environment(settings)
	if _, err := output(fill); err != nil {
		return err
	}

	cached := jobs.Job{
		Language: "go", Caches: []string{"pprof"}, Kind: jobs.KindBuild,
		Command: jobs.Command{Shell: "go build && ./profiler -h 2>&1 | grep -q 'Output formats'"},
		Files:   []jobs.File{{Path: "go.mod", Content: pprofManifest}, {Path: "go.sum", Content: sums}, {Path: "main.go", Content: pprofMain}},
	}
	fetched := cached
	fetched.Caches, fetched.Network = nil, &jobs.Network{Allow: []string{host}}
	// Without the final dot, Go would not send a request for loopback to the proxy.
	fetched.Env = map[string]string{"GOPROXY": fmt.Sprintf("http://127.0.0.1.:%d%s", listener.Addr().(*net.TCPAddr).Port, localregistry.GoPath)}
	unscaled := cached
	unscaled.Kind = jobs.KindRun
	patient := unscaled
	patient.Limits.TimeoutS = 300

	if err := s.timeBuild(ctx, "go build of pprof, modules from the cache", cached); err != nil {
		return err
	}
	if err := s.timeBuild(ctx, "the same, modules from a registry on loopback", fetched); err != nil {
		return err
	}
	if err := s.timeBuild(ctx, "from the cache, under a script's limits", unscaled); err != nil {
		return err
	}
	return s.timeBuild(ctx, "from the cache, under a script's limits but for time", patient)
}

// timeBuild records the quickest of a few builds. Only one that is held to a script's limits may run into them.
func (s *stack) timeBuild(ctx context.Context, name string, job jobs.Job) error {
	var quickest float64
	for round := range s.count(3) {
		result, err := s.run(ctx, job)
		limited := result.Status == jobs.StatusTimeout || result.Status == jobs.StatusOutOfMemory ||
			result.Reason == jobs.ReasonDiskFull || result.Reason == jobs.ReasonProcessLimit
		switch {
		case err != nil:
			return err
		case limited && job.Kind == jobs.KindRun:
			s.omit(name, result.Message)
			return nil
		case result.Status != jobs.StatusSucceeded:
			return fmt.Errorf("%s: it ended as %s: %s %.300s", name, result.Status, result.Message, result.Stderr)
		case round == 0 || result.RunMS < quickest:
			quickest = result.RunMS
		}
	}
	s.record(name, quickest/1000, "s")
	return nil
}

// publishPprof copies the two modules out of the image into the registry, and returns their go.sum.
func (s *stack) publishPprof(ctx context.Context, registry *localregistry.Registry) (sums string, err error) {
	script := fmt.Sprintf(`cd "$(go env GOROOT)/src/cmd/vendor" && zip -qr /tmp/modules.zip %s %s && base64 /tmp/modules.zip`, pprofModule, demangleModule)
	result, err := s.succeed(ctx, jobs.Job{Language: "go", Command: jobs.Command{Shell: script}, Kind: jobs.KindBuild})
	if err != nil {
		return "", err
	}
	data, err := base64.StdEncoding.DecodeString(result.Stdout)
	if err != nil {
		return "", err
	}
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		return "", err
	}
	for _, module := range []string{pprofModule, demangleModule} {
		files := map[string]string{"go.mod": "module " + module + "\n\ngo 1.22\n"}
		err := fs.WalkDir(archive, module, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			content, err := fs.ReadFile(archive, name)
			files[name[len(module)+1:]] = string(content)
			return err
		})
		if err != nil {
			return "", err
		}
		sums += registry.AddModule(localregistry.Package{Name: module, Version: copiedVersion, Files: files})
	}
	return sums, nil
}
