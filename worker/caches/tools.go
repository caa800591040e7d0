package caches

import (
	"net"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"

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
	// registry points the tool at a registry other than its default. Nil if no variable can.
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

func toolNamed(name string) (tool, bool) {
	return findTool(func(t tool) bool { return t.name == name })
}

func toolReading(file string) (tool, bool) {
	return findTool(func(t tool) bool {
		return slices.Contains(t.companions, file) || slices.ContainsFunc(t.patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, file) // The patterns are well formed.
			return matched
		})
	})
}

func findTool(matches func(tool) bool) (tool, bool) {
	if i := slices.IndexFunc(tools, matches); i >= 0 {
		return tools[i], true
	}
	return tool{}, false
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
