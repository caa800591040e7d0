//go:build linux

package agent

import (
	_ "embed" // For the hooks.
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// hooksDir is on the one file system that the guest can write to and programs cannot.
const hooksDir = "/dev/.sandpit"

var (
	//go:embed hooks/sitecustomize.py
	pythonHook []byte
	//go:embed hooks/hold.cjs
	nodeHook []byte
)

// hook is a file that an interpreter runs before its script, because a variable begins with value.
// It writes its process id to descriptor 4, and reads further variables from descriptor 3 up to its end.
type hook struct {
	file                       string
	source                     []byte
	variable, value, separator string
	// looksFor are files of the workspace whose absence the interpreter remembers from its start.
	looksFor []string
}

var hooks = map[string]hook{
	"python": {"sitecustomize.py", pythonHook, "PYTHONPATH", hooksDir, ":", nil},
	"node":   {"hold.cjs", nodeHook, "NODE_OPTIONS", "--require=" + hooksDir + "/hold.cjs", " ", []string{"package.json"}},
}

func (h hook) install() error {
	path := filepath.Join(hooksDir, h.file)
	if exists(path) {
		return nil
	}
	return errors.Join(os.MkdirAll(hooksDir, 0o755), os.WriteFile(path, h.source, 0o644))
}

func (h hook) addTo(env []string) []string {
	env = slices.Clone(env)
	for i, entry := range env {
		if original, found := strings.CutPrefix(entry, h.variable+"="); found {
			env[i] = h.variable + "=" + h.value + h.separator + original
			return env
		}
	}
	return append(env, h.variable+"="+h.value)
}
