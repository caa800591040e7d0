package caches

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
)

const nodeOptions = "NODE_OPTIONS="

// tool is a package manager. Its fill script is scripts/<name>.sh.
type tool struct {
	name string
	// language is the profile whose image has the tool.
	language string
	// companions are a manifest and its lock files. Given one, a fill takes the others that lie beside it.
	companions []string
	// patterns match the names of other files that the tool reads.
	patterns     []string
	readsSeveral bool
	// offline makes the tool use the caches in dirs and nothing else.
	offline func(dirs []string) []string
	// registry points the tool at a registry other than its default. It is nil if no variable can do that.
	registry func(address *url.URL) []string
}

var tools = []tool{
	{
		name: "npm", language: "node",
		companions: []string{"package.json", "package-lock.json", "npm-shrinkwrap.json"},
		offline: func(dirs []string) []string {
			return []string{
				"NPM_CONFIG_CACHE=" + dirs[0], "NPM_CONFIG_OFFLINE=true", "NPM_CONFIG_LOGS_DIR=" + runtimes.HomeDir + "/.npm-logs",
				"SANDPIT_NPM_VIEW=" + runtimes.HomeDir + "/.npm-view",
				nodeOptions + "--require=" + dirs[0] + "/npm-preload.cjs",
			}
		},
		registry: func(address *url.URL) []string { return []string{"NPM_CONFIG_REGISTRY=" + address.String()} },
	},
	{
		// pip ignores a cache of its own that it cannot write to, so this one is a folder of wheels.
		name: "pip", language: "python",
		patterns: []string{"*.txt", "*.in", "requirements*.lock", "pyproject.toml"}, readsSeveral: true,
		offline: func(dirs []string) []string {
			return []string{"PIP_FIND_LINKS=" + strings.Join(dirs, " "), "PIP_NO_INDEX=1"}
		},
		registry: func(address *url.URL) []string {
			env := []string{"PIP_INDEX_URL=" + address.String()}
			if address.Scheme == "http" {
				env = append(env, "PIP_TRUSTED_HOST="+address.Host)
			}
			return env
		},
	},
	{
		// Only a file can replace a source, so the cache is a home whose configuration names the crates beside it.
		name: "cargo", language: "rust",
		companions: []string{"Cargo.toml", "Cargo.lock"},
		offline: func(dirs []string) []string {
			return []string{"CARGO_HOME=" + dirs[0] + "/home", "CARGO_NET_OFFLINE=true"}
		},
	},
	{
		name: "go", language: "go",
		companions: []string{"go.mod", "go.sum"}, readsSeveral: true,
		offline: func(dirs []string) []string {
			return []string{"GOPROXY=file://" + strings.Join(dirs, ",file://"), "GOSUMDB=off"}
		},
		registry: func(address *url.URL) []string {
			// The public checksum database knows no private module. go.sum is still checked.
			return []string{"GOPROXY=" + proxiedByGo(*address), "GOSUMDB=off"}
		},
	},
}

// proxiedByGo adds a final dot to a loopback host: Go bypasses a proxy for the plain spelling, whatever NO_PROXY says.
func proxiedByGo(address url.URL) string {
	host := address.Hostname()
	if literal, err := netip.ParseAddr(host); host == "localhost" || err == nil && literal.Is4() && literal.IsLoopback() {
		address.Host = strings.TrimSuffix(net.JoinHostPort(host+".", address.Port()), ":")
	}
	return address.String()
}

// findTool gives the first tool that matches.
func findTool(matches func(tool) bool) (tool, bool) {
	if i := slices.IndexFunc(tools, matches); i >= 0 {
		return tools[i], true
	}
	return tool{}, false
}

func toolNamed(name string) (tool, bool) {
	return findTool(func(t tool) bool { return t.name == name })
}

func (t tool) reads(file string) bool {
	return slices.ContainsFunc(slices.Concat(t.companions, t.patterns), func(pattern string) bool {
		matched, _ := path.Match(pattern, file) // The patterns are well formed.
		return matched
	})
}

func (t tool) registryEnv(registry string) []string {
	address, err := url.Parse(registry)
	if registry == "" || err != nil || t.registry == nil {
		return nil
	}
	return t.registry(address)
}

// stepEnv lays a step's own variables over those of its caches, but joins their options for Node.
func stepEnv(caches []store.Cache, allow, own []string) []string {
	env := toolsEnv(caches, allow)
	for _, entry := range own {
		if options, ok := strings.CutPrefix(entry, nodeOptions); ok {
			if i := slices.IndexFunc(env, func(ours string) bool { return strings.HasPrefix(ours, nodeOptions) }); i >= 0 {
				env[i] += " " + options
				continue
			}
		}
		env = append(env, entry)
	}
	return env
}

