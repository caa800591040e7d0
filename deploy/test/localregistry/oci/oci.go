// Package oci is a registry of container images on loopback, which asks for a password. Docker takes such a one without TLS.
package oci

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	names "github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// The registry's one login.
const (
	User     = "operator"
	Password = "correct-horse-battery"
)

// Registry lasts as long as its test, and then removes from Docker all that was pulled from it.
type Registry struct {
	// Host is its address, with which its images' names begin.
	Host string
	// Config is a folder for DOCKER_CONFIG that has the login.
	Config string

	t     testing.TB
	store http.Handler

	mutex     sync.Mutex
	ids       []string
	requests  []string
	intercept func(http.ResponseWriter, *http.Request) bool
}

// Start starts an empty registry. Call it before making what runs its images, so that it ends after those.
func Start(t testing.TB) *Registry {
	r := &Registry{t: t, Config: t.TempDir(), store: registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	server := httptest.NewServer(http.HandlerFunc(r.serve))
	r.Host = server.Listener.Addr().String()
	t.Cleanup(func() {
		server.Close()
		// Most were never pulled, or are gone.
		_ = exec.CommandContext(context.WithoutCancel(t.Context()), "docker", append([]string{"rmi", "--force"}, r.ids...)...).Run()
	})
	login := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.Host, base64.StdEncoding.EncodeToString([]byte(User+":"+Password)))
	must.Succeed(t, os.WriteFile(filepath.Join(r.Config, "config.json"), []byte(login), 0o600))
	return r
}

func (r *Registry) serve(w http.ResponseWriter, request *http.Request) {
	if user, password, _ := request.BasicAuth(); user != User || password != Password {
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		Refuse(w, http.StatusUnauthorized, "UNAUTHORIZED", "authentication required")
		return
	}
	r.mutex.Lock()
	r.requests = append(r.requests, request.Method+" "+request.URL.Path)
	intercept := r.intercept
	r.mutex.Unlock()
	if intercept == nil || !intercept(w, request) {
		r.store.ServeHTTP(w, request)
	}
}

// Refuse answers with an error in a registry's format.
func Refuse(w http.ResponseWriter, status int, code, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, `{"errors": [{"code": %q, "message": %q}]}`, code, message)
}

// Intercept shows each request that has the password to a function, which reports whether it has answered.
func (r *Registry) Intercept(intercept func(http.ResponseWriter, *http.Request) (answered bool)) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.intercept = intercept
}

// Fetches counts the times that a repository's manifests were downloaded, which is how registries count pulls.
func (r *Registry) Fetches(repository string) (count int) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, request := range r.requests {
		if strings.HasPrefix(request, "GET /v2/"+repository+"/manifests/") {
			count++
		}
	}
	return count
}

// Image is what to push.
type Image struct {
	// Shell adds this machine's static busybox, with a few commands in /bin.
	Shell bool
	// Files are executable, and root's.
	Files map[string]string
	// Links has each symbolic link's target.
	Links   map[string]string
	Volumes []string
	Env     []string
	Dir     string
	// Labels are the image's own.
	Labels map[string]string
}

// Push adds an image as repository:tag. It gives its full name, and its name by digest.
func (r *Registry) Push(name string, content Image) (ref, pinned string) {
	r.t.Helper()
	volumes := map[string]struct{}{}
	for _, volume := range content.Volumes {
		volumes[volume] = struct{}{}
	}
	// The address keeps the images of tests that run at once apart.
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Author: r.Host, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: content.Env, WorkingDir: content.Dir, Labels: content.Labels, Volumes: volumes},
	})
	must.Succeed(r.t, err)
	files := r.archive(content)
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil })
	must.Succeed(r.t, err)
	image, err = mutate.AppendLayers(image, layer)
	must.Succeed(r.t, err)

	direct := httptest.NewServer(r.store)
	defer direct.Close()
	tag, err := names.NewTag(direct.Listener.Addr().String() + "/" + name)
	must.Succeed(r.t, err)
	id, idErr := image.ConfigName()
	digest, digestErr := image.Digest()
	must.Succeed(r.t, idErr, digestErr, remote.Write(tag, image))
	r.mutex.Lock()
	defer r.mutex.Unlock()
	// The containerd store goes by the manifest.
	r.ids = append(r.ids, id.String(), digest.String())
	return r.Host + "/" + name, r.Host + "/" + tag.RepositoryStr() + "@" + digest.String()
}

func (r *Registry) archive(content Image) []byte {
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	add := func(name string, data []byte) {
		err := archive.WriteHeader(&tar.Header{Name: strings.TrimPrefix(name, "/"), Mode: 0o755, Size: int64(len(data))})
		_, writeErr := archive.Write(data)
		must.Succeed(r.t, err, writeErr)
	}
	if content.Shell {
		busybox, err := os.ReadFile("/bin/busybox")
		must.Succeed(r.t, err)
		add("bin/busybox", busybox)
		for _, command := range []string{"sh", "cat", "id", "ls", "sed", "true"} {
			must.Succeed(r.t, archive.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "bin/" + command, Linkname: "busybox"}))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(content.Files)) {
		add(name, []byte(content.Files[name]))
	}
	for _, name := range slices.Sorted(maps.Keys(content.Links)) {
		must.Succeed(r.t, archive.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: strings.TrimPrefix(name, "/"), Linkname: content.Links[name]}))
	}
	must.Succeed(r.t, archive.Close())
	return packed.Bytes()
}
