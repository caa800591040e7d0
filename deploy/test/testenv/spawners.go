package testenv

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// Spawners lists a deployment's running spawners.
func Spawners(deployment string) (ids []string, err error) {
	return containersOf(deployment, false, spawnerLabel)
}

// Cgroups lists the folders of a container's or a cell's cgroup, under either version and either of Docker's drivers.
func Cgroups(id string) (dirs []string) {
	container, cell, _ := strings.Cut(id, "/")
	for _, hierarchy := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/*"} {
		for _, own := range []string{"docker/" + container, "system.slice/docker-" + container + ".scope"} {
			found, _ := filepath.Glob(filepath.Join(hierarchy, own, cell)) // Only a bad pattern fails.
			dirs = append(dirs, found...)
		}
	}
	return dirs
}

// spawnersSeen has the deployment of each spawner that has been made, by its id.
var spawnersSeen sync.Map

// watchSpawners follows Docker's events until the tests end, as a spawner that has gone is in no listing.
var watchSpawners = sync.OnceValue(func() error {
	filters := url.QueryEscape(fmt.Sprintf(`{"type":["container"],"event":["create"],"label":[%q]}`, spawnerLabel))
	endless := http.Client{Transport: daemon.Transport}
	response, err := endless.Get(fmt.Sprintf("http://docker/events?since=%d&filters=%s", time.Now().Unix(), filters))
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		_ = response.Body.Close()
		return fmt.Errorf("docker: GET /events: %s", response.Status)
	}
	go func() {
		defer response.Body.Close()
		for events := json.NewDecoder(response.Body); ; {
			var event struct {
				Actor struct {
					ID         string
					Attributes map[string]string
				}
			}
			if events.Decode(&event) != nil {
				return
			}
			spawnersSeen.Store(event.Actor.ID, event.Actor.Attributes[spawnerLabel])
		}
	}()
	return nil
})

// spawnerCgroups covers cells too, whose cgroups lie inside their spawner's.
func spawnerCgroups(deployment string) (dirs []string) {
	for id, owner := range spawnersSeen.Range {
		if owner == deployment {
			dirs = append(dirs, Cgroups(id.(string))...)
		}
	}
	return dirs
}

// SocketDirPrefix starts the path of the folder that a worker has while it starts a spawner. A number follows.
func SocketDirPrefix(deployment string) string {
	return filepath.Join(cmp.Or(os.Getenv("RUNTIME_DIRECTORY"), os.TempDir()), "sandpit-spawner-"+deployment+"-")
}

func socketDirs(deployment string) []string {
	dirs, _ := filepath.Glob(SocketDirPrefix(deployment) + "*") // Only a bad pattern fails.
	return dirs
}
