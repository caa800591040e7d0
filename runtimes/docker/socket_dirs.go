package docker

import (
	"cmp"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes"
)

// socketDirs says where the folders for the sockets of the deployment's spawners are made, and what comes before their number.
func (e *Engine) socketDirs() (parent, prefix string) {
	return filepath.Clean(cmp.Or(os.Getenv("RUNTIME_DIRECTORY"), os.TempDir())), "sandpit-spawner-" + url.QueryEscape(e.config.Deployment) + "-"
}

func (e *Engine) isSocketDir(path string) bool {
	number, found := strings.CutPrefix(path, filepath.Join(e.socketDirs()))
	return found && number != "" && strings.Trim(number, "0123456789") == ""
}

// socketDirResources lists those folders as volumes. One is left only if its worker was killed while it started a spawner.
func (e *Engine) socketDirResources(used map[string]bool) (resources []runtimes.Resource) {
	parent, _ := e.socketDirs()
	entries, _ := os.ReadDir(parent) // Without that folder, spawners are reached through tunnels.
	for _, entry := range entries {
		path := filepath.Join(parent, entry.Name())
		if !e.isSocketDir(path) {
			continue
		}
		// Anyone can make a folder there.
		if info, err := entry.Info(); err == nil && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
			resources = append(resources, runtimes.Resource{Kind: runtimes.KindVolume, ID: path, Name: path, Created: info.ModTime(), InUse: used[path]})
		}
	}
	return resources
}
