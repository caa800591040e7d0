// Package localregistry serves packages to npm, pip, cargo, Go and apt from memory, for tests and benchmarks that must not
// depend on a public registry.
package localregistry

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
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

const jsonType = "application/json"

type object = map[string]any

func encode(value object) string {
	data, err := json.Marshal(value)
	must(err)
	return string(data)
}

// AddNPM publishes a package whose main file is index.js, and returns its integrity value for a lock file.
// A cli.js becomes a command with the package's name.
func (r *Registry) AddNPM(p Package) (integrity string) {
	manifest := object{"name": p.Name, "version": p.Version}
	if p.Requires != nil {
		manifest["dependencies"] = p.Requires
	}
	if _, has := p.Files["cli.js"]; has {
		manifest["bin"] = object{p.Name: "cli.js"}
	}
	archive := tarball("package/", p.filesWith(map[string]string{"package.json": encode(manifest)}))
	sum := sha512.Sum512(archive)
	integrity = "sha512-" + base64.StdEncoding.EncodeToString(sum[:])
	path := fmt.Sprintf("%s%s/-/%[2]s-%s.tgz", NPMPath, p.Name, p.Version)
	manifest["dist"] = object{"tarball": origin + path, "integrity": integrity}
	r.addArchive(path, archive)
	r.addIndex(NPMPath+p.Name, jsonType,
		encode(object{"name": p.Name, "dist-tags": object{"latest": p.Version}, "versions": object{p.Version: manifest}}))
	return integrity
}

// AddWheel publishes a pure Python package. Its name is in lower case, with hyphens.
func (r *Registry) AddWheel(p Package) {
	stem := strings.ReplaceAll(p.Name, "-", "_") + "-" + p.Version
	metadata := fmt.Sprintf("Metadata-Version: 2.1\nName: %s\nVersion: %s\n", p.Name, p.Version)
	for _, name := range sortedKeys(p.Requires) {
		metadata += fmt.Sprintf("Requires-Dist: %s==%s\n", name, p.Requires[name])
	}
	archive := zipped("", p.filesWith(map[string]string{
		stem + ".dist-info/METADATA": metadata,
		stem + ".dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		stem + ".dist-info/RECORD":   "",
	}))
	file := stem + "-py3-none-any.whl"
	r.addArchive(PipPath+p.Name+"/"+file, archive)
	r.addIndex(PipPath+p.Name+"/", "text/html",
		fmt.Sprintf(`<!DOCTYPE html><a href="%s#sha256=%x">%[1]s</a>`, file, sha256.Sum256(archive)))
}

// AddCrate publishes a library whose name has four or more letters, and returns its checksum for a lock file.
func (r *Registry) AddCrate(p Package) (checksum string) {
	manifest := fmt.Sprintf("[package]\nname = %q\nversion = %q\nedition = \"2021\"\n[dependencies]\n", p.Name, p.Version)
	dependencies := []object{}
	for _, name := range sortedKeys(p.Requires) {
		manifest += fmt.Sprintf("%s = \"=%s\"\n", name, p.Requires[name])
		dependencies = append(dependencies,
			object{"name": name, "req": "=" + p.Requires[name], "features": []string{}, "optional": false, "default_features": true})
	}
	archive := tarball(p.Name+"-"+p.Version+"/", p.filesWith(map[string]string{"Cargo.toml": manifest}))
	checksum = fmt.Sprintf("%x", sha256.Sum256(archive))
	r.addIndex(CargoPath+"config.json", jsonType, encode(object{"dl": origin + CargoPath + "crates"}))
	r.addArchive(CargoPath+"crates/"+p.Name+"/"+p.Version+"/download", archive)
	r.addIndex(CargoPath+p.Name[:2]+"/"+p.Name[2:4]+"/"+p.Name, jsonType,
		encode(object{"name": p.Name, "vers": p.Version, "deps": dependencies, "cksum": checksum, "features": object{}}))
	return checksum
}

var capital = regexp.MustCompile(`[A-Z]`)

// AddModule publishes a Go module, and returns its lines for go.sum.
func (r *Registry) AddModule(p Package) (sums string) {
	manifest := "module " + p.Name + "\n\ngo 1.21\n"
	for _, name := range sortedKeys(p.Requires) {
		manifest += "require " + name + " " + p.Requires[name] + "\n"
	}
	files := p.filesWith(map[string]string{"go.mod": manifest})
	prefix := p.Name + "@" + p.Version + "/"
	dir := GoPath + strings.ToLower(capital.ReplaceAllString(p.Name, "!$0")) + "/@v/"
	r.addIndex(dir+"list", "text/plain", p.Version+"\n")
	r.addIndex(dir+p.Version+".info", jsonType, encode(object{"Version": p.Version}))
	r.addArchive(dir+p.Version+".mod", []byte(files["go.mod"]))
	r.addArchive(dir+p.Version+".zip", zipped(prefix, files))
	return fmt.Sprintf("%s %s %s\n%[1]s %[2]s/go.mod %[4]s\n",
		p.Name, p.Version, moduleHash(prefix, files), moduleHash("", map[string]string{"go.mod": files["go.mod"]}))
}

func moduleHash(prefix string, files map[string]string) string {
	listing := sha256.New()
	for _, name := range sortedKeys(files) {
		_, _ = fmt.Fprintf(listing, "%x  %s\n", sha256.Sum256([]byte(files[name])), prefix+name)
	}
	return "h1:" + base64.StdEncoding.EncodeToString(listing.Sum(nil))
}