// toolsEnv puts each tool offline, unless the step may reach where its cache came from: such a step wants more packages
// than the cache has, and npm and cargo cannot add to a read-only one.
func toolsEnv(caches []store.Cache, allow []string) (env []string) {
	for _, tool := range tools {
		var dirs []string
		var registry string
		online := false
		for _, cache := range caches {
			if cache.Tool != tool.name {
				continue
			}
			dirs = append(dirs, path.Join(runtimes.CachesDir, cache.Name))
			if !online {
				// npm needs the registry offline too, as it files what it caches by URL.
				registry = cache.Registry
				online = slices.ContainsFunc(cache.Hosts, func(host string) bool { return egress.Covers(allow, host) })
			}
		}
		toolEnv := tool.registryEnv(registry)
		// A tool that cannot be told of the registry could only fail there.
		if len(dirs) > 0 && (!online || registry != "" && toolEnv == nil) {
			toolEnv = overlay(toolEnv, tool.offline(dirs))
		}
		env = append(env, toolEnv...)
	}
	return env
}

func overlay(base, top []string) []string {
	for _, entry := range top {
		name, _, _ := strings.Cut(entry, "=")
		base = slices.DeleteFunc(base, func(old string) bool { return strings.HasPrefix(old, name+"=") })
	}
	return append(base, top...)
}

const (
	// MaxManifestBytes bounds all the files of one fill together.
	MaxManifestBytes = 16 << 20
	// inputDir is the folder of the workspace in which a fill script finds them.
	inputDir = "project"

	knownFiles = "package.json, package-lock.json, requirements.txt, pyproject.toml, Cargo.toml, Cargo.lock, go.mod or go.sum"
)

// Manifest is the files that say what a cache is to hold.
type Manifest struct {
	tool tool
	// main is the file that was named first.
	main  string
	files []runtimes.File
}

// Language is the profile whose image has the manifest's tool.
func (m Manifest) Language() string { return m.tool.language }

// ReadManifest reads a manifest or lock file, the tool's other such files beside it, and more files that it refers to.
func ReadManifest(file string, more ...string) (Manifest, error) {
	dir, main := filepath.Split(file)
	tool, ok := findTool(func(t tool) bool { return t.reads(main) })
	if !ok {
		return Manifest{}, fmt.Errorf("%q is no manifest or lock file that a cache is filled from: give a %s", file, knownFiles)
	}
	paths := append([]string{file}, more...)
	for _, name := range tool.companions {
		if _, err := os.Stat(dir + name); !errors.Is(err, os.ErrNotExist) {
			paths = append(paths, dir+name)
		}
	}
	manifest := Manifest{tool: tool, main: main}
	bytesLeft := MaxManifestBytes
	for _, each := range paths {
		name, err := nameWithin(dir, each)
		if err != nil {
			return Manifest{}, err
		}
		if slices.ContainsFunc(manifest.files, func(f runtimes.File) bool { return f.Path == name }) {
			continue
		}
		text, err := readText(each, bytesLeft)
		if err != nil {
			return Manifest{}, err
		}
		bytesLeft -= len(text)
		manifest.files = append(manifest.files, runtimes.File{Path: name, Content: text})
	}
	return manifest, nil
}

// ReadCA reads a file of PEM certificates.
func ReadCA(file string) ([]byte, error) {
	text, err := readText(file, MaxManifestBytes)
	if err == nil && !x509.NewCertPool().AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%q holds no PEM certificate", file)
	}
	return text, err
}

func nameWithin(dir, file string) (string, error) {
	base, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	whole, err := filepath.Abs(file)
	if err != nil {
		return "", err
	}
	name, err := filepath.Rel(base, whole)
	if err != nil || !filepath.IsLocal(name) {
		return "", fmt.Errorf("%q is outside the folder of the first file", file)
	}
	return path.Join(inputDir, filepath.ToSlash(name)), nil
}

// readText gives UTF-8 with Unix line ends, however the file was saved: the tools differ in what they put up with.
func readText(name string, maxBytes int) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), int64(maxBytes)+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxBytes:
		return nil, fmt.Errorf("%q takes the files past their limit of %d MiB", name, MaxManifestBytes>>20)
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		return nil, fmt.Errorf("%q is not text; save it as UTF-8", name)
	}
	return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), nil
}
