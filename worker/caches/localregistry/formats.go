package localregistry

import (
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
)

const jsonType = "application/json"

type object = map[string]any

func encode(value object) string {
	data, err := json.Marshal(value)
	must(err)
	return string(data)
}

// AddNPM publishes a package whose main file is index.js, and returns its integrity value for a lock file.
func (r *Registry) AddNPM(p Package) (integrity string) {
	manifest := object{"name": p.Name, "version": p.Version}
	if p.Requires != nil {
		manifest["dependencies"] = p.Requires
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
