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

// hooksDir is on the one file system that the guest of a container can write to and programs cannot.
const hooksDir = "/dev/.sandpit"

var (
	//go:embed hooks/sitecustomize.py
	pythonHook []byte
	//go:embed hooks/sandpit_forks.py
	pythonForks []byte
	//go:embed hooks/sandpit_exit.py
	pythonExit []byte
	//go:embed hooks/hold.cjs
	nodeHook []byte
)

// hook is a file that an interpreter runs before its script, because a variable begins with value.
// It writes its process id to descriptor 4, and reads further variables from descriptor 3 up to its end.
type hook struct {
	variable, value, separator string
	// looksFor are files of the workspace whose absence the interpreter remembers from its start.
	looksFor []string
}

var hooks = map[string]hook{
	"python": {"PYTHONPATH", hooksDir, ":", nil},
	"node":   {"NODE_OPTIONS", "--require=" + hooksDir + "/hold.cjs", " ", []string{"package.json"}},
}

// InstallHooks does nothing where they are already, as in a cell.
func InstallHooks() error {
	if exists(hooksDir) {
		return nil
	}
	err := os.Mkdir(hooksDir, 0o755)
	for name, source := range map[string][]byte{"sitecustomize.py": pythonHook, "sandpit_forks.py": pythonForks, "sandpit_exit.py": pythonExit, "hold.cjs": nodeHook} {
		err = errors.Join(err, os.WriteFile(filepath.Join(hooksDir, name), source, 0o644))
	}
	return err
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
