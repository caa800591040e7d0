// Package localregistry serves packages to npm, pip, cargo and Go from memory, for tests and benchmarks that must not
// depend on a public registry.
package localregistry

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// Where each tool's registry lies below the server's URL.
const (
	NPMPath   = "/npm/"
	PipPath   = "/pip/"
	CargoPath = "/cargo/"
	GoPath    = "/go/"
)

// origin stands in an index for the scheme and host that a request came to.
const origin = "{origin}"

// Package is one version of a package. A registry has one version of each name.
type Package struct {
	Name, Version string
	// Files are the sources, by path. The package's own manifest is added to them.
	Files map[string]string
	// Requires maps the name of each dependency to its exact version.
	Requires map[string]string
}

// Registry is an http.Handler. The zero value is empty, and ready to use.
type Registry struct{ documents sync.Map }

type document struct {
	// indexType is the content type of an index, and empty for an archive.
	indexType string
	content   string
}

func (r *Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	found, ok := r.documents.Load(request.URL.Path)
	if !ok {
		http.NotFound(w, request)
		return
	}
	doc := found.(document)
	if doc.indexType != "" {
		scheme := "http://"
		if request.TLS != nil {
			scheme = "https://"
		}
		doc.content = strings.ReplaceAll(doc.content, origin, scheme+request.Host)
		w.Header().Set("Content-Type", doc.indexType)
	}
	_, _ = io.WriteString(w, doc.content)
}

func (r *Registry) addIndex(path, contentType, content string) {
	r.documents.Store(path, document{indexType: contentType, content: content})
}

func (r *Registry) addArchive(path string, content []byte) {
	r.documents.Store(path, document{content: string(content)})
}

func sortedKeys(items map[string]string) []string { return slices.Sorted(maps.Keys(items)) }

// filesWith gives the package's files and more; its own win.
func (p Package) filesWith(more map[string]string) map[string]string {
	maps.Copy(more, p.Files)
	return more
}

// Writing to memory fails only for a file name that no archive can hold, which is the caller's bug.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func tarball(prefix string, files map[string]string) []byte {
	var archive bytes.Buffer
	compressed := gzip.NewWriter(&archive)
	out := tar.NewWriter(compressed)
	for _, name := range sortedKeys(files) {
		must(out.WriteHeader(&tar.Header{Name: prefix + name, Mode: 0o644, Size: int64(len(files[name]))}))
		_, err := io.WriteString(out, files[name])
		must(err)
	}
	must(out.Close())
	must(compressed.Close())
	return archive.Bytes()
}

func zipped(prefix string, files map[string]string) []byte {
	var archive bytes.Buffer
	out := zip.NewWriter(&archive)
	for _, name := range sortedKeys(files) {
		file, err := out.Create(prefix + name)
		must(err)
		_, err = io.WriteString(file, files[name])
		must(err)
	}
	must(out.Close())
	return archive.Bytes()
}
