package intake

import (
	"path"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Relative cleans a path, and takes one below the workspace as the path within it.
func Relative(name string) string {
	name = path.Clean(name)
	if name == runtimes.WorkspaceDir {
		return "."
	}
	return strings.TrimPrefix(name, runtimes.WorkspaceDir+"/")
}

var globSigns = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`, `{`, `\{`, `}`, `\}`)

// ExactGlob is the artifact glob that matches this path and no other. A folder stands for the files below it.
func ExactGlob(name string) string { return globSigns.Replace(name) }
